"""The names that scripts import from `flashbax.buffers.flat_buffer`."""

from jreplay.flashbax._makers import make_flat_buffer
from jreplay.flashbax._records import ExperiencePair, TrajectoryBuffer, TransitionSample
from jreplay.flashbax._state import Experience, TrajectoryBufferState

create_flat_buffer = make_flat_buffer

__all__ = [
    "Experience",
    "ExperiencePair",
    "TrajectoryBuffer",
    "TrajectoryBufferState",
    "TransitionSample",
    "create_flat_buffer",
    "make_flat_buffer",
]
