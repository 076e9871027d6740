"""The basic pure functions on a buffer. Each checks its arguments, then makes one compiled call."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.pytree import PyTree
from jreplay._base.records import Batch, Stats
from jreplay._base.schema import (
    FLAG,
    LeadingAxes,
    Read,
    Shape,
    as_array,
    check_mask,
    check_priority,
    detached,
)
from jreplay._core.buffer import Buffer, check_buffer, check_sampler
from jreplay._core.config import Config
from jreplay._core.running import ask, change, rebuild
from jreplay._core.shard import Shard
from jreplay._core.sharding import SHARD, batch_splits
from jreplay._kernels import Layout
from jreplay._samplers.base import Sampler
from jreplay._views.base import View


def add(
    buffer: Buffer,
    item: PyTree,
    *,
    mask: ArrayLike | None = None,
    priority: ArrayLike | None = None,
) -> Buffer:
    """Returns the buffer with one more item in each stream.

    Args:
        buffer: The buffer.
        item: Like the example given to `init`, with leaves `[*streams, ...]`.
        mask: `[*streams]`. Where it is false, the stream did not step and nothing changes.
        priority: `[*streams]`, raw TD errors. The default, which also replaces NaN and infinity, is
            the largest of 1 and all priorities accepted since `init` or `clear`, unless
            `Prioritized` has another `initial`. `KeepBest` has rules of its own.

    Examples:
        >>> buffer = jreplay.init(0.0, 100, streams=3)
        >>> buffer = jreplay.add(buffer, jnp.ones(3), mask=jnp.array([True, False, True]))
        >>> print(jreplay.size(buffer))
        2
    """
    return write(buffer, *_check_items(buffer, item, mask, priority, timed=False), timed=False)


def extend(
    buffer: Buffer,
    items: PyTree,
    *,
    mask: ArrayLike | None = None,
    priority: ArrayLike | None = None,
) -> Buffer:
    """Returns the buffer after T calls of `add`, done as one bulk write.

    Args:
        buffer: The buffer.
        items: Leaves `[T, *streams, ...]`, as `lax.scan` stacks them. T may exceed the capacity.
        mask: `[T, *streams]`, as in `add`.
        priority: `[T, *streams]`, as in `add`.

    Examples:
        >>> buffer = jreplay.extend(jreplay.init(0.0, 100, streams=3), jnp.ones((20, 3)))
        >>> print(jreplay.size(buffer))
        60
    """
    return write(buffer, *_check_items(buffer, items, mask, priority, timed=True), timed=True)


def _check_items(
    buffer: Buffer, items: PyTree, mask: Any, priority: Any, *, timed: bool
) -> tuple[list[Any], Any, Any]:
    """`check_write`, for values that may be traced."""
    config = check_buffer(buffer)
    leaves, mask, priority = check_write(config, items, mask, priority, timed=timed)
    for path, field, leaf in zip(config.schema.paths, config.schema.fields, leaves, strict=True):
        if leaf.dtype != field.dtype and checks.is_traced(field.misfits(leaf)):
            buffer._shard.view._check_may_lose("item" + path, field.dtype, leaf.dtype)
    return leaves, mask, priority


def check_write(
    config: Config, items: PyTree, mask: Any, priority: Any, *, timed: bool, read: Read = as_array
) -> tuple[list[Any], Any, Any]:
    """Returns the arguments of `write`, or raises."""
    if priority is None and config.has_scores:
        raise ValueError('KeepBest(by="score") needs the score of each new item. Pass priority=.')
    lead = LeadingAxes(config.streams, timed)
    mask = check_mask(mask, lead, read)
    leaves = config.schema.check(items, lead, mask, read=read)
    if priority is not None:
        priority = check_priority(read("priority", priority))
        lead.check("priority", priority.shape, ())
    if timed:
        checks.whole_number("The number of steps in items", lead.steps, least=0, most=2**28)
    return leaves, mask, priority


@functools.partial(jax.jit, static_argnames="timed")
def write(buffer: Buffer, leaves: list[Any], mask: Any, priority: Any, *, timed: bool) -> Buffer:
    """The compiled part of `add` and `extend`."""
    config = buffer._config
    config.check_whole("What is written", (leaves, mask, priority))
    steps = len(leaves[0]) if timed else 1
    method = functools.partial(Shard.write, schema=config.schema, steps=steps)
    return change(buffer, method, leaves, mask, priority, split=int(timed)) if steps else buffer


def write_to(
    buffer: Buffer, streams: jax.Array, leaves: list[Any], mask: Any, priority: Any
) -> Buffer:
    """`write`, of leaves `[T, K, ...]` to the K streams with these distinct flat indices."""
    method = functools.partial(Shard.write, schema=buffer._config.schema, steps=len(leaves[0]))
    return change(buffer, method, leaves, mask, priority, streams)


@functools.partial(jax.jit, static_argnames="timed")
def breaks(buffer: Buffer, leaves: list[Any], mask: Any, *, timed: bool) -> jax.Array:
    """Flags the steps `[T, streams]` of a `write` that would not join the open episode."""
    steps = len(leaves[0]) if timed else 1
    method = functools.partial(Shard.breaks, schema=buffer._config.schema, steps=steps)
    return ask(buffer, method, leaves, mask, split=int(timed), result=1)


def sample(
    buffer: Buffer,
    key: jax.Array,
    batch_size: int | tuple[int, int],
    *,
    beta: ArrayLike | None = None,
    n: ArrayLike | None = None,
    gamma: ArrayLike | None = None,
) -> Batch:
    """Draws a batch. The buffer does not change.

    Args:
        buffer: The buffer. If it has nothing to draw, no row is `valid` and all weights are 0.
        key: A typed or legacy PRNG key.
        batch_size: B, or `(K, B)` for K batches to scan over. Each is as if drawn alone: a fair
            sample, with weights normalized among its own rows. Static.
        beta: Overrides the sampler's `beta`, so that a schedule can anneal it. May be traced.
        n: Overrides the view's `n`, and is at most that. It may be traced: outside that range, no
            row is then `valid`. What can be drawn still follows the view's own `n`.
        gamma: Overrides the view's `gamma`. May be traced.

    Returns:
        A `Batch` with leaves `[B, ...]`, or K of them stacked as `[K, B, ...]`.

    Examples:
        >>> buffer = jreplay.add(jreplay.init(0.0, 100), 7.0)
        >>> print(jreplay.sample(buffer, key, 3).data)
        [7. 7. 7.]
        >>> jreplay.sample(buffer, key, (20, 3)).weight.shape
        (20, 3)
    """
    args = check_sample(check_buffer(buffer), buffer._shard.view, batch_size, beta, n, gamma)
    return draw(buffer, checks.random_key("key", key), *args)


def check_sample(
    config: Config, view: View, batch_size: Any, beta: Any, n: Any, gamma: Any
) -> tuple[Shape, Any, dict[str, Any]]:
    """Returns the last arguments of `draw`, or raises."""
    shape = check_batch_shape(batch_size)
    config.check_divides("batch_size", shape[-1])
    beta = None if beta is None else checks.real_number("beta", beta)
    return shape, beta, view._check_overrides(n, gamma)


def check_batch_shape(batch_size: Any) -> Shape:
    """Accepts `B` or `(K, B)`."""
    if not isinstance(batch_size, tuple | list):
        return (checks.whole_number("batch_size", batch_size, most=checks.MAX_BATCH),)
    if len(batch_size) != 2:
        raise ValueError(f"batch_size must be B, or (K, B) for K batches, got {batch_size!r}.")
    shape = tuple(checks.whole_number(f"batch_size[{i}]", n) for i, n in enumerate(batch_size))
    checks.whole_number("The product of batch_size", math.prod(shape), most=checks.MAX_BATCH)
    return shape


@functools.partial(jax.jit, static_argnums=2)
def draw(
    buffer: Buffer, key: jax.Array, shape: Shape, beta: Any, overrides: dict[str, Any]
) -> Batch:
    """The compiled part of `sample`."""
    method = functools.partial(Shard.sample, shape=shape)
    splits = batch_splits(buffer._shard.view._batch_axis)
    if len(shape) > 1:  # The axis of the batches comes first.
        splits = jax.tree.map(lambda axis: axis + 1, splits)
    return ask(buffer, method, key, beta, overrides, result=splits)


def update(
    buffer: Buffer, id: ArrayLike, priority: ArrayLike, *, mask: ArrayLike | None = None
) -> Buffer:
    """Returns the buffer with new priorities for drawn rows.

    An error counts by its absolute value, and `Uniform` and `Recent` ignore it. Among repeats of an
    id, the highest priority wins. An id whose item has left since is ignored, and so is a NaN or
    infinite priority; `stats` counts both.

    Args:
        buffer: The buffer.
        id: `batch.id`, or any rows of it, in any order and under any leading axes.
        priority: `[B]`, one for each row of `id`: raw TD errors, or the scores of `KeepBest`.
        mask: `[B]`, or one flag for all rows. Where it is false, nothing changes or is counted.

    Examples:
        >>> buffer = jreplay.add(jreplay.init(0.0, 100, sampler=jreplay.Prioritized()), 7.0)
        >>> batch = jreplay.sample(buffer, key, 2)
        >>> buffer = jreplay.update(buffer, batch.id, jnp.array([0.5, -4.0]))
        >>> print(jreplay.stats(buffer).max_priority)
        4.0
    """
    check_buffer(buffer)
    return reprioritize(buffer, *check_update(id, priority, mask))


def check_id(id: Any, *, is_mixed: bool = False) -> Any:
    """Accepts ids under any leading axes. Those of a mixed batch end in their buffer's number."""
    words = id.shape[-1:] if getattr(id, "dtype", None) == np.uint32 else None
    if words == (2 + is_mixed,):
        return detached(id)
    if words == (3,):
        raise TypeError(
            "id is from sample_mixed, so its rows belong to several buffers. Pass it to "
            "update_mixed, with the same buffers."
        )
    got = f"{id.dtype}{list(id.shape)}" if hasattr(id, "dtype") else f"a {type(id).__name__}"
    source = "sample_mixed" if is_mixed else "sample"
    raise TypeError(f"id must be batch.id from {source}, or rows of it, got {got}.")


