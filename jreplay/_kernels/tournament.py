"""Finds the least number of each stream, without a look at all of them.

Every level has rows of `_WIDTH` numbers, each the least of one row of the level below:

    levels[0]   [streams * rows, _WIDTH]    the numbers themselves
    levels[-1]  [streams, _WIDTH]           one row for each stream
"""

from typing import Self

import jax
import jax.numpy as jnp

from jreplay._base.pytree import Node
from jreplay._kernels.indexing import NOWHERE, ceil_div, first_true, take
from jreplay._kernels.tree import LARGEST
from jreplay._kernels.wide_tree import put_in_rows

_WIDTH = 32


class Tournament(Node):
    """The same on every platform."""

    levels: tuple[jax.Array, ...]

    @classmethod
    def of(cls, values: jax.Array) -> Self:
        """Takes `float32[streams, slots]`."""
        levels: list[jax.Array] = []
        while not levels or values.shape[1] > 1:
            rows = ceil_div(values.shape[1], _WIDTH)
            padding = (0, 0), (0, rows * _WIDTH - values.shape[1])
            levels.append(jnp.pad(values, padding, constant_values=LARGEST).reshape(-1, _WIDTH))
            values = levels[-1].min(axis=1).reshape(-1, rows)
        return cls(levels=tuple(levels))

    def _first_row(self, level: jax.Array, stream: jax.Array) -> jax.Array:
        return stream * (len(level) // len(self.levels[-1]))

    def least(self, stream: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the first slot that has the least number of each stream `[K]`, and that."""
        node = jnp.zeros_like(stream)
        for level in reversed(self.levels):
            row = take(level, self._first_row(level, stream) + node)
            value = row.min(axis=1)
            node = node * _WIDTH + first_true(row == value[:, None])
        return node, value

    def set(self, stream: jax.Array, slot: jax.Array, value: jax.Array) -> Self:
        """Sets numbers `[K]`. A slot of `NOWHERE` is skipped, and repeats must agree."""
        levels, node, is_set = [], slot, slot != NOWHERE
        for level in self.levels:
            first = self._first_row(level, stream)
            index = jnp.where(is_set, first * _WIDTH + node, NOWHERE)
            levels.append(put_in_rows(level, index, value))
            node //= _WIDTH
            value = take(levels[-1], first + node).min(axis=1)
        return self.replace(levels=tuple(levels))
