"""The store of consecutive items: one row per item, and an entry wherever a window starts.

With `length=3` and `stride=2`, after 8 items in a stream of 7 rows:

    item     7   1   2   3   4   5   6
    entry    .   .   r   .   r   .   w         r: ready; w: waiting for item 8
             ^ head

Entries are evenly spaced, so their rows follow from the head, and nothing else is stored for them.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base.pytree import PyTree, static
from jreplay._kernels import NOWHERE, Layout, iota, materialize, running_sum, store_together, take
from jreplay._stores.base import Store, WriteResult
from jreplay._stores.columns import Columns
from jreplay._stores.cursor import Cursor, last_rows, newest_rows, nth_rows
from jreplay._stores.ring import Ring, wrap
from jreplay._stores.saved import data, per_stream

_COUNTERS = ("ring", "head", "stored", "since_entry")


class TrajectoryCensus(NamedTuple):
    """The counters of `Trajectories` that decide its size. Each is `[streams]`."""

    stored: Any
    since_entry: Any


class Trajectories(Store):
    """Each stream has as many rows as the ring has slots, and keeps its newest items."""

    columns: Columns = data("item")
    head: jax.Array = per_stream("newest_row")
    """`int32[streams]`: the newest row."""
    stored: jax.Array = per_stream("rows")
    """`int32[streams]`: the rows in use."""
    since_entry: jax.Array = per_stream("rows_since_entry")
    """`int32[streams]`: the rows after the newest entry's. The next entry follows `stride - 1`."""
    length: int = static()
    stride: int = static()

    @classmethod
    def empty(
        cls, fields: PyTree, streams: int, rows: int, length: int, stride: int, layout: Layout
    ) -> Self:
        zeros = jnp.zeros(streams, jnp.int32)
        return cls(
            ring=Ring.empty(streams, rows, waits=length > 1),
            columns=Columns.zeros(fields, streams * rows, layout),
            head=zeros + (rows - 1),
            stored=zeros,
            since_entry=zeros + (stride - 1),
            length=length,
            stride=stride,
        )

    def _newest(self) -> Cursor:
        return newest_rows(self.head, self.stored, self.ring.slots)

    def next_row(self) -> jax.Array:
        """The row of its own that each stream writes next."""
        return wrap(self.head + 1, self.ring.slots)

    def oldest_entry_row(self) -> jax.Array:
        """The row of its own at which each stream's oldest window starts."""
        behind = self.since_entry + self.stride * (self.ring.held - 1)
        return wrap(self.head - behind, self.ring.slots)

    def windows(self, position: jax.Array, *, time_major: bool = False) -> jax.Array:
        """The rows of these entries' windows, `[B, length]` or `[length, B]`."""
        stream, rows = self.ring.stream_of(position), self.ring.slots
        row = take(self.head - self.since_entry, stream) - self.stride * self.ring.age_of(position)
        start, row = materialize(stream * rows), materialize(wrap(row, rows))
        window = Cursor(start, row, position != NOWHERE, rows).span(0, self.length)[0].flat()
        return materialize(window.T if time_major else window)

    def _entries_in(self, newest_rows: jax.Array | int) -> jax.Array:
        return lax.div(newest_rows - self.since_entry + (self.stride - 1), jnp.int32(self.stride))

    def _settled(self) -> Self:
        """Drops the entries whose row is gone, and counts those whose window is not complete."""
        ring = self.ring.drop(self.ring.held - self._entries_in(self.stored))
        if ring.waiting is not None:
            ring = ring.replace(waiting=jnp.minimum(self._entries_in(self.length - 1), ring.held))
        return self.replace(ring=ring)

    def write(self, items: PyTree, mask: jax.Array) -> tuple[Self, WriteResult]:
        arrived, rows, stride = running_sum(mask), self.ring.slots, jnp.int32(self.stride)
        total = arrived[-1]
        first_row = iota(self.ring.streams)[None] * rows
        row = first_row + lax.rem(self.head[None] + arrived, jnp.int32(rows))
        row = jnp.where(mask & (total[None] - arrived < rows), row, NOWHERE)
        admitted = mask & (lax.rem(self.since_entry[None] + arrived, stride) == 0)
        ring, position = self.ring.push(admitted)
        store = self.replace(
            ring=ring,
            columns=self.columns.write((row, items)),
            head=lax.rem(self.head + total, jnp.int32(rows)),
            stored=jnp.minimum(self.stored + total, rows),
            since_entry=lax.rem(self.since_entry + total, stride),
        )._settled()
        # Entries leave, and become ready, no faster than they come.
        most = -(-len(mask) // self.stride)
        touched = jnp.concatenate([self.ring.band(at, most)[1] for at in (0, self.ring.ready)])
        counters = {name: getattr(store, name) for name in _COUNTERS}
        store = store.replace(**store_together(counters, store.stored))
        return store, WriteResult(admitted, position, touched)

    def rewrite(self, row: jax.Array, values: PyTree) -> Self:
        return self.replace(columns=self.columns.rewrite(row, values))

    def truncate(self, mask: jax.Array) -> tuple[Self, None]:
        return self, None

    def cleared(self) -> Self:
        zeros = jnp.zeros_like(self.stored)
        return self.replace(
            ring=self.ring.cleared(),
            head=zeros + (self.ring.slots - 1),
            stored=zeros,
            since_entry=zeros + (self.stride - 1),
        )

    def check_deal(self, dropped: int) -> None:
        raise ValueError(
            "Windows knows nothing of episodes, so dealing its items to other streams would join "
            "items that do not follow each other. Keep the streams, or use Sequences."
        )

    def resized(self, slots: int) -> tuple[Self, jax.Array]:
        ring, source = self.ring.resized(slots)
        stored = jnp.minimum(self.stored, slots)
        columns = self.columns.moved(last_rows(self._newest(), stored, slots).flat().reshape(-1))
        store = self.replace(
            ring=ring, columns=columns, head=wrap(stored - 1, slots), stored=stored
        )
        return store._settled(), source

    def in_use(self, slot: jax.Array) -> jax.Array:
        return wrap(self.head[:, None] - slot[None], self.ring.slots) < self.stored[:, None]

    def oldest_first(self) -> tuple[jax.Array, jax.Array]:
        newer = self.stored[None] - 1 - iota(self.ring.slots)[:, None]
        before_newest_entry = newer - self.since_entry[None]
        age = lax.div(before_newest_entry, jnp.int32(self.stride))
        is_entry = (before_newest_entry >= 0) & (age * self.stride == before_newest_entry)
        position = jnp.where(is_entry, self.ring.at(self.ring.held[None] - 1 - age), NOWHERE)
        return position.T, (newer >= 0).T

    def space(self) -> jax.Array:
        return self.ring.slots - self.stored

    def census(self) -> TrajectoryCensus:
        return TrajectoryCensus(self.stored, self.since_entry)

    def listing(self, n: jax.Array) -> tuple[PyTree, jax.Array]:
        cursor = nth_rows(self._newest(), self.stored, n)
        return self.columns.read(cursor.flat()), cursor.valid
