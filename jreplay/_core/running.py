"""Runs a method of `Shard` on each shard of a buffer. Everything here is traced."""

import functools
from collections.abc import Callable
from typing import Any

from jreplay._base.peers import keeps_its_type, mark_varying
from jreplay._base.pytree import PyTree
from jreplay._base.records import Batch
from jreplay._core.buffer import Buffer
from jreplay._core.config import SHARD, Split
from jreplay._core.shard import Shard
from jreplay._kernels import after


def ask(buffer: Buffer, method: Callable[..., Any], result: PyTree, *args: Any) -> Any:
    """Calls a method on each shard, with arguments that all of them share."""
    splits = (SHARD, *[None] * len(args))
    return buffer._config.run(method, (buffer._shard, *args), splits, result)


def change(buffer: Buffer, method: Callable[..., Shard], split: Split, *args: Any) -> Buffer:
    """Calls a method that writes to each shard in place, with arguments divided along one axis."""

    def ordered(shard: Shard, *args: Any) -> Shard:
        # Every write finds its positions from these counters, so it waits for what they wait for.
        counters = shard.store.stream_arrays()
        late = after(counters, (shard, args))
        shard = method(shard.replace(store=shard.store.with_stream_arrays(late)), *args)
        # Counters that the method left alone go back, so that one that does nothing costs nothing.
        now = shard.store.stream_arrays()
        now |= {name: counters[name] for name in now if now[name] is late[name]}
        return shard.replace(store=shard.store.with_stream_arrays(now))

    # A branch must not change the counters' type.
    is_ordered = buffer._config.layout.is_for_host and keeps_its_type(buffer._shard, args)
    return _replace(buffer, ordered if is_ordered else method, split, *args)


def _replace(buffer: Buffer, method: Callable[..., Shard], split: Split, *args: Any) -> Buffer:
    splits = (SHARD, *[split] * len(args))
    return buffer.replace(_shard=buffer._config.run(method, (buffer._shard, *args), splits, SHARD))


def rebuild(buffer: Buffer, method: Callable[..., Shard], *args: Any) -> Buffer:
    """Calls a method that makes some of a shard's arrays anew, in the buffer's layout."""
    method = functools.partial(method, layout=buffer._config.layout)
    return mark_varying(_replace(buffer, method, None, *args), like=buffer._shard.store.ring.held)


def batch_splits(buffer: Buffer) -> Batch:
    """Returns the axis of each part of a batch that the shards divide."""
    rows: Any = 0
    data = buffer._shard.view._batch_axis
    return Batch(data=data, id=rows, stream=rows, probability=rows, weight=rows, valid=rows)
