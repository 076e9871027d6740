"""Lets a program write to one state again and again, and copy none of its arrays.

XLA gives a write a copy of its array unless it can prove that all earlier reads are over. A write
to the sum tree is followed by reads of it, so two `add`s in a row are enough to need that proof.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base import versions
from jreplay._base.peers import manual_axes
from jreplay._base.pytree import PyTree
from jreplay._kernels.layout import Layout
from jreplay._kernels.platforms import by_platform, unchanged
from jreplay._kernels.stacks import add_without_stacking


def in_place(
    write: Callable[..., PyTree], layout: Layout, state: PyTree, args: PyTree
) -> Callable[..., PyTree]:
    """Returns a function that does `write(state, *args)` in the memory of the state.

    The write must find its indices from the state's counters, which are its `stream_arrays`.
    """
    if versions.CPU_ORDERS_WRITES or not layout.is_for_host or not _keeps_its_type(state, args):
        return write

    def ordered(state: PyTree, *args: Any) -> PyTree:
        counters = state.stream_arrays()
        late = _after(counters, (state, args))
        state = write(state.with_stream_arrays(late), *args)
        # Counters that the write left alone go back, so that one that does nothing costs nothing.
        now = state.stream_arrays()
        now |= {name: counters[name] for name in now if now[name] is late[name]}
        return state.with_stream_arrays(now)

    return ordered


def _keeps_its_type(state: PyTree, written: PyTree) -> bool:
    """Whether a write leaves the state varying along the same axes of the user's `shard_map`.

    The branch in `_after` must not change the counters' type.
    """
    if not manual_axes():
        return True
    own, *others = map(versions.varying_axes, jax.tree.leaves(state))
    if own is None or any(axes != own for axes in others):
        return False
    return own.issuperset(
        axis for leaf in jax.tree.leaves(written) for axis in versions.varying_axes(leaf) or ()
    )


def _after(counters: PyTree, earlier: PyTree) -> PyTree:
    """Returns integer arrays as they are, but XLA:CPU takes them to follow from all of `earlier`.

    That compiler removes barriers before it decides on copies, but after it has looked for
    branches that are never taken. So a branch on a flag behind a barrier lasts long enough.

    The write that uses the counters must stay outside the branch. The compiler's region analysis,
    which users turn on to sample before they add, orders instructions only within a computation.
    """

    def never(counters: PyTree) -> PyTree:
        corners = [leaf[(0,) * leaf.ndim] for leaf in jax.tree.leaves(earlier) if leaf.size]
        flag = jnp.stack([corner == jnp.zeros_like(corner) for corner in corners]).any()
        return jax.tree.map(lambda counter: add_without_stacking(counter, flag), counters)

    false = by_platform(jnp.bool_(False), cpu=lax.optimization_barrier)
    return lax.cond(false, never, unchanged, counters)


def put_counters(state: PyTree, size: jax.Array) -> PyTree:
    """Ends a write that computed the state's counters from each other: puts them over the old ones.

    `size` is any one of them that is never negative.

    XLA:GPU computes them in one kernel, but cannot let it overwrite the old values that it reads.
    So it would copy each counter into place with a launch of its own. A second kernel that adds the
    same zero to all of them puts them there at once.
    """

    def plus_zero(counters: PyTree) -> PyTree:
        counters, late_size = lax.optimization_barrier((counters, size))
        return jax.tree.map(lambda x: x + jnp.minimum(late_size, 0).astype(x.dtype), counters)

    return state.with_stream_arrays(by_platform(state.stream_arrays(), gpu=plus_zero))


def finished(state: PyTree) -> PyTree:
    """Returns the state, once all work on it is done. XLA:CPU needs only `in_place` for that."""
    return by_platform(state, plain=lax.optimization_barrier, cpu=unchanged)
