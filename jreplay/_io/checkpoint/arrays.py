"""A shard's state under the names of the stored form. Everything here is traced.

When a private field changes, change the translation and leave the stored names and their meanings
as they are. `scalars.py`, `description.py` and `structure.py` translate the manifest's names.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base.pytree import PyTree
from jreplay._base.schema import Field, is_key
from jreplay._core.config import Config
from jreplay._core.shard import Shard
from jreplay._kernels.indexing import NOWHERE, iota, put, take
from jreplay._stores.eviction import Overwrite, Reject, Reservoir, WhenFull
from jreplay._stores.ring import wrap

Arrays = dict[str, Any]

WHEN_FULL: dict[str, Callable[[], WhenFull]] = {
    "Overwrite": Overwrite,
    "Reject": Reject,
    "Reservoir": lambda: Reservoir(key=jax.random.key(0)),  # The saved seeds replace its own.
}

# Each stored name, and the attributes that lead to it from a shard. No shard has them all.
_PER_STREAM = {
    "oldest_slot": "store.ring.tail",
    "oldest_serial": "store.ring.serial",
    "entries": "store.ring.held",
    "waiting": "store.ring.waiting",
    "rows": "store.stored",
    "newest_row": "store.head",
    "clock": "store.clock",
    "episode_steps": "store.elapsed",
    "seed": "store.rule.seed",
    "offered": "store.rule.offered",
}
_PER_SLOT = {
    "priority": "priority",
    "entry_clock": "store.anchor",
    "marks": "store.marks",
    "writes": "store.rule.writes",
}
# The columns, and the parts of an item that each holds.
_COLUMNS = {
    "store.columns": ("item",),
    "store.obs": ("obs",),
    "store.reward": ("reward",),
    "store.other": ("action", "extras"),
}


def _get(node: Any, path: str) -> Any:
    for name in path.split("."):
        node = getattr(node, name, None)
    return node


def _set(node: Any, path: str, value: Any) -> Any:
    name, _, rest = path.partition(".")
    return node.replace(**{name: _set(getattr(node, name), rest, value) if rest else value})


def _present(shard: Shard, table: dict[str, str]) -> dict[str, str]:
    return {name: path for name, path in table.items() if _get(shard, path) is not None}


def blank(config: Config, scalars: Arrays, has_priorities: bool) -> Shard:
    """Returns an empty shard with the saved settings and statistics."""
    rule = WHEN_FULL[config.when_full]()
    settings = scalars["view"]._checked(), scalars["sampler"]._checked(), rule
    fields, streams = config.schema.tree(), config.local_streams
    shard = Shard.empty(fields, streams, config.slots, *settings, config.peers)
    return shard.replace(
        priority=jnp.ones(streams * config.slots, jnp.float32) if has_priorities else None,
        max_priority=scalars["max_priority"],
        ignored=scalars["ignored"],
    )


def read_streams(shard: Shard) -> Arrays:
    """Returns arrays `[streams, ...]`."""
    return {name: _get(shard, path) for name, path in _present(shard, _PER_STREAM).items()}


def write_streams(shard: Shard, arrays: Arrays) -> Shard:
    """The inverse of `read_streams`."""
    for name, path in _present(shard, _PER_STREAM).items():
        shard = _set(shard, path, arrays[name])
    return shard


def read_slots(shard: Shard, start: jax.Array, number: int) -> Arrays:
    """Returns arrays `[streams, number, ...]`: so many slots of every stream, from `start`."""
    row = _rows(shard, start, number)
    arrays = {name: take(_get(shard, p), row) for name, p in _present(shard, _PER_SLOT).items()}
    row = jnp.where(_in_use(shard, start + iota(number)), row, NOWHERE)  # Which reads as zeros.
    for path, parts in _COLUMNS.items():
        if (columns := _get(shard, path)) is not None:
            names = _names(parts, columns.schema.tree())
            leaves = zip(names, jax.tree.leaves(columns.read(row)), strict=True)
            arrays |= {name: _encode(leaf) for name, leaf in leaves if leaf.size}
    return arrays


def write_slots(shard: Shard, arrays: Arrays, start: jax.Array) -> Shard:
    """The inverse of `read_slots`."""
    row = _rows(shard, start, next(iter(arrays.values())).shape[1])
    for name, path in _present(shard, _PER_SLOT).items():
        shard = _set(shard, path, put(_get(shard, path), row, arrays[name]))

    def value(name: str, field: Field) -> jax.Array:
        if math.prod(field.shape):
            return _decode(arrays[name], field.dtype)
        return jnp.zeros(row.shape + field.shape, field.dtype)

    for path, parts in _COLUMNS.items():
        if (columns := _get(shard, path)) is not None:
            schema = columns.schema
            leaves = map(value, _names(parts, schema.tree()), schema.fields)
            shard = _set(shard, path, columns.write(row, schema.structure.unflatten(leaves)))
    return shard


def _rows(shard: Shard, start: jax.Array, number: int) -> jax.Array:
    ring = shard.store.ring
    return iota(ring.streams)[:, None] * ring.slots + start + iota(number)[None]


def _in_use(shard: Shard, slot: jax.Array) -> jax.Array:
    """Flags `[streams, len(slot)]`. The others may still hold what was cleared or popped."""
    counters = {name: array[:, None] for name, array in read_streams(shard).items()}
    slots = shard.store.ring.slots
    if "rows" in counters:
        return wrap(counters["newest_row"] - slot[None], slots) < counters["rows"]
    return wrap(slot[None] - counters["oldest_slot"], slots) < counters["entries"]


def _names(parts: tuple[str, ...], fields: PyTree) -> list[str]:
    trees = zip(parts, fields if len(parts) > 1 else (fields,), strict=True)
    return [f"{part}_{i}" for part, tree in trees for i in range(len(jax.tree.leaves(tree)))]


def _stored_dtype(dtype: Any) -> Any:
    """Only dtypes that every reader of Zarr knows are stored."""
    if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32:
        bits = jnp.finfo(dtype).bits
        return jnp.dtype(f"uint{bits}" if bits >= 8 else "float32")
    if jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits < 8:
        return jnp.dtype("int8")
    return dtype


def _convert(value: jax.Array, dtype: Any) -> jax.Array:
    if jnp.issubdtype(value.dtype, jnp.floating) != jnp.issubdtype(dtype, jnp.floating):
        return lax.bitcast_convert_type(value, dtype)
    return value.astype(dtype)


def _encode(value: jax.Array) -> jax.Array:
    if is_key(value.dtype):
        return jax.random.key_data(value)
    return _convert(value, _stored_dtype(value.dtype))


def _decode(stored: jax.Array, dtype: Any) -> jax.Array:
    if is_key(dtype):
        return jax.random.wrap_key_data(stored, dtype=dtype)
    return _convert(stored, dtype)
