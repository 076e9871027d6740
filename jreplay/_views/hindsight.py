"""The view for hindsight experience replay."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreplay._base import checks, random_bits
from jreplay._base.records import HindsightTransition
from jreplay._stores.base import Store
from jreplay._stores.tape import Extent, Tape
from jreplay._views.base import EpisodeView
from jreplay._views.transitions import read_transition


class Hindsight(EpisodeView):
    """Stores `Step`s and reads one-step transitions, each with a later observation of its episode.

    This is the "future" strategy of Andrychowicz et al. (2017). `future_obs` is drawn uniformly
    from the next `horizon` observations stored so far, from `next_obs` to the episode's final one.
    Relabelling is an ordinary function of the `HindsightTransition` that you get.

    Args:
        horizon: The most steps from `obs` to `future_obs`.
        gamma: The discount, from 0 to 1. May be traced.

    Examples:
        >>> buffer = jreplay.add(jreplay.init(step, 100, view=jreplay.Hindsight(10)), step)
        >>> data = jreplay.sample(buffer, key, 1).data
        >>> reached = jnp.all(data.next_obs == data.future_obs, axis=-1)
        >>> print(jnp.where(reached, 0.0, -1.0))
        [0.]
    """

    horizon: int = dataclasses.field(kw_only=False, metadata={"static": True})
    gamma: ArrayLike = 0.99

    def _checked(self) -> Self:
        return self.replace(
            horizon=checks.whole_number("horizon", self.horizon),
            gamma=checks.real_number("gamma", self.gamma, most=1, dtype=float),
        )

    def _extent(self) -> Extent:
        return Extent(ahead=1)

    def _least_slots(self) -> int:
        return self.horizon + 1

    def _read(self, store: Store, position: jax.Array, key: jax.Array) -> HindsightTransition:
        assert isinstance(store, Tape)
        cursor = store.cursor(position)
        choices = store.steps_from(cursor, self.horizon)
        steps = 1 + random_bits.below(random_bits.words(key, 2, len(position)), choices)
        return HindsightTransition(
            **vars(read_transition(store, cursor, 1, self.gamma, None)),
            future_obs=store.observe(cursor.moved(steps), None),
            future_steps=jnp.where(cursor.valid, steps, 0),
        )
