"""Which positions hold an entry, in what order, and which of them can be drawn.

Each stream owns `slots` consecutive positions and fills them as a ring:

    position = stream * slots + slot

    slot     0   1   2   3   4   5   6   7
           | r | w | w | . | . | r | r | r |      r: ready to be drawn
                                 ^ tail           w: waiting for later steps

Entries become ready, and leave, in the order they came. So three counters per stream describe
the drawable set, whatever the view, and it has no holes.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base.pytree import static
from jreplay._kernels import (
    NOWHERE,
    Changes,
    Cursor,
    find_bin,
    index_where,
    iota,
    put_distinct,
    running_sum,
    take,
    wrap,
)
from jreplay._stores.saved import Saved, elsewhere, per_stream


class WriteResult(NamedTuple):
    """What a write of `[T, streams]` items did to the ring."""

    admitted: jax.Array
    """`bool[T, streams]`: the item became an entry, if only until a later item of the call."""
    position: jax.Array
    """`int32[T, streams]`: where that entry is now, or `NOWHERE`."""
    touched: jax.Array | None = None
    """Positions that may have changed; None if only `position` did, and is ready at once."""
    rejected: jax.Array | int = 0


class Ring(Saved):
    """Counters of shape `[streams]`. An *offset* counts entries from a stream's oldest."""

    tail: jax.Array = per_stream("oldest_slot")
    held: jax.Array = per_stream("entries")
    waiting: jax.Array | None = per_stream("waiting")
    """How many of the newest entries are not ready; None if entries never wait."""
    serial: jax.Array = per_stream("oldest_serial")
    """The oldest entry's serial number. A uint32 that wraps, and is only compared for equality."""
    slots: int = static()

    @classmethod
    def empty(cls, streams: int, slots: int, *, waits: bool) -> Self:
        zeros = jnp.zeros(streams, jnp.int32)
        return cls(
            tail=zeros,
            held=zeros,
            waiting=zeros if waits else None,
            serial=jnp.zeros(streams, jnp.uint32),
            slots=slots,
        )

    @property
    def streams(self) -> int:
        return self.tail.shape[-1]

    @property
    def positions(self) -> int:
        return self.streams * self.slots

    @property
    def ready(self) -> jax.Array:
        return self.held if self.waiting is None else self.held - self.waiting

    def size(self) -> jax.Array:
        return jnp.sum(self.ready, dtype=jnp.int32)

    def starts(self) -> jax.Array:
        """The first position of each stream."""
        return iota(self.streams) * self.slots

    def at(self, offset: jax.Array) -> jax.Array:
        """The positions of offsets `[K, streams]`, which are at least 0."""
        # Near the largest capacity, the sum passes 2**31.
        unwrapped = self.tail[None].astype(jnp.uint32) + offset.astype(jnp.uint32)
        slot = lax.rem(unwrapped, jnp.uint32(self.slots)).astype(jnp.int32)
        return self.starts()[None] + slot

    def band(self, start: jax.Array | int, length: int) -> tuple[jax.Array, jax.Array]:
        """The offsets and positions, `[K, streams]`, of up to one lap from offset `start`."""
        first = jnp.zeros_like(self.tail) + start
        offset = first[None] + iota(min(length, self.slots))[:, None]
        return offset, self.at(offset)

    def stream_of(self, position: jax.Array) -> jax.Array:
        return lax.div(position, jnp.int32(self.slots))

    def offset_of(self, position: jax.Array) -> jax.Array:
        stream = self.stream_of(position)
        return wrap(position - stream * self.slots - take(self.tail, stream), self.slots)

    def age_of(self, position: jax.Array) -> jax.Array:
        """How many entries of the same stream are newer."""
        return take(self.held, self.stream_of(position)) - 1 - self.offset_of(position)

    def position_at(self, stream: jax.Array, offset: jax.Array) -> jax.Array:
        """The inverse of `stream_of` and `offset_of`."""
        return stream * self.slots + wrap(take(self.tail, stream) + offset, self.slots)

    def is_ready(self, position: jax.Array) -> jax.Array:
        inside = (position >= 0) & (position < self.positions)
        return inside & (self.offset_of(position) < take(self.ready, self.stream_of(position)))

    def id_of(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The stream and serial number of entries, which no later entry shares."""
        stream = self.stream_of(position)
        return stream, take(self.serial, stream) + self.offset_of(position).astype(jnp.uint32)

    def position_of(self, stream: jax.Array, serial: jax.Array) -> jax.Array:
        """The inverse of `id_of`; `NOWHERE` if the entry has left."""
        offset = serial - take(self.serial, stream)
        ready = take(self.ready, stream).astype(jnp.uint32)
        found = (stream >= 0) & (stream < self.streams) & (offset < ready)
        return index_where(found, self.position_at(stream, offset.astype(jnp.int32)))

    def nth_ready(self, n: jax.Array) -> jax.Array:
        """The positions of the n-th ready entries, `[B]`, counted stream by stream."""
        return self.position_at(*find_bin(self.ready, n))

    def changes_since(self, old: Self, steps: int) -> Changes:
        """The positions of the entries that have left or become ready, in so many steps."""
        left = (self.serial - old.serial).astype(jnp.int32)
        stayed = jnp.maximum(old.ready - left, 0)
        sizes = jnp.concatenate([jnp.minimum(left, old.ready), self.ready - stayed])
        first_slot = jnp.concatenate([old.tail, wrap(self.tail + stayed, self.slots)])
        start = jnp.tile(self.starts(), 2)
        first = Cursor(start=start, row=first_slot, valid=sizes > 0, rows=self.slots)
        return Changes(first, sizes, usual=steps * self.streams)

    def drop(self, number: jax.Array) -> Self:
        """Removes each stream's `number` oldest entries."""
        return self.replace(
            tail=lax.rem(self.tail + number, jnp.int32(self.slots)),
            held=self.held - number,
            serial=self.serial + number.astype(jnp.uint32),
        )

    def push(self, mask: jax.Array) -> tuple[Self, jax.Array]:
        """Appends entries where `mask[T, streams]` is true, dropping the oldest to make room.

        Also returns their positions: `NOWHERE` if masked out, or overwritten within this call.
        """
        arrived = running_sum(mask)
        position = self.at(self.held[None] + jnp.maximum(arrived - 1, 0))
        survives = mask & (arrived[-1:] - arrived < self.slots)
        held = self.held + arrived[-1]
        ring = self.replace(held=held).drop(jnp.maximum(held - self.slots, 0))
        return ring, jnp.where(survives, position, NOWHERE)

    def oldest_first(self, values: jax.Array) -> jax.Array:
        """Rearranges values `[positions]` by stream and offset, `[streams, slots]`."""
        return take(values, self.band(0, self.slots)[1]).T

    def renumbered(self) -> Self:
        """Gives every entry a new serial number, so that earlier ids find nothing."""
        return self.replace(serial=self.serial + self.held.astype(jnp.uint32))

    def cleared(self) -> Self:
        empty = self.empty(self.streams, self.slots, waits=self.waiting is not None)
        return empty.replace(serial=self.renumbered().serial)

    def resized(self, slots: int) -> tuple[Self, jax.Array]:
        """Keeps the newest entries. Also returns where each new position's entry was before."""
        kept = jnp.minimum(self.held, slots)
        offset = iota(slots)[:, None]
        source = jnp.where(offset < kept[None], self.at((self.held - kept)[None] + offset), NOWHERE)
        serial = self.drop(self.held - kept).serial
        ring = self.replace(tail=jnp.zeros_like(kept), held=kept, serial=serial, slots=slots)
        return ring, source.T.reshape(-1)

    def retracted(self, number: jax.Array) -> Self:
        """Removes each stream's `number` newest entries, which must be waiting."""
        return self.replace(held=self.held - number)

    def compacted(self, keep: jax.Array) -> tuple[Self, jax.Array]:
        """Keeps the entries flagged by offset, `[streams, slots]`. Returns as `resized` does.

        In a stream that loses any, earlier ids find nothing.
        """
        offset, position = (x.T for x in self.band(0, self.slots))
        source, held = packed(position, keep & (offset < self.held[:, None]))
        serial = jnp.where(held < self.held, self.renumbered().serial, self.serial)
        return self.replace(tail=jnp.zeros_like(held), held=held, serial=serial), source.reshape(-1)


def packed(index: jax.Array, keep: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Moves the flagged indices of each row to its front, before `NOWHERE`. Also counts them."""
    rank = running_sum(keep.T).T
    place = jnp.where(keep, iota(len(keep))[:, None] * keep.shape[1] + rank - 1, NOWHERE)
    moved = put_distinct(jnp.full_like(index, NOWHERE).reshape(-1), place, index)
    return moved.reshape(keep.shape), rank[:, -1]


class Section(Ring):
    """Some streams of a ring, at their own positions. It serves only for writing."""

    stream: jax.Array = elsewhere()

    def starts(self) -> jax.Array:
        return self.stream * self.slots
