"""Sampling that favours recent entries."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreplay._base import checks, random_bits
from jreplay._base.peers import Peers
from jreplay._kernels import find_bin, iota, take
from jreplay._samplers.base import Draw, Stateless, rarest_drawn, weighted
from jreplay._stores.ring import Ring

_TICKETS = 2**30
"""The streams share so many tickets by their masses. Integers add up exactly, however many."""


class Recent(Stateless):
    """Draws position i in proportion to `0.5 ** (age[i] / half_life)`.

    The age counts the entries written to the same stream since. It keeps no tree and ignores
    priorities. The importance weight is `(size * probability) ** -beta`, divided by the largest in
    the batch.

    Args:
        half_life: The age, in entries of one stream, at which the chance has halved. May be traced.
        beta: How much of the bias the weights correct; 0 is none. May be traced, and `sample` can
            override it.

    Examples:
        >>> buffer = jreplay.extend(jreplay.init(0, 10, sampler=jreplay.Recent(1)), jnp.arange(3))
        >>> batch = jreplay.sample(buffer, key, 100)
        >>> print(jnp.unique(jnp.round(7 * batch.probability)))
        [1. 2. 4.]
    """

    _uses_ages: ClassVar[bool] = True

    half_life: ArrayLike = dataclasses.field(kw_only=False)
    beta: ArrayLike = 0.0

    def _checked(self) -> Self:
        half_life = checks.real_number("half_life", self.half_life)
        if not checks.is_traced(half_life) and half_life == 0:
            raise ValueError(f"half_life must be above 0, got {self.half_life}.")
        return self.replace(half_life=half_life, beta=checks.real_number("beta", self.beta))

    @property
    def _rate(self) -> jax.Array:
        return random_bits.decay_rate(math.log(2) / jnp.maximum(self.half_life, 0))

    def _decay(self, age: jax.Array) -> jax.Array:
        return jnp.exp(-self._rate * age.astype(jnp.float32))

    def _sum_of_decays(self, entries: jax.Array) -> jax.Array:
        """The masses of so many entries together, if the newest has 1."""
        return jnp.expm1(-self._rate * entries.astype(jnp.float32)) / jnp.expm1(-self._rate)

    def _youngest(self, ring: Ring) -> jax.Array:
        """The least age that can be drawn. Masses count from it, so that not all can underflow."""
        return jnp.min(jnp.where(ring.ready > 0, ring.held - ring.ready, ring.slots))

    def _masses(self, state: Any, ring: Ring, priority: jax.Array | None) -> jax.Array:
        return self._decay(ring.age_of(iota(ring.positions)) - self._youngest(ring))

    def _draw(
        self, state: Any, ring: Ring, key: jax.Array, size: int, beta: Any, peers: Peers
    ) -> Draw:
        _, stream_key, age_key = jax.random.split(key, 3)  # The view may get the first.
        newest = self._decay(jnp.maximum(ring.held - ring.ready - self._youngest(ring), 0))
        mass = newest * self._sum_of_decays(ring.ready)
        tickets = jnp.round(mass / jnp.maximum(jnp.sum(mass), 0.5) * _TICKETS).astype(jnp.int32)
        total = jnp.sum(tickets, dtype=jnp.int32)
        words = random_bits.rows_of_words(stream_key, 2, size)
        stream, _ = find_bin(tickets, random_bits.below(words, total))
        ready = take(ring.ready, stream)
        back = random_bits.geometric(age_key, self._rate, ready, ring.slots)
        position = ring.position_at(stream, ready - 1 - back)
        own_tickets = take(tickets, stream).astype(jnp.float32)
        share = own_tickets / jnp.maximum(total, 1).astype(jnp.float32)
        chance = share * self._decay(back) / self._sum_of_decays(jnp.maximum(ready, 1))
        beta = self.beta if beta is None else beta
        return weighted(position, chance, chance > 0, rarest_drawn(chance, peers), beta, peers)
