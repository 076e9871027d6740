"""The buffer of independent items, with priorities."""

from typing import Any

from jreplay.flashbax._plan import plan_items
from jreplay.flashbax._state import Experience
from jreplay.flashbax.buffers.prioritised_trajectory_buffer import (
    PrioritisedTrajectoryBuffer,
    PrioritisedTrajectoryBufferSample,
    PrioritisedTrajectoryBufferState,
    _prioritised,
)

__all__ = [
    "Experience",
    "PrioritisedTrajectoryBuffer",
    "PrioritisedTrajectoryBufferSample",
    "PrioritisedTrajectoryBufferState",
    "create_prioritised_item_buffer",
    "make_prioritised_item_buffer",
]


def make_prioritised_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Like `make_item_buffer`, with draws in proportion to `priority ** priority_exponent`.

    `device` has no effect: the buffer is laid out for JAX's default device.

    Examples:
        >>> buffer = fbx.make_prioritised_item_buffer(9, 1, 2, True, priority_exponent=1.0)
        >>> state = buffer.add(buffer.init(0), jnp.array([7, 8]))
        >>> drawn = buffer.sample(state, key)
        >>> state = buffer.set_priorities(state, drawn.indices, drawn.experience - 7.0)
        >>> print(buffer.sample(state, key).experience)
        [8 8]
    """
    plan = plan_items(max_length, min_length, sample_batch_size, add_sequences, add_batches)
    return _prioritised(plan, priority_exponent)


create_prioritised_item_buffer = make_prioritised_item_buffer
