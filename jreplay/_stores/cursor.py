"""Addresses the neighbours of rows, in streams that each keep their rows as a ring."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._kernels import NOWHERE, find_bin, iota, take
from jreplay._stores.ring import wrap


class Cursor(NamedTuple):
    """A batch of rows, any shape, from which to address their neighbours."""

    start: jax.Array
    """The flat index of the stream's row 0."""
    row: jax.Array
    valid: jax.Array
    rows: int

    def flat(self) -> jax.Array:
        return jnp.where(self.valid, self.start + self.row, NOWHERE)

    def moved(self, by: jax.Array | int) -> "Cursor":
        return self._replace(row=wrap(self.row + by, self.rows))

    def only(self, where: jax.Array) -> "Cursor":
        return self._replace(valid=self.valid & where)

    def span(self, first: int, number: int, step: int = 1) -> tuple["Cursor", jax.Array]:
        """Adds a last axis of `number` rows from distance `first`. Also returns the distances."""
        by = first + step * lax.broadcasted_iota(
            jnp.int32, (*self.row.shape, number), self.row.ndim
        )
        wide = Cursor(self.start[..., None], self.row[..., None], self.valid[..., None], self.rows)
        return wide.moved(by), by


def newest_rows(head: jax.Array, stored: jax.Array, rows: int) -> Cursor:
    """Each stream's newest row, which is `head`, if it has `stored` any."""
    return Cursor(iota(len(head)) * rows, head, stored > 0, rows)


def last_rows(newest: Cursor, number: jax.Array, width: int) -> Cursor:
    """Each stream's newest `number` rows, oldest first, as `[streams, width]`."""
    cursor, distance = newest.moved(1 - number).span(0, width)
    return cursor.only(distance < number[:, None])


def nth_rows(newest: Cursor, stored: jax.Array, n: jax.Array) -> Cursor:
    """The n-th rows in use, `[K]`, counted stream by stream and oldest first."""
    stream, offset = find_bin(stored, n)
    oldest, is_stored = take(newest.row + 1 - stored, stream), n < jnp.sum(stored, dtype=jnp.int32)
    return Cursor(stream * newest.rows, oldest, is_stored, newest.rows).moved(offset)
