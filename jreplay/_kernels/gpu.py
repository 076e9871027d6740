"""Forms of code that save a GPU kernel launches. None changes a result."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from jreplay._base import versions
from jreplay._base.pytree import PyTree
from jreplay._kernels.indexing import count, materialize
from jreplay._kernels.platforms import by_platform


def once(value: PyTree) -> PyTree:
    """Returns the value, computed by a kernel of its own.

    XLA:GPU would repeat the work in each kernel that reads it, and then find those too large to
    merge with their neighbours.
    """
    return by_platform(value, gpu=lax.optimization_barrier)


def both(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `a & b`, for flags that come from reading arrays which the program goes on to change.

    They are read once, here. A later kernel that read them again would have to copy them.
    """
    flags = a & b
    return once(materialize(flags.ravel())).reshape(flags.shape)


def largest_and_counts(start: jax.Array, values: jax.Array, *flags: jax.Array) -> list[jax.Array]:
    """Returns the largest of `start` and the values, and the number of each kind of flag.

    It is one kernel, because `start`, which is at least 0, begins the reduction.
    """
    rows = [values, *(flag.astype(jnp.int32) for flag in flags)]
    start, rows = lax.stop_gradient((start, rows))
    if versions.varying_axes(start) is None:  # That `shard_map` refuses a `custom_vmap`.
        return [jnp.maximum(start, jnp.max(rows[0])), *map(count, rows[1:])]
    return _reduce_from(start, rows)


@custom_vmap
def _reduce_from(start: jax.Array, rows: list[jax.Array]) -> list[jax.Array]:
    return _reduce(start, rows)


@_reduce_from.def_vmap
def _(size: int, stacked: Any, start: jax.Array, rows: list[jax.Array]) -> tuple[Any, list[bool]]:
    """JAX cannot give each member of a `vmap` a start of its own."""
    axes = jax.tree.map(lambda is_stacked: 0 if is_stacked else None, stacked[1])
    from_zero = functools.partial(_reduce, np.float32(0))
    largest, *counts = jax.vmap(from_zero, (axes,), axis_size=size)(rows)
    return [jnp.maximum(start, largest), *counts], [True] * len(rows)


def _reduce(start: Any, rows: list[jax.Array]) -> list[jax.Array]:
    def join(a: list[jax.Array], b: list[jax.Array]) -> list[jax.Array]:
        return [lax.max(a[0], b[0]), *map(lax.add, a[1:], b[1:])]

    return lax.reduce(rows, [start, *(np.int32(0) for _ in rows[1:])], join, (0,))