def check_update(id: Any, priority: Any, mask: Any, read: Read = as_array) -> tuple[Any, Any, Any]:
    """Returns the arguments of `reprioritize`, or raises."""
    id = check_id(id)
    priority = check_priority(read("priority", priority))
    if priority.shape != id.shape[:-1]:
        raise ValueError(
            f"priority must have shape {id.shape[:-1]}, one number for each id, got "
            f"{priority.shape}. Nothing is broadcast: reduce the errors to one per row."
        )
    if mask is not None:
        mask = FLAG.check("mask", read("mask", mask))
        if mask.shape not in ((), priority.shape):
            raise ValueError(
                f"mask must be one flag or have shape {priority.shape}, got {mask.shape}."
            )
    return id, priority, mask


@jax.jit
def reprioritize(buffer: Buffer, id: jax.Array, priority: jax.Array, mask: Any) -> Buffer:
    """The compiled part of `update`."""
    if not priority.size:
        return buffer
    buffer._config.check_whole("id or priority", (id, priority))
    if mask is not None:  # No entry has an id of zeros.
        id = id * jnp.expand_dims(mask.astype(bool).astype(id.dtype), range(mask.ndim, id.ndim))
    return change(buffer, Shard.update, id, priority)


@functools.partial(jax.jit, static_argnums=1)
def _scalars(buffer: Buffer, method: Callable[[Shard], Any]) -> Any:
    return ask(buffer, method, result=None)


