"""Distinct random integers: the start of a Fisher-Yates shuffle, without the array it shuffles.

Turn i of the shuffle swaps entry i with a random entry `target[i] >= i`. It finds `target[i]`
itself there, unless an earlier turn k had the same target and left there what entry k held. Entry k
in turn held k, unless it was the target of a still earlier turn.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base import random_bits, versions
from jreplay._base.peers import mark_varying
from jreplay._kernels.indexing import NOWHERE, iota, materialize, put, take
from jreplay._kernels.platforms import by_platform


def shuffle_prefix(words: list[jax.Array], bound: jax.Array) -> jax.Array:
    """Maps two rows of random words `[B]` to the first B entries of a shuffled `range(bound)`."""
    turn = iota(len(words[0]))
    target = materialize(turn + random_bits.below(words, jnp.maximum(bound - turn, 0)))
    # For each entry, the last earlier turn that had it as its target, or -1.
    links = put(jnp.full_like(target, -1), jnp.where(target > turn, target, NOWHERE), turn, "max")
    on_cpu = _found_by_looping if versions.can_loop_on_data() else _found_in_fixed_steps
    found = by_platform(target, links, plain=_found_in_fixed_steps, cpu=on_cpu)
    return jnp.where(found >= 0, found, target)


def _found_in_fixed_steps(target: jax.Array, links: jax.Array) -> jax.Array:
    """Returns what an earlier turn left at each target, or -1.

    A loop that ends when the data says so would make a GPU wait for the host at every turn.
    """
    turn = iota(len(target))
    ordered, order = lax.sort((target, turn), num_keys=2)
    repeats = (ordered == jnp.roll(ordered, 1)) & (turn > 0)
    earlier = put(jnp.full_like(target, -1), order, jnp.where(repeats, jnp.roll(order, 1), -1))
    # Each round doubles the number of links followed, and no chain is as long as the batch.
    origin = jnp.where(links >= 0, links, turn)
    for _ in range((len(target) - 1).bit_length()):
        origin = take(origin, origin)
    return jnp.where(earlier >= 0, take(origin, earlier), -1)


def _found_by_looping(target: jax.Array, links: jax.Array) -> jax.Array:
    """XLA:CPU sorts slowly, and these loops nearly always end after a turn or two."""

    def follow(held: jax.Array) -> jax.Array:
        link = take(links, held)
        return jnp.where((held >= 0) & (link >= 0), link, held)

    return lax.while_loop(lambda k: jnp.any(follow(k) != k), follow, _earlier_equal(target))


def _earlier_equal(target: jax.Array) -> jax.Array:
    """Returns the last earlier turn with the same target, or -1.

    Targets are random, so few share a hash bucket. Each round retires each bucket's earliest turn.
    """
    turn, buckets = iota(len(target)), 8 << len(target).bit_length()

    def retire(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        bucket, found = carry
        earliest = -take(put(jnp.full(buckets, -NOWHERE), bucket, -turn, "max"), bucket)
        waits = (bucket != NOWHERE) & (earliest != turn)
        same = waits & (take(target, earliest) == target)
        return jnp.where(waits, bucket, NOWHERE), jnp.where(same, earliest, found)

    start = target & (buckets - 1), mark_varying(jnp.full_like(target, -1), like=target)
    return lax.while_loop(lambda carry: jnp.any(carry[0] != NOWHERE), retire, start)[1]
