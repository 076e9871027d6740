"""The store of independent items: one row per entry."""

from typing import Self

import jax
import jax.numpy as jnp

from jreplay._base.pytree import PyTree
from jreplay._kernels import NOWHERE, Layout, iota
from jreplay._stores.base import Store, WriteResult
from jreplay._stores.columns import Columns
from jreplay._stores.eviction import Rule
from jreplay._stores.ring import Ring, wrap
from jreplay._stores.saved import data, nested


class Table(Store):
    """Row `i` of the columns is position `i` of the ring. The rule picks the rows to write."""

    columns: Columns = data("item")
    rule: Rule = nested()

    @classmethod
    def empty(cls, fields: PyTree, streams: int, slots: int, rule: Rule, layout: Layout) -> Self:
        return cls(
            ring=Ring.empty(streams, slots, waits=False),
            columns=Columns.zeros(fields, streams * slots, layout),
            rule=rule,
        )

    def write(self, items: PyTree, mask: jax.Array) -> tuple[Self, WriteResult]:
        rule, ring, written = self.rule.admit(self.ring, mask)
        columns = self.columns.write((written.position, items))
        return self.replace(ring=ring, columns=columns, rule=rule), written

    def rewrite(self, row: jax.Array, values: PyTree) -> Self:
        return self.replace(columns=self.columns.rewrite(row, values))

    def truncate(self, mask: jax.Array) -> tuple[Self, None]:
        return self, None

    def next_row(self) -> jax.Array:
        """The row of its own that each stream writes next, unless the rule picks another."""
        return wrap(self.ring.tail + self.ring.held, self.ring.slots)

    def oldest_entry_row(self) -> jax.Array:
        """The row of its own at which each stream's oldest entry is."""
        return self.ring.tail

    def _oldest(self, number: int) -> jax.Array:
        offset = iota(number)[:, None]
        position = jnp.where(offset < self.ring.held[None], self.ring.at(offset), NOWHERE)
        return position.T.reshape(-1)

    def pop(self, number: int) -> tuple[Self, jax.Array]:
        self.rule.check_pop()
        ring = self.ring.drop(jnp.minimum(self.ring.held, number))
        return self.replace(ring=ring), self._oldest(number)

    def cleared(self) -> Self:
        return self.replace(ring=self.ring.cleared(), rule=self.rule.cleared())

    def check_resize(self, slots: int) -> None:
        self.rule.check_resize(self.ring, slots)

    def check_deal(self, dropped: int) -> None:
        self.rule.check_deal(dropped)

    def taking_over(self, old: Self, slots: jax.Array) -> Self:
        return self.replace(rule=old.rule)

    def resized(self, slots: int) -> tuple[Self, jax.Array]:
        ring, source = self.ring.resized(slots)
        rule = self.rule.resized(ring)
        return self.replace(ring=ring, columns=self.columns.moved(source), rule=rule), source

    def age_of(self, position: jax.Array) -> jax.Array | None:
        return self.rule.age_of(self.ring, position)

    @property
    def id_prefixes(self) -> int:
        return self.rule.id_prefixes(self.ring)

    def id_of(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.rule.id_of(self.ring, position)

    def position_of(self, prefix: jax.Array, serial: jax.Array) -> jax.Array:
        return self.rule.position_of(self.ring, prefix, serial)

    def in_use(self, slot: jax.Array) -> jax.Array:
        ring = self.ring
        return wrap(slot[None] - ring.tail[:, None], ring.slots) < ring.held[:, None]

    def space(self) -> jax.Array:
        return self.ring.slots - self.ring.held

    def census(self) -> jax.Array:
        return self.space()

    def listing(self, n: jax.Array) -> tuple[PyTree, jax.Array]:
        held = n < self.ring.size()
        return self.columns.read(jnp.where(held, self.ring.nth_ready(n), NOWHERE)), held
