"""The pure functions that move all the data: `resize` and `remove`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.schema import Shape
from jreplay._core import dealing, verbs
from jreplay._core.buffer import Buffer, check_buffer
from jreplay._core.config import Config, check_capacity, check_sharding, check_streams
from jreplay._core.running import ask, rebuild
from jreplay._core.shard import Shard
from jreplay._core.sharding import SHARD, on_shards
from jreplay._kernels import NOWHERE
from jreplay._samplers.prioritized import Prioritized
from jreplay._samplers.uniform import Uniform
from jreplay._stores.eviction import Overwrite
from jreplay._views.base import EpisodeView

_MOVED_BYTES = 2**24
"""So much moves to the new streams at a time."""


def remove(buffer: Buffer, id: ArrayLike) -> Buffer:
    """Returns the buffer without these items or, under a view of `Step`s, their whole episodes.

    The rest keeps its order and priorities, and the slots are free again. This copies the buffer,
    so it is for rare use. Earlier ids may become stale: pass all in one call. `Windows` and
    `Reservoir` refuse it.

    Args:
        buffer: The buffer.
        id: From a batch, `entries` or `newest`, under any leading axes. An id of zeros names
            nothing. A stale one is ignored, and `stats` counts it.

    Examples:
        >>> buffer = jreplay.extend(jreplay.init(0, 10), jnp.arange(5))
        >>> print(jreplay.contents(jreplay.remove(buffer, jreplay.entries(buffer).id[1:3])))
        [0 3 4]
    """
    check_buffer(buffer)
    buffer._shard.store.check_remove()
    return without(buffer, verbs.check_id(id))


@jax.jit
def without(buffer: Buffer, id: jax.Array) -> Buffer:
    """The compiled part of `remove`."""
    buffer._config.check_whole("id", id)
    return rebuild(buffer, Shard.without, id.reshape(-1, 2)) if id.size else buffer


def resize(
    buffer: Buffer, capacity: int | float, *, streams: int | tuple[int, ...] | None = None
) -> Buffer:
    """Returns a buffer of another capacity. Shrinking keeps each stream's newest, or its best.

    Priorities and open episodes survive, and earlier ids become stale. A resize that would break a
    `Reservoir`'s law, or drop what a `Reject` buffer accepted, is refused.

    Args:
        buffer: The buffer.
        capacity: As in `init`. Static.
        streams: New streams, as in `init`, for a run that resumes with more environments or fewer.
            This ends the open episodes. Episodes, or under `Items` the items, are then dealt to the
            new streams, newest first, until those are full. An episode that does not fit is split,
            and its earlier part truncated; no stack or burn-in changes. This runs on the host,
            outside `jit`. `Windows`, `Reservoir` and `KeepBest` refuse it.

    Examples:
        >>> buffer = jreplay.extend(jreplay.init(0, 10), jnp.arange(5))
        >>> print(jreplay.contents(jreplay.resize(buffer, 2)))
        [3 4]
        >>> print(jreplay.contents(jreplay.resize(buffer, 4, streams=2)))
        [1 3 2 4]
    """
    if streams is None:
        return reslot(buffer, check_resize(buffer, capacity), keep_ids=False)
    shape = check_new_streams(buffer, streams)
    slots = check_capacity(capacity, shape, buffer._shard.view)
    return restream(buffer, shape, slots, plan_deal(buffer, shape, slots))


def check_resize(buffer: Buffer, capacity: Any) -> int:
    """Returns the slots for `reslot`, or raises."""
    slots = check_capacity(capacity, check_buffer(buffer).streams, buffer._shard.view)
    buffer._shard.store.check_resize(slots)
    return slots


@functools.partial(jax.jit, static_argnames=("slots", "keep_ids"))
def reslot(buffer: Buffer, slots: int, keep_ids: bool) -> Buffer:
    """The compiled part of `resize`."""
    resized = rebuild(buffer, functools.partial(Shard.resized, slots=slots, keep_ids=keep_ids))
    return resized.replace(_config=dataclasses.replace(buffer._config, slots=slots))


def check_new_streams(buffer: Buffer, streams: Any) -> Shape:
    """Accepts streams that the buffer's shards can divide."""
    config, shape = check_buffer(buffer), check_streams(streams)
    if config.mesh is not None:
        check_sharding(NamedSharding(config.mesh, PartitionSpec(config.peers.axes)), shape)
    return shape


