"""The functions that a `make_*` returns, as methods of what it was asked for."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.pytree import PyTree
from jreplay._base.schema import Shape, as_array, check_priority
from jreplay._core import verbs
from jreplay._core.buffer import init, static_view
from jreplay._core.rows import marks
from jreplay._samplers.prioritized import Prioritized
from jreplay._stores.eviction import Reject
from jreplay._views.base import View
from jreplay._views.windows import Windows
from jreplay.flashbax import _records as records
from jreplay.flashbax import _time_axis as time_axis
from jreplay.flashbax._adding import AddedAxes
from jreplay.flashbax._indices import ids_of, indices_of
from jreplay.flashbax._state import (
    HOW_TO_FILL,
    PrioritisedTrajectoryBufferState,
    State,
    TrajectoryBufferState,
    TrajectoryQueueState,
    check_buffer_state,
    check_state,
    rows_in_use,
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Verbs:
    """What buffers and queues share."""

    state_type: ClassVar[type[State[Any]]]

    streams: Shape
    rows: int
    """With `streams`, the size of a new state. The functions also take states of other sizes."""
    view: View
    added: AddedAxes

    def _options(self) -> dict[str, Any]:
        return {}

    def init(self, experience: PyTree, *, layout: str | None = None) -> Any:
        capacity, options = math.prod(self.streams) * self.rows, self._options()
        buffer = init(
            experience, capacity, streams=self.streams, view=self.view, layout=layout, **options
        )
        return self.state_type(buffer=buffer)

    def add(self, state: Any, batch: PyTree) -> Any:
        return time_axis.add(self._checked(state), batch, self.added)

    def _checked(self, state: Any) -> Any:
        """Accepts a state that these functions can work on, or a stack of them."""
        return check_state(state, self.state_type)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class BufferVerbs(_Verbs):
    """The functions of an item, flat or trajectory buffer."""

    state_type: ClassVar[type[State[Any]]] = TrajectoryBufferState

    batch_size: int
    least_rows: int
    gives_pairs: bool = False

    def functions(self) -> records.TrajectoryBuffer[Any, Any, Any]:
        return records.TrajectoryBuffer(
            init=self.init, add=self.add, sample=self.sample, can_sample=self.can_sample
        )

    def _checked(self, state: Any) -> Any:
        return check_buffer_state(state)

    def _is_own(self, state: Any) -> bool:
        """Whether the state's `Buffer` draws what these functions are asked for."""
        return type(state) is self.state_type and static_view(state.buffer) == self.view

    def _window(self) -> tuple[int, int]:
        """Returns the length and the period."""
        return (self.view.length, self.view.stride) if isinstance(self.view, Windows) else (1, 1)

    def can_sample(self, state: Any) -> jax.Array:
        (length, period), rows = self._window(), time_axis.extent(check_buffer_state(state))[1]
        enough = time_axis.steps_held(state).min(axis=-1) >= max(min(self.least_rows, rows), length)
        if self._is_own(state) and rows < length + period - 1:
            # So short a ring can be full and yet hold no whole window.
            return enough & marks(state.buffer).drawable.any(axis=-1)
        return enough

    def sample(self, state: Any, rng_key: jax.Array) -> Any:
        if self._is_own(self._checked(state)):
            data = self._draw(state, rng_key).data
        else:
            data = time_axis.draw(state, rng_key, self.batch_size, *self._window())
            if not isinstance(self.view, Windows):
                data = jax.tree.map(lambda x: x[:, 0], data)
        if self.gives_pairs:
            return records.TransitionSample(experience=_pair(data))
        return records.TrajectoryBufferSample(experience=data)

    def _draw(self, state: Any, rng_key: jax.Array) -> Any:
        return verbs.sample(state.buffer, checks.random_key("rng_key", rng_key), self.batch_size)


def _pair(windows: PyTree) -> records.ExperiencePair[Any]:
    return records.ExperiencePair(*(jax.tree.map(lambda x, i=i: x[:, i], windows) for i in (0, 1)))


