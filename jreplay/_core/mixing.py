"""One batch from several buffers."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.bits import bitwise
from jreplay._base.matching import leaves_like
from jreplay._base.records import Batch
from jreplay._core import verbs
from jreplay._core.buffer import Buffer, check_buffer
from jreplay._core.config import Config
from jreplay._core.sharding import batch_splits, on_shards
from jreplay._views.base import View

_NEVER_GIVEN = np.array([2**31 - 1, 0, 0], np.uint32)


def sample_mixed(
    buffers: Sequence[Buffer],
    key: jax.Array,
    sizes: Sequence[int],
    *,
    beta: ArrayLike | None = None,
    batches: int | None = None,
) -> Batch:
    """Draws `sizes[i]` rows from `buffers[i]`, and interleaves them evenly.

    The weights correct for the sampler within each buffer, and not for the shares. The rows of an
    empty buffer are not valid.

    Args:
        buffers: Their views, samplers and capacities may differ, but they must give data of the
            same shapes and dtypes, and be sharded alike.
        key: A typed or legacy PRNG key.
        sizes: The rows from each buffer. Static, and may be 0.
        beta: As in `sample`, for all of them.
        batches: K, for so many batches on a leading axis, as `sample` gives for `(K, B)`. Static.

    Returns:
        A `Batch` of `sum(sizes)` rows. Its `id` is for `update_mixed`, and its `stream` counts
        within each row's own buffer.

    Examples:
        >>> offline, online = (jreplay.add(jreplay.init(0, 10), item) for item in (1, 2))
        >>> print(jreplay.sample_mixed((offline, online), key, (2, 4)).data)
        [2 1 2 2 1 2]
    """
    configs = [check_buffer(buffer) for buffer in check_several("buffers", buffers)]
    sizes = check_sizes(sizes, configs, [buffer._shard.view for buffer in buffers])
    beta = None if beta is None else checks.real_number("beta", beta)
    key = checks.random_key("key", key)
    return _sample_mixed(tuple(buffers), key, batch_sizes(sizes, batches), beta)


def check_several(name: str, values: Any) -> Sequence[Any]:
    """Accepts a list or tuple that is not empty."""
    if not isinstance(values, list | tuple) or not values:
        got = "none" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
        raise TypeError(f"{name} must be a tuple or list with one for each source, got {got}.")
    return values


def check_sizes(sizes: Any, configs: list[Config], views: list[View]) -> tuple[int, ...]:
    """Accepts the rows to draw from each of some buffers that can be mixed."""
    sizes = check_several("sizes", sizes.tolist() if isinstance(sizes, np.ndarray) else sizes)
    if len(sizes) != len(configs):
        raise ValueError(
            f"sizes has {len(sizes)} numbers for {len(configs)} buffers. Give one each."
        )
    sizes = tuple(checks.whole_number(f"sizes[{i}]", x, least=0) for i, x in enumerate(sizes))
    if not any(sizes):
        raise ValueError("sizes are all 0. Draw at least one row.")
    for i, (config, view) in enumerate(zip(configs, views, strict=True)):
        config.check_divides(f"sizes[{i}]", sizes[i])
        if (config.mesh, config.peers) != (configs[0].mesh, configs[0].peers):
            raise ValueError(
                f"buffers[{i}] is not sharded like buffers[0], so their rows would be on different "
                "devices. Give init the same sharding for all of them."
            )
        if view._batch_axis != views[0]._batch_axis:
            raise ValueError(
                f"One of buffers[0] and buffers[{i}] is time_major and the other is not. Give "
                "their views the same time_major."
            )
    return sizes


def batch_sizes(sizes: tuple[int, ...], batches: Any) -> tuple[tuple[int, Any], ...]:
    """Returns the number and the `batch_size` of each buffer that gives rows."""
    if batches is not None:
        batches = checks.whole_number("batches", batches)
    rows = sum(sizes) * (batches or 1)
    checks.whole_number("The sum of sizes, over all batches,", rows, most=checks.MAX_BATCH)
    return tuple((i, (batches, size) if batches else size) for i, size in enumerate(sizes) if size)


@functools.partial(jax.jit, static_argnums=2)
def _sample_mixed(
    buffers: tuple[Buffer, ...], key: jax.Array, sizes: tuple[tuple[int, Any], ...], beta: Any
) -> Batch:
    keys = jax.random.split(key, len(buffers))
    batches = {i: verbs.sample(buffers[i], keys[i], size, beta=beta) for i, size in sizes}
    return interleaved(batches, buffers[0]._config, buffers[0]._shard.view._batch_axis)


@functools.partial(jax.jit, static_argnums=(1, 2))
def interleaved(batches: dict[int, Batch], config: Config, data_axis: int) -> Batch:
    """Makes one batch of those that the buffers with these numbers gave."""
    first = min(batches)
    if batches[first].valid.ndim > 1:
        return jax.vmap(lambda batches: interleaved(batches, config, data_axis))(batches)
    batches = {
        i: _conformed(batch, i, batches[first], first, data_axis) for i, batch in batches.items()
    }
    axes = batch_splits(data_axis)

    def local(*parts: Batch) -> Batch:
        # Row j of n comes at the time (j + 1/2) / n. That order repeats as often as any common
        # divisor of the sizes, so a shard that orders its own rows orders its part of the whole.
        times = [(np.arange(len(part.id)) + 0.5) / len(part.id) for part in parts]
        order = np.argsort(np.concatenate(times), kind="stable")

        def joined(axis: int, *trees: Any) -> Any:
            def move(*leaves: jax.Array) -> jax.Array:
                return jnp.take(jnp.concatenate(leaves, axis), order, axis, mode="clip")

            return jax.tree.map(functools.partial(bitwise, move), *trees)

        numbered = (
            part.replace(id=jnp.pad(part.id, ((0, 0), (0, 1)), constant_values=np.uint32(i)))
            for i, part in zip(batches, parts, strict=True)
        )
        return jax.tree.map(joined, axes, *numbered)

    return on_shards(config, local, (axes,) * len(batches), axes)(*batches.values())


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


def update_mixed(
    buffers: Sequence[Buffer], id: ArrayLike, priority: ArrayLike, *, mask: ArrayLike | None = None
) -> tuple[Buffer, ...]:
    """Returns the buffers, each after an `update` with its own rows of a mixed batch.

    Args:
        buffers: Those that `sample_mixed` drew from, in the same order.
        id: `batch.id` from `sample_mixed`, or some rows of it, as in `update`.
        priority: As in `update`.
        mask: As in `update`.

    Examples:
        >>> empty = jreplay.init(0, 10, sampler=jreplay.Prioritized())
        >>> buffers = jreplay.add(empty, 3), jreplay.add(empty, 5)
        >>> batch = jreplay.sample_mixed(buffers, key, (2, 2))
        >>> buffers = jreplay.update_mixed(buffers, batch.id, batch.data)
        >>> print(*(jreplay.stats(buffer).max_priority for buffer in buffers))
        3.0 5.0
    """
    own = split_ids(id, len(check_several("buffers", buffers)))
    return tuple(verbs.update(x, own[i], priority, mask=mask) for i, x in enumerate(buffers))


def split_ids(id: Any, buffers: int) -> list[Any]:
    """Returns plain ids for each buffer, with zeros, which name nothing, in the others' rows."""
    id = verbs.check_id(id, is_mixed=True)
    is_on_hand = isinstance(id, np.ndarray) or (
        not checks.is_traced(id) and id.is_fully_addressable
    )
    if is_on_hand and (number := np.asarray(id)[..., 2].max(initial=0)) >= buffers:
        raise ValueError(
            f"id has rows of buffers[{number}], but there are only {buffers}. Pass all that "
            "sample_mixed was given, in the same order."
        )
    if not is_on_hand:  # The first buffer counts the rows of a missing one as stale.
        id = jnp.where(id[..., 2:] < buffers, id, _NEVER_GIVEN.reshape((1,) * (id.ndim - 1) + (3,)))
    return [id[..., :2] * (id[..., 2:] == i).astype(np.uint32) for i in range(buffers)]
