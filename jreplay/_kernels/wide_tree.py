"""A segment tree for accelerators: a few wide levels, and no loops.

An accelerator pays for every kernel that it launches, so the tree is shallow. With 2**20 leaves and
an arity of 32:

    levels[0]   [32768,  32]    the leaves
    levels[1]   [  256, 128]    the top level: one node for each row of leaves

Nothing is stored above the top level, which has a bounded size. Each call of `draw` takes its
running sums anew, once for the whole batch. Below it, each draw sums only the row that it enters.

Every level is an array of its own, so that one kernel can read a level and write the next.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jreplay._base import random_bits
from jreplay._base.peers import mark_varying
from jreplay._base.pytree import static
from jreplay._kernels.gpu import once
from jreplay._kernels.indexing import NOWHERE, ceil_div, iota, take
from jreplay._kernels.tree import JITTER, SegmentTree, blank, strata

_TOP_WIDTH = 128
_MOST_TOP_NODES = 2**15


class WideTree(SegmentTree):
    """The tree of the GPU and TPU layouts."""

    levels: tuple[jax.Array, ...]
    least: bool = static()

    @classmethod
    def empty(cls, leaves: int, arity: int, *, least: bool = False) -> Self:
        """The arity is a power of two."""
        shapes, nodes = [], leaves
        while nodes > _MOST_TOP_NODES:
            nodes = ceil_div(nodes, arity)
            shapes.append((nodes, arity))
        shapes.append((ceil_div(nodes, _TOP_WIDTH), _TOP_WIDTH))
        levels = (jnp.full(shape, blank(least), jnp.float32) for shape in shapes)
        return cls(levels=tuple(levels), least=least)

    @property
    def root(self) -> jax.Array:
        top = self.levels[-1]
        return jnp.min(top) if self.least else _edges(_edges(top)[None, :, -1])[0, -1]

    @property
    def size(self) -> int:
        return self.levels[0].size

    @property
    def is_stacked(self) -> bool:
        return self.levels[0].ndim > 2

    def set(self, leaf: jax.Array, value: jax.Array) -> Self:
        levels, node = (
            [put_in_rows(self.levels[0], leaf, value)],
            jnp.where(leaf == NOWHERE, 0, leaf),
        )
        for level in self.levels[1:]:
            below = levels[-1]
            node = _row_of(below, node)
            if len(leaf) < len(below):
                levels.append(put_in_rows(level, node, self._parents(take(below, node))))
            else:  # It is cheaper to visit every row once.
                padding = (0, level.size - len(below))
                parents = jnp.pad(self._parents(below), padding, constant_values=blank(self.least))
                levels.append(parents.reshape(level.shape))
        return self.replace(levels=tuple(levels))

    def _parents(self, rows: jax.Array) -> jax.Array:
        """Combines the halves of each row until one value is left.

        Unlike a reduction, this has a fixed order, and fuses into the scatter of its result.
        """
        while half := rows.shape[1] // 2:
            rows = self._combine(rows[:, :half], rows[:, half:])
        return rows[:, 0]

    def draw(self, key: jax.Array, size: int, stratified: bool) -> tuple[jax.Array, jax.Array]:
        share, *spare = _shares(key, size, stratified, spare=len(self.levels))
        in_rows = _edges(self.levels[-1])
        of_rows = _edges(in_rows[None, :, -1])
        root = of_rows[0, -1]
        node, target, mass = _pick(in_rows[None, :, -1], of_rows[:, :-1], share * root)
        for depth, (level, fraction) in enumerate(zip(self.levels[::-1], spare, strict=True)):
            # A shift that wraps around within the node leaves a uniform target uniform.
            target += fraction * jnp.minimum(mass, root * JITTER)
            target -= jnp.where(target >= mass, mass, 0)
            children = take(level, node)
            starts = _starts(children) if depth else take(in_rows, node)[:, :-1]
            child, target, mass = _pick(children, starts, target)
            node = node * level.shape[1] + child
        return node, mass / jnp.where(root > 0, root, 1)


def _shares(key: jax.Array, size: int, stratified: bool, spare: int) -> list[jax.Array]:
    """Returns each draw's share of the total mass, and then `spare` arrays of random fractions.

    One kernel does all but the rotation of the strata, which is little enough to fuse into `_pick`.
    """
    fractions = random_bits.fraction(random_bits.words(key, 1 + spare, size + 1))
    if not stratified:
        return list(once(fractions)[:, :-1])
    row, column = (lax.broadcasted_iota(jnp.int32, fractions.shape, axis) for axis in (0, 1))
    stratum = np.pad(strata(size), (0, 1)).astype(np.float32)[None]
    in_strata = jnp.where(column < size, stratum + fractions, jnp.floor(fractions * size))
    fractions = once(jnp.where(row == 0, in_strata / size, fractions))
    share = fractions[0, :-1] + fractions[0, -1]
    return [share - jnp.floor(share), *fractions[1:, :-1]]


def _row_of(level: jax.Array, node: jax.Array) -> jax.Array:
    return node >> (level.shape[1].bit_length() - 1)


def put_in_rows(level: jax.Array, node: jax.Array, value: jax.Array) -> jax.Array:
    """Scatters by row and column, because a TPU would copy the level to flatten it."""
    if len(node) == 1:  # XLA would turn the scatter into three kernels.
        node, value = jnp.append(node, NOWHERE), jnp.tile(value, 2)
    index = jnp.stack([_row_of(level, node), node & (level.shape[1] - 1)], axis=1)
    axes = lax.ScatterDimensionNumbers((), (0, 1), (0, 1))
    return lax.scatter(level, index, value, axes, mode="drop")


def _edges(rows: jax.Array) -> jax.Array:
    """Returns `[R, W + 1]`: the mass before each of a row's W children, and then the row's total.

    This masked sum is one kernel, where `cumsum` would be two.
    """
    width = rows.shape[1]
    is_earlier = iota(width)[None, None] < iota(width + 1)[None, :, None]
    return jnp.sum(jnp.where(is_earlier, rows[:, None], 0), axis=2)


def _starts(rows: jax.Array) -> jax.Array:
    """Returns the mass before each child in its row. For short rows it fuses into `_pick`."""
    return lax.cumsum(jnp.pad(rows[:, :-1], ((0, 0), (1, 0))), axis=1)


@jax.custom_jvp
def _pick(masses: jax.Array, starts: jax.Array, target: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the child that each target falls in, the target within it, and the child's mass.

    That is the last child with mass that starts at or before the target, so rounding can never
    lead into an empty one. If the row has no mass, neither has the result.
    """
    reached = (masses > 0) & (starts <= target[:, None])
    child = jnp.where(reached, iota(masses.shape[1])[None], -1)

    def later(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return tuple(lax.select(a[0] > b[0], x, y) for x, y in zip(a, b, strict=True))

    masses = mark_varying(jnp.broadcast_to(masses, child.shape), like=target)
    candidates = child, target[:, None] - starts, masses
    nothing = np.int32(-1), np.float32(0), np.float32(0)
    child, target, mass = lax.reduce(candidates, nothing, later, (1,))
    return jnp.maximum(child, 0), target, mass


@_pick.defjvp
def _pick_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """JAX cannot differentiate a reduction that has integers. Only the mass reaches a result."""
    child, target, mass = _pick(*primals)
    masses = jnp.broadcast_to(tangents[0], (len(child), tangents[0].shape[1]))
    chosen = jnp.take_along_axis(masses, child[:, None], axis=1)[:, 0]
    no_tangent = np.zeros(child.shape, jax.dtypes.float0)
    return (child, target, mass), (no_tangent, jnp.zeros_like(target), chosen)
