"""A shard's named arrays, in the dtypes that are stored. Everything here is traced."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base import versions
from jreplay._base.schema import is_key
from jreplay._core.config import Config
from jreplay._core.shard import Shard
from jreplay._kernels import iota
from jreplay._stores.eviction import Overwrite, Reject, WhenFull
from jreplay._stores.keep_best import BY_ERROR, BY_SCORE, KeepBest
from jreplay._stores.reservoir import Reservoir
from jreplay._stores.saved import Arrays

WHEN_FULL: dict[str, Callable[[], WhenFull]] = {
    "Overwrite": Overwrite,
    "Reject": Reject,
    BY_SCORE: lambda: KeepBest(by="score"),
    BY_ERROR: lambda: KeepBest(by="error"),
    "Reservoir": lambda: Reservoir(key=jax.random.key(0)),  # The saved seeds replace its own.
}


def blank(config: Config, scalars: Arrays, has_priorities: bool) -> Shard:
    """Returns an empty shard with the saved settings and statistics."""
    rule = WHEN_FULL[config.when_full]()
    settings = scalars["view"]._checked(), scalars["sampler"]._checked(), rule
    streams = config.local_streams
    shard = Shard.empty(config, *settings)
    return shard.replace(
        priority=jnp.ones(streams * config.slots, jnp.float32) if has_priorities else None,
        max_priority=scalars["max_priority"],
        ignored=scalars["ignored"],
    )


def blank_of(name: str) -> int:
    """Returns what an array holds in the slots of `blank`."""
    return 1 if name == "priority" else 0


def read_slots(shard: Shard, start: jax.Array, number: int) -> Arrays:
    """Returns arrays `[streams, number, ...]`: so many slots of every stream, from `start`."""
    return jax.tree.map(_encode, _slot_arrays(shard, start, number))


def write_slots(shard: Shard, arrays: Arrays, start: jax.Array) -> Shard:
    """The inverse of `read_slots`."""
    number = next(iter(arrays.values())).shape[1]
    wanted = jax.eval_shape(lambda: _slot_arrays(shard, start, number))
    arrays = jax.tree.map(lambda array, like: _decode(array, like.dtype), arrays, wanted)
    return shard.with_slot_arrays(_rows(shard, start, number), arrays)


def _slot_arrays(shard: Shard, start: jax.Array, number: int) -> Arrays:
    return shard.slot_arrays(_rows(shard, start, number), shard.store.in_use(start + iota(number)))


def _rows(shard: Shard, start: jax.Array, number: int) -> jax.Array:
    ring = shard.store.ring
    return iota(ring.streams)[:, None] * ring.slots + start + iota(number)[None]


def stored_dtype(dtype: Any) -> Any:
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
    return _convert(value, stored_dtype(value.dtype))


def _decode(stored: jax.Array, dtype: Any) -> jax.Array:
    if is_key(dtype):
        return versions.wrap_key_data(stored, dtype)
    return _convert(stored, dtype)
