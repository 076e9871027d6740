"""The names that scripts import from `flashbax.buffers.prioritised_trajectory_buffer`."""

from jreplay._dropin.buffer_functions import can_sample
from jreplay._dropin.makers import make_prioritised_trajectory_buffer
from jreplay._dropin.records import (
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
from jreplay._dropin.state import (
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
