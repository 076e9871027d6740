"""What the segment trees of all layouts share.

Parents are always recomputed from their children, in a fixed order. Adding differences in float32
would drift until the root is negative.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jreplay._base.pytree import Node, PyTree
from jreplay._kernels.cpu import in_halves

JITTER = 2.0**-14
"""A float32 target tells apart only 2**24 values, so on its way down it gets new random bits. They
shift it by up to this share of the total: far more than its rounding, far less than a stratum."""

LARGEST = np.finfo(np.float32).max
"""The empty leaf of a tree of minima. Infinity would stop a program under `jax_debug_infs`."""


class SegmentTree(Node):
    """Each node holds the sum of its children or, if the tree's `least` is set, their minimum."""

    if TYPE_CHECKING:  # Each tree declares it, so that its static fields keep their order.
        least: bool

    @property
    def _combine(self) -> Callable[..., jax.Array]:
        return lax.min if self.least else lax.add

    @property
    def root(self) -> jax.Array:
        raise NotImplementedError

    @property
    def size(self) -> int:
        """The leaves, padding included."""
        raise NotImplementedError

    @property
    def is_stacked(self) -> bool:
        """Whether `vmap` has given its arrays a leading axis."""
        raise NotImplementedError

    def set(self, leaf: jax.Array, value: jax.Array) -> Self:
        """Sets leaves `[K]`. `NOWHERE` is skipped, and repeats must agree."""
        raise NotImplementedError

    def draw(self, key: jax.Array, size: int, stratified: bool) -> tuple[jax.Array, jax.Array]:
        """Returns leaves `[size]` drawn in proportion to their values, and their chances."""
        raise NotImplementedError


def blank(least: bool) -> ArrayLike:
    """Returns the value of an empty leaf or node."""
    return LARGEST if least else 0


def set_leaves(
    trees: PyTree, values_of: Callable[..., PyTree], leaf: jax.Array, *rows: jax.Array | None
) -> PyTree:
    """Sets the same leaves `[K]` of several trees, each to its part of the values.

    `values_of(trees, leaf, *rows)` may be asked for only some of the K rows at a time.
    """

    def set_some(trees: PyTree, leaf: jax.Array, *rows: jax.Array | None) -> PyTree:
        return jax.tree.map(
            lambda tree, value: tree.set(leaf, value),
            trees,
            values_of(trees, leaf, *rows),
            is_leaf=lambda node: isinstance(node, SegmentTree),
        )

    return in_halves(set_some, trees, leaf, *rows)


def mass_of(base: jax.Array, exponent: ArrayLike, positions: int) -> jax.Array:
    """Returns `base**exponent`, kept from rounding to 0 and from overflowing in any sum."""
    # XLA would turn a constant 0.5 into a square root, which rounds otherwise. A tree rebuilt from
    # a checkpoint must equal the one that was saved.
    mass = base ** jnp.where(base >= 0, exponent, base)
    return jnp.clip(mass, 2.0**-100, largest_mass(positions))


def largest_mass(leaves: int) -> float:
    """Returns the most that each of so many leaves may hold, for their sum to have a reciprocal."""
    return 2.0 ** (126 - leaves.bit_length())


def strata(size: int) -> np.ndarray:
    """Deals the strata to the rows so that any slice of the batch is a fair sample.

    Steps of the golden ratio spread any run of rows over the whole buffer. A draw rotates them at
    random, which makes every row's stratum uniform.
    """
    step = round(size * (math.sqrt(5) - 1) / 2)
    while math.gcd(step, size) != 1:
        step += 1
    return (np.arange(size, dtype=np.int64) * step % size).astype(np.int32)
