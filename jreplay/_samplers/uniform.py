"""Uniform sampling, with or without replacement."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base import checks, random_bits
from jreplay._base.peers import Peers
from jreplay._base.pytree import static
from jreplay._kernels import cpu
from jreplay._kernels.indexing import NOWHERE, iota, put, take
from jreplay._samplers.base import Draw, Sampler
from jreplay._stores.ring import Ring


class Uniform(Sampler):
    """Every drawable position is equally likely, and has weight 1. The default sampler.

    It ignores priorities, so a training step written for `Prioritized` runs unchanged.

    Args:
        replace: If false, a batch holds distinct positions, every subset equally likely. Rows
            beyond the buffer's size are not valid.

    Examples:
        >>> buffer = jreplay.init(0, 10, sampler=jreplay.Uniform(replace=False))
        >>> batch = jreplay.sample(jreplay.extend(buffer, jnp.arange(3)), key, 4)
        >>> print(jnp.sort(batch.data[batch.valid]))
        [0 1 2]
    """

    replace: bool = static(default=True)  # type: ignore[assignment]

    def _checked(self) -> Self:
        return type(self)(replace=checks.switch("replace", self.replace))

    def _draw(
        self, index: Any, ring: Ring, key: jax.Array, size: int, beta: Any, peers: Peers
    ) -> Draw:
        stored, words = ring.size(), random_bits.rows_of_words(key, 2, size)
        if self.replace:
            n, valid = random_bits.below(words, stored), jnp.full(size, stored > 0)
        else:
            n, valid = _distinct(words, stored), iota(size) < stored
        local = (stored.astype(jnp.float32)) * peers.count
        weight = local / peers.sum(stored).astype(jnp.float32) if peers.axes else jnp.float32(1)
        return Draw(
            jnp.where(valid, ring.nth_ready(n), NOWHERE),
            jnp.where(valid, 1 / local, 0),
            jnp.where(valid, weight, 0),
        )


def _distinct(words: list[jax.Array], bound: jax.Array) -> jax.Array:
    """The first entries of a Fisher-Yates shuffle of `range(bound)`, without building the range.

    Turn i swaps entry i with a random entry `target[i] >= i`. It finds `target[i]` itself there,
    unless an earlier turn k aimed at the same place and left what entry k held.
    """
    turn = iota(len(words[0]))
    target = cpu.once(turn + random_bits.below(words, jnp.maximum(bound - turn, 0)))
    # Entry k held k itself, unless an earlier turn aimed at it: follow those links to their end.
    links = put(jnp.full_like(target, -1), jnp.where(target > turn, target, NOWHERE), turn, "max")

    def follow(held: jax.Array) -> jax.Array:
        link = take(links, held)
        return jnp.where((held >= 0) & (link >= 0), link, held)

    held = lax.while_loop(lambda k: jnp.any(follow(k) != k), follow, _earlier_equal(target))
    return jnp.where(held >= 0, held, target)


def _earlier_equal(target: jax.Array) -> jax.Array:
    """The last earlier turn with the same target, or -1.

    Targets are random, so few share a bucket. Each round retires the earliest turn of each bucket.
    """
    turn, buckets = iota(len(target)), 8 << len(target).bit_length()

    def retire(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        bucket, found = carry
        earliest = -take(put(jnp.full(buckets, -NOWHERE), bucket, -turn, "max"), bucket)
        waits = (bucket != NOWHERE) & (earliest != turn)
        same = waits & (take(target, earliest) == target)
        return jnp.where(waits, bucket, NOWHERE), jnp.where(same, earliest, found)

    start = target & (buckets - 1), jnp.full_like(target, -1)
    return lax.while_loop(lambda carry: jnp.any(carry[0] != NOWHERE), retire, start)[1]
