"""The samples and the sets of functions. As in flashbax, they are chex dataclasses."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

import jax

from jreplay.flashbax._state import Experience, TrajectoryBufferState, TrajectoryQueueState

if TYPE_CHECKING:  # Type checkers do not see the constructor that chex makes.
    from dataclasses import dataclass
else:
    from chex import dataclass

Indices: TypeAlias = jax.Array
Priorities: TypeAlias = jax.Array
Probabilities: TypeAlias = jax.Array


@dataclass(frozen=True)
class TrajectoryBufferSample(Generic[Experience]):
    """Leaves `[B, time, ...]`, or `[B, ...]` from an item buffer."""

    experience: Experience


@dataclass(frozen=True)
class PrioritisedTrajectoryBufferSample(TrajectoryBufferSample[Experience]):
    """The same, with each row's index for `set_priorities`, and its chance of being drawn."""

    indices: Indices
    probabilities: Probabilities


class ExperiencePair(NamedTuple, Generic[Experience]):
    """Steps `[B, ...]`, and the steps that were added after them."""

    first: Experience
    second: Experience


@dataclass(frozen=True)
class TransitionSample(Generic[Experience]):
    """What a flat buffer gives."""

    experience: ExperiencePair[Experience]


@dataclass(frozen=True)
class PrioritisedTransitionSample(TransitionSample[Experience]):
    """The same, with each row's index for `set_priorities`, and its chance of being drawn."""

    indices: Indices
    probabilities: Probabilities


@dataclass(frozen=True)
class TrajectoryQueueSample(Generic[Experience]):
    """The oldest steps of every stream, `[add_batch_size, time, ...]`."""

    experience: Experience


BufferState = TypeVar("BufferState", bound=TrajectoryBufferState[Any])
BufferSample = TypeVar("BufferSample")


@dataclass(frozen=True)
class TrajectoryBuffer(Generic[Experience, BufferState, BufferSample]):
    """The pure functions of one buffer. `replace` swaps some, for jitted ones for example."""

    init: Callable[..., BufferState]
    add: Callable[[BufferState, Experience], BufferState]
    sample: Callable[[BufferState, jax.Array], BufferSample]
    can_sample: Callable[[BufferState], jax.Array]


@dataclass(frozen=True)
class PrioritisedTrajectoryBuffer(TrajectoryBuffer[Experience, BufferState, BufferSample]):
    """The pure functions of one prioritised buffer."""

    set_priorities: Callable[[BufferState, Indices, Priorities], BufferState]


@dataclass(frozen=True)
class TrajectoryQueue(Generic[Experience]):
    """The pure functions of one queue."""

    init: Callable[..., TrajectoryQueueState[Experience]]
    add: Callable[[TrajectoryQueueState[Experience], Experience], TrajectoryQueueState[Experience]]
    sample: Callable[
        [TrajectoryQueueState[Experience]],
        tuple[TrajectoryQueueState[Experience], TrajectoryQueueSample[Experience]],
    ]
    can_sample: Callable[[TrajectoryQueueState[Experience]], jax.Array]
    can_add: Callable[[TrajectoryQueueState[Experience]], jax.Array]


@dataclass(frozen=True)
class Mixer:
    """Pure functions that take the states of several buffers."""

    sample: Callable[..., Any]
    can_sample: Callable[..., jax.Array]
