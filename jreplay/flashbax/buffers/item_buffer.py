"""The buffer of independent items."""

from typing import Any

from jreplay.flashbax._plan import plan_items
from jreplay.flashbax._state import Experience
from jreplay.flashbax.buffers.trajectory_buffer import (
    TrajectoryBuffer,
    TrajectoryBufferSample,
    TrajectoryBufferState,
    _uniform,
)

__all__ = [
    "Experience",
    "TrajectoryBuffer",
    "TrajectoryBufferSample",
    "TrajectoryBufferState",
    "create_item_buffer",
    "make_item_buffer",
]


def make_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns the functions of a buffer of independent items. Its `Buffer` has the `Items` view.

    Args:
        max_length: The items that it holds.
        min_length: The items that `can_sample` waits for.
        sample_batch_size: The rows of a sample.
        add_sequences: The leaves given to `add` have an axis of time.
        add_batches: They have an axis of batch, of any length, before that of time.

    Examples:
        >>> buffer = fbx.make_item_buffer(max_length=100, min_length=2, sample_batch_size=3)
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": 7})
        >>> print(buffer.can_sample(state), buffer.sample(state, key).experience["x"])
        False [7 7 7]
    """
    plan = plan_items(max_length, min_length, sample_batch_size, add_sequences, add_batches)
    return _uniform(plan)


create_item_buffer = make_item_buffer
