"""What a write does to a full buffer."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jreplay._base import checks
from jreplay._base.pytree import Setting
from jreplay._kernels import count, running_sum
from jreplay._stores.ring import Ring, WriteResult
from jreplay._stores.saved import Saved


class Rule(Saved):
    """Decides where new entries go, and so what their ids are. This one replaces the oldest."""

    def admit(self, ring: Ring, mask: jax.Array) -> tuple[Self, Ring, WriteResult]:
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


class WhenFull(Setting):
    """The type of `Overwrite`, `Reservoir` and `Reject`, for annotations.

    Its methods are private, so subclasses of your own are not supported.

    Examples:
        >>> isinstance(jreplay.Reject(), jreplay.WhenFull)
        True
    """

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

    def admit(self, ring: Ring, mask: jax.Array) -> tuple[Self, Ring, WriteResult]:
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
