"""Keeps XLA from copying an array that one program reads and changes several times.

XLA gives a write a copy of its array unless it can prove that all earlier reads are over. A write
to the sum tree is followed by reads of it, so two `add`s in a row are enough to need that proof.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jreplay._base.pytree import PyTree
from jreplay._compat import versions
from jreplay._kernels.platforms import by_platform


def in_branch(change: Callable[[PyTree], PyTree], state: PyTree) -> PyTree:
    """Returns `change(state)`, which XLA:CPU orders as one step against all else on the state.

    That compiler removes barriers before it decides on copies, but after it has looked for
    branches that are always taken. So a branch on a flag behind a barrier lasts long enough.
    """
    if versions.CPU_ORDERS_WRITES:
        return change(state)
    true = by_platform(jnp.bool_(True), plain=_same, cpu=lax.optimization_barrier)
    return lax.cond(true, change, _same, state)


def finished(state: PyTree) -> PyTree:
    """Returns the state, once all work on it is done. It is what `in_branch` is to XLA:CPU."""
    return by_platform(state, plain=lax.optimization_barrier, cpu=_same)


def _same(value: PyTree) -> PyTree:
    return value
