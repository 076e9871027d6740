"""Forms of code that XLA:CPU runs fast. None changes a result, and other backends get none."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base import versions
from jreplay._base.pytree import PyTree
from jreplay._kernels.indexing import NOWHERE, ceil_div, count, iota, take
from jreplay._kernels.platforms import by_platform
from jreplay._kernels.stacks import largest_in_stack

_MOST_ROWS = 1024
_CACHE_LINE = 64
_FEW = 16


def fetch(array: jax.Array, index: jax.Array) -> jax.Array:
    """`take`, for rows that are not in the cache."""
    row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
    if not versions.CPU_FUSES_LOOPS or row_bytes < _CACHE_LINE // 2:
        return take(array, index)
    if row_bytes > 4 * _CACHE_LINE:
        return by_platform(array, index, plain=take, cpu=_take_alone)
    if array.ndim == 2 and index.ndim == 1 and len(index) > _FEW:
        return by_platform(array, index, plain=take, cpu=_touch_and_take)
    return take(array, index)


def _take_alone(array: jax.Array, index: jax.Array) -> jax.Array:
    """Fused with a reshape that follows it, a gather would work out each element's place anew."""
    return lax.optimization_barrier(take(array, index))


def _touch_and_take(array: jax.Array, index: jax.Array) -> jax.Array:
    """A tight loop over each row's first element waits for many cache misses at once."""
    axes = lax.GatherDimensionNumbers((), (0, 1), (0,))
    first = lax.gather(array, index[:, None], axes, (1, 1), mode="clip")
    touched = lax.optimization_barrier(first == jnp.zeros_like(first))
    # min(i, max(x, i)) is i for any x. XLA does not know that, so it keeps the loop above and runs
    # it before the rows are read. The barrier keeps the two from being fused.
    return _take_alone(array, jnp.minimum(index, jnp.maximum(touched.astype(index.dtype), index)))


def fetch_windows(array: jax.Array, index: jax.Array) -> jax.Array:
    """`fetch`, for indices `[B, T]` that mostly count up by one. The array's last row is zeros."""
    if versions.CPU_FUSES_LOOPS and _FEW < index.shape[1] <= len(array):
        return by_platform(array, index, plain=take, cpu=_slice_or_take)
    return fetch(array, index)


def _slice_or_take(array: jax.Array, index: jax.Array) -> jax.Array:
    """Reads each window as one slice, unless one of them wraps around the end of its stream."""
    width, valid = index.shape[1], index != NOWHERE
    starts = index - iota(width)[None]
    start = jnp.max(jnp.where(valid, starts, 0), axis=1, keepdims=True)
    strays = count(valid & ((starts != start) | (starts > len(array) - width)))

    def sliced(array: jax.Array, index: jax.Array) -> jax.Array:
        axes = lax.GatherDimensionNumbers(tuple(range(1, array.ndim + 1)), (), (0,))
        rows = lax.gather(array, start, axes, (width, *array.shape[1:]), mode="clip")
        return jnp.where(lax.expand_dims(valid, range(2, rows.ndim)), rows, jnp.zeros_like(rows))

    return lax.cond(largest_in_stack(strays) > 0, take, sliced, array, index)


def in_halves(function: Callable[..., PyTree], state: PyTree, *rows: jax.Array | None) -> PyTree:
    """Returns `function(state, *rows)`. It may get the rows `[K]` in two halves that overlap.

    That makes a loop of the work, which new versions of XLA:CPU compile into one kernel.
    """
    size = len(jax.tree.leaves(rows)[0])
    if not versions.CPU_FUSES_LOOPS or not 4 <= size <= _MOST_ROWS:
        return function(state, *rows)
    half = ceil_div(size, 2)

    def scanned(state: PyTree, *rows: jax.Array | None) -> PyTree:
        halves = jax.tree.map(lambda x: jnp.stack([x[:half], x[-half:]]), rows)
        return lax.scan(lambda state, rows: (function(state, *rows), None), state, halves)[0]

    return by_platform(state, *rows, plain=function, cpu=scanned)
