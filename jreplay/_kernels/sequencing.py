"""Keeps XLA from copying an array that one program changes twice."""

from collections.abc import Callable

import jax
from jax import lax

from jreplay._base.pytree import PyTree
from jreplay._kernels.platforms import by_platform


def in_order(change: Callable[[PyTree], PyTree], state: PyTree, true: jax.Array) -> PyTree:
    """Returns `change(state)`, finished before the next change begins.

    A write to the sum tree is followed by reads of it. Unless the next write must wait for those,
    XLA gives it a copy. XLA:CPU removes barriers before it decides that, so there the change goes
    in a branch on `true`, which the compiler must not be able to foresee.
    """

    def barred(state: PyTree, true: jax.Array) -> PyTree:
        return lax.optimization_barrier(change(state))

    def branched(state: PyTree, true: jax.Array) -> PyTree:
        return lax.cond(true, change, lambda state: state, state)

    return by_platform(state, true, plain=barred, cpu=branched)
