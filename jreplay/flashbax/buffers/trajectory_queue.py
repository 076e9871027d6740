"""The names that scripts import from `flashbax.buffers.trajectory_queue`."""

from jreplay.flashbax._makers import make_trajectory_queue
from jreplay.flashbax._queue_functions import add, can_add, can_sample, init, sample
from jreplay.flashbax._records import TrajectoryQueue, TrajectoryQueueSample
from jreplay.flashbax._state import Experience, TrajectoryQueueState

__all__ = [
    "Experience",
    "TrajectoryQueue",
    "TrajectoryQueueSample",
    "TrajectoryQueueState",
    "add",
    "can_add",
    "can_sample",
    "init",
    "make_trajectory_queue",
    "sample",
]
