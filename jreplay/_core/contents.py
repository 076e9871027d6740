"""Copies all that a buffer stores to the host."""

import functools
from typing import Any

import jax
import numpy as np

from jreplay._base import checks, versions
from jreplay._base.pytree import PyTree
from jreplay._base.schema import Field, is_key
from jreplay._core.buffer import Buffer, check_buffer
from jreplay._core.running import ask
from jreplay._core.shard import Shard
from jreplay._core.verbs import space
from jreplay._kernels import iota

_LISTED_BYTES = 2**20
"""`contents` reads so much at a time, so that it needs no memory for the empty slots."""


def contents(buffer: Buffer) -> PyTree:
    """Returns all that is stored, as NumPy arrays `[N, ...]`: stream by stream, oldest first.

    `Items` and `Windows` give the items; those of `Reservoir` and `KeepBest` in no order. The other
    views give `Step`s, including those that cannot be drawn yet. The last step of an open episode
    is marked truncated. N depends on the data, so this runs on the host, outside `jit`.

    Examples:
        >>> buffer = jreplay.extend(jreplay.init(0, 10, streams=2), jnp.array([[1, 10], [2, 20]]))
        >>> print(jreplay.contents(buffer))
        [ 1  2 10 20]
    """
    config, unused = check_buffer(buffer), space(buffer)
    if checks.is_traced(unused):
        raise TypeError(
            "contents returns as many rows as are stored, so it cannot run under jit or vmap. "
            "Call it outside them, or use sample or pop."
        )
    if not unused.is_fully_addressable:
        raise ValueError(
            "contents needs the whole buffer in this process, but some shards are on other hosts. "
            "Save the buffer and load it in one process, or use sample or pop."
        )
    shards, positions = config.peers.count, config.local_streams * config.slots
    used = positions - np.asarray(unused).reshape(shards, -1).sum(axis=1)
    size = min(positions, max(_LISTED_BYTES // max(config.schema.nbytes, 16), 1))
    outline = _listing.eval_shape(buffer, np.int32(0), size)[0]
    leaves = [np.empty((used.sum(), *leaf.shape[1:]), leaf.dtype) for leaf in outline]
    # Each shard fills its own part. Final observations take slots but give no rows, so gaps remain.
    starts = np.cumsum(used) - used
    ends = starts.copy()
    for start in range(0, used.max(), size):
        pieces, held = jax.device_get(_listing(buffer, np.int32(start), size))
        for shard, flags in enumerate(held.reshape(shards, size)):
            rows = shard * size + np.flatnonzero(flags)
            for leaf, piece in zip(leaves, pieces, strict=True):
                leaf[ends[shard] : ends[shard] + len(rows)] = piece[rows]
            ends[shard] += len(rows)

    def finished(field: Field, leaf: np.ndarray) -> Any:
        parts = [leaf[start:end] for start, end in zip(starts, ends, strict=True)]
        leaf = np.concatenate(parts) if shards > 1 else parts[0]
        return versions.wrap_key_data(leaf, field.dtype) if is_key(field.dtype) else leaf

    return config.schema.structure.unflatten(map(finished, config.schema.fields, leaves))


@functools.partial(jax.jit, static_argnums=2)
def _listing(buffer: Buffer, start: Any, size: int) -> tuple[list[jax.Array], jax.Array]:
    def local(shard: Shard, start: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        items, held = shard.store.listing(start + iota(size))
        leaves = jax.tree.leaves(items)
        return [jax.random.key_data(x) if is_key(x.dtype) else x for x in leaves], held

    return ask(buffer, local, start, result=0)
