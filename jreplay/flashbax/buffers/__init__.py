"""A module for each kind of buffer, under the name that flashbax gives it, and their makers."""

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
from jreplay.flashbax.buffers.flat_buffer import make_flat_buffer
from jreplay.flashbax.buffers.item_buffer import make_item_buffer
from jreplay.flashbax.buffers.mixer import make_mixer
from jreplay.flashbax.buffers.prioritised_flat_buffer import make_prioritised_flat_buffer
from jreplay.flashbax.buffers.prioritised_item_buffer import make_prioritised_item_buffer
from jreplay.flashbax.buffers.prioritised_trajectory_buffer import (
    make_prioritised_trajectory_buffer,
)
from jreplay.flashbax.buffers.trajectory_buffer import make_trajectory_buffer
from jreplay.flashbax.buffers.trajectory_queue import make_trajectory_queue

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
