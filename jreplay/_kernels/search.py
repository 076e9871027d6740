"""Searches of one sorted sequence, many at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._kernels.indexing import count, iota, running_sum, take
from jreplay._kernels.platforms import by_platform

_FEW = 32
_ROW = 128


def find_bin(sizes: jax.Array, n: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the bins that hold the n-th things `[B]`, and their indices within those bins.

    With sizes `[2, 0, 3]`, things 1 and 2 are in bins 0 and 2, at indices 1 and 0.
    """
    if len(sizes) == 1:
        return jnp.zeros_like(n), n
    if len(sizes) <= _FEW:
        return by_platform(sizes, n, plain=_find_by_rows, gpu=_find_bin_by_bin, cpu=_find_at_once)
    return by_platform(sizes, n, plain=_find_by_rows, cpu=_find_by_bisection)


def _find_at_once(sizes: jax.Array, n: jax.Array) -> tuple[jax.Array, jax.Array]:
    ends = running_sum(sizes)
    found = count(ends[:-1, None] <= n[None], axis=0)
    return found, n - take(ends - sizes, found)


def _find_by_bisection(sizes: jax.Array, n: jax.Array) -> tuple[jax.Array, jax.Array]:
    ends = running_sum(sizes)
    found = bisect(lambda i: take(ends, i) <= n, len(sizes) - 1, n)
    return found, n - take(ends - sizes, found)


def _find_bin_by_bin(sizes: jax.Array, n: jax.Array) -> tuple[jax.Array, jax.Array]:
    """This has no reduction, so it fuses into the kernel that draws n."""
    found, index, rest = jnp.zeros_like(n), n, n
    for size in sizes[:-1]:
        rest -= size
        found += (rest >= 0).astype(jnp.int32)
        index = jnp.where(rest >= 0, rest, index)
    return found, index


def _find_by_rows(sizes: jax.Array, n: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each kernel compares n with a whole row of evenly spaced ends, where bisection takes one."""
    ends, last = running_sum(sizes), len(sizes) - 1
    found, strides = jnp.zeros_like(n), [1]
    while strides[-1] * _ROW <= last:
        strides.append(strides[-1] * _ROW)
    for stride in reversed(strides):
        probe = found[:, None] + stride * (1 + iota(min(last // stride, _ROW - 1)))[None]
        found += stride * count((probe <= last) & (take(ends, probe - 1) <= n[:, None]), axis=1)
    return found, n - take(ends - sizes, found)


def bisect(is_before: Callable[[jax.Array], jax.Array], length: int, like: jax.Array) -> jax.Array:
    """Counts the leading indices where `is_before` holds, for searches shaped `like`."""
    turns = length.bit_length()
    widest = 1 << (turns - 1)

    def narrow(turn: jax.Array | int, found: jax.Array) -> jax.Array:
        probe = found + jnp.asarray(widest >> turn, jnp.int32)
        return jnp.where((probe <= length) & is_before(probe - 1), probe, found)

    def looped(found: jax.Array) -> jax.Array:
        return lax.fori_loop(1, turns, narrow, found)

    def unrolled(found: jax.Array) -> jax.Array:
        """A turn of a loop costs a GPU several launches, while unrolled turns share kernels."""
        for turn in range(1, turns):
            found = narrow(turn, found)
        return found

    # The first turn runs outside the loop to give the carry its type inside `shard_map`.
    return by_platform(narrow(0, jnp.zeros(like.shape, jnp.int32)), plain=looped, gpu=unrolled)
