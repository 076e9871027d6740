"""The functions of `flashbax.buffers.trajectory_buffer`, which take the sizes at each call."""

from typing import Any

import jax

from jreplay._base import checks
from jreplay._base.pytree import PyTree
from jreplay.flashbax import _time_axis as time_axis
from jreplay.flashbax._adding import AddedAxes
from jreplay.flashbax._makers import make_trajectory_buffer
from jreplay.flashbax._records import TrajectoryBufferSample
from jreplay.flashbax._state import TrajectoryBufferState, check_buffer_state


def init(
    experience: PyTree, add_batch_size: int, max_length_time_axis: int
) -> TrajectoryBufferState[Any]:
    """Returns an empty state, whose `Buffer` has the view `Windows(1)`."""
    buffer = make_trajectory_buffer(add_batch_size, 1, 1, 1, 1, None, max_length_time_axis)
    return buffer.init(experience)


def add(state: Any, batch: PyTree) -> Any:
    """Appends leaves `[add_batch_size, time, ...]`."""
    return time_axis.add(check_buffer_state(state), batch, AddedAxes())


def sample(
    state: Any, rng_key: jax.Array, batch_size: int, sequence_length: int, period: int
) -> TrajectoryBufferSample[Any]:
    """Draws leaves `[batch_size, sequence_length, ...]`, uniformly."""
    named = {"batch_size": batch_size, "sequence_length": sequence_length, "period": period}
    sizes = map(checks.whole_number, named, named.values())
    windows = time_axis.draw(check_buffer_state(state), rng_key, *sizes)
    return TrajectoryBufferSample(experience=windows)


def can_sample(state: Any, min_length_time_axis: int) -> jax.Array:
    """Whether each stream holds so many steps, or is full."""
    held = time_axis.steps_held(check_buffer_state(state)).min(axis=-1)
    return (held >= min_length_time_axis) | state.is_full
