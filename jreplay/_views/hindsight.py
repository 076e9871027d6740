"""The view for hindsight experience replay."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreplay._base import checks, random_bits
from jreplay._base.pytree import optional, static
from jreplay._base.records import HindsightTransition
from jreplay._kernels import Cursor
from jreplay._stores.base import Store
from jreplay._stores.tape import Tape
from jreplay._views.base import check_discount, check_window
from jreplay._views.transitions import NStepView, read_transition

_SHORT_HORIZON = 32


class Hindsight(NStepView):
    """Stores `Step`s and reads transitions, each with a later observation of its episode.

    This is the "future" strategy of Andrychowicz et al. (2017). `future_obs` is drawn from the next
    `horizon` observations stored so far, from the one after `obs` to the episode's last.
    Relabelling is an ordinary function of the `HindsightTransition` that you get.

    Args:
        horizon: The most steps from `obs` to `future_obs`.
        gamma: The discount, from 0 to 1. May be traced.
        future_discount: By default all those observations are equally likely. With this number
            from 0 to 1, the one k steps ahead has a chance in proportion to `future_discount**k`,
            as in contrastive RL. May be traced.
        check_joins: As in `Transitions`.
        n: As in `Transitions`. It does not bear on `future_obs`, which may lie inside the window.
        stack: As in `Transitions`, for `future_obs` too.
        pad: As in `Transitions`.
        beyond: Where the chances go that would fall beyond the last of those observations.
            `"renormalize"` shares them out in proportion. `"last"` gives them all to that one, as
            OGBench does. Without a `future_discount`, they are those of the rest of the horizon.

    Examples:
        >>> buffer = jreplay.add(jreplay.init(step, 100, view=jreplay.Hindsight(10)), step)
        >>> data = jreplay.sample(buffer, key, 1).data
        >>> reached = jnp.all(data.next_obs == data.future_obs, axis=-1)
        >>> print(jnp.where(reached, 0.0, -1.0))
        [0.]
    """

    horizon: int = dataclasses.field(kw_only=False, metadata={"static": True})
    gamma: ArrayLike = 0.99
    future_discount: ArrayLike | None = optional(default=None)
    check_joins: bool = static(default=True)
    n: int = static(default=1)
    stack: int | None = static(default=None)
    pad: str = static(default="zero")
    beyond: str = static(default="renormalize")

    _reads_at_random: ClassVar[bool] = True

    def _checked(self) -> Self:
        decay = self.future_discount
        view = super()._checked()
        return view.replace(
            horizon=check_window("horizon", self.horizon),
            beyond=checks.one_of("beyond", self.beyond, "renormalize", "last"),
            future_discount=None if decay is None else check_discount("future_discount", decay),
        )

    def _least_slots(self) -> int:
        return max(super()._least_slots(), self.horizon + 1)

    def _read(
        self, store: Store, position: jax.Array, key: jax.Array, n: Any = None, gamma: Any = None
    ) -> HindsightTransition:
        assert isinstance(store, Tape)
        cursor = store.cursor(position)
        steps = self._future_steps(key, self._choices(store, position, cursor))
        view = self if gamma is None else self.replace(gamma=gamma)
        return HindsightTransition(
            **vars(read_transition(store, cursor, view, n)),
            future_obs=store.observe(cursor.moved(steps), self.stack, self.pad),
            future_steps=jnp.where(cursor.valid, steps, 0),
        )

    def _choices(self, tape: Tape, position: jax.Array, cursor: Cursor) -> jax.Array:
        """How many later observations of the episode are stored, up to the horizon."""
        if self.horizon <= _SHORT_HORIZON:
            return tape.steps_from(cursor, self.horizon)
        # Every step has an entry, and those can be searched by halves.
        later = jnp.where(
            cursor.valid, jnp.minimum(tape.ring.age_of(position), self.horizon - 1), 0
        )
        return 1 + tape.neighbours(position, later, self.horizon - 1)

    def _future_steps(self, key: jax.Array, choices: jax.Array) -> jax.Array:
        if self.future_discount is None:
            words = random_bits.words(key, 2, len(choices))
            offset = random_bits.below(words, self.horizon if self.beyond == "last" else choices)
            return jnp.minimum(1 + offset, choices)
        rate = random_bits.decay_rate(-jnp.log(self.future_discount))
        if self.beyond == "renormalize":
            return 1 + random_bits.geometric(key, rate, choices, self.horizon)
        # The offsets that stay within the choices have the renormalized law.
        within_key, beyond_key = jax.random.split(key)
        within = 1 + random_bits.geometric(within_key, rate, choices, self.horizon)
        fraction = random_bits.fraction(random_bits.words(beyond_key, len(choices)))
        return jnp.where(fraction < jnp.exp(-rate * choices.astype(jnp.float32)), choices, within)
