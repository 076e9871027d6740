"""Addresses the neighbours of rows, in streams that each keep their rows as a ring."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base.pytree import Node, static
from jreplay._kernels.indexing import NOWHERE, materialize, take, wrap
from jreplay._kernels.search import find_bin


class Cursor(Node):
    """A batch of rows, any shape, from which to address their neighbours."""

    start: jax.Array
    """The flat index of the stream's row 0."""
    row: jax.Array
    valid: jax.Array
    rows: int = static()

    @classmethod
    def at(cls, stream: jax.Array, row: jax.Array, valid: jax.Array, rows: int) -> Self:
        """Points at rows `[B]` of these streams. A row may be less than one lap out of range."""
        start, row = materialize(stream * rows), materialize(wrap(row, rows))
        return cls(start=start, row=row, valid=valid, rows=rows)

    def flat(self) -> jax.Array:
        """The rows' indices over all streams, with `NOWHERE` for those that are not valid."""
        return jnp.where(self.valid, self.start + self.row, NOWHERE)

    def indices(self, *, transposed: bool = False) -> jax.Array:
        """`flat`, as an array of its own: the form from which to read observations or windows."""
        return materialize(self.flat().T if transposed else self.flat())

    def moved(self, by: jax.Array | int) -> Self:
        return self.replace(row=wrap(self.row + by, self.rows))

    def only(self, where: jax.Array) -> Self:
        return self.replace(valid=self.valid & where)

    def span(self, first: int, number: int, step: int = 1) -> tuple[Self, jax.Array]:
        """Adds a last axis of `number` rows from distance `first`. Also returns the distances."""
        index = lax.broadcasted_iota(jnp.int32, (*self.row.shape, number), self.row.ndim)
        distance = first + step * index
        return jax.tree.map(lambda x: x[..., None], self).moved(distance), distance

    def nth(self, sizes: jax.Array, n: jax.Array) -> Self:
        """The n-th rows `[K]` of the runs that begin at these rows `[R]` and have these sizes."""
        run, offset = find_bin(sizes, n)
        valid = n < jnp.sum(sizes, dtype=jnp.int32)
        first = self.replace(start=take(self.start, run), row=take(self.row, run), valid=valid)
        return first.moved(offset)
