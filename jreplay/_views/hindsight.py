"""The view for hindsight experience replay."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreplay._base import random_bits
from jreplay._base.pytree import optional, static
from jreplay._base.records import HindsightTransition
from jreplay._stores.base import Store
from jreplay._stores.tape import Extent, Tape
from jreplay._views.base import EpisodeView, check_discount, check_window
from jreplay._views.transitions import Transitions, read_transition


class Hindsight(EpisodeView):
    """Stores `Step`s and reads one-step transitions, each with a later observation of its episode.

    This is the "future" strategy of Andrychowicz et al. (2017). `future_obs` is drawn
    from the next `horizon` observations stored so far, from `next_obs` to the episode's final one.
    Relabelling is an ordinary function of the `HindsightTransition` that you get.

    Args:
        horizon: The most steps from `obs` to `future_obs`.
        gamma: The discount, from 0 to 1. May be traced.
        future_discount: By default all those observations are equally likely. With this number
            from 0 to 1, the one k steps ahead has a chance in proportion to `future_discount**k`,
            as in contrastive RL. May be traced.
        check_joins: As in `Transitions`.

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

    _reads_at_random: ClassVar[bool] = True

    def _checked(self) -> Self:
        decay = self.future_discount
        view = super()._checked()
        return view.replace(
            horizon=check_window("horizon", self.horizon),
            gamma=check_discount("gamma", self.gamma),
            future_discount=None if decay is None else check_discount("future_discount", decay),
        )

    def _check_overrides(self, n: Any, gamma: Any) -> dict[str, Any]:
        super()._check_overrides(n, None)
        return {} if gamma is None else {"gamma": check_discount("gamma", gamma)}

    def _extent(self) -> Extent:
        return Extent(ahead=1)

    def _least_slots(self) -> int:
        return self.horizon + 1

    def _read(
        self, store: Store, position: jax.Array, key: jax.Array, gamma: Any = None
    ) -> HindsightTransition:
        assert isinstance(store, Tape)
        cursor = store.cursor(position)
        choices = store.steps_from(cursor, self.horizon)
        if self.future_discount is None:
            steps = 1 + random_bits.below(random_bits.words(key, 2, len(position)), choices)
        else:
            rate = random_bits.decay_rate(-jnp.log(self.future_discount))
            steps = 1 + random_bits.geometric(key, rate, choices, self.horizon)
        one_step = Transitions(gamma=self.gamma if gamma is None else gamma)
        return HindsightTransition(
            **vars(read_transition(store, cursor, one_step)),
            future_obs=store.observe(cursor.moved(steps)),
            future_steps=jnp.where(cursor.valid, steps, 0),
        )
