"""The view for action chunking."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreplay._base.pytree import static
from jreplay._base.records import Chunk
from jreplay._stores.base import Store
from jreplay._stores.tape import Extent, Tape
from jreplay._views.base import EpisodeView, check_discount, check_window
from jreplay._views.transitions import Transitions, read_transition


class Chunks(EpisodeView):
    """Stores `Step`s and reads `Chunk`s: `length` actions, with the observations before and after.

    This is for policies that predict several actions at once, and for their critics. It reads none
    of the observations in between. A step can be drawn once its chunk is complete, or its episode
    has ended.

    Args:
        length: The actions in a chunk.
        history: The observations that `obs` and `next_obs` each have.
        gamma: The discount, from 0 to 1. May be traced.
        check_joins: As in `Transitions`.

    Examples:
        >>> buffer = jreplay.init(step, 100, view=jreplay.Chunks(3, history=2))
        >>> buffer = jreplay.add(buffer, step.replace(action=7, terminated=True))
        >>> chunk = jreplay.sample(buffer, key, 1).data
        >>> print(chunk.obs.shape, chunk.action, chunk.mask)
        (1, 2, 4) [[7 7 7]] [[ True False False]]
    """

    length: int = dataclasses.field(kw_only=False, metadata={"static": True})
    history: int = static(default=1)
    gamma: ArrayLike = 0.99
    check_joins: bool = static(default=True)

    _has_look_alike: ClassVar[bool] = True

    def _checked(self) -> Self:
        view = super()._checked()
        return view.replace(
            length=check_window("length", self.length),
            history=check_window("history", self.history),
            gamma=check_discount("gamma", self.gamma),
        )

    def _check_overrides(self, n: Any, gamma: Any) -> dict[str, Any]:
        super()._check_overrides(n, None)
        return {} if gamma is None else {"gamma": check_discount("gamma", gamma)}

    def _extent(self) -> Extent:
        return Extent(ahead=self.length, frames=self.history)

    def _read(self, store: Store, position: jax.Array, key: jax.Array, gamma: Any = None) -> Chunk:
        assert isinstance(store, Tape)
        cursor, gamma = store.cursor(position), self.gamma if gamma is None else gamma
        window = Transitions(n=self.length, gamma=gamma, stack=self.history, pad="reset")
        transition = read_transition(store, cursor, window)
        rows, distance = cursor.span(0, self.length)
        past_the_end = jnp.maximum(distance + 1 - transition.steps[:, None], 0)
        action, _ = store.other.read(rows.moved(-past_the_end).indices())
        return Chunk(**vars(transition.replace(action=action)), mask=past_the_end == 0)
