"""The buffer that draws a step and the next, with priorities."""

from typing import Any

from jreplay.flashbax._plan import plan_pairs
from jreplay.flashbax._record import record
from jreplay.flashbax._state import Experience
from jreplay.flashbax.buffers.flat_buffer import ExperiencePair, TransitionSample, _in_pairs
from jreplay.flashbax.buffers.prioritised_trajectory_buffer import (
    Indices,
    PrioritisedTrajectoryBuffer,
    PrioritisedTrajectoryBufferState,
    Probabilities,
    _prioritised,
)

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


@record
class PrioritisedTransitionSample(TransitionSample[Experience]):
    """Pairs with each row's index for `set_priorities`, and its chance of being drawn."""

    indices: Indices
    probabilities: Probabilities


def make_prioritised_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Like `make_flat_buffer`, with the priorities of `make_prioritised_item_buffer`.

    Examples:
        >>> buffer = fbx.make_prioritised_flat_buffer(100, 1, 2, add_sequences=True)
        >>> state = buffer.add(buffer.init(0), jnp.arange(5))
        >>> print(buffer.sample(state, key).probabilities)
        [0.25 0.25]
    """
    plan = plan_pairs(max_length, min_length, sample_batch_size, add_sequences, add_batch_size)
    return _in_pairs(_prioritised(plan, priority_exponent), PrioritisedTransitionSample)
