"""The names that scripts import from `flashbax.buffers.item_buffer`."""

from jreplay.flashbax._makers import make_item_buffer
from jreplay.flashbax._records import TrajectoryBuffer, TrajectoryBufferSample
from jreplay.flashbax._state import Experience, TrajectoryBufferState

create_item_buffer = make_item_buffer

__all__ = [
    "Experience",
    "TrajectoryBuffer",
    "TrajectoryBufferSample",
    "TrajectoryBufferState",
    "create_item_buffer",
    "make_item_buffer",
]
