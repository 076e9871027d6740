"""The names that scripts import from `flashbax.buffers.prioritised_trajectory_buffer`."""

from jreplay.flashbax._buffer_functions import can_sample
from jreplay.flashbax._makers import make_prioritised_trajectory_buffer
from jreplay.flashbax._records import (
    BufferSample,
    BufferState,
    Indices,
    Priorities,
    PrioritisedTrajectoryBuffer,
    PrioritisedTrajectoryBufferSample,
    Probabilities,
    TrajectoryBuffer,
    TrajectoryBufferSample,
)
from jreplay.flashbax._state import (
    Experience,
    PrioritisedTrajectoryBufferState,
    TrajectoryBufferState,
)

__all__ = [
    "BufferSample",
    "BufferState",
    "Experience",
    "Indices",
    "Priorities",
    "PrioritisedTrajectoryBuffer",
    "PrioritisedTrajectoryBufferSample",
    "PrioritisedTrajectoryBufferState",
    "Probabilities",
    "TrajectoryBuffer",
    "TrajectoryBufferSample",
    "TrajectoryBufferState",
    "can_sample",
    "make_prioritised_trajectory_buffer",
]
