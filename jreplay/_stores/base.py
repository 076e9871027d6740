"""What the verbs ask of a store."""

from typing import NamedTuple, Self

import jax

from jreplay._base.pytree import Node, PyTree
from jreplay._stores.ring import Ring


class WriteResult(NamedTuple):
    """What a write of `[T, streams]` items did to the ring."""

    admitted: jax.Array
    """`bool[T, streams]`: the item became an entry, if only until a later item of the call."""
    position: jax.Array
    """`int32[T, streams]`: where that entry is now, or `NOWHERE`."""
    touched: jax.Array | None = None
    """Positions that may have changed; None if only `position` did, and is ready at once."""
    rejected: jax.Array | int = 0


class Store(Node):
    """The protocol of `Table` and `Tape`."""

    ring: Ring

    def write(self, items: PyTree, mask: jax.Array) -> tuple[Self, WriteResult]:
        """Stores items `[T, streams, ...]`, exactly as T single writes would."""
        raise NotImplementedError

    def truncate(self, mask: jax.Array) -> tuple[Self, jax.Array | None]:
        """Ends the masked streams' open episodes. Also returns the positions touched."""
        raise NotImplementedError

    def pop(self, number: int) -> tuple[Self, jax.Array]:
        """Removes the oldest entries. Also returns their positions, `[streams * number]`."""
        raise NotImplementedError

    def cleared(self) -> Self:
        raise NotImplementedError

    def check_resize(self, slots: int) -> None:
        """Raises if resizing would break a promise."""

    def resized(self, slots: int) -> tuple[Self, jax.Array]:
        """Keeps the newest. Also returns where each position's entry was, or `NOWHERE`."""
        raise NotImplementedError

    @property
    def places(self) -> int:
        """The bound on the first part of a name."""
        return self.ring.streams

    def name(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An int32 place and a uint32 stamp that together no other entry ever has."""
        return self.ring.name(position)

    def find(self, place: jax.Array, stamp: jax.Array) -> jax.Array:
        """The position of the named entry, or `NOWHERE` if it cannot be drawn any more."""
        return self.ring.find(place, stamp)

    def space(self) -> jax.Array:
        """The unused places of each stream."""
        raise NotImplementedError

    def listing(self) -> tuple[PyTree, jax.Array]:
        """Every place, stream by stream and oldest first, and which of them hold an item."""
        raise NotImplementedError
