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
from jreplay._kernels import NOWHERE, Cursor, ceil_div, iota, put_counters, running_sum, take, wrap
from jreplay._stores.columns import Columns
from jreplay._stores.cuts import Cuts
from jreplay._stores.reel import Reel
from jreplay._stores.ring import Ring, WriteResult
from jreplay._stores.saved import data, per_stream


class TrajectoryCensus(NamedTuple):
    """The counters of `Trajectories` that decide its size. Each is `[streams]`."""

    stored: Any
    since_entry: Any


class Trajectories(Reel):
    """The rows are items, and an entry is a window of `length` of them."""

    columns: Columns = data("item")
    head: jax.Array = per_stream("newest_row")
    stored: jax.Array = per_stream("rows")
    since_entry: jax.Array = per_stream("rows_since_entry")
    """`int32[streams]`: the rows after the newest entry's. The next entry follows `stride - 1`."""
    length: int = static()
    stride: int = static()

    @classmethod
    def empty(cls, fields: PyTree, streams: int, rows: int, length: int, stride: int) -> Self:
        zeros = jnp.zeros(streams, jnp.int32)
        return cls(
            ring=Ring.empty(streams, rows, waits=length > 1),
            columns=Columns.zeros(fields, streams * rows),
            head=zeros + (rows - 1),
            stored=zeros,
            since_entry=zeros + (stride - 1),
            length=length,
            stride=stride,
        )

    def next_row(self) -> jax.Array:
        """The row of its own that each stream writes next."""
        return wrap(self.head + 1, self.ring.slots)

    def oldest_entry_row(self) -> jax.Array:
        """The row of its own at which each stream's oldest window starts."""
        behind = self.since_entry + self.stride * (self.ring.held - 1)
        return wrap(self.head - behind, self.ring.slots)

    def windows(self, position: jax.Array, *, time_major: bool = False) -> jax.Array:
        """The rows of these entries' windows, `[B, length]` or `[length, B]`."""
        stream = self.ring.stream_of(position)
        newest_entry_row = take(self.head - self.since_entry, stream)
        row = newest_entry_row - self.stride * self.ring.age_of(position)
        first = Cursor.at(stream, row, position != NOWHERE, self.ring.slots)
        window, _ = first.span(0, self.length)
        return window.indices(transposed=time_major)

    def _entries_in(self, newest_rows: jax.Array | int) -> jax.Array:
        return lax.div(newest_rows - self.since_entry + (self.stride - 1), jnp.int32(self.stride))

    def _settled(self) -> Self:
        """Drops the entries whose row is gone, and counts those whose window is not complete."""
        ring = self.ring.drop(self.ring.held - self._entries_in(self.stored))
        if ring.waiting is not None:
            ring = ring.replace(waiting=jnp.minimum(self._entries_in(self.length - 1), ring.held))
        return self.replace(ring=ring)

    def write(
        self, items: PyTree, mask: jax.Array, cuts: Cuts | None, priority: jax.Array | None
    ) -> tuple[Self, WriteResult]:
        arrived, stride = running_sum(mask), jnp.int32(self.stride)
        total = arrived[-1]
        admitted = mask & (lax.rem(self.since_entry[None] + arrived, stride) == 0)
        ring, position = self.ring.push(admitted)
        store = self._advanced(total).replace(
            ring=ring,
            columns=self.columns.write((self._new_rows(arrived, total, mask), items)),
            since_entry=lax.rem(self.since_entry + total, stride),
        )
        # Entries leave, and become ready, no faster than they come.
        most = ceil_div(len(mask), self.stride)
        touched = jnp.concatenate([self.ring.band(at, most)[1] for at in (0, self.ring.ready)])
        store = store._settled()
        return put_counters(store, store.stored), WriteResult(admitted, position, touched)

    def rewrite(self, row: jax.Array, values: PyTree) -> Self:
        return self.replace(columns=self.columns.rewrite(row, values))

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

    def check_remove(self) -> None:
        raise ValueError(
            "Windows knows nothing of episodes, so remove would join items that do not follow "
            "each other. Use Sequences, or keep a flag in the item and clear it with rewrite."
        )

    def resized(self, slots: int) -> tuple[Self, jax.Array]:
        store, source, row = self._resized(slots)
        return store.replace(columns=self.columns.moved(row))._settled(), source

    def oldest_first(self) -> tuple[jax.Array, jax.Array]:
        newer = self.stored[None] - 1 - iota(self.ring.slots)[:, None]
        before_newest_entry = newer - self.since_entry[None]
        age = lax.div(before_newest_entry, jnp.int32(self.stride))
        is_entry = (before_newest_entry >= 0) & (age * self.stride == before_newest_entry)
        position = jnp.where(is_entry, self.ring.at(self.ring.held[None] - 1 - age), NOWHERE)
        return position.T, (newer >= 0).T

    def census(self) -> TrajectoryCensus:
        return TrajectoryCensus(self.stored, self.since_entry)

    def listing(self, n: jax.Array) -> tuple[PyTree, jax.Array]:
        cursor = self._oldest().nth(self.stored, n)
        return self.columns.read(cursor.flat()), cursor.valid
