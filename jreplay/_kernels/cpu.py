"""Forms of code that XLA:CPU runs fast. None changes a result, and other backends get none."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base.pytree import PyTree
from jreplay._kernels.indexing import iota, take

# Measured on JAX 0.12 against 0.10: it compiles a small loop into one kernel that hands no work to
# other threads, but its gathers of rows wait for one cache miss at a time.
_IS_NEW = jax.__version_info__ >= (0, 12)
_MOST_ROWS = 1024
_CACHE_LINE = 64


def _on_cpu(tuned: Callable[..., Any], plain: Callable[..., Any], *args: Any) -> Any:
    return lax.platform_dependent(*args, cpu=tuned, default=plain)


def once(value: jax.Array) -> jax.Array:
    """Returns the value, computed once.

    XLA repeats arithmetic inside every kernel that reads it, but never a gather. A gather that must
    first work out its indices runs ten times slower than one that only reads them.
    """
    return _on_cpu(_gathered, _same, value)


def _same(value: jax.Array) -> jax.Array:
    return value


def _gathered(value: jax.Array) -> jax.Array:
    return take(value, iota(len(value)))


def fetch(array: jax.Array, index: jax.Array) -> jax.Array:
    """`take`, for rows that are not in the cache."""
    row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
    is_short = array.ndim == 2 and _CACHE_LINE // 2 <= row_bytes <= 4 * _CACHE_LINE
    if _IS_NEW and is_short and index.ndim == 1 and len(index) > 64:
        return _on_cpu(_touch_and_take, take, array, index)
    return take(array, index)


def _touch_and_take(array: jax.Array, index: jax.Array) -> jax.Array:
    """A tight loop over each row's first element waits for many cache misses at once."""
    axes = lax.GatherDimensionNumbers((1,), (0,), (0,))
    first = lax.gather(array, index[:, None], axes, (1, 1), mode="clip")
    rows = take(array, index)
    is_first = lax.broadcasted_iota(jnp.int32, rows.shape, 1) == 0
    return jnp.where(is_first, first, rows)


def in_turns(function: Callable[..., PyTree], state: PyTree, *rows: jax.Array | None) -> PyTree:
    """Returns `function(state, *rows)`, where the rows `[K]` may be taken in turns or twice."""
    size = len(jax.tree.leaves(rows)[0])
    if not _IS_NEW or not 4 <= size <= _MOST_ROWS:
        return function(state, *rows)
    half = -(-size // 2)

    def in_halves(state: PyTree, *rows: jax.Array | None) -> PyTree:
        halves = jax.tree.map(lambda x: jnp.stack([x[:half], x[-half:]]), rows)
        return lax.scan(lambda state, rows: (function(state, *rows), None), state, halves)[0]

    return _on_cpu(in_halves, function, state, *rows)
