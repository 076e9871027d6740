"""The buffer that draws a step and the next: windows of two steps, split into a pair."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import jax

from jreplay.flashbax._plan import plan_pairs
from jreplay.flashbax._record import bound, record
from jreplay.flashbax._state import Experience
from jreplay.flashbax.buffers.trajectory_buffer import (
    TrajectoryBuffer,
    TrajectoryBufferState,
    _uniform,
)

__all__ = [
    "Experience",
    "ExperiencePair",
    "TrajectoryBuffer",
    "TrajectoryBufferState",
    "TransitionSample",
    "create_flat_buffer",
    "make_flat_buffer",
]


class ExperiencePair(NamedTuple, Generic[Experience]):
    """Steps `[B, ...]`, and the steps that were added after them."""

    first: Experience
    second: Experience


@record
class TransitionSample(Generic[Experience]):
    """What a flat buffer gives."""

    experience: ExperiencePair[Experience]


def make_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns the functions of a buffer that draws a step and the next. Its view is `Windows(2)`.

    Args:
        max_length: The steps that it holds in all streams together.
        min_length: `can_sample` waits for `min_length // add_batch_size + 1` steps in each stream.
        sample_batch_size: The rows of a sample.
        add_sequences: The leaves given to `add` have an axis of time.
        add_batch_size: The streams. If given, the leaves lead with an axis of this length.

    Examples:
        >>> buffer = fbx.make_flat_buffer(max_length=100, min_length=1, sample_batch_size=2)
        >>> state = buffer.add(buffer.add(buffer.init(0), 7), 8)
        >>> pair = buffer.sample(state, key).experience
        >>> print(pair.first, pair.second)
        [7 7] [8 8]
    """
    plan = plan_pairs(max_length, min_length, sample_batch_size, add_sequences, add_batch_size)
    return _in_pairs(_uniform(plan), TransitionSample)


create_flat_buffer = make_flat_buffer


def _in_pairs(buffer: Any, kind: type) -> Any:
    """Makes a buffer of windows of two steps give samples of this class, which hold pairs."""
    return buffer.replace(sample=bound(_sample, buffer.sample, kind))


def _sample(sample_windows: Callable[..., Any], kind: type, state: Any, rng_key: jax.Array) -> Any:
    drawn = sample_windows(state, rng_key)
    first = jax.tree.map(lambda x: x[:, 0], drawn.experience)
    second = jax.tree.map(lambda x: x[:, 1], drawn.experience)
    return kind(**drawn.replace(experience=ExperiencePair(first, second)))
