"""Searches of one sorted sequence, many at a time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base import versions
from jreplay._kernels.gpu import once
from jreplay._kernels.indexing import ceil_div, count, first_true, iota, running_sum, take
from jreplay._kernels.platforms import by_platform
from jreplay._kernels.stacks import largest_in_stack

IsBefore = Callable[..., jax.Array]
_FEW = 32
_MOST_BITS_A_TURN = 8
_ROW = 128


def find_bin(sizes: jax.Array, n: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the bins that hold the n-th things `[B]`, and their indices within those bins.

    With sizes `[2, 0, 3]`, things 1 and 2 are in bins 0 and 2, at indices 1 and 0.
    """
    if len(sizes) == 1:
        return jnp.zeros_like(n), n
    by_rows, by_halves = (functools.partial(_find_by, way) for way in (_search_by_rows, _halve))
    if len(sizes) <= _FEW:
        return by_platform(sizes, n, plain=by_rows, gpu=_find_bin_by_bin, cpu=_find_at_once)
    return by_platform(sizes, n, plain=by_rows, cpu=by_halves)


def _find_by(
    search: Callable[..., jax.Array], sizes: jax.Array, n: jax.Array
) -> tuple[jax.Array, jax.Array]:
    ends = running_sum(sizes)
    found = search(lambda i, n: take(ends, i) <= n, len(sizes) - 1, n)
    return found, n - take(ends - sizes, found)


def _find_at_once(sizes: jax.Array, n: jax.Array) -> tuple[jax.Array, jax.Array]:
    ends = running_sum(sizes)
    found = count(ends[:-1, None] <= n[None], axis=0)
    return found, n - take(ends - sizes, found)


def _find_bin_by_bin(sizes: jax.Array, n: jax.Array) -> tuple[jax.Array, jax.Array]:
    """This has no reduction, so it fuses into the kernel that draws n."""
    found, index, rest = jnp.zeros_like(n), n, n
    for size in sizes[:-1]:
        rest -= size
        found += (rest >= 0).astype(jnp.int32)
        index = jnp.where(rest >= 0, rest, index)
    return found, index


def bisect(is_before: IsBefore, length: int, *sought: jax.Array) -> jax.Array:
    """Counts the leading indices i where `is_before(i, *sought)` holds, for each row `[B]`."""
    by_halves, by_rows = (
        functools.partial(search, is_before, length) for search in (_halve, _search_by_rows)
    )
    return by_platform(*sought, plain=by_halves, gpu=by_rows)


def count_while(holds: IsBefore, limit: jax.Array, most: int, *rows: jax.Array) -> jax.Array:
    """`bisect`, up to a `limit[B]` of each row's own, which is at most `most`.

    A CPU takes only as many turns as the largest limit needs.
    """

    def is_before(i: jax.Array, limit: jax.Array, *rows: jax.Array) -> jax.Array:
        return (i < limit) & holds(i, *rows)

    def by_needed_halves(limit: jax.Array, *rows: jax.Array) -> jax.Array:
        def narrow(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            step, found = carry
            return step >> 1, jnp.where(
                is_before(found + step - 1, limit, *rows), found + step, found
            )

        longest = largest_in_stack(jnp.max(limit))
        widest = jnp.minimum(longest, 1) << jnp.maximum(31 - lax.clz(longest), 0)
        return lax.while_loop(lambda carry: carry[0] > 0, narrow, (widest, 0 * limit))[1]

    by_rows = functools.partial(_search_by_rows, is_before, most)
    if most == 1 or not versions.can_loop_on_data():
        return by_rows(limit, *rows)
    return by_platform(limit, *rows, plain=by_rows, cpu=by_needed_halves)


def longest_run(holds: IsBefore, limit: jax.Array, most: int, *rows: jax.Array) -> jax.Array:
    """`count_while`, for a condition that may hold again after it has failed.

    It tries every index up to the result, a row of them at a time.
    """
    width = min(most, _ROW)

    def extended(found: jax.Array) -> jax.Array:
        i = found[:, None] + iota(width)[None]
        return found + first_true(~((i < limit[:, None]) & holds(i, *(x[:, None] for x in rows))))

    found = extended(0 * limit)
    if most <= width:
        return found
    if not versions.can_loop_on_data():
        return lax.fori_loop(0, most // width, lambda _, found: extended(found), found)

    def turn(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        further = extended(carry[1])
        return largest_in_stack(jnp.max(further - carry[1])), further

    start = largest_in_stack(jnp.max(found)), found
    return lax.while_loop(lambda carry: carry[0] == width, turn, start)[1]


def _halve(is_before: IsBefore, length: int, *sought: jax.Array) -> jax.Array:
    turns = length.bit_length()
    widest = 1 << (turns - 1)

    def narrow(turn: jax.Array | int, found: jax.Array) -> jax.Array:
        probe = found + jnp.asarray(widest >> turn, jnp.int32)
        return jnp.where((probe <= length) & is_before(probe - 1, *sought), probe, found)

    # The first turn runs outside the loop to give the carry its type inside `shard_map`.
    return lax.fori_loop(1, turns, narrow, narrow(0, jnp.zeros(sought[0].shape, jnp.int32)))


def _search_by_rows(is_before: IsBefore, length: int, *sought: jax.Array) -> jax.Array:
    """Each kernel tries a whole row of evenly spaced indices, where bisection tries one."""
    turns = ceil_div(length.bit_length(), _MOST_BITS_A_TURN)
    bits = ceil_div(length.bit_length(), turns)
    found = jnp.zeros(sought[0].shape, jnp.int32)
    for turn in reversed(range(turns)):
        stride = 1 << bits * turn
        probe = found[:, None] + stride * (1 + iota(min(length // stride, 2**bits - 1)))[None]
        passed = (probe <= length) & is_before(probe - 1, *(x[:, None] for x in sought))
        found = jnp.max(jnp.where(passed, probe, found[:, None]), axis=1)
    return found


def count_up_to_each(marks: jax.Array, length: int) -> jax.Array:
    """Returns how many of the sorted `marks` are at most i, for each i in `range(length)`.

    With few marks, most rows of indices have none and need one search. So the only array as long as
    the result is the result, and that fuses into the kernel that reads it.
    """

    def count_up_to(i: jax.Array) -> jax.Array:
        return bisect(lambda mark, i: take(marks, mark) <= i, len(marks), i)

    if len(marks) * _ROW >= length:
        return count_up_to(iota(length))
    rows = ceil_div(length, _ROW)
    in_marked_rows = (marks // _ROW * _ROW)[:, None] + iota(_ROW)[None]
    counts = count_up_to(jnp.concatenate([iota(rows) * _ROW - 1, in_marked_rows.reshape(-1)]))
    before = counts[:rows]
    is_marked = (before < len(marks)) & (take(marks, before) // _ROW == iota(rows))
    start = jnp.where(is_marked, rows + before * _ROW, iota(rows))
    start, step = once((start, is_marked.astype(jnp.int32)))
    return take(counts, start[:, None] + step[:, None] * iota(_ROW)[None]).reshape(-1)[:length]
