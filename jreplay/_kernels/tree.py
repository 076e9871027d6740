"""What the segment trees of all layouts share.

Parents are always recomputed from their children, in a fixed order. Adding differences in float32
would drift until the root is negative.
"""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jreplay._base import random_bits
from jreplay._base.pytree import Node

JITTER = 2.0**-14
"""A float32 target tells apart only 2**24 values, so on its way down it gets new random bits. They
shift it by up to this share of the total: far more than its rounding, far less than a stratum."""


class SegmentTree(Node):
    """Each node holds the sum of its children or, if the tree's `least` is set, their minimum."""

    @property
    def root(self) -> jax.Array:
        raise NotImplementedError

    def set(self, leaf: jax.Array, value: jax.Array) -> Self:
        """Sets leaves `[K]`. `NOWHERE` is skipped, and repeats must agree."""
        raise NotImplementedError

    def draw(self, key: jax.Array, size: int, stratified: bool) -> tuple[jax.Array, jax.Array]:
        """Returns leaves `[size]` drawn in proportion to their values, and their chances."""
        raise NotImplementedError


def mass_of(base: jax.Array, exponent: ArrayLike, positions: int) -> jax.Array:
    """Returns `base**exponent`, kept from rounding to 0 and from overflowing in any sum."""
    # XLA would turn a constant 0.5 into a square root, which rounds otherwise. A tree rebuilt from
    # a checkpoint must equal the one that was saved.
    mass = base ** jnp.where(base >= 0, exponent, base)
    return jnp.clip(mass, 2.0**-100, 2.0 ** (127 - positions.bit_length()))


def shares(key: jax.Array, size: int, stratified: bool, spare: int) -> list[jax.Array]:
    """Returns each draw's share of the total mass, and then `spare` arrays of random fractions."""
    words = random_bits.rows_of_words(key, 1 + spare, size + 1)
    fractions = [random_bits.fraction(row[:-1]) for row in words]
    if stratified:
        fractions[0] = (_strata(words[0][-1], size) + fractions[0]) / size
    return fractions


def _strata(word: jax.Array, size: int) -> jax.Array:
    """Deals the strata to the rows so that any slice of the batch is a fair sample.

    A random rotation makes every row's stratum uniform. Steps of the golden ratio spread any run
    of rows over the whole buffer.
    """
    step = round(size * (math.sqrt(5) - 1) / 2)
    while math.gcd(step, size) != 1:
        step += 1
    order = (np.arange(size, dtype=np.int64) * step % size).astype(np.int32)
    rotation = lax.rem(word, jnp.uint32(size)).astype(jnp.int32)
    return lax.rem(order + rotation, jnp.int32(size)).astype(jnp.float32)
