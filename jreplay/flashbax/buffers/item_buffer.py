"""The names that scripts import from `flashbax.buffers.item_buffer`."""

from jreplay._dropin.makers import make_item_buffer
from jreplay._dropin.records import TrajectoryBuffer, TrajectoryBufferSample
from jreplay._dropin.state import Experience, TrajectoryBufferState

create_item_buffer = make_item_buffer

__all__ = [
    "Experience",
    "TrajectoryBuffer",
    "TrajectoryBufferSample",
    "TrajectoryBufferState",
    "create_item_buffer",
    "make_item_buffer",
]
