"""The names that scripts import from `flashbax.buffers.trajectory_buffer`."""

from jreplay.flashbax._buffer_functions import add, can_sample, init, sample
from jreplay.flashbax._makers import make_trajectory_buffer
from jreplay.flashbax._records import (
    BufferSample,
    BufferState,
    TrajectoryBuffer,
    TrajectoryBufferSample,
)
from jreplay.flashbax._state import Experience, TrajectoryBufferState

__all__ = [
    "BufferSample",
    "BufferState",
    "Experience",
    "TrajectoryBuffer",
    "TrajectoryBufferSample",
    "TrajectoryBufferState",
    "add",
    "can_sample",
    "init",
    "make_trajectory_buffer",
    "sample",
]
