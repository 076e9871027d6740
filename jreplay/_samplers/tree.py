"""Sum and minimum trees, as heaps in one flat array.

Parents are always recomputed from their children. Adding differences in float32 would drift until
the root is negative.

    index    0 1 2   3   4 5 6 7   8 ... 23   ...       the children of node i fill row i - 2
             unused  root  level 1   level 2    leaves in use, padded to a whole row
"""

import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jreplay import _random
from jreplay._indexing import NOWHERE, iota, put, take
from jreplay._pytree import Node, static

_ARITY = 4
_BLOCK = 4
_ROOT = _ARITY - 1
# A float32 target tells apart 2**24 values, so it gets new random bits after 2**10 branches.
_LEVELS_PER_TARGET = 5


def bounded_mass(mass: jax.Array, positions: int) -> jax.Array:
    """Keeps a positive mass from rounding to 0, and any sum of masses from overflowing."""
    return jnp.clip(mass, 2.0**-100, 2.0 ** (127 - positions.bit_length()))


def _first_node(level: int) -> int:
    return _ROOT + (_ARITY**level - 1) // (_ARITY - 1)


def _fold(combine: Callable[..., jax.Array], parts: list[jax.Array]) -> jax.Array:
    """Combines in pairs. The order is fixed, so every path through this file rounds alike."""
    while len(parts) > 1:
        parts = [combine(a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _columns(rows: jax.Array) -> list[jax.Array]:
    return [rows[:, k] for k in range(rows.shape[1])]


def _children(array: jax.Array, row: jax.Array, width: int) -> list[jax.Array]:
    return _columns(take(array.reshape(-1, width), row))


def _pick(children: list[jax.Array], target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the index of the child that the target falls in, and the target within it."""
    index = jnp.zeros_like(target, jnp.int32)
    while half := len(children) // 2:
        left, right = children[:half], children[half:]
        left_mass = _fold(jnp.add, left)
        # Rounding can put the target past the last mass: never step into an empty child.
        turn = (target >= left_mass) & (_fold(jnp.add, right) > 0)
        children = [jnp.where(turn, b, a) for a, b in zip(left, right, strict=True)]
        target = jnp.where(turn, target - left_mass, target)
        index = jnp.where(turn, index + half, index)
    return index, target


class Tree(Node):
    """Each node holds the sum of its children or, with `least`, their minimum."""

    leaves: jax.Array
    nodes: jax.Array
    depth: int = static()
    least: bool = static()

    @classmethod
    def empty(cls, leaves: int, *, least: bool = False) -> Self:
        blocks, depth, blank = -(-leaves // _BLOCK), 1, jnp.inf if least else 0
        while _ARITY**depth < blocks:
            depth += 1
        return cls(
            leaves=jnp.full(blocks * _BLOCK, blank, jnp.float32),
            nodes=jnp.full(_first_node(depth) + -(-blocks // _ARITY) * _ARITY, blank, jnp.float32),
            depth=depth,
            least=least,
        )

    @property
    def root(self) -> jax.Array:
        return self.nodes[_ROOT]

    def set(self, leaf: jax.Array, value: jax.Array) -> Self:
        """Sets leaves `[K]`. `NOWHERE` is skipped, and repeats must agree."""
        combine = jnp.minimum if self.least else jnp.add
        leaves, nodes = put(self.leaves, leaf, value), self.nodes
        if len(leaf) * _BLOCK >= len(leaves):  # Cheaper to visit every node once.
            level = leaves.reshape(-1, _BLOCK)
            for depth in reversed(range(self.depth + 1)):
                level = _fold(combine, _columns(level))
                nodes = lax.dynamic_update_slice(nodes, level, (_first_node(depth),))
                padding, blank = (0, -len(level) % _ARITY), jnp.inf if self.least else 0
                level = jnp.pad(level, padding, constant_values=blank).reshape(-1, _ARITY)
            return self.replace(leaves=leaves, nodes=nodes)

        def climb(_: int, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            nodes, node = carry
            row = lax.div(node, jnp.int32(_ARITY))
            parent = row + (_ROOT - 1)
            return put(nodes, parent, _fold(combine, _children(nodes, row, _ARITY))), parent

        block = jnp.where(leaf == NOWHERE, 0, lax.div(leaf, jnp.int32(_BLOCK)))
        if len(block) == 1:  # XLA:CPU turns a lone scatter into an update that copies the array.
            block = jnp.tile(block, 2)
        node = _first_node(self.depth) + block
        nodes = put(nodes, node, _fold(combine, _children(leaves, block, _BLOCK)))
        nodes, _ = lax.fori_loop(0, self.depth, climb, (nodes, node))
        return self.replace(leaves=leaves, nodes=nodes)

    def draw(self, key: jax.Array, size: int, stratified: bool) -> tuple[jax.Array, jax.Array]:
        """Returns leaves `[size]` drawn in proportion to their values, and their chances."""
        stages = _stages(self.depth)
        words = _random.words(key, len(stages) * size + 1)
        fractions = _random.fraction(words[:-1]).reshape(len(stages), size)
        total = self.root
        # Each draw owns the span [low, low + width) of the mass below its node.
        width = jnp.full(size, total / size if stratified else total)
        low = _strata(words[-1], size) * width if stratified else jnp.zeros_like(width)
        node = jnp.zeros_like(low + fractions[0], jnp.int32) + _ROOT
        for levels, fraction in zip(stages, fractions, strict=True):
            into = fraction * width
            node, target = lax.fori_loop(0, levels, self._descend, (node, low + into))
            # Given the node reached, the target is uniform on the part of its span inside it.
            low = jnp.maximum(target - into, 0)
            width = jnp.maximum(jnp.minimum(target - into + width, take(self.nodes, node)) - low, 0)
        block = node - _first_node(self.depth)
        rows = take(self.leaves.reshape(-1, _BLOCK), block)
        index, _ = _pick(_columns(rows), target)
        mass = take(rows.reshape(-1), iota(size) * _BLOCK + index)
        return block * _BLOCK + index, mass / jnp.where(total > 0, total, 1)

    def _descend(self, _: int, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        node, target = carry
        row = node - (_ROOT - 1)
        index, target = _pick(_children(self.nodes, row, _ARITY), target)
        return row * _ARITY + index, target


def _stages(depth: int) -> list[int]:
    """Splits the levels among targets. The last one also picks the leaf in its block."""
    last = min(depth, _LEVELS_PER_TARGET - 2)
    rest = depth - last
    return [min(_LEVELS_PER_TARGET, rest - i) for i in range(0, rest, _LEVELS_PER_TARGET)] + [last]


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
