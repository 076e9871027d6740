"""What `Tape` and `Trajectories` share: each stream keeps its newest rows, in their order."""

from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._kernels import NOWHERE, Cursor, wrap
from jreplay._stores.base import Store


class Reel(Store):
    """Each stream has as many rows as the ring has slots. A new row replaces the oldest."""

    if TYPE_CHECKING:  # Each store declares them, so that its leaves keep their order.
        head: jax.Array
        """`int32[streams]`: the newest row."""
        stored: jax.Array
        """`int32[streams]`: the rows in use."""

    def _newest(self) -> Cursor:
        """Each stream's newest row, if it has any."""
        ring = self.ring
        return Cursor(start=ring.starts(), row=self.head, valid=self.stored > 0, rows=ring.slots)

    def newest_rows(self) -> jax.Array:
        return self._newest().flat()

    def _oldest(self) -> Cursor:
        return self._newest().moved(1 - self.stored)

    def _last_rows(self, most: int) -> Cursor:
        """Each stream's newest rows, oldest first, as `[streams, most]`."""
        number = jnp.minimum(self.stored, most)
        cursor, distance = self._newest().moved(1 - number).span(0, most)
        return cursor.only(distance < number[:, None])

    def _new_rows(self, after_head: jax.Array, total: jax.Array, where: jax.Array) -> jax.Array:
        """Locates rows `[T, streams]` of a write of `total`; `NOWHERE` if it overwrites them."""
        rows = self.ring.slots
        row = lax.rem(self.head[None] + after_head, jnp.int32(rows))
        survives = where & (total[None] - after_head < rows)
        return jnp.where(survives, self.ring.starts()[None] + row, NOWHERE)

    def _advanced(self, total: jax.Array) -> Self:
        """Counts so many new rows in each stream."""
        rows = self.ring.slots
        head = lax.rem(self.head + total, jnp.int32(rows))
        return self.replace(head=head, stored=jnp.minimum(self.stored + total, rows))

    def _resized(self, slots: int) -> tuple[Self, jax.Array, jax.Array]:
        """Resizes the ring and the counters. Also returns where each entry and each row was."""
        ring, source = self.ring.resized(slots)
        stored = jnp.minimum(self.stored, slots)
        reel = self.replace(ring=ring, head=wrap(stored - 1, slots), stored=stored)
        return reel, source, self._last_rows(slots).flat().reshape(-1)

    def rows_in_use(self) -> tuple[jax.Array, jax.Array]:
        return (self.head + 1 - self.stored) % self.ring.slots, self.stored

    def space(self) -> jax.Array:
        return self.ring.slots - self.stored
