"""The sum tree, for the samplers that users write."""

import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.pytree import Node, static
from jreplay._kernels import NOWHERE, Layout, SegmentTree, largest_mass, set_leaves


class SumTree(Node):
    """Numbers of at least 0, from which to draw in proportion. It is an immutable pytree.

    `set` and `draw` cost in proportion to the logarithm of the size, and the total never drifts.

    Attributes:
        size: How many numbers it holds.

    Examples:
        >>> tree = jreplay.SumTree.empty(100).set(jnp.array([7, 42]), jnp.array([1.0, 3.0]))
        >>> index, probability = tree.draw(key, 4)
        >>> print(tree.total, jnp.sort(index), jnp.sort(probability))
        4.0 [ 7 42 42 42] [0.25 0.75 0.75 0.75]
    """

    _tree: SegmentTree
    size: int = static()

    @classmethod
    def empty(cls, size: int) -> Self:
        """Returns a tree of so many zeros."""
        size = checks.whole_number("size", size, most=checks.MAX_CAPACITY + checks.MAX_STREAMS)
        return cls(_tree=Layout.default().tree(size), size=size)

    @property
    def total(self) -> jax.Array:
        """`float32[]`, the sum of all the numbers."""
        return self._one().root

    def set(self, index: ArrayLike, value: ArrayLike) -> Self:
        """Returns the tree with new numbers at some indices.

        Args:
            index: Integers of any shape. One outside `range(size)` is skipped. As in
                `array.at[index].set`, one that repeats gets any of its values.
            value: One for each index, or one for all. A negative one or NaN counts as 0, and one
                that could make the total overflow is cut down.
        """
        index, value = jnp.asarray(index), jnp.asarray(value)
        if not jnp.issubdtype(index.dtype, jnp.integer):
            raise TypeError(f"index must hold integers, got {index.dtype}.")
        if value.shape not in ((), index.shape):
            raise ValueError(
                f"value must be one number or have the shape of index, {index.shape}, got "
                f"{value.shape}."
            )
        return _set(self, index, value) if index.size else self

    def draw(
        self, key: jax.Array, count: int, *, stratified: bool = True
    ) -> tuple[jax.Array, jax.Array]:
        """Returns indices `[count]` and their probabilities, which are 0 if the total is.

        `stratified` is as in `Prioritized`.
        """
        count = checks.whole_number("count", count, most=checks.MAX_BATCH)
        key, stratified = checks.random_key("key", key), checks.switch("stratified", stratified)
        return _draw(self._one(), key, count, stratified)

    def _one(self) -> SegmentTree:
        if self._tree.is_stacked:
            raise ValueError("This is a stack of SumTrees. Use it under jax.vmap.")
        return self._tree


@jax.jit
def _set(tree: SumTree, index: jax.Array, value: jax.Array) -> SumTree:
    value = jnp.broadcast_to(value, index.shape).reshape(-1).astype(jnp.float32)
    value = jnp.where(value > 0, jnp.minimum(value, largest_mass(tree.size)), 0)
    index = index.reshape(-1).astype(index.dtype if index.dtype.itemsize > 4 else jnp.int32)
    leaf = jnp.where((index >= 0) & (index < tree.size), index, NOWHERE).astype(jnp.int32)
    return tree.replace(_tree=set_leaves(tree._one(), lambda _, leaf, value: value, leaf, value))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _draw(
    tree: SegmentTree, key: jax.Array, count: int, stratified: bool
) -> tuple[jax.Array, jax.Array]:
    return tree.draw(key, count, stratified)
