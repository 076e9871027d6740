"""What a write does to a full buffer."""

from typing import TYPE_CHECKING, ClassVar, Self

import jax
import jax.numpy as jnp

from jreplay._base import checks
from jreplay._base.pytree import Setting
from jreplay._kernels import LARGEST, NOWHERE, count, index_where, is_last, put, running_sum, take
from jreplay._stores.ring import Ring, WriteResult
from jreplay._stores.saved import Saved

NO_SCORE = -LARGEST
"""The standing of an empty slot, and of an item whose score was not finite. None is lower."""


class Rule(Saved):
    """Decides where new entries go, and so what their ids are. This one replaces the oldest."""

    keeps_order: ClassVar[bool] = True
    uses_priorities: ClassVar[bool] = False
    """Whether `admit` gets the priorities `[T, streams]` of the new items."""

    @property
    def has_scores(self) -> bool:
        """Whether the priorities keep their signs. Otherwise they are absolute errors."""
        return False

    def admit(
        self, ring: Ring, mask: jax.Array, priority: jax.Array | None
    ) -> tuple[Self, Ring, WriteResult]:
        ring, position = ring.push(mask)
        return self, ring, WriteResult(mask, position)

    def age_of(self, ring: Ring, position: jax.Array) -> jax.Array | None:
        """How many entries of the same stream are newer; None if the rule keeps no order."""
        return ring.age_of(position)

    def id_prefixes(self, ring: Ring) -> int:
        """How many values the first word of an id can take."""
        return ring.streams

    def id_of(self, ring: Ring, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An int32 prefix and a uint32 serial number that together no other entry ever has."""
        return ring.id_of(position)

    def position_of(self, ring: Ring, prefix: jax.Array, serial: jax.Array) -> jax.Array:
        """The position of the entry with this id, or `NOWHERE` if it cannot be drawn any more."""
        return ring.position_of(prefix, serial)

    def reprioritized(self, ring: Ring, position: jax.Array, priority: jax.Array) -> Self:
        """Takes note of new priorities `[K]`. Positions may repeat, or be `NOWHERE`."""
        return self

    def reindexed(self, ring: Ring, priority: jax.Array | None) -> Self:
        """Builds anew what follows from the priorities of all positions."""
        return self

    def survivors(self, ring: Ring, priority: jax.Array | None, slots: int) -> jax.Array | None:
        """Flags the entries `[streams, slots]` that a resize keeps; None for the newest."""
        return None

    def cleared(self) -> Self:
        return self

    def resized(self, ring: Ring) -> Self:
        return self

    def check_resize(self, ring: Ring, slots: int) -> None:
        pass

    def check_deal(self, dropped: int) -> None:
        pass

    def check_pop(self) -> None:
        pass

    def check_remove(self) -> None:
        pass


class UnorderedRule(Rule):
    """A rule that fills a stream from its first slot, and then replaces entries anywhere."""

    keeps_order: ClassVar[bool] = False

    if TYPE_CHECKING:  # Each rule declares it, so that its leaves keep their order.
        writes: jax.Array
        """`uint32[positions]`. Items leave out of order, so the ring cannot number them."""

    def placed(self, ring: Ring, slot: jax.Array) -> tuple[Self, WriteResult]:
        """Counts the writes to slots `[T, streams]`, which are `NOWHERE` for items left out."""
        admitted = slot != NOWHERE
        position = jnp.where(admitted, ring.starts()[None] + slot, NOWHERE)
        writes = put(self.writes, position, jnp.ones(position.shape, jnp.uint32), "add")
        survives = jax.vmap(is_last, 1, 1)(position)
        return self.replace(writes=writes), WriteResult(
            admitted, jnp.where(survives, position, NOWHERE)
        )

    def age_of(self, ring: Ring, position: jax.Array) -> None:
        return None

    def id_prefixes(self, ring: Ring) -> int:
        return ring.positions

    def id_of(self, ring: Ring, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        return position, take(self.writes, position)

    def position_of(self, ring: Ring, prefix: jax.Array, serial: jax.Array) -> jax.Array:
        return index_where(ring.is_ready(prefix) & (take(self.writes, prefix) == serial), prefix)

    def resized(self, ring: Ring) -> Self:
        return self.replace(writes=jnp.full(ring.positions, jnp.max(self.writes) + 1))


class WhenFull(Setting):
    """The type of `Overwrite`, `Reservoir`, `KeepBest` and `Reject`, for annotations.

    Its methods are private, so subclasses of your own are not supported.

    Examples:
        >>> isinstance(jreplay.Reject(), jreplay.WhenFull)
        True
    """

    @property
    def _name(self) -> str:
        """What a buffer's config and its checkpoints call the rule."""
        return type(self).__name__

    def _checked(self) -> Self:
        return self

    def _rule(self, stream: jax.Array, slots: int) -> Rule:
        """Returns the rule for the streams with these flat indices."""
        raise NotImplementedError


class Overwrite(WhenFull):
    """A full stream drops its oldest item for each new one. The default.

    Examples:
        >>> buffer = jreplay.extend(jreplay.init(0, 3), jnp.arange(5))
        >>> print(jreplay.contents(buffer))
        [2 3 4]
    """

    def _rule(self, stream: jax.Array, slots: int) -> Rule:
        return Rule()


class Reject(WhenFull):
    """A full stream refuses new items, and `stats` counts them. With `pop`, this makes a queue.

    Needs the `Items` view.

    Examples:
        >>> queue = jreplay.extend(jreplay.init(0, 3, when_full=jreplay.Reject()), jnp.arange(5))
        >>> print(jreplay.contents(queue), jreplay.stats(queue).rejected)
        [0 1 2] 2
    """

    _has_look_alike: ClassVar[bool] = True

    def _rule(self, stream: jax.Array, slots: int) -> Rule:
        return RejectRule()


class RejectRule(Rule):
    """The rule of `Reject`."""

    def admit(
        self, ring: Ring, mask: jax.Array, priority: jax.Array | None
    ) -> tuple[Self, Ring, WriteResult]:
        fits = mask & (ring.held[None] + running_sum(mask) <= ring.slots)
        ring, position = ring.push(fits)
        return self, ring, WriteResult(fits, position, rejected=count(mask & ~fits))

    def check_resize(self, ring: Ring, slots: int) -> None:
        if slots >= ring.slots:
            return
        if checks.is_traced(ring.held):
            raise ValueError(
                "Shrinking a Reject buffer could drop items that it accepted, and under jit or "
                "vmap that cannot be checked. Call resize outside them."
            )
        if (fullest := int(jnp.max(ring.held))) > slots:
            raise ValueError(
                f"This capacity leaves {slots} slots per stream, but a stream holds {fullest} "
                "items that the Reject buffer accepted. Pop them first."
            )

    def check_deal(self, dropped: int) -> None:
        if dropped:
            raise ValueError(
                f"This capacity would drop {dropped} items that the Reject buffer accepted. "
                "Pop them first, or use a larger one."
            )
