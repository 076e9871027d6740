"""What the verbs ask of a store."""

from dataclasses import fields
from typing import Any, Self

import jax
import jax.numpy as jnp

from jreplay._base.pytree import PyTree
from jreplay._kernels import NOWHERE, put_distinct, running_sum, wrap
from jreplay._stores.cuts import Cuts
from jreplay._stores.eviction import Rule
from jreplay._stores.ring import Ring, Section, WriteResult
from jreplay._stores.saved import Saved, nested


class Store(Saved):
    """The protocol of `Table`, `Trajectories` and `Tape`."""

    ring: Ring = nested()
    rule = Rule()
    """Only a `Table` can have another rule, and so only there is this a field."""

    def write(
        self, items: PyTree, mask: jax.Array, cuts: Cuts | None, priority: jax.Array | None
    ) -> tuple[Self, WriteResult]:
        """Stores items `[T, streams, ...]`, exactly as T single writes would.

        A store that knows of episodes may get `cuts`, which say where to end them without a flag.
        It gets the items' `priority` if its rule uses them.
        """
        raise NotImplementedError

    def narrowed(self, stream: jax.Array) -> Self:
        """Returns the store as if it had only these streams, so a write costs none of the rest."""
        stream = jnp.clip(stream, 0, self.ring.streams - 1)
        store = self.with_stream_arrays(jax.tree.map(lambda x: x[stream], self.stream_arrays()))
        counters = {field.name: getattr(store.ring, field.name) for field in fields(Ring)}
        return store.replace(ring=Section(**counters, stream=stream))

    def widened(self, narrow: Self, stream: jax.Array) -> Self:
        """Takes over what was written to the narrowed store. A stream may be `NOWHERE`."""
        counters = self.stream_arrays(), narrow.stream_arrays()
        merged = jax.tree.map(lambda old, new: put_distinct(old, stream, new), *counters)
        return narrow.replace(ring=self.ring).with_stream_arrays(merged)

    def rewrite(self, row: jax.Array, values: PyTree) -> Self:
        """Replaces the leaves of distinct rows `[K]`. A leaf that is None stays as it is."""
        raise NotImplementedError

    def truncate(self, mask: jax.Array) -> tuple[Self, jax.Array | None]:
        """Ends the masked streams' open episodes. Also returns the positions touched."""
        return self, None

    def newest_rows(self) -> jax.Array:
        """Each stream's newest row, or `NOWHERE` if it has none or keeps no order."""
        raise NotImplementedError

    def pop(self, number: int) -> tuple[Self, jax.Array]:
        """Removes the oldest entries. Also returns their positions, `[streams * number]`."""
        raise ValueError(
            "pop needs the Items view: in the others, neighbouring windows share their steps. "
            "Queue whole rollouts as items, or use sample."
        )

    def neighbours(self, position: jax.Array, steps: jax.Array, reach: int) -> jax.Array:
        """Cuts `steps[B]` entries from these positions short, so as not to leave their episodes.

        They end at ready entries, and none is longer than `reach`.
        """
        return steps

    def check_remove(self) -> None:
        """Raises if `without` would break a promise."""
        self.rule.check_remove()

    def without(self, position: jax.Array) -> tuple[Self, jax.Array]:
        """Removes these entries, or their episodes, and closes the gaps. Returns as `resized`."""
        raise NotImplementedError

    def with_rule(self, rule: Rule) -> Self:
        """Takes what a method of its rule returned. Only a `Table`'s has any state."""
        return self

    def cleared(self) -> Self:
        raise NotImplementedError

    def check_resize(self, slots: int) -> None:
        """Raises if resizing would break a promise."""
        self.rule.check_resize(self.ring, slots)

    def check_deal(self, dropped: int) -> None:
        """Raises if the data cannot move to other streams, or not if so many items are lost."""
        self.rule.check_deal(dropped)

    def taking_over(self, old: Self, slots: jax.Array) -> Self:
        """Finishes a store that was dealt the data of another, so many `slots` to each stream."""
        raise NotImplementedError

    def resized(self, slots: int) -> tuple[Self, jax.Array]:
        """Keeps the newest. Also returns where each position's entry was, or `NOWHERE`."""
        raise NotImplementedError

    def in_use(self, slot: jax.Array) -> jax.Array:
        """Flags `[streams, K]` for slots `[K]`. The rest may hold what was cleared or popped."""
        oldest, number = self.rows_in_use()
        return wrap(slot[None] - oldest[:, None], self.ring.slots) < number[:, None]

    def rows_in_use(self) -> tuple[Any, Any]:
        """Each stream's oldest row, and how many follow in its ring. It also takes NumPy arrays."""
        raise NotImplementedError

    def oldest_first(self) -> tuple[jax.Array, jax.Array]:
        """Each slot's entry, and whether it holds an item: `[streams, slots]`, oldest first."""
        offset, position = self.ring.band(0, self.ring.slots)
        return position.T, (offset < self.ring.held[None]).T

    def listed_positions(self) -> jax.Array:
        """The position of the entry of each item of `listing`, padded with `NOWHERE`."""
        position, is_listed = (x.reshape(-1) for x in self.oldest_first())
        rank = jnp.where(is_listed, running_sum(is_listed) - 1, NOWHERE)
        return put_distinct(jnp.full_like(position, NOWHERE), rank, position)

    def space(self) -> jax.Array:
        """The unused slots of each stream."""
        raise NotImplementedError

    def census(self) -> Any:
        """Arrays `[streams, ...]` from which the host can work out the size after more writes."""
        raise NotImplementedError

    def listing(self, n: jax.Array) -> tuple[PyTree, jax.Array]:
        """The n-th slots in use, `[K]`, and which of them hold an item.

        They count stream by stream, oldest first.
        """
        raise NotImplementedError