def plan_deal(buffer: Buffer, streams: Shape, slots: int) -> dealing.Deal | None:
    """Returns how the data moves to these streams, or None if they are as many as before."""
    view, store, number = buffer._shard.view, buffer._shard.store, math.prod(streams)
    if number == math.prod(buffer.streams):
        store.check_resize(slots)
        return None
    store.check_deal(dropped=0)
    unused = verbs.space(buffer)
    if checks.is_traced(unused) or not unused.is_fully_addressable:
        raise TypeError(
            "resize deals episodes to new streams on the host, so with streams it must run outside "
            "jit and vmap, in a process that holds the whole buffer."
        )
    if isinstance(view, EpisodeView):
        census = verbs.census(buffer)._replace(newest_obs=None)
        extent, shows_starts = view._extent(), view._shows_episode_starts
        return dealing.deal_episodes(jax.device_get(census), extent, shows_starts, number, slots)
    held = buffer._config.slots - np.ravel(unused)
    store.check_deal(dropped=max(int(held.sum()) - number * slots, 0))
    return dealing.deal_items(held, number, slots)


def restream(buffer: Buffer, streams: Shape, slots: int, deal: dealing.Deal | None) -> Buffer:
    """Carries out the plan. The old buffer stays as it is."""
    old, config = buffer._config, dataclasses.replace(buffer._config, streams=streams, slots=slots)
    if deal is None:
        return verbs.truncate(reslot(buffer, slots, keep_ids=False).replace(_config=config))
    # `listing` numbers the slots in use within each shard.
    used = old.slots - np.asarray(verbs.space(buffer)).reshape(old.peers.count, -1)
    n = (used.cumsum(axis=1) - used).ravel()[deal.stream] + deal.offset
    n = np.where(deal.mask & (deal.offset >= 0), n, NOWHERE).astype(np.int32)
    owner = (deal.stream // old.local_streams).astype(np.int32)
    columns = [owner, n, deal.mask, deal.ends]
    if buffer._shard.priority is not None:
        priorities = np.asarray(_priorities(buffer))[deal.stream, deal.entry]
        default = np.asarray(verbs.stats(buffer).max_priority)
        columns.append(np.where(deal.entry < 0, default, priorities))

    target = _empty(buffer, config)
    length = min(slots, max(_MOVED_BYTES // (max(old.schema.nbytes, 16) * n.shape[1]), 1))
    for start in range(0, len(n), length):
        parts = [column[start : start + length] for column in columns]
        chunk = (np.pad(part, ((0, length - len(part)), (0, 0))) for part in parts)
        # Unless this waits, chunks can pile up in the queue of the device.
        target = jax.block_until_ready(_move(target, buffer, *chunk))
    return _take_over(target, buffer, deal.slots.astype(np.int32))


@jax.jit
def _priorities(buffer: Buffer) -> jax.Array:
    return ask(buffer, lambda shard: shard.store.ring.oldest_first(shard.priority), result=0)


# The unused arrays say which device the result belongs on.
@functools.partial(jax.jit, static_argnums=1, keep_unused=True)
def _empty(buffer: Buffer, config: Config) -> Buffer:
    """Returns an empty buffer with the cheapest sampler that keeps what priorities there are."""

    def local(old: Shard) -> Shard:
        sampler = (Uniform() if old.priority is None else Prioritized())._checked()
        # The episodes are known, and the blank steps before a lost beginning must stay in theirs.
        is_episodic = isinstance(old.view, EpisodeView)
        view = old.view.replace(check_joins=False) if is_episodic else old.view
        return Shard.empty(config, view, jax.tree.map(jnp.asarray, sampler), Overwrite())

    return Buffer(_shard=ask(buffer, local, result=SHARD), _config=config)


@functools.partial(jax.jit, donate_argnums=0)
def _move(
    target: Buffer, source: Buffer, owner: Any, n: Any, mask: Any, ends: Any, priority: Any = None
) -> Buffer:
    def listed(shard: Shard, owner: jax.Array, n: jax.Array) -> Any:
        own = jnp.where(owner == shard.peers.index(), n, NOWHERE)
        return shard.peers.merge(shard.store.listing(own)[0])

    lead = (len(n), *target.streams)
    items = ask(source, listed, owner.ravel(), n.ravel(), result=None)
    if isinstance(source._shard.view, EpisodeView):
        items = items.replace(truncated=items.truncated | (ends.ravel() & ~items.terminated))
    leaves = [leaf.reshape(lead + leaf.shape[1:]) for leaf in jax.tree.leaves(items)]
    priority = None if priority is None else priority.reshape(lead)
    return verbs.write(target, leaves, mask.reshape(lead), priority, timed=True)


@functools.partial(jax.jit, donate_argnums=0)
def _take_over(target: Buffer, source: Buffer, slots: jax.Array) -> Buffer:
    method = functools.partial(Shard.taking_over, layout=target._config.layout)
    take_over = on_shards(target._config, method, (SHARD, SHARD, 0), SHARD)
    return target.replace(_shard=take_over(target._shard, source._shard, slots))
