"""Joins the samples of several buffers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jreplay._base import checks
from jreplay.flashbax._record import bound, record
from jreplay.flashbax.buffers.trajectory_buffer import TrajectoryBuffer

__all__ = ["Mixer", "make_mixer"]


@record
class Mixer:
    """Pure functions that take the states of several buffers."""

    sample: Callable[..., Any]
    can_sample: Callable[..., jax.Array]


def make_mixer(
    buffers: Sequence[TrajectoryBuffer[Any, Any, Any]],
    sample_batch_size: int,
    proportions: Sequence[float],
) -> Mixer:
    """Returns `sample(states, key)` and `can_sample(states)` for several buffers of one kind.

    A sample has the first buffer's rows, then the second's, and so on. To interleave them, and to
    update their priorities in one call, use `jreplay.sample_mixed` on the states' buffers.

    Args:
        buffers: What their `make_*` functions returned. Each is sampled until its share is full.
        sample_batch_size: The rows in all.
        proportions: The buffers' shares, which need not add up to 1. They are rounded down to
            whole rows, and the first buffer makes up the rest.

    Examples:
        >>> buffer = fbx.make_item_buffer(max_length=10, min_length=1, sample_batch_size=4)
        >>> states = [buffer.add(buffer.init(0), x) for x in (7, 8)]
        >>> print(fbx.make_mixer([buffer, buffer], 4, [1, 3]).sample(states, key).experience)
        [7 8 8 8]
    """
    buffers = list(buffers)
    sizes = _shares(checks.whole_number("sample_batch_size", sample_batch_size), proportions)
    _check_one_each("proportions", sizes, buffers)
    if len({hasattr(buffer, "set_priorities") for buffer in buffers}) > 1:
        raise TypeError("buffers must all be prioritised, or none of them.")
    return Mixer(sample=bound(_sample, buffers, sizes), can_sample=bound(_can_sample, buffers))


def _shares(total: int, proportions: Sequence[float]) -> list[int]:
    weights = [float(x) for x in proportions]
    if not (0 < sum(weights) < math.inf and min(weights) >= 0):
        raise ValueError(f"proportions must be finite, at least 0 and not all 0, got {weights}.")
    rest = [int(weight / sum(weights) * total) for weight in weights[1:]]
    return [total - sum(rest), *rest]


def _check_one_each(name: str, values: Any, buffers: Sequence[Any]) -> None:
    if not isinstance(values, Sequence) or len(values) != len(buffers):
        raise ValueError(f"{name} must be a list with one for each of the {len(buffers)} buffers.")


def _sample(buffers: list[Any], sizes: list[int], states: Sequence[Any], key: jax.Array) -> Any:
    _check_one_each("states", states, buffers)
    keys = jax.random.split(checks.random_key("key", key), len(buffers))
    parts = map(_draw_share, buffers, states, keys, sizes)
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


def _draw_share(buffer: Any, state: Any, key: jax.Array, size: int) -> Any:
    sample = buffer.sample(state, key)
    if (drawn := len(jax.tree.leaves(sample)[0])) < size:
        keys = jax.random.split(key, math.ceil(size / drawn))
        sample = jax.tree.map(jnp.concatenate, jax.vmap(lambda k: buffer.sample(state, k))(keys))
    return jax.tree.map(lambda x: x[:size], sample)


def _can_sample(buffers: list[Any], states: Sequence[Any]) -> jax.Array:
    _check_one_each("states", states, buffers)
    pairs = zip(buffers, states, strict=True)
    return jnp.stack([buffer.can_sample(state) for buffer, state in pairs]).all(axis=0)
