"""What a write does to a full buffer."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base import checks, random_bits
from jreplay._base.pytree import Node, Setting
from jreplay._kernels.indexing import NOWHERE, count, iota, put, running_sum, take
from jreplay._stores.base import WriteResult
from jreplay._stores.ring import Ring


class Rule(Node):
    """The part of a `Table` that places new items. By default they replace the oldest."""

    def admit(self, ring: Ring, mask: jax.Array) -> tuple[Self, Ring, WriteResult]:
        ring, position = ring.push(mask)
        return self, ring, WriteResult(mask, position)

    def places(self, ring: Ring) -> int:
        return ring.streams

    def name(self, ring: Ring, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        return ring.name(position)

    def find(self, ring: Ring, place: jax.Array, stamp: jax.Array) -> jax.Array:
        return ring.find(place, stamp)

    def cleared(self) -> Self:
        return self

    def resized(self, ring: Ring) -> Self:
        return self

    def check_resize(self, ring: Ring, slots: int) -> None:
        pass

    def check_pop(self) -> None:
        pass


class WhenFull(Setting):
    """The user's choice of a `Rule`."""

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

    def _rule(self, stream: jax.Array, slots: int) -> Rule:
        return RejectRule()


class Reservoir(WhenFull):
    """Every item that a stream was ever offered is equally likely to be held (Vitter, 1985).

    Each stream is a reservoir of its own. Needs the `Items` view.

    Args:
        key: The PRNG key that decides which items stay.

    Examples:
        >>> buffer = jreplay.init(0, 100, when_full=jreplay.Reservoir(key))
        >>> buffer = jreplay.extend(buffer, jnp.arange(10_000))
        >>> print(4000 < jreplay.contents(buffer).mean() < 6000)
        True
    """

    key: jax.Array = dataclasses.field(kw_only=False)

    def _checked(self) -> Self:
        return self.replace(key=checks.random_key("Reservoir's key", self.key))

    def _rule(self, stream: jax.Array, slots: int) -> Rule:
        # Under vmap, other generators give a stream luck that depends on its neighbours.
        key = jax.random.wrap_key_data(random_bits.words(self.key, 2), impl="threefry2x32")
        return ReservoirRule(
            seed=jax.vmap(lambda s: random_bits.words(jax.random.fold_in(key, s), 2))(stream),
            offered=jnp.zeros((len(stream), 2), jnp.uint32),
            writes=jnp.zeros(len(stream) * slots, jnp.uint32),
        )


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
                f"This capacity leaves {slots} places a stream, but a stream holds {fullest} items "
                "that the Reject buffer accepted. Pop them first."
            )


class ReservoirRule(Rule):
    """The rule of `Reservoir`: offer n takes a random slot with chance `slots / n`."""

    seed: jax.Array
    """`uint32[streams, 2]`. An offer's luck depends on this and on its number alone."""
    offered: jax.Array
    """`uint32[streams, 2]`: the low and high words of a 64-bit count."""
    writes: jax.Array
    """`uint32[positions]`. Items leave out of order, so the ring's serial cannot stamp them."""

    def _luck(self, low: jax.Array, high: jax.Array) -> jax.Array:
        """Four random words, `[4, T, streams]`, for the offers with these numbers."""

        def one(seed: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
            key = jax.random.wrap_key_data(seed, impl="threefry2x32")
            return random_bits.words(jax.random.fold_in(jax.random.fold_in(key, high), low), 4)

        return jnp.moveaxis(jax.vmap(jax.vmap(one), (None, 0, 0))(self.seed, low, high), -1, 0)

    def admit(self, ring: Ring, mask: jax.Array) -> tuple[Self, Ring, WriteResult]:
        arrived = running_sum(mask)
        low = self.offered[None, :, 0] + arrived.astype(jnp.uint32)
        high = self.offered[None, :, 1] + (low < self.offered[None, :, 0]).astype(jnp.uint32)
        luck = self._luck(low, high)
        # Made from 64 bits, the fraction keeps its relative precision however small the chance.
        wins = _to_float(luck[0], luck[1]) * 2.0**-64 * _to_float(low, high) < ring.slots
        filled = ring.held[None] + arrived
        has_room = filled <= ring.slots
        slot = jnp.where(has_room, filled - 1, random_bits.below(luck[2:], ring.slots))
        admitted = mask & (has_room | wins)
        position = jnp.where(admitted, iota(ring.streams)[None] * ring.slots + slot, NOWHERE)
        rule = self.replace(
            offered=jnp.stack([low[-1], high[-1]], axis=-1),
            writes=put(self.writes, position, jnp.ones_like(low), "add"),
        )
        replaced_later = jax.vmap(_comes_again, 1, 1)(position)
        ring = ring.replace(held=jnp.minimum(filled[-1], ring.slots))
        return rule, ring, WriteResult(admitted, jnp.where(replaced_later, NOWHERE, position))

    def places(self, ring: Ring) -> int:
        return ring.positions

    def name(self, ring: Ring, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        return position, take(self.writes, position)

    def find(self, ring: Ring, place: jax.Array, stamp: jax.Array) -> jax.Array:
        return jnp.where(ring.is_ready(place) & (take(self.writes, place) == stamp), place, NOWHERE)

    def cleared(self) -> Self:
        # No offer has the number 0, so its luck is free to seed the next filling.
        zeros = jnp.zeros_like(self.offered)
        seed = self._luck(zeros[None, :, 0], zeros[None, :, 1])[:2, 0].T
        return self.replace(seed=seed, offered=zeros)

    def resized(self, ring: Ring) -> Self:
        return self.replace(writes=jnp.full(ring.positions, jnp.max(self.writes) + 1))

    def check_resize(self, ring: Ring, slots: int) -> None:
        if slots == ring.slots:
            return
        if checks.is_traced(self.offered) or bool(
            jnp.any((self.offered[..., 0] > min(slots, ring.slots)) | (self.offered[..., 1] > 0))
        ):
            raise ValueError(
                "A Reservoir can be resized only outside jit and vmap, and while all that it was "
                "offered fits both capacities: otherwise items would no longer be equally likely "
                "to be held. Give it its final capacity at init."
            )

    def check_pop(self) -> None:
        raise ValueError(
            "pop would break a Reservoir's law, and its items have no order. "
            "Use when_full=Reject() for a queue."
        )


def _comes_again(values: jax.Array) -> jax.Array:
    """Flags the entries of a vector that have an equal one after them."""
    ordered, order = lax.sort((values, iota(len(values))), is_stable=True)
    repeats = jnp.append(ordered[:-1] == ordered[1:], False)
    return put(jnp.zeros_like(repeats), order, repeats)


def _to_float(low: jax.Array, high: jax.Array) -> jax.Array:
    return high.astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)