def size(buffer: Buffer) -> jax.Array:
    """Returns `int32[]`: how many positions can be drawn now.

    Examples:
        >>> buffer = jreplay.add(jreplay.init(step, 100, view=jreplay.Transitions(n=2)), step)
        >>> print(jreplay.size(buffer), jreplay.size(jreplay.add(buffer, step)))
        0 1
    """
    check_buffer(buffer)
    return _scalars(buffer, Shard.size)


def is_full(buffer: Buffer) -> jax.Array:
    """Returns `bool[]`: whether every stream has filled its share of the capacity.

    Examples:
        >>> print(jreplay.is_full(jreplay.extend(jreplay.init(0, 3), jnp.arange(3))))
        True
    """
    check_buffer(buffer)
    return _scalars(buffer, Shard.is_full)


def stats(buffer: Buffer) -> Stats:
    """Returns the size, the default priority, and counts of all that was ignored, as scalars.

    Examples:
        >>> print(jreplay.stats(jreplay.init(0, 3)).stale_ids)
        0
    """
    check_buffer(buffer)
    return _scalars(buffer, Shard.stats)


def space(buffer: Buffer) -> jax.Array:
    """Returns `int32[*streams]`: the slots that each stream has left before it is full.

    Examples:
        >>> print(jreplay.space(jreplay.add(jreplay.init(0, 6, streams=2), jnp.arange(2))))
        [2 2]
    """
    check_buffer(buffer)
    return _space(buffer)


@jax.jit
def _space(buffer: Buffer) -> jax.Array:
    streams = buffer._config.streams
    shape = (-1, *streams[1:]) if streams else ()
    return ask(buffer, lambda shard: shard.store.space().reshape(shape), result=0)


