"""The names that scripts import from `flashbax.buffers.prioritised_item_buffer`."""

from jreplay.flashbax._makers import make_prioritised_item_buffer
from jreplay.flashbax._records import PrioritisedTrajectoryBuffer, PrioritisedTrajectoryBufferSample
from jreplay.flashbax._state import Experience, PrioritisedTrajectoryBufferState

create_prioritised_item_buffer = make_prioritised_item_buffer

__all__ = [
    "Experience",
    "PrioritisedTrajectoryBuffer",
    "PrioritisedTrajectoryBufferSample",
    "PrioritisedTrajectoryBufferState",
    "create_prioritised_item_buffer",
    "make_prioritised_item_buffer",
]
