"""Swaps an item's large leaves for row numbers in pools, and back.

The buffer stores, draws and stacks the numbers as it would any other leaf, so no view, sampler or
eviction rule knows of the pools. A row is freed when a sweep finds that no slot in use names it.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from jreplay._base.pytree import Node, PyTree, static
from jreplay._base.schema import Field, Schema
from jreplay._base.warn import warn
from jreplay._core.buffer import Buffer, state_of
from jreplay._core.config import Config
from jreplay._core.shard import Shard
from jreplay._memory.inputs import to_host
from jreplay._memory.record import is_plain
from jreplay._memory.storage import Storage
from jreplay._saving import arrays
from jreplay._stores.saved import Arrays
from jreplay._views.base import EpisodeView, View


class Offloaded(Node):
    """Stands in for a large leaf, in items and so in every record that a view makes of them."""

    number: Any
    pool: int = static()


def _is_offloaded(node: Any) -> bool:
    return isinstance(node, Offloaded)


def _row_bytes(field: Field) -> int:
    return math.prod(field.shape) * field.dtype.itemsize if is_plain(field.dtype) else 0


def _saved_leaves(schema: Schema, view: View) -> dict[str, int]:
    """Returns the leaves that views only move about, by their names in a checkpoint."""
    tree = schema.structure.unflatten(range(len(schema.fields)))
    parts = {"item": tree}
    if isinstance(view, EpisodeView):
        parts = {name: getattr(tree, name) for name in ("obs", "action", "extras")}
    return {
        f"{name}_{i}": leaf
        for name, part in parts.items()
        for i, leaf in enumerate(jax.tree.leaves(part))
    }


class Offload:
    """`schema` is that of the user's items, and `kept` that of the buffer's."""

    def __init__(self, config: Config, view: View, storage: Storage) -> None:
        self.schema, self.storage = (schema := config.schema), storage
        large = {
            name: leaf
            for name, leaf in _saved_leaves(schema, view).items()
            if _row_bytes(schema.fields[leaf]) >= storage.least_bytes
        }
        if not large:
            warn(
                f"{storage.option} has no effect: it applies to leaves of {storage.least_bytes} "
                "bytes or more, and the item has none."
            )
        self._names, self._fields = tuple(large), [schema.fields[leaf] for leaf in large.values()]
        self.pools = storage.pools(list(map(_row_bytes, self._fields)), config.capacity)
        self.pool_of = {leaf: pool for pool, leaf in enumerate(large.values())}
        """The pool of each large leaf, by the leaf's number."""
        self.next_of: dict[int, int] = {}
        """The leaf of `next_obs` for each large one of `obs`. The two share a pool."""
        if isinstance(view, EpisodeView):
            tree = schema.structure.unflatten(range(len(schema.fields)))
            pairs = zip(jax.tree.leaves(tree.obs), jax.tree.leaves(tree.next_obs), strict=True)
            self.next_of = {leaf: later for leaf, later in pairs if leaf in self.pool_of}
            self.pool_of |= {later: self.pool_of[leaf] for leaf, later in self.next_of.items()}
        fields: list[Any] = list(schema.fields)
        for leaf, pool in self.pool_of.items():
            fields[leaf] = Offloaded(number=Field((), np.dtype(np.int32)), pool=pool)
        self.kept = Schema.of(schema.structure.unflatten(fields))

    def example(self) -> PyTree:
        """Returns an example of what the buffer keeps."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.kept.tree())

    def as_rows(self, pool: int, leaf: np.ndarray) -> np.ndarray:
        """Returns the bytes of a leaf `[*lead, ...]` as `uint8[*lead, row_bytes]`."""
        field = self._fields[pool]
        lead = leaf.shape[: leaf.ndim - len(field.shape)]
        return np.ascontiguousarray(leaf).reshape(*lead, math.prod(field.shape)).view(np.uint8)

    def as_values(self, pool: int, rows: np.ndarray) -> np.ndarray:
        """Returns rows of bytes in their leaf's dtype, still flat."""
        return rows.view(self._fields[pool].dtype)

    def stow(self, pool: int, leaf: np.ndarray, mask: Any = True) -> np.ndarray:
        """Stores the unmasked rows of a leaf, and returns their numbers."""
        rows = self.as_rows(pool, leaf)
        return self.pools[pool].add(rows, np.broadcast_to(mask, rows.shape[:-1]))

    def fetch(self, tree: PyTree, deliver: Any = np.asarray) -> PyTree:
        """Returns the tree with `deliver(leaf)` in place of each `Offloaded`."""
        nodes, structure = jax.tree.flatten(tree, _is_offloaded)
        for pool in range(len(self.pools)):
            places = [i for i, x in enumerate(nodes) if _is_offloaded(x) and x.pool == pool]
            numbers = [to_host(nodes[i].number) for i in places]
            for i, leaf in zip(places, self._read(pool, numbers), strict=True):
                nodes[i] = deliver(leaf)
        return jax.tree.unflatten(structure, nodes)

    def _read(self, pool: int, numbers: list[np.ndarray]) -> list[np.ndarray]:
        field = self._fields[pool]
        rows = self.pools[pool].read(np.concatenate(numbers, axis=None)).view(field.dtype)
        ends = np.cumsum([x.size for x in numbers]).tolist()
        pairs = zip(numbers, ends, strict=True)
        return [rows[end - x.size : end].reshape(x.shape + field.shape) for x, end in pairs]

    def fetched(self, part: Arrays) -> Arrays:
        """Turns a part of the buffer into one of a checkpoint."""
        large = {}
        for pool, name in enumerate(self._names):
            if name in part:
                (leaf,) = self._read(pool, [to_host(part[name])])
                large[name] = leaf.view(arrays.stored_dtype(leaf.dtype))
        return part | large

    def stowed(self, part: Arrays) -> Arrays:
        """The inverse of `fetched`."""
        names = [(pool, name) for pool, name in enumerate(self._names) if name in part]
        return part | {name: self.stow(pool, to_host(part[name])) for pool, name in names}

    def sweep(self, buffer: Buffer, pinned: dict[int, np.ndarray]) -> None:
        """Frees the rows that neither the buffer nor `pinned`, by pool, names."""
        for pool, numbers in enumerate(_numbers(state_of(buffer), self._names)):
            self.pools[pool].keep_only(np.append(to_host(numbers), pinned.get(pool, 0)))

    def outer(self, config: Config) -> Config:
        """Returns the buffer's config as it is to the user."""
        return dataclasses.replace(config, schema=self.schema)

    def inner(self, config: Config) -> Config:
        """The inverse of `outer`."""
        return dataclasses.replace(config, schema=self.kept)


@functools.partial(jax.jit, static_argnums=1)
def _numbers(shard: Shard, names: tuple[str, ...]) -> list[jax.Array]:
    slots = arrays.read_slots(shard, jax.numpy.int32(0), shard.store.ring.slots)
    return [slots[name] for name in names]
