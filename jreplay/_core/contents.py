"""Copies what a buffer stores to the host: all at once, or an episode at a time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jreplay._base import checks, versions
from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.schema import Schema, is_key
from jreplay._core.buffer import Buffer, check_buffer
from jreplay._core.running import ask
from jreplay._core.shard import Shard
from jreplay._core.verbs import space
from jreplay._kernels import iota
from jreplay._views.base import EpisodeView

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
    used, size = _plan("contents", buffer)
    shards = len(used)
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

    def joined(leaf: np.ndarray) -> np.ndarray:
        parts = [leaf[start:end] for start, end in zip(starts, ends, strict=True)]
        return np.concatenate(parts) if shards > 1 else parts[0]

    return _as_items(buffer._config.schema, list(map(joined, leaves)))


def episodes(buffer: Buffer) -> Iterator[Step]:
    """Yields each stored episode as a `Step` of NumPy arrays `[T, ...]`. Needs a view of `Step`s.

    They come one at a time, stream by stream and oldest first. A stream's first may have lost its
    beginning, and the last step of an open one is marked truncated. It runs outside `jit`.

    Examples:
        >>> buffer = jreplay.init(step, 10, view=jreplay.Transitions())
        >>> buffer = jreplay.add(jreplay.add(buffer, step.replace(terminated=True)), step)
        >>> for episode in jreplay.episodes(buffer):
        ...     print(episode.obs.shape, episode.terminated, episode.truncated)
        (1, 4) [ True] [False]
        (1, 4) [False] [ True]
    """
    checks.instance("buffer", buffer, Buffer, "a Buffer (a Memory has its own episodes method)")
    return episodes_through(lambda read: read(buffer))


def episodes_through(call: Callable[[Callable[[Buffer], Any]], Any]) -> Iterator[Step]:
    """`episodes`, of a buffer that each `call` hands to a function anew."""

    def plan(buffer: Buffer) -> tuple[np.ndarray, int, Schema]:
        used, size = _plan("episodes", buffer)
        if not isinstance(view := buffer._shard.view, EpisodeView):
            raise ValueError(
                f"episodes needs a view of Steps, such as Transitions, but {type(view).__name__} "
                "knows nothing of episodes. Use contents."
            )
        return used, size, buffer._config.schema

    used, size, schema = call(plan)

    def pieces() -> Iterator[list[np.ndarray]]:
        for shard, start in ((i, x) for i, most in enumerate(used) for x in range(0, most, size)):
            read = functools.partial(_listing, start=np.int32(start), size=size)
            leaves, held = jax.device_get(call(read))
            rows = shard * size + np.flatnonzero(held.reshape(-1, size)[shard])
            yield [leaf[rows] for leaf in leaves]

    def split() -> Iterator[Step]:
        begun: list[list[np.ndarray]] = []
        for leaves in pieces():
            steps, start = schema.structure.unflatten(leaves), 0
            for stop in (np.flatnonzero(steps.terminated | steps.truncated) + 1).tolist():
                begun.append([leaf[start:stop] for leaf in leaves])
                yield _as_items(schema, list(map(np.concatenate, zip(*begun, strict=True))))
                begun, start = [], stop
            begun.append([leaf[start:] for leaf in leaves])

    return split()


def _plan(verb: str, buffer: Buffer) -> tuple[np.ndarray, int]:
    """Returns the slots in use in each shard, and how many to read at a time."""
    config, unused = check_buffer(buffer), space(buffer)
    if checks.is_traced(unused):
        raise TypeError(
            f"{verb} returns as many rows as are stored, so it cannot run under jit or vmap. "
            "Call it outside them, or use sample or pop."
        )
    if not unused.is_fully_addressable:
        raise ValueError(
            f"{verb} needs the whole buffer in this process, but some shards are on other hosts. "
            "Save the buffer and load it in one process, or use sample or pop."
        )
    positions = config.local_streams * config.slots
    used = positions - np.asarray(unused).reshape(config.peers.count, -1).sum(axis=1)
    return used, min(positions, max(_LISTED_BYTES // max(config.schema.nbytes, 16), 1))


def _as_items(schema: Schema, leaves: list[np.ndarray]) -> PyTree:
    return schema.structure.unflatten(
        versions.wrap_key_data(leaf, field.dtype) if is_key(field.dtype) else leaf
        for field, leaf in zip(schema.fields, leaves, strict=True)
    )


@functools.partial(jax.jit, static_argnames="size")
def _listing(buffer: Buffer, start: Any, size: int) -> tuple[list[jax.Array], jax.Array]:
    def local(shard: Shard, start: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        items, held = shard.store.listing(start + iota(size))
        leaves = jax.tree.leaves(items)
        return [jax.random.key_data(x) if is_key(x.dtype) else x for x in leaves], held

    return ask(buffer, local, start, result=0)
