"""The names of `flashbax.buffers`."""

from jreplay.flashbax._makers import (
    make_flat_buffer,
    make_item_buffer,
    make_prioritised_flat_buffer,
    make_prioritised_item_buffer,
    make_prioritised_trajectory_buffer,
    make_trajectory_buffer,
    make_trajectory_queue,
)
from jreplay.flashbax._mixer import make_mixer
from jreplay.flashbax.buffers import (
    flat_buffer,
    item_buffer,
    mixer,
    prioritised_flat_buffer,
    prioritised_item_buffer,
    prioritised_trajectory_buffer,
    trajectory_buffer,
    trajectory_queue,
)

__all__ = [
    "flat_buffer",
    "item_buffer",
    "make_flat_buffer",
    "make_item_buffer",
    "make_mixer",
    "make_prioritised_flat_buffer",
    "make_prioritised_item_buffer",
    "make_prioritised_trajectory_buffer",
    "make_trajectory_buffer",
    "make_trajectory_queue",
    "mixer",
    "prioritised_flat_buffer",
    "prioritised_item_buffer",
    "prioritised_trajectory_buffer",
    "trajectory_buffer",
    "trajectory_queue",
]
