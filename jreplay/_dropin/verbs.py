"""The functions that a `make_*` returns, as methods of what it was asked for."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.pytree import PyTree
from jreplay._base.schema import Shape, as_array
from jreplay._core import verbs
from jreplay._core.buffer import Buffer, check_buffer, config_of, init, static_view
from jreplay._core.rows import marks, renew_waiting
from jreplay._dropin import records
from jreplay._dropin.adding import AddedAxes
from jreplay._dropin.indices import ids_of, indices_of
from jreplay._dropin.state import (
    HOW_TO_FILL,
    PrioritisedTrajectoryBufferState,
    State,
    TrajectoryBufferState,
    TrajectoryQueueState,
    rows_in_use,
)
from jreplay._samplers.prioritized import Prioritized
from jreplay._stores.eviction import Reject
from jreplay._views.base import View
from jreplay._views.windows import Windows


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Verbs:
    """What buffers and queues share."""

    state_type: ClassVar[type[State[Any]]]

    streams: Shape
    rows: int
    """In each stream of a new state. The functions also take states of other lengths."""
    view: View
    added: AddedAxes

    def _options(self) -> dict[str, Any]:
        return {}

    def init(self, experience: PyTree, *, layout: str | None = None) -> Any:
        capacity, options = (
            math.prod(self.streams) * self.rows,
            self._options(),
        )
        buffer = init(
            experience, capacity, streams=self.streams, view=self.view, layout=layout, **options
        )
        return self.state_type(buffer=buffer)

    def add(self, state: Any, batch: PyTree) -> Any:
        buffer = self._checked(state).buffer
        items, steps = self.added.for_extend(check_buffer(buffer), batch)
        return state.replace(buffer=verbs.extend(self._before_adding(buffer, steps), items))

    def _before_adding(self, buffer: Buffer, steps: int) -> Buffer:
        return buffer

    def _checked(self, state: Any) -> State[Any]:
        """Accepts a state that these functions can work on, or a stack of them."""
        if not isinstance(state, self.state_type):
            kind = type(state)
            raise TypeError(
                f"state must be a {self.state_type.__name__} from jreplay.flashbax, as init "
                f"returns it, got a {kind.__module__}.{kind.__name__}. {HOW_TO_FILL}"
            )
        config, view = config_of(state.buffer), static_view(state.buffer)
        if config.mesh is not None:
            raise ValueError(
                "state.buffer is sharded. Use jreplay's own functions on it, or keep one state on "
                "each device with pmap."
            )
        if (view, config.streams) != (self.view, self.streams):
            raise ValueError(
                f"state holds {view} with streams={config.streams}, but this buffer needs "
                f"{self.view} with streams={self.streams}. A state keeps the kind, sequence "
                f"length, period and add_batch_size of the buffer that made it. {HOW_TO_FILL}"
            )
        return state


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

    def can_sample(self, state: Any) -> jax.Array:
        rows, view = config_of(self._checked(state).buffer).slots, self.view
        enough = rows_in_use(state) >= min(self.least_rows, rows)
        if isinstance(view, Windows) and rows < view.length + view.stride - 1:
            # So short a ring can be full and yet hold no whole window.
            return enough & (marks(state.buffer).drawable[..., 0] > 0)
        return enough

    def sample(self, state: Any, rng_key: jax.Array) -> Any:
        data = self._draw(state, rng_key).data
        if self.gives_pairs:
            return records.TransitionSample(experience=_pair(data))
        return records.TrajectoryBufferSample(experience=data)

    def _draw(self, state: Any, rng_key: jax.Array) -> Any:
        key = checks.random_key("rng_key", rng_key)
        return verbs.sample(self._checked(state).buffer, key, self.batch_size)


def _pair(windows: PyTree) -> records.ExperiencePair[Any]:
    return records.ExperiencePair(*(jax.tree.map(lambda x, i=i: x[:, i], windows) for i in (0, 1)))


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

    def _before_adding(self, buffer: Buffer, steps: int) -> Buffer:
        # flashbax sets a window's priority when its last step comes, and `Windows` at its first.
        return renew_waiting(buffer, steps) if steps else buffer

    def sample(self, state: Any, rng_key: jax.Array) -> Any:
        batch = self._draw(state, rng_key)
        facts = {"indices": indices_of(state.buffer, batch.id), "probabilities": batch.probability}
        if self.gives_pairs:
            return records.PrioritisedTransitionSample(experience=_pair(batch.data), **facts)
        return records.PrioritisedTrajectoryBufferSample(experience=batch.data, **facts)

    def set_priorities(self, state: Any, indices: ArrayLike, priorities: ArrayLike) -> Any:
        buffer = self._checked(state).buffer
        named, priority = as_array("indices", indices), as_array("priorities", priorities)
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
        rows = config_of(self._checked(state).buffer).slots
        return rows_in_use(state) + self.steps_in <= rows

    def can_sample(self, state: Any) -> jax.Array:
        return rows_in_use(self._checked(state)) >= self.steps_out

    def sample(self, state: Any) -> tuple[Any, records.TrajectoryQueueSample[Any]]:
        buffer, batch = verbs.pop(self._checked(state).buffer, self.steps_out)
        lead = (*self.streams, self.steps_out)
        experience = jax.tree.map(lambda x: x.reshape(lead + x.shape[1:]), batch.data)
        return state.replace(buffer=buffer), records.TrajectoryQueueSample(experience=experience)
