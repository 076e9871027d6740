"""Swaps an item's large leaves for the numbers of rows in pools, and back.

The buffer stores, draws and stacks the numbers as it would any other leaf, so no view, sampler or
eviction rule knows of the pools. A row is freed when a sweep finds that no slot in use names it.
Rows go into their pools before the buffer hears of them, so a call that fails halfway leaves only
rows that the next sweep frees.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jreplay._base.pytree import Node, PyTree, static
from jreplay._base.schema import Field, Schema, is_key
from jreplay._base.warn import warn
from jreplay._core.buffer import Buffer, state_of
from jreplay._core.config import Config
from jreplay._core.shard import Shard
from jreplay._memory.inputs import to_host
from jreplay._memory.joins import Joins, over_time
from jreplay._memory.storage import Storage
from jreplay._memory.writes import Write, leaf_numbers
from jreplay._saving import arrays
from jreplay._stores.saved import Arrays
from jreplay._views.base import EpisodeView, View

_SWEEPS_PER_LAP = 16
"""A sweep visits every slot. Between two, a pool may outgrow the capacity by this share of it."""
_LEAST_BETWEEN_SWEEPS = 256


class Pooled(Node):
    """Stands in for a large leaf, in items and so in every record that a view makes of them."""

    number: Any
    pool: int = static()


def _is_pooled(node: Any) -> bool:
    return isinstance(node, Pooled)


def _row_bytes(field: Field) -> int:
    """0 for keys and for numbers of less than a byte, which a checkpoint stores in another form."""
    info: Any = jnp.iinfo if jnp.issubdtype(field.dtype, jnp.integer) else jnp.finfo
    if is_key(field.dtype) or (field.dtype != np.bool_ and info(field.dtype).bits < 8):
        return 0
    return math.prod(field.shape) * field.dtype.itemsize


def saved_leaves(schema: Schema, view: View) -> dict[str, int]:
    """Returns the numbers of the leaves that have a column, by its name in a checkpoint."""
    parts = {"item": (tree := leaf_numbers(schema))}
    if isinstance(view, EpisodeView):
        parts = {name: getattr(tree, name) for name in ("obs", "action", "reward", "extras")}
    return {
        f"{name}_{i}": leaf
        for name, part in parts.items()
        for i, leaf in enumerate(jax.tree.leaves(part))
    }


class Codec:
    """`schema` is that of the user's items, and `kept` that of the buffer's."""

    def __init__(self, config: Config, view: View, storage: Storage) -> None:
        self.schema, self.storage = (schema := config.schema), storage
        large = {
            name: leaf
            for name, leaf in saved_leaves(schema, view).items()
            # Views compute with rewards, and only move the other leaves about.
            if _row_bytes(schema.fields[leaf]) >= storage.least_bytes and "reward" not in name
        }
        if not large:
            warn(
                f"{storage.option} has no effect: it applies to leaves of {storage.least_bytes} "
                "bytes or more, and the item has none."
            )
        self._names, self._fields = tuple(large), [schema.fields[leaf] for leaf in large.values()]
        self.pools = storage.pools(list(map(_row_bytes, self._fields)), config.capacity)
        self._pool_of = {leaf: pool for pool, leaf in enumerate(large.values())}
        if isinstance(view, EpisodeView):
            tree = leaf_numbers(schema)
            pairs = zip(jax.tree.leaves(tree.obs), jax.tree.leaves(tree.next_obs), strict=True)
            self._pool_of |= {b: self._pool_of[a] for a, b in pairs if a in self._pool_of}
        fields: list[Any] = list(schema.fields)
        for leaf, pool in self._pool_of.items():
            fields[leaf] = Pooled(number=Field((), np.dtype(np.int32)), pool=pool)
        self.kept = Schema.of(schema.structure.unflatten(fields))

    def outer(self, config: Config) -> Config:
        """Returns the buffer's config as it is to the user."""
        return dataclasses.replace(config, schema=self.schema)

    def inner(self, config: Config) -> Config:
        """The inverse of `outer`."""
        return dataclasses.replace(config, schema=self.kept)

    def example(self) -> PyTree:
        """Returns an example of what the buffer keeps."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.kept.tree())

    def encode(self, write: Write, streams: int, joins: Joins | None) -> Write:
        """Stores the large leaves of the unmasked steps. `joins` stays where it is.

        An `obs` that continues its episode gets the row of the `next_obs` before it. So a frame is
        stored once, and the buffer, which can compare only the numbers, finds the same joins.
        """
        taken, leaves = write.taken(streams), list(write.leaves)
        for leaf, pool in self._pool_of.items():
            if joins is None or leaf not in joins.obs:
                leaves[leaf] = self._store(pool, leaves[leaf], taken).ravel()
        if joins is not None:
            newest = joins.newest and list(map(self._decoded, joins.obs, joins.newest))
            continues = joins.continuing(write, newest)
            for i, (obs, next_obs) in enumerate(zip(joins.obs, joins.next_obs, strict=True)):
                if obs in self._pool_of:
                    own = self._store(self._pool_of[obs], leaves[obs], taken & ~continues)
                    first = joins.newest[i] if joins.newest else own[0]
                    before = over_time(first, leaves[next_obs], taken)[:-1, :, 0]
                    leaves[obs] = np.where(continues, before, own).ravel()
        return write._replace(leaves=leaves)

    def encode_values(self, leaves: list[Any]) -> list[Any]:
        """Stores the large ones among the checked leaves of a `rewrite`."""
        leaves = list(leaves)
        for leaf, pool in self._pool_of.items():
            if leaves[leaf] is not None:
                with np.errstate(over="ignore", invalid="ignore"):  # Only under the mask.
                    values = to_host(leaves[leaf]).astype(self._fields[pool].dtype)
                leaves[leaf] = self._store_all(pool, values)
        return leaves

    def _store(self, pool: int, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Stores a row for each flag that is set, and returns numbers in the shape of the mask."""
        rows = values.ravel().view(np.uint8).reshape(*mask.shape, self.pools[pool].row_bytes)
        return self.pools[pool].add(rows, mask)

    def _store_all(self, pool: int, values: np.ndarray) -> np.ndarray:
        lead = values.shape[: values.ndim - len(self._fields[pool].shape)]
        return self._store(pool, values, np.ones(lead, bool))

    def decode(self, tree: PyTree, deliver: Any = np.asarray) -> PyTree:
        """Returns the tree with `deliver(leaf)` in place of each `Pooled`."""
        nodes, structure = jax.tree.flatten(tree, _is_pooled)
        for pool in {node.pool for node in nodes if _is_pooled(node)}:
            places = [i for i, x in enumerate(nodes) if _is_pooled(x) and x.pool == pool]
            numbers = [to_host(nodes[i].number) for i in places]
            for i, leaf in zip(places, self._read(pool, numbers), strict=True):
                nodes[i] = deliver(leaf)
        return jax.tree.unflatten(structure, nodes)

    def _decoded(self, leaf: int, kept: np.ndarray) -> np.ndarray:
        if (pool := self._pool_of.get(leaf)) is None:
            return kept
        return self.pools[pool].read(kept).view(self._fields[pool].dtype).ravel()

    def _read(self, pool: int, numbers: list[np.ndarray]) -> list[np.ndarray]:
        field = self._fields[pool]
        rows = self.pools[pool].read(np.concatenate(numbers, axis=None)).view(field.dtype)
        ends = np.cumsum([x.size for x in numbers]).tolist()
        pairs = zip(numbers, ends, strict=True)
        return [rows[end - x.size : end].reshape(x.shape + field.shape) for x, end in pairs]

    def pooled(self) -> dict[str, tuple[Field, Any]]:
        """Returns the field of each pool, and what reads its rows, by its name in a checkpoint."""
        triples = zip(self._names, self._fields, self.pools, strict=True)
        return {name: (field, pool.read) for name, field, pool in triples}

    def fetched(self, part: Arrays) -> Arrays:
        """Turns a part of the buffer into one of the saved form."""
        large = {}
        for pool, name in enumerate(self._names):
            if name in part:
                (leaf,) = self._read(pool, [to_host(part[name])])
                large[name] = leaf.view(arrays.stored_dtype(leaf.dtype))
        return part | large

    def stowed(self, part: Arrays) -> Arrays:
        """The inverse of `fetched`."""
        names = [(pool, name) for pool, name in enumerate(self._names) if name in part]
        return part | {name: self._store_all(pool, to_host(part[name])) for pool, name in names}

    def needs_sweep(self, capacity: int) -> bool:
        most = max(capacity // _SWEEPS_PER_LAP, _LEAST_BETWEEN_SWEEPS)
        return any(pool.added >= most for pool in self.pools)

    def sweep(self, buffer: Buffer) -> None:
        """Frees the rows that the buffer does not name."""
        for pool, numbers in zip(self.pools, _numbers(state_of(buffer), self._names), strict=True):
            pool.keep_only(to_host(numbers))

    @property
    def row_bytes(self) -> int:
        """What the large leaves of one slot take, before any compression."""
        return sum(pool.row_bytes for pool in self.pools)

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self.pools)


@functools.partial(jax.jit, static_argnums=1)
def _numbers(shard: Shard, names: tuple[str, ...]) -> list[jax.Array]:
    slots = arrays.read_slots(shard, jnp.int32(0), shard.store.ring.slots)
    return [slots[name] for name in names]
