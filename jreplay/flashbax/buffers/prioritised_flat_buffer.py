"""The names that scripts import from `flashbax.buffers.prioritised_flat_buffer`."""

from jreplay._dropin.makers import make_prioritised_flat_buffer
from jreplay._dropin.records import (
    ExperiencePair,
    Indices,
    PrioritisedTrajectoryBuffer,
    PrioritisedTransitionSample,
    Probabilities,
    TransitionSample,
)
from jreplay._dropin.state import PrioritisedTrajectoryBufferState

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
