"""What the verbs ask of a store."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jreplay._base.pytree import PyTree
from jreplay._kernels import NOWHERE, put_distinct, running_sum
from jreplay._stores.ring import Ring
from jreplay._stores.saved import Saved, nested


class WriteResult(NamedTuple):
    """What a write of `[T, streams]` items did to the ring."""

    admitted: jax.Array
    """`bool[T, streams]`: the item became an entry, if only until a later item of the call."""
    position: jax.Array
    """`int32[T, streams]`: where that entry is now, or `NOWHERE`."""
    touched: jax.Array | None = None
    """Positions that may have changed; None if only `position` did, and is ready at once."""
    rejected: jax.Array | int = 0
    breaks: jax.Array | int = 0
    """How many steps did not join the episode that was open."""


class Store(Saved):
    """The protocol of `Table`, `Trajectories` and `Tape`."""

    ring: Ring = nested()

    def write(self, items: PyTree, mask: jax.Array) -> tuple[Self, WriteResult]:
        """Stores items `[T, streams, ...]`, exactly as T single writes would."""
        raise NotImplementedError

    def rewrite(self, row: jax.Array, values: PyTree) -> Self:
        """Replaces the leaves of distinct rows `[K]`. A leaf that is None stays as it is."""
        raise NotImplementedError

    def truncate(self, mask: jax.Array) -> tuple[Self, jax.Array | None]:
        """Ends the masked streams' open episodes. Also returns the positions touched."""
        raise NotImplementedError

    def pop(self, number: int) -> tuple[Self, jax.Array]:
        """Removes the oldest entries. Also returns their positions, `[streams * number]`."""
        raise ValueError(
            "pop needs the Items view: in the others, neighbouring windows share their steps. "
            "Queue whole rollouts as items, or use sample."
        )

    def cleared(self) -> Self:
        raise NotImplementedError

    def check_resize(self, slots: int) -> None:
        """Raises if resizing would break a promise."""

    def check_deal(self, dropped: int) -> None:
        """Raises if the data cannot move to other streams, or not if so many items are lost."""

    def taking_over(self, old: Self, slots: jax.Array) -> Self:
        """Finishes a store that was dealt the data of another, so many `slots` to each stream."""
        raise NotImplementedError

    def resized(self, slots: int) -> tuple[Self, jax.Array]:
        """Keeps the newest. Also returns where each position's entry was, or `NOWHERE`."""
        raise NotImplementedError

    def age_of(self, position: jax.Array) -> jax.Array | None:
        """How many entries of the same stream are newer; None if the store keeps no order."""
        return self.ring.age_of(position)

    @property
    def id_prefixes(self) -> int:
        """How many values the first word of an id can take."""
        return self.ring.streams

    def id_of(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An int32 prefix and a uint32 serial number that together no other entry ever has."""
        return self.ring.id_of(position)

    def position_of(self, prefix: jax.Array, serial: jax.Array) -> jax.Array:
        """The position of the entry with this id, or `NOWHERE` if it cannot be drawn any more."""
        return self.ring.position_of(prefix, serial)

    def in_use(self, slot: jax.Array) -> jax.Array:
        """Flags `[streams, K]` for slots `[K]`. The rest may hold what was cleared or popped."""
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
