"""A segment tree for CPUs: a 4-ary heap over blocks of 16 leaves.

    nodes    0 1 2   3   4 5 6 7   8 ... 23   ...       the children of node i fill row i - 2
             unused  root  level 1   level 2    one node per block, padded to a whole row

A block is one cache line, and the heap is small enough to stay in the cache: a draw waits for main
memory once, and XLA:CPU does not split the heap's gathers over threads.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jreplay._base import random_bits
from jreplay._base.peers import mark_varying
from jreplay._base.pytree import static
from jreplay._kernels.cpu import fetch
from jreplay._kernels.indexing import NOWHERE, ceil_div, iota, materialize, put, put_scalars, take
from jreplay._kernels.tree import JITTER, SegmentTree, blank, strata

_ARITY = 4
_BLOCK_BITS = 4
_BLOCK = 1 << _BLOCK_BITS
_ROOT = _ARITY - 1
# The target gets new random bits every five levels, which are ten binary branches.
_LEVELS_PER_STAGE = 5
# Each changed leaf has a path to the root. With fewer paths than this, a kernel for each top level
# adds compile time and makes a cycle no faster.
_MANY_PATHS = 128


def _first_node(level: int) -> int:
    return _ROOT + (_ARITY**level - 1) // (_ARITY - 1)


def _children(array: jax.Array, row: jax.Array, width: int) -> list[jax.Array]:
    return _columns(take(array.reshape(-1, width), row))


def _fold(combine: Callable[..., jax.Array], parts: list[jax.Array]) -> jax.Array:
    """Combines in pairs. The order is fixed, so equal children always give an equal parent."""
    while len(parts) > 1:
        parts = [combine(a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _columns(rows: jax.Array) -> list[jax.Array]:
    return [rows[:, k] for k in range(rows.shape[1])]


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


def _shares(key: jax.Array, size: int, stratified: bool, spare: int) -> list[jax.Array]:
    """Returns each draw's share of the total mass, and then `spare` arrays of random fractions."""
    words = random_bits.rows_of_words(key, 1 + spare, size + 1)
    fractions = [random_bits.fraction(row[:-1]) for row in words]
    if stratified:
        rotation = lax.rem(words[0][-1], jnp.uint32(size)).astype(jnp.int32)
        stratum = lax.rem(strata(size) + rotation, jnp.int32(size))
        fractions[0] = (stratum.astype(jnp.float32) + fractions[0]) / size
    return fractions


class Tree(SegmentTree):
    """The tree of the CPU layout."""

    leaves: jax.Array
    nodes: jax.Array
    depth: int = static()
    least: bool = static()

    @classmethod
    def empty(cls, leaves: int, *, least: bool = False) -> Self:
        blocks, depth = ceil_div(leaves, _BLOCK), 1
        while _ARITY**depth < blocks:
            depth += 1
        nodes = _first_node(depth) + ceil_div(blocks, _ARITY) * _ARITY
        return cls(
            leaves=jnp.full(blocks * _BLOCK, blank(least), jnp.float32),
            nodes=jnp.full(nodes, blank(least), jnp.float32),
            depth=depth,
            least=least,
        )

    @property
    def root(self) -> jax.Array:
        return take(self.nodes, jnp.int32(_ROOT))

    @property
    def size(self) -> int:
        return self.leaves.size

    @property
    def is_stacked(self) -> bool:
        return self.leaves.ndim > 1

    def set(self, leaf: jax.Array, value: jax.Array) -> Self:
        tree = self.replace(leaves=put_scalars(self.leaves, leaf, value, may_repeat=True))
        if len(leaf) * _BLOCK >= len(self.leaves):  # Cheaper to visit every node once.
            return tree.replace(nodes=tree._all_nodes())
        block = jnp.where(leaf == NOWHERE, 0, leaf >> _BLOCK_BITS)
        return tree.replace(nodes=tree._nodes_above(materialize(block)))

    def _all_nodes(self) -> jax.Array:
        nodes, level = self.nodes, self.leaves.reshape(-1, _BLOCK)
        for depth in reversed(range(self.depth + 1)):
            level = _fold(self._combine, _columns(level))
            nodes = lax.dynamic_update_slice(nodes, level, (_first_node(depth),))
            padding = (0, -len(level) % _ARITY)
            level = jnp.pad(level, padding, constant_values=blank(self.least)).reshape(-1, _ARITY)
        return nodes

    def _nodes_above(self, block: jax.Array) -> jax.Array:
        firsts = jnp.array([_first_node(d) for d in reversed(range(self.depth))], jnp.int32)

        def recomputed(nodes: jax.Array, parent: jax.Array) -> jax.Array:
            children = _children(nodes, parent - (_ROOT - 1), _ARITY)
            return put(nodes, parent, _fold(self._combine, children))

        def climb(turn: jax.Array, nodes: jax.Array) -> jax.Array:
            return recomputed(nodes, take(firsts, turn) + (block >> 2 * (turn + 1)))

        masses = _fold(self._combine, _children(self.leaves, block, _BLOCK))
        nodes = put(self.nodes, _first_node(self.depth) + block, masses)
        crowded = self._crowded_levels(len(block))
        nodes = lax.fori_loop(np.int32(0), np.int32(self.depth - crowded), climb, nodes)
        for level in reversed(range(crowded)):
            nodes = recomputed(nodes, _first_node(level) + iota(_ARITY**level))
        return nodes

    def _crowded_levels(self, paths: int) -> int:
        """How many top levels have no more nodes than paths, and so are cheaper to visit whole.

        The level above the blocks is never among them, because some of its children are not stored.
        """
        if paths < _MANY_PATHS:
            return 0
        return sum(_ARITY**level <= paths for level in range(self.depth - 1))

    def draw(self, key: jax.Array, size: int, stratified: bool) -> tuple[jax.Array, jax.Array]:
        share, *spare = _shares(key, size, stratified, spare=self.depth // _LEVELS_PER_STAGE)
        block, target = self._find(share * self.root, *spare)
        leaves = fetch(self.leaves.reshape(-1, _BLOCK), block)
        index = materialize(_pick(_columns(leaves), target)[0])
        leaf, mass = block * _BLOCK + index, take(leaves.reshape(-1), iota(size) * _BLOCK + index)
        return leaf, mass / jnp.where(self.root > 0, self.root, 1)

    def _find(self, target: jax.Array, *spare: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the blocks where the running sum passes each target, and the targets in them."""
        jitter = self.root * JITTER

        def descend(level: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            row, target = carry
            children = _children(self.nodes, row, _ARITY)
            # A shift that wraps around within the node leaves a uniform target uniform.
            for stage, fraction in enumerate(spare, 1):
                due = level == stage * _LEVELS_PER_STAGE - 1
                mass = _fold(lax.add, children)
                target += fraction * lax.min(mass, jnp.where(due, jitter, 0))
                target -= jnp.where(due & (target >= mass), mass, 0)
            index, target = _pick(children, target)
            return row * _ARITY + index - (_ROOT - 1), target

        row = mark_varying(jnp.ones_like(target, jnp.int32), like=target)
        row, target = lax.fori_loop(np.int32(0), np.int32(self.depth), descend, (row, target))
        return row + (_ROOT - 1 - _first_node(self.depth)), target
