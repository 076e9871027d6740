"""The store of independent items: one row per entry."""

from typing import Self

import jax
import jax.numpy as jnp

from jreplay._base.pytree import PyTree
from jreplay._kernels import NOWHERE, iota, put, wrap
from jreplay._stores.base import Store
from jreplay._stores.columns import Columns
from jreplay._stores.cuts import Cuts
from jreplay._stores.eviction import Rule
from jreplay._stores.ring import Ring, WriteResult
from jreplay._stores.saved import data, nested


class Table(Store):
    """Row `i` of the columns is position `i` of the ring. The rule picks the rows to write."""

    columns: Columns = data("item")
    rule: Rule = nested()

    @classmethod
    def empty(cls, fields: PyTree, streams: int, slots: int, rule: Rule) -> Self:
        return cls(
            ring=Ring.empty(streams, slots, waits=False),
            columns=Columns.zeros(fields, streams * slots),
            rule=rule,
        )

    def write(
        self, items: PyTree, mask: jax.Array, cuts: Cuts | None, priority: jax.Array | None
    ) -> tuple[Self, WriteResult]:
        rule, ring, written = self.rule.admit(self.ring, mask, priority)
        columns = self.columns.write((written.position, items))
        return self.replace(ring=ring, columns=columns, rule=rule), written

    def rewrite(self, row: jax.Array, values: PyTree) -> Self:
        return self.replace(columns=self.columns.rewrite(row, values))

    def next_row(self) -> jax.Array:
        """The row of its own that each stream writes next, unless the rule picks another."""
        return wrap(self.ring.tail + self.ring.held, self.ring.slots)

    def oldest_entry_row(self) -> jax.Array:
        """The row of its own at which each stream's oldest entry is."""
        return self.ring.tail

    def newest_rows(self) -> jax.Array:
        position = self.ring.at(jnp.maximum(self.ring.held - 1, 0)[None])[0]
        return jnp.where(self.rule.keeps_order & (self.ring.held > 0), position, NOWHERE)

    def _oldest(self, number: int) -> jax.Array:
        offset = iota(number)[:, None]
        position = jnp.where(offset < self.ring.held[None], self.ring.at(offset), NOWHERE)
        return position.T.reshape(-1)

    def pop(self, number: int) -> tuple[Self, jax.Array]:
        self.rule.check_pop()
        ring = self.ring.drop(jnp.minimum(self.ring.held, number))
        return self.replace(ring=ring), self._oldest(number)

    def with_rule(self, rule: Rule) -> Self:
        return self.replace(rule=rule)

    def cleared(self) -> Self:
        return self.replace(ring=self.ring.cleared(), rule=self.rule.cleared())

    def taking_over(self, old: Self, slots: jax.Array) -> Self:
        return self.replace(rule=old.rule)

    def resized(self, slots: int) -> tuple[Self, jax.Array]:
        return self._moved(*self.ring.resized(slots))

    def without(self, position: jax.Array) -> tuple[Self, jax.Array]:
        stays = put(jnp.ones(self.ring.positions, bool), position, jnp.zeros(position.shape, bool))
        return self.keeping(self.ring.oldest_first(stays))

    def keeping(self, keep: jax.Array) -> tuple[Self, jax.Array]:
        """Keeps the entries flagged by offset, `[streams, slots]`. Returns as `resized` does."""
        return self._moved(*self.ring.compacted(keep))

    def _moved(self, ring: Ring, source: jax.Array) -> tuple[Self, jax.Array]:
        rule = self.rule.resized(ring)
        return self.replace(ring=ring, columns=self.columns.moved(source), rule=rule), source

    def rows_in_use(self) -> tuple[jax.Array, jax.Array]:
        return self.ring.tail, self.ring.held

    def space(self) -> jax.Array:
        return self.ring.slots - self.ring.held

    def census(self) -> jax.Array:
        return self.space()

    def listing(self, n: jax.Array) -> tuple[PyTree, jax.Array]:
        held = n < self.ring.size()
        return self.columns.read(jnp.where(held, self.ring.nth_ready(n), NOWHERE)), held
