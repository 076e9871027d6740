"""Keeps XLA from copying an array that one program reads and changes several times.

XLA gives a write a copy of its array unless it can prove that all earlier reads are over. A write
to the sum tree is followed by reads of it, so two `add`s in a row are enough to need that proof.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base import versions
from jreplay._base.pytree import PyTree
from jreplay._kernels.indexing import put
from jreplay._kernels.platforms import by_platform
from jreplay._kernels.stacks import add_without_stacking


def after(counters: PyTree, earlier: PyTree) -> PyTree:
    """Returns integer arrays as they are, but XLA:CPU takes them to follow from all of `earlier`.

    That compiler removes barriers before it decides on copies, but after it has looked for
    branches that are never taken. So a branch on a flag behind a barrier lasts long enough.

    The write that uses the counters must stay outside the branch. The compiler's region analysis,
    which users turn on to sample before they add, orders instructions only within a computation.
    """
    if versions.CPU_ORDERS_WRITES:
        return counters

    def never(counters: PyTree) -> PyTree:
        corners = [leaf[(0,) * leaf.ndim] for leaf in jax.tree.leaves(earlier) if leaf.size]
        flag = jnp.stack([corner == jnp.zeros_like(corner) for corner in corners]).any()
        return jax.tree.map(lambda counter: add_without_stacking(counter, flag), counters)

    false = by_platform(jnp.bool_(False), plain=_same, cpu=lax.optimization_barrier)
    return lax.cond(false, never, _same, counters)


def put_before_reading(
    array: jax.Array, index: jax.Array, values: jax.Array, write: Callable[..., jax.Array] = put
) -> jax.Array:
    """`put` or `put_distinct`, for a vector that the same verb goes on to read.

    In or before the user's `lax.cond`, XLA:CPU would copy it, unless it is written in two steps.
    """
    if versions.CPU_ORDERS_WRITES:
        return write(array, index, values)
    return by_platform(array, index.reshape(-1), values.reshape(-1), plain=write, cpu=_put_twice)


def _put_twice(array: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    return put(put(array, index[:1], values[:1]), index, values)


def finished(state: PyTree) -> PyTree:
    """Returns the state, once all work on it is done. It is what `after` is to XLA:CPU."""
    return by_platform(state, plain=lax.optimization_barrier, cpu=_same)


def _same(value: PyTree) -> PyTree:
    return value
