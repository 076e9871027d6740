"""The names that scripts import from `flashbax.buffers.trajectory_queue`."""

from jreplay._dropin.makers import make_trajectory_queue
from jreplay._dropin.queue_functions import add, can_add, can_sample, init, sample
from jreplay._dropin.records import TrajectoryQueue, TrajectoryQueueSample
from jreplay._dropin.state import Experience, TrajectoryQueueState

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
