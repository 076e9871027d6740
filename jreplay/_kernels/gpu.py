"""Forms of code that save a GPU kernel launches. None changes a result."""

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base.pytree import PyTree
from jreplay._kernels.platforms import by_platform


def store_together(counters: PyTree, size: jax.Array) -> PyTree:
    """Returns new values of integer counters `[streams]` that were computed from each other.

    `size` is any one of them that is never negative.

    XLA:GPU computes them in one kernel, but cannot let it overwrite the old values that it reads.
    So it would copy each counter into place with a launch of its own. A second kernel that adds the
    same zero to all of them puts them there at once.
    """
    return by_platform(counters, size, plain=lambda counters, _: counters, gpu=_plus_zero)


def _plus_zero(counters: PyTree, size: jax.Array) -> PyTree:
    counters, size = lax.optimization_barrier((counters, size))
    return jax.tree.map(lambda leaf: leaf + jnp.minimum(size, 0).astype(leaf.dtype), counters)