@jax.jit
def census(buffer: Buffer) -> Any:
    """Returns the store's `census`, with one flat stream axis."""
    return ask(buffer, lambda shard: shard.store.census(), result=0)


def clear(buffer: Buffer) -> Buffer:
    """Returns the buffer emptied. Earlier ids become stale, and the default priority is 1 again.

    Examples:
        >>> print(jreplay.size(jreplay.clear(jreplay.add(jreplay.init(0, 3), 1))))
        0
    """
    check_buffer(buffer)
    return rebuild(buffer, Shard.cleared)


def truncate(buffer: Buffer, *, mask: ArrayLike | None = None) -> Buffer:
    """Returns the buffer with its open episodes ended, as if their last step had been truncated.

    The next step would end them too, unless its `obs` is the last `next_obs`. This does it for
    certain, and at once. It does nothing under `Items` and `Windows`.

    Args:
        buffer: The buffer.
        mask: `[*streams]`, the streams to end. All by default.

    Examples:
        >>> buffer = jreplay.add(jreplay.init(step, 100, view=jreplay.Transitions(n=3)), step)
        >>> print(jreplay.size(buffer), jreplay.size(jreplay.truncate(buffer)))
        0 1
    """
    lead = LeadingAxes(check_buffer(buffer).streams, timed=False)
    return _truncate(buffer, check_mask(mask, lead))


@jax.jit
def _truncate(buffer: Buffer, mask: Any) -> Buffer:
    buffer._config.check_whole("mask", mask)
    return change(buffer, Shard.truncate, mask, split=0)


def with_sampler(buffer: Buffer, sampler: Sampler) -> Buffer:
    """Returns a buffer with the same data, raw priorities and ids, drawn by another law.

    Changing to `Uniform` is free under `jit`. The others go over all priorities once, so change
    `alpha` now and then, not at every step. Items stored under `Uniform` get the default priority.

    Examples:
        >>> buffer = jreplay.init(0, 10, sampler=jreplay.Prioritized())
        >>> buffer = jreplay.extend(buffer, jnp.arange(2), priority=jnp.array([1.0, 9.0]))
        >>> uniform = jreplay.with_sampler(buffer, jreplay.Uniform())
        >>> print(jreplay.sample(uniform, key, 2).probability)
        [0.5 0.5]
    """
    sampler = check_sampler(sampler, check_buffer(buffer).when_full)
    return rebuild(buffer, Shard.with_sampler, sampler)


def with_layout(buffer: Buffer, layout: Layout) -> Buffer:
    """Returns the same buffer, or stack of buffers, in another platform's layout."""
    return buffer if layout is buffer._config.layout else _with_layout(buffer, layout)


@functools.partial(jax.jit, static_argnums=1)
def _with_layout(buffer: Buffer, layout: Layout) -> Buffer:
    if buffer._stacked:
        return jax.vmap(lambda buffer: _with_layout(buffer, layout))(buffer)
    config = dataclasses.replace(buffer._config, layout=layout)
    return rebuild(buffer.replace(_config=config), Shard.with_layout)


def pop(buffer: Buffer, count: int) -> tuple[Buffer, Batch]:
    """Removes and returns each stream's oldest items. Needs the `Items` view.

    Args:
        buffer: The buffer; with `when_full=Reject()` it is a queue that loses nothing.
        count: The items to take from each stream. Static.

    Returns:
        The buffer without them, and a `Batch` of `streams * count` rows: stream by stream, oldest
        first. Where a stream had too few, the rows are not `valid`.

    Examples:
        >>> queue = jreplay.extend(jreplay.init(0, 5, when_full=jreplay.Reject()), jnp.arange(1, 3))
        >>> queue, batch = jreplay.pop(queue, 3)
        >>> print(batch.data, batch.valid)
        [1 2 0] [ True  True False]
    """
    return _pop(buffer, check_pop(check_buffer(buffer), count))


def check_pop(config: Config, count: Any) -> int:
    """Accepts the items to take from each stream."""
    return checks.whole_number("count", count, most=checks.MAX_BATCH // math.prod(config.streams))


@functools.partial(jax.jit, static_argnums=1)
def _pop(buffer: Buffer, count: int) -> tuple[Buffer, Batch]:
    method = functools.partial(Shard.pop, number=count)
    shard, batch = ask(buffer, method, result=(SHARD, batch_splits(0)))
    return buffer.replace(_shard=shard), batch
