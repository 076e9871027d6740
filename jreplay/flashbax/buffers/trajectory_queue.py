"""The queue, which gives each step once, oldest first."""

from collections.abc import Callable
from typing import Any, Generic

import jax

import jreplay
from jreplay._base import checks
from jreplay._base.pytree import PyTree
from jreplay._core.rows import marks
from jreplay.flashbax._adding import AddedAxes
from jreplay.flashbax._plan import at_most, rows_per_stream
from jreplay.flashbax._record import bound, record
from jreplay.flashbax._state import Experience, State, shared_index
from jreplay.flashbax._time_axis import append, check_holds, extent, steps_held

__all__ = [
    "Experience",
    "TrajectoryQueue",
    "TrajectoryQueueSample",
    "TrajectoryQueueState",
    "add",
    "can_add",
    "can_sample",
    "init",
    "make_trajectory_queue",
    "sample",
]


class TrajectoryQueueState(State[Experience]):
    """What `init` returns for a queue. It has two indices along time, and no `current_index`."""

    @property
    def write_index(self) -> jax.Array:
        return shared_index(marks(self.buffer).next_row)

    @property
    def read_index(self) -> jax.Array:
        return shared_index(marks(self.buffer).oldest_entry_row)


@record
class TrajectoryQueueSample(Generic[Experience]):
    """The oldest steps of every stream, `[add_batch_size, time, ...]`."""

    experience: Experience


@record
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


def make_trajectory_queue(
    max_length_time_axis: int,
    add_batch_size: int,
    add_sequence_length: int,
    sample_sequence_length: int,
    max_size: int | None = None,
) -> TrajectoryQueue[Any]:
    """Returns the functions of a queue. Its `Buffer` has `when_full=Reject()`.

    Args:
        max_length_time_axis: The steps that it holds in each stream.
        add_batch_size: The streams. `add` takes leaves `[add_batch_size, time, ...]`.
        add_sequence_length: The steps that `can_add` looks for room for.
        sample_sequence_length: The steps that `sample` takes from each stream.
        max_size: The steps in all streams together. It overrides `max_length_time_axis`.

    Examples:
        >>> queue = fbx.make_trajectory_queue(4, 1, add_sequence_length=3, sample_sequence_length=2)
        >>> state = queue.add(queue.init(0), jnp.array([[7, 8, 9]]))
        >>> rest, drawn = queue.sample(state)
        >>> print(drawn.experience, queue.can_add(state), queue.can_add(rest))
        [[7 8]] False True
    """
    streams = checks.whole_number("add_batch_size", add_batch_size)
    name, rows = rows_per_stream(streams, max_size, max_length_time_axis)
    steps_in = at_most("add_sequence_length", add_sequence_length, name, rows)
    steps_out = at_most("sample_sequence_length", sample_sequence_length, name, rows)
    return TrajectoryQueue(
        init=bound(TrajectoryQueueState._empty, (streams,), rows, {"when_full": jreplay.Reject()}),
        add=add,
        sample=bound(sample, sequence_length=steps_out),
        can_sample=bound(can_sample, sample_sequence_length=steps_out, max_length_time_axis=rows),
        can_add=bound(can_add, add_sequence_length=steps_in, max_length_time_axis=rows),
    )


def init(
    experience: PyTree, add_batch_size: int, max_length_time_axis: int
) -> TrajectoryQueueState[Any]:
    """Returns an empty queue's state."""
    return make_trajectory_queue(max_length_time_axis, add_batch_size, 1, 1).init(experience)


def add(state: Any, batch: PyTree) -> TrajectoryQueueState[Any]:
    """Appends leaves `[add_batch_size, time, ...]`."""
    return append(TrajectoryQueueState._checked(state), batch, AddedAxes())


def sample(
    state: Any, sequence_length: int
) -> tuple[TrajectoryQueueState[Any], TrajectoryQueueSample[Any]]:
    """Takes out the oldest steps of every stream."""
    steps = checks.whole_number("sequence_length", sequence_length)
    check_holds(TrajectoryQueueState._checked(state), steps)
    buffer, batch = jreplay.pop(state.buffer, steps)
    streams, _ = extent(state)
    experience = jax.tree.map(lambda x: x.reshape(streams, steps, *x.shape[1:]), batch.data)
    return state.replace(buffer=buffer), TrajectoryQueueSample(experience=experience)


def can_add(state: Any, add_sequence_length: int, max_length_time_axis: int) -> jax.Array:
    """Whether so many steps fit. The state knows its `max_length_time_axis`."""
    steps = checks.whole_number("add_sequence_length", add_sequence_length)
    _, rows = extent(TrajectoryQueueState._checked(state))
    return steps_held(state).max(axis=-1) + steps <= rows


def can_sample(state: Any, sample_sequence_length: int, max_length_time_axis: int) -> jax.Array:
    """Whether so many steps wait. The state knows its `max_length_time_axis`."""
    steps = checks.whole_number("sample_sequence_length", sample_sequence_length)
    return steps_held(TrajectoryQueueState._checked(state)).min(axis=-1) >= steps
