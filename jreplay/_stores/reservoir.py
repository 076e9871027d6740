"""Reservoir sampling as a rule of eviction."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from jreplay._base import checks, random_bits
from jreplay._kernels import NOWHERE, running_sum
from jreplay._stores.eviction import Rule, UnorderedRule, WhenFull
from jreplay._stores.ring import Ring, WriteResult
from jreplay._stores.saved import per_slot, per_stream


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
        # Under vmap, other generators give a stream random bits that depend on its neighbours.
        key = jax.random.wrap_key_data(random_bits.words(self.key, 2), impl="threefry2x32")
        return ReservoirRule(
            seed=jax.vmap(lambda s: random_bits.words(jax.random.fold_in(key, s), 2))(stream),
            offered=jnp.zeros((len(stream), 2), jnp.uint32),
            writes=jnp.zeros(len(stream) * slots, jnp.uint32),
        )


class ReservoirRule(UnorderedRule):
    """The rule of `Reservoir`: offer n takes a random slot with chance `slots / n`."""

    seed: jax.Array = per_stream("seed")
    """`uint32[streams, 2]`. An offer's random bits depend on this and on its number alone."""
    offered: jax.Array = per_stream("offered")
    """`uint32[streams, 2]`: the low and high words of a 64-bit count."""
    writes: jax.Array = per_slot("writes")

    def _random_words(self, low: jax.Array, high: jax.Array) -> jax.Array:
        """Four random words, `[4, T, streams]`, for the offers with these numbers."""

        def one(seed: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
            key = jax.random.wrap_key_data(seed, impl="threefry2x32")
            return random_bits.words(jax.random.fold_in(jax.random.fold_in(key, high), low), 4)

        return jnp.moveaxis(jax.vmap(jax.vmap(one), (None, 0, 0))(self.seed, low, high), -1, 0)

    def admit(
        self, ring: Ring, mask: jax.Array, priority: jax.Array | None
    ) -> tuple[Self, Ring, WriteResult]:
        arrived = running_sum(mask)
        low = self.offered[None, :, 0] + arrived.astype(jnp.uint32)
        high = self.offered[None, :, 1] + (low < self.offered[None, :, 0]).astype(jnp.uint32)
        words = self._random_words(low, high)
        # Made from 64 bits, the fraction keeps its relative precision however small the chance.
        wins = _to_float(words[0], words[1]) * 2.0**-64 * _to_float(low, high) < ring.slots
        filled = ring.held[None] + arrived
        has_room = filled <= ring.slots
        slot = jnp.where(has_room, filled - 1, random_bits.below(words[2:], ring.slots))
        rule, written = self.placed(ring, jnp.where(mask & (has_room | wins), slot, NOWHERE))
        rule = rule.replace(offered=jnp.stack([low[-1], high[-1]], axis=-1))
        return rule, ring.replace(held=jnp.minimum(filled[-1], ring.slots)), written

    def cleared(self) -> Self:
        # No offer has the number 0, so its random bits are free to seed the next filling.
        zeros = jnp.zeros_like(self.offered)
        seed = self._random_words(zeros[None, :, 0], zeros[None, :, 1])[:2, 0].T
        return self.replace(seed=seed, offered=zeros)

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

    def check_deal(self, dropped: int) -> None:
        raise ValueError(
            "Each stream of a Reservoir is a sample of its own offers, so items cannot move to "
            "other streams. Make a new buffer, and extend it with the contents of this one."
        )

    def check_pop(self) -> None:
        raise ValueError(
            "pop would break a Reservoir's law, and its items have no order. "
            "Use when_full=Reject() for a queue."
        )

    def check_remove(self) -> None:
        raise ValueError(
            "remove would break a Reservoir's law, because the next items would be sure to get "
            "the free slots. Keep a flag in the item, and clear it with rewrite."
        )


def _to_float(low: jax.Array, high: jax.Array) -> jax.Array:
    return high.astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)
