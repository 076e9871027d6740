"""Makes one batch of those that several buffers gave."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jreplay._base.bits import bitwise
from jreplay._base.matching import leaves_like
from jreplay._base.records import Batch
from jreplay._core.config import Config
from jreplay._core.sharding import batch_splits, on_shards
from jreplay._kernels import iota, running_sum, take
from jreplay._samplers.base import Sampler


@functools.partial(jax.jit, static_argnums=(1, 2))
def interleaved(batches: dict[int, Batch], config: Config, data_axis: int) -> Batch:
    """Makes one batch of those that the buffers with these numbers gave."""
    if batches[min(batches)].valid.ndim > 1:
        return jax.vmap(lambda batches: interleaved(batches, config, data_axis))(batches)
    axes = batch_splits(data_axis)

    def local(batches: dict[int, Batch]) -> Batch:
        # Row j of n comes at the time (j + 1/2) / n. That order repeats as often as any common
        # divisor of the sizes, so a shard that orders its own rows orders its part of the whole.
        times = [(np.arange(len(x.id)) + 0.5) / len(x.id) for x in batches.values()]
        return _joined(batches, np.argsort(np.concatenate(times), kind="stable"), axes)

    splits = (dict.fromkeys(batches, axes),)
    return on_shards(config, local, splits, axes)(_all_conformed(batches, data_axis))


@functools.partial(jax.jit, static_argnums=(1, 2))
def shared_out(
    batches: dict[int, Batch],
    config: Config,
    data_axis: int,
    sizes: dict[int, Any],
    samplers: dict[int, Sampler],
    key: jax.Array,
) -> Batch:
    """`interleaved`, of only so many rows of each batch. The result is as long as each of them."""
    *lead, total = batches[min(batches)].valid.shape
    if lead:

        def one(batches: dict[int, Batch], key: jax.Array) -> Batch:
            return shared_out(batches, config, data_axis, sizes, samplers, key)

        return jax.vmap(one)(batches, jax.random.split(key, lead[0]))
    axes, peers, rows = batch_splits(data_axis), config.peers, total // config.peers.count

    def local(batches: dict[int, Batch], sizes: dict[int, jax.Array], key: jax.Array) -> Batch:
        owner, is_possible = _owners(list(sizes.values()), total)
        turn_key, row_key = jax.random.split(key)
        if peers.axes:  # Each shard must have the same chance to draw a buffer's rows.
            first = (
                peers.index() + jax.random.randint(turn_key, (), 0, peers.count, jnp.int32)
            ) * rows
            owner = take(owner, (first + iota(rows)) % total)
        order, chosen = jnp.zeros_like(owner), {}
        for place, (number, batch) in enumerate(batches.items()):
            # Any run of a built-in sampler's rows is a fair sample. A user's may come in any order.
            row = running_sum(owner == place) - 1
            if samplers[number]._is_user_written():
                row = take(jax.random.permutation(row_key, iota(rows)), row)
            order = jnp.where(owner == place, place * rows + row, order)
            if samplers[number]._normalizes_batch:
                largest = peers.max(jnp.max(jnp.where(owner == place, take(batch.weight, row), 0)))
                batch = batch.replace(weight=batch.weight / jnp.where(largest > 0, largest, 1))
            chosen[number] = batch
        return _joined(chosen, order, axes, is_possible)

    splits = dict.fromkeys(batches, axes), None, None
    return on_shards(config, local, splits, axes)(_all_conformed(batches, data_axis), sizes, key)


def _owners(sizes: list[jax.Array], total: int) -> tuple[jax.Array, jax.Array]:
    """Says which of the sizes each row counts toward, and whether they add up to the total."""
    each = jnp.stack([size.astype(jnp.float32) for size in sizes])[:, None]
    is_possible = jnp.all(each >= 0) & (jnp.sum(each) == total)
    row = iota(total).astype(jnp.float32)[None]
    times = jnp.where(row < each, (row + 0.5) / jnp.maximum(each, 1), 2)
    return jnp.argsort(times.reshape(-1))[:total].astype(jnp.int32) // total, is_possible


def _joined(batches: dict[int, Batch], order: Any, axes: Batch, is_valid: Any = None) -> Batch:
    """Puts the batches end to end, and takes these rows, or zeros unless `is_valid`."""

    def joined(axis: int, *trees: Any) -> Any:
        def move(*leaves: jax.Array) -> jax.Array:
            rows = jnp.take(jnp.concatenate(leaves, axis), order, axis, mode="clip")
            return rows if is_valid is None else jnp.where(is_valid, rows, jnp.zeros_like(rows))

        return jax.tree.map(functools.partial(bitwise, move), *trees)

    numbered = (
        batch.replace(id=jnp.pad(batch.id, ((0, 0), (0, 1)), constant_values=np.uint32(i)))
        for i, batch in batches.items()
    )
    return jax.tree.map(joined, axes, *numbered)


def _all_conformed(batches: dict[int, Batch], axis: int) -> dict[int, Batch]:
    first = min(batches)
    return {i: _conformed(batch, i, batches[first], first, axis) for i, batch in batches.items()}


def _conformed(batch: Batch, number: int, like: Batch, first: int, axis: int) -> Batch:
    """Returns the batch with its data in the structure of another's, or says how they differ."""
    fault = f"buffers[{number}] does not give the same kind of data as buffers[{first}]"
    fix = "Make them from examples of the same fields, shapes and dtypes, with views that match."
    try:
        leaves = leaves_like(like.data, batch.data, "data")
    except ValueError as error:
        raise ValueError(f"{fault}: {error}. {fix}") from None
    structure: Any = jax.tree.structure(like.data)
    for (path, want), got in zip(jax.tree.leaves_with_path(like.data), leaves, strict=True):
        if (a := _row_type(got, axis)) != (b := _row_type(want, axis)):
            name = jax.tree_util.keystr(path)
            raise ValueError(f"{fault}: a row of data{name} is {a}, and not {b}. {fix}")
    return batch.replace(data=structure.unflatten(leaves))


def _row_type(node: Any, axis: int) -> str:
    if not isinstance(node, jax.Array):
        return f"a {type(node).__name__}"
    return f"{node.dtype}{[*node.shape[:axis], *node.shape[axis + 1 :]]}"
