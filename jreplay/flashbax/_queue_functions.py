"""The functions of `flashbax.buffers.trajectory_queue`, which take the sizes at each call."""

from typing import Any

import jax

from jreplay._base.pytree import PyTree
from jreplay.flashbax import _time_axis as time_axis
from jreplay.flashbax._makers import make_trajectory_queue
from jreplay.flashbax._records import TrajectoryQueue, TrajectoryQueueSample
from jreplay.flashbax._state import TrajectoryQueueState, check_state


def _queue_of(state: Any, steps_in: int = 1, steps_out: int = 1) -> TrajectoryQueue[Any]:
    streams, rows = time_axis.extent(check_state(state, TrajectoryQueueState))
    return make_trajectory_queue(rows, streams, steps_in, steps_out)


def init(
    experience: PyTree, add_batch_size: int, max_length_time_axis: int
) -> TrajectoryQueueState[Any]:
    """Returns an empty queue's state."""
    return make_trajectory_queue(max_length_time_axis, add_batch_size, 1, 1).init(experience)


def add(state: Any, batch: PyTree) -> TrajectoryQueueState[Any]:
    """Appends leaves `[add_batch_size, time, ...]`."""
    return _queue_of(state).add(state, batch)


def sample(
    state: Any, sequence_length: int
) -> tuple[TrajectoryQueueState[Any], TrajectoryQueueSample[Any]]:
    """Takes out the oldest steps of every stream."""
    return _queue_of(state, steps_out=sequence_length).sample(state)


def can_add(state: Any, add_sequence_length: int, max_length_time_axis: int) -> jax.Array:
    """Whether so many steps fit. The state knows its `max_length_time_axis`."""
    return _queue_of(state, steps_in=add_sequence_length).can_add(state)


def can_sample(state: Any, sample_sequence_length: int, max_length_time_axis: int) -> jax.Array:
    """Whether so many steps wait. The state knows its `max_length_time_axis`."""
    return _queue_of(state, steps_out=sample_sequence_length).can_sample(state)
