"""One batch from several buffers."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.records import Batch
from jreplay._core import verbs
from jreplay._core.buffer import Buffer, check_buffer
from jreplay._core.config import Config
from jreplay._core.interleaving import interleaved, shared_out
from jreplay._stores.keep_best import BY_SCORE
from jreplay._views.base import View

_NEVER_GIVEN = np.array([2**31 - 1, 0, 0], np.uint32)


def sample_mixed(
    buffers: Sequence[Buffer],
    key: jax.Array,
    sizes: Sequence[ArrayLike] | ArrayLike,
    *,
    beta: ArrayLike | None = None,
    batches: int | None = None,
    total: int | None = None,
) -> Batch:
    """Draws `sizes[i]` rows from `buffers[i]`, and interleaves them evenly.

    The weights correct for the sampler within each buffer, and not for the shares. The rows of an
    empty buffer are not valid.

    Args:
        buffers: Their views, samplers and capacities may differ, but they must give data of the
            same shapes and dtypes, and be sharded alike.
        key: A typed or legacy PRNG key.
        sizes: The rows from each buffer, which may be 0. Static, unless `total` is given.
        beta: As in `sample`, for all of them.
        batches: K, for so many batches on a leading axis, as `sample` gives for `(K, B)`. Static.
        total: The sum of `sizes`, static. They may then be traced, so that the shares change in one
            program, which costs as much as drawing `total` rows from each buffer. If traced sizes
            are negative or have another sum, no row is valid.

    Returns:
        A `Batch` of `sum(sizes)` rows. Its `id` is for `update_mixed`, and its `stream` counts
        within each row's own buffer.

    Examples:
        >>> offline, online = (jreplay.add(jreplay.init(0, 10), item) for item in (1, 2))
        >>> print(jreplay.sample_mixed((offline, online), key, (2, 4)).data)
        [2 1 2 2 1 2]
        >>> both = offline, online
        >>> mixed = jax.jit(lambda n: jreplay.sample_mixed(both, key, (n, 4 - n), total=4))
        >>> print(mixed(3).data, mixed(1).data)
        [1 1 2 1] [2 1 2 2]
    """
    configs = [check_buffer(buffer) for buffer in check_several("buffers", buffers)]
    check_alike(configs, [buffer._shard.view for buffer in buffers])
    sizes, to_draw = check_sizes(sizes, total, configs[0], len(configs))
    beta = None if beta is None else checks.real_number("beta", beta)
    key, shares = checks.random_key("key", key), None if total is None else sizes
    return _sample_mixed(tuple(buffers), key, batch_sizes(to_draw, batches), beta, shares)


def check_several(name: str, values: Any) -> Sequence[Any]:
    """Accepts a list or tuple that is not empty."""
    if not isinstance(values, list | tuple) or not values:
        got = "none" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
        raise TypeError(f"{name} must be a tuple or list with one for each source, got {got}.")
    return values


def check_sizes(
    sizes: Any, total: Any, config: Config, buffers: int
) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Returns the rows that each buffer gives, and those that it must draw for that."""
    is_array = isinstance(sizes, np.ndarray | jax.Array) and sizes.ndim == 1
    sizes = check_several("sizes", list(sizes) if is_array else sizes)
    if len(sizes) != buffers:
        raise ValueError(f"sizes has {len(sizes)} numbers for {buffers} buffers. Give one each.")
    sizes = tuple(_check_size(f"sizes[{i}]", size, total) for i, size in enumerate(sizes))
    if total is None:
        if not any(sizes):
            raise ValueError("sizes are all 0. Draw at least one row.")
        for i, size in enumerate(sizes):
            config.check_divides(f"sizes[{i}]", size)
        return sizes, sizes
    config.check_divides("total", total := checks.whole_number("total", total))
    if not any(map(checks.is_traced, sizes)) and sum(sizes) != total:
        raise ValueError(f"sizes must add up to total={total}, got {sizes}.")
    return sizes, (total,) * buffers


def _check_size(name: str, size: Any, total: Any) -> Any:
    if not checks.is_traced(size):
        return checks.whole_number(name, size, least=0)
    if total is None:
        raise TypeError(f"{name} is traced. Pass the sum of the sizes as total=, a Python number.")
    return checks.traced_integer(name, size)


def check_alike(configs: list[Config], views: list[View]) -> None:
    """Refuses buffers whose rows cannot stand in one batch."""
    for i, (config, view) in enumerate(zip(configs, views, strict=True)):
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


def batch_sizes(sizes: tuple[int, ...], batches: Any) -> tuple[tuple[int, Any], ...]:
    """Returns the number and the `batch_size` of each buffer that gives rows."""
    if batches is not None:
        batches = checks.whole_number("batches", batches)
    rows = sum(sizes) * (batches or 1)
    checks.whole_number("The sum of sizes, over all batches,", rows, most=checks.MAX_BATCH)
    return tuple((i, (batches, size) if batches else size) for i, size in enumerate(sizes) if size)


@functools.partial(jax.jit, static_argnums=2)
def _sample_mixed(
    buffers: tuple[Buffer, ...],
    key: jax.Array,
    sizes: tuple[tuple[int, Any], ...],
    beta: Any,
    shares: tuple[Any, ...] | None,
) -> Batch:
    keys = jax.random.split(key, len(buffers) + 1)
    batches = {i: verbs.sample(buffers[i], keys[i], size, beta=beta) for i, size in sizes}
    config, axis = buffers[0]._config, buffers[0]._shard.view._batch_axis
    if shares is None:
        return interleaved(batches, config, axis)
    samplers = {i: buffer._shard.sampler for i, buffer in enumerate(buffers)}
    return shared_out(batches, config, axis, dict(enumerate(shares)), samplers, keys[-1])


def update_mixed(
    buffers: Sequence[Buffer], id: ArrayLike, priority: ArrayLike, *, mask: ArrayLike | None = None
) -> tuple[Buffer, ...]:
    """Returns the buffers, each after an `update` with its own rows of a mixed batch.

    Args:
        buffers: Those that `sample_mixed` drew from, in the same order.
        id: `batch.id` from `sample_mixed`, or some rows of it, as in `update`.
        priority: As in `update`. They are errors, and leave the scores of `KeepBest` alone, unless
            all the buffers hold scores.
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
    takes = which_take([check_buffer(buffer).when_full for buffer in buffers])
    return tuple(
        verbs.update(x, own[i], priority, mask=mask) if takes[i] else x
        for i, x in enumerate(buffers)
    )


def which_take(when_full: Sequence[str]) -> list[bool]:
    """Flags the buffers that a mixed update is for. Errors must not replace scores."""
    are_scores = set(when_full) == {BY_SCORE}
    return [are_scores or rule != BY_SCORE for rule in when_full]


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
