"""Ending episodes, as calls on the buffer."""

from typing import Any

import jax
import jax.numpy as jnp

from jreplay._core import running, verbs
from jreplay._core.buffer import Buffer
from jreplay._core.shard import Shard
from jreplay._kernels import index_where


def truncate(buffer: Buffer, mask: jax.Array) -> Buffer:
    return verbs.truncate(buffer, mask=mask)


def flag_newest(buffer: Buffer, mask: jax.Array) -> Buffer:
    """Marks each stream's newest `Step` as truncated, in a store that knows nothing of episodes."""
    return running.change(buffer, _flag_newest, mask, split=0)


def _flag_newest(shard: Shard, mask: jax.Array) -> Shard:
    store: Any = shard.store
    row = store.newest_rows()
    step = store.columns.read(row)
    row = index_where(mask.ravel() & (step.terminated == 0), row)
    values = jax.tree.map(lambda _: None, step).replace(truncated=jnp.ones_like(step.truncated))
    return shard.replace(store=store.rewrite(row, values))
