"""An unsharded buffer of `Items` or `Windows` seen as flashbax sees it: a ring of rows per stream.

The functions that only read also take a stack of buffers.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jreplay._base.pytree import PyTree
from jreplay._core.buffer import Buffer
from jreplay._core.running import change
from jreplay._core.shard import Shard
from jreplay._kernels import NOWHERE, iota, put_distinct
from jreplay._stores.table import Table
from jreplay._stores.trajectories import Trajectories


class Marks(NamedTuple):
    """Where each stream stands, as arrays `[streams]`. Rows count from the stream's own first."""

    next_row: jax.Array
    rows_in_use: jax.Array
    drawable: jax.Array
    oldest_entry_row: jax.Array
    oldest_serial: jax.Array


def _store_of(buffer: Buffer) -> Table | Trajectories:
    store = buffer._shard.store
    assert isinstance(store, Table | Trajectories)
    return store


def marks(buffer: Buffer) -> Marks:
    """Returns the counters of the rings."""
    store = _store_of(buffer)
    return Marks(
        next_row=store.next_row(),
        rows_in_use=store.ring.slots - store.space(),
        drawable=store.ring.ready,
        oldest_entry_row=store.oldest_entry_row(),
        oldest_serial=store.ring.serial,
    )


@jax.jit
def all_rows(buffer: Buffer) -> PyTree:
    """Returns leaves `[streams, rows, ...]`, in the order of storage, unused rows included."""
    if buffer._stacked:
        return jax.vmap(all_rows)(buffer)
    store = _store_of(buffer)
    return store.columns.read(iota(store.ring.positions).reshape(store.ring.streams, -1))


def rows_at(buffer: Buffer, stream: jax.Array, row: jax.Array, mask: jax.Array) -> PyTree:
    """Returns these rows of these streams of one buffer, and zeros where the mask is false."""
    store = _store_of(buffer)
    position = (stream * store.ring.slots + row).astype(jnp.int32)
    return store.columns.read(jnp.where(mask, position, NOWHERE))


def renew_waiting(buffer: Buffer, steps: int) -> Buffer:
    """Gives today's default priority to the incomplete windows that so many steps can complete."""
    store = _store_of(buffer)
    if buffer._shard.priority is None or not isinstance(store, Trajectories):
        return buffer
    windows = -(-min(steps, store.length - 1) // store.stride)
    # Outside `jit` a compiled call copies the buffer, so none is made for nothing.
    return _renew_waiting(buffer, windows) if windows else buffer


@functools.partial(jax.jit, static_argnums=1)
def _renew_waiting(buffer: Buffer, most: int) -> Buffer:
    def renew(shard: Shard) -> Shard:
        assert shard.priority is not None
        ring = shard.store.ring
        offset, position = ring.band(ring.ready, most)
        position = jnp.where(offset < ring.held[None], position, NOWHERE)
        default = jnp.full(position.shape, shard.max_priority)
        return shard.replace(priority=put_distinct(shard.priority, position, default))

    return change(buffer, renew)