@jax.jit
def _for_alpha(priority: jax.Array, exponent: jax.Array, alpha: jax.Array) -> jax.Array:
    """Returns what a sampler with this `alpha` weighs as `priority ** exponent`.

    In flashbax the exponent belongs to `set_priorities`, so a script may change it during a run.
    """
    size = jnp.abs(priority.astype(jnp.float32))
    converted = jnp.minimum(size ** (exponent / alpha), jnp.finfo(jnp.float32).max)
    stays = (exponent == alpha) | (alpha == 0) | (size == 0) | ~jnp.isfinite(size)
    return jnp.where(stays, size, converted)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PrioritisedVerbs(BufferVerbs):
    """The functions of a prioritised buffer."""

    state_type: ClassVar[type[State[Any]]] = PrioritisedTrajectoryBufferState

    exponent: ArrayLike

    def functions(self) -> records.PrioritisedTrajectoryBuffer[Any, Any, Any]:
        return records.PrioritisedTrajectoryBuffer(
            **vars(super().functions()), set_priorities=self.set_priorities
        )

    def _options(self) -> dict[str, Any]:
        return {"sampler": Prioritized(alpha=self.exponent, eps=0.0)}

    def _checked(self, state: Any) -> Any:
        if (view := static_view(check_state(state, self.state_type).buffer)) != self.view:
            raise ValueError(
                f"state has priorities for {view}, but this buffer draws {self.view}. A state "
                f"keeps the sequence length and period of the buffer that made it. {HOW_TO_FILL}"
            )
        return state

    def sample(self, state: Any, rng_key: jax.Array) -> Any:
        batch = self._draw(self._checked(state), rng_key)
        facts = {"indices": indices_of(state.buffer, batch.id), "probabilities": batch.probability}
        if self.gives_pairs:
            return records.PrioritisedTransitionSample(experience=_pair(batch.data), **facts)
        return records.PrioritisedTrajectoryBufferSample(experience=batch.data, **facts)

    def set_priorities(self, state: Any, indices: ArrayLike, priorities: ArrayLike) -> Any:
        buffer = self._checked(state).buffer
        named, priority = as_array("indices", indices), as_array("priorities", priorities)
        if isinstance(sampler := buffer.sampler, Prioritized):
            priority = _for_alpha(check_priority(priority), self.exponent, sampler.alpha)
        if named.dtype == jnp.uint32 and named.shape == (*priority.shape, 2):
            return state.replace(buffer=verbs.update(buffer, named, priority))
        if not jnp.issubdtype(named.dtype, jnp.integer):
            raise TypeError(
                f"indices must be integers, as sample gives them, got {named.dtype}. The order is "
                "set_priorities(state, indices, priorities)."
            )
        if priority.shape != named.shape:
            raise ValueError(
                f"priorities must have shape {named.shape}, one number for each index, got "
                f"{priority.shape}. Reduce the errors to one per row."
            )
        id = ids_of(buffer, named.reshape(-1).astype(jnp.int32))
        return state.replace(buffer=verbs.update(buffer, id, priority.reshape(-1)))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class QueueVerbs(_Verbs):
    """The functions of a queue."""

    state_type: ClassVar[type[State[Any]]] = TrajectoryQueueState

    steps_in: int
    steps_out: int

    def functions(self) -> records.TrajectoryQueue[Any]:
        return records.TrajectoryQueue(
            init=self.init,
            add=self.add,
            sample=self.sample,
            can_sample=self.can_sample,
            can_add=self.can_add,
        )

    def _options(self) -> dict[str, Any]:
        return {"when_full": Reject()}

    def can_add(self, state: Any) -> jax.Array:
        rows = time_axis.extent(self._checked(state))[1]
        return rows_in_use(state).max(axis=-1) + self.steps_in <= rows

    def can_sample(self, state: Any) -> jax.Array:
        return rows_in_use(self._checked(state)).min(axis=-1) >= self.steps_out

    def sample(self, state: Any) -> tuple[Any, records.TrajectoryQueueSample[Any]]:
        buffer, batch = verbs.pop(self._checked(state).buffer, self.steps_out)
        lead = (time_axis.extent(state)[0], self.steps_out)
        experience = jax.tree.map(lambda x: x.reshape(lead + x.shape[1:]), batch.data)
        return state.replace(buffer=buffer), records.TrajectoryQueueSample(experience=experience)
