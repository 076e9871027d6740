"""The names that scripts import from `flashbax.buffers.prioritised_flat_buffer`."""

from jreplay.flashbax._makers import make_prioritised_flat_buffer
from jreplay.flashbax._records import (
    ExperiencePair,
    Indices,
    PrioritisedTrajectoryBuffer,
    PrioritisedTransitionSample,
    Probabilities,
    TransitionSample,
)
from jreplay.flashbax._state import PrioritisedTrajectoryBufferState

__all__ = [
    "ExperiencePair",
    "Indices",
    "PrioritisedTrajectoryBuffer",
    "PrioritisedTrajectoryBufferState",
    "PrioritisedTransitionSample",
    "Probabilities",
    "TransitionSample",
    "make_prioritised_flat_buffer",
]
