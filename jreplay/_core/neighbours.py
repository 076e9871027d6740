"""The pure functions that name entries by where they are: `newest` and `shift`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.schema import as_array
from jreplay._core.buffer import Buffer, check_buffer, check_ordered
from jreplay._core.config import Config
from jreplay._core.running import ask
from jreplay._core.shard import Shard
from jreplay._core.verbs import check_id
from jreplay._kernels import ceil_div


def newest(buffer: Buffer, count: int = 1) -> jax.Array:
    """Returns ids `[count, *streams, 2]`: each stream's newest drawable entries, newest first.

    Where a stream has too few, the id is zeros, which name nothing. The cost does not depend on
    the capacity.

    Args:
        buffer: The buffer. `Reservoir` and `KeepBest` keep no order, and refuse this.
        count: The entries of each stream. Static.

    Examples:
        >>> buffer = jreplay.extend(jreplay.init(0, 10), jnp.array([7, 8]))
        >>> batch = jreplay.read(buffer, jreplay.newest(buffer, 3))
        >>> print(batch.data, batch.valid)
        [8 7 0] [ True  True False]
    """
    return newest_ids(buffer, check_newest(check_buffer(buffer), count))


def check_newest(config: Config, count: Any) -> int:
    """Returns the argument of `newest_ids`, or raises."""
    check_ordered("newest", config.when_full)
    return checks.whole_number("count", count, most=checks.MAX_BATCH // math.prod(config.streams))


@functools.partial(jax.jit, static_argnames="count")
def newest_ids(buffer: Buffer, count: int) -> jax.Array:
    """The compiled part of `newest`."""
    id = ask(buffer, functools.partial(Shard.newest, number=count), result=None)
    return id.reshape(count, *buffer.streams, 2)


def shift(buffer: Buffer, id: ArrayLike, steps: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Names the entries so many entries later in their streams, or earlier if `steps` is negative.

    It stops at the first and the last drawable entry of the episode, or under `Items` and `Windows`
    of the stream. Under a view with a `stride`, one entry is so many steps of the environment.

    Args:
        buffer: The buffer. `Reservoir` and `KeepBest` keep no order, and refuse this.
        id: From a batch, `entries` or `newest`, under any leading axes.
        steps: Integers, which are broadcast with the leading axes of `id`. May be traced.

    Returns:
        The ids, and the `steps` that each really went. A stale id gives zeros for both.

    Examples:
        >>> buffer = jreplay.extend(jreplay.init(0, 10), jnp.array([7, 8, 9]))
        >>> id, steps = jreplay.shift(buffer, jreplay.newest(buffer)[0], jnp.array([-1, -5]))
        >>> print(jreplay.read(buffer, id).data, steps)
        [8 7] [-1 -2]
    """
    id, steps, reach = check_shift(check_buffer(buffer), id, steps)
    return shifted_ids(buffer, id, steps, reach=reach)


def check_shift(config: Config, id: Any, steps: Any) -> tuple[Any, Any, int]:
    """Returns the arguments of `shifted_ids`, or raises."""
    check_ordered("shift", config.when_full)
    id, steps = check_id(id), as_array("steps", steps)
    if not jnp.issubdtype(steps.dtype, jnp.integer):
        raise TypeError(f"steps must be integers, got {steps.dtype}. Round and cast them.")
    try:
        np.broadcast_shapes(id.shape[:-1], steps.shape)
    except ValueError:
        raise ValueError(
            f"steps must be one number, or broadcast with the shape {id.shape[:-1]} of the ids, "
            f"got shape {steps.shape}."
        ) from None
    if not isinstance(steps, np.ndarray):
        return id, steps, config.slots
    steps = np.clip(steps.astype(np.float64), -config.slots, config.slots).astype(np.int32)
    # A short search is faster. Its length is rounded up to a power of 16, to compile few programs.
    digits = ceil_div((int(np.abs(steps).max(initial=1)) - 1).bit_length(), 4)
    return id, steps, min(16**digits, config.slots)


@functools.partial(jax.jit, static_argnames="reach")
def shifted_ids(
    buffer: Buffer, id: jax.Array, steps: jax.Array, reach: int
) -> tuple[jax.Array, jax.Array]:
    """The compiled part of `shift`. No step goes further than `reach`."""
    buffer._config.check_whole("id or steps", (id, steps))
    rows, limits = np.broadcast_shapes(id.shape[:-1], steps.shape), jnp.iinfo(steps.dtype)
    steps = jnp.clip(steps, max(-reach, limits.min), min(reach, limits.max)).astype(jnp.int32)
    id, steps = jnp.broadcast_to(id, (*rows, 2)), jnp.broadcast_to(steps, rows)
    if not steps.size:
        return id, steps
    method = functools.partial(Shard.shift, reach=reach)
    id, steps = ask(buffer, method, id.reshape(-1, 2), steps.reshape(-1), result=None)
    return id.reshape(*rows, 2), steps.reshape(rows)
