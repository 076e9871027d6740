"""The names that scripts import from `flashbax.buffers.trajectory_buffer`."""

from jreplay._dropin.buffer_functions import add, can_sample, init, sample
from jreplay._dropin.makers import make_trajectory_buffer
from jreplay._dropin.records import (
    BufferSample,
    BufferState,
    TrajectoryBuffer,
    TrajectoryBufferSample,
)
from jreplay._dropin.state import Experience, TrajectoryBufferState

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
