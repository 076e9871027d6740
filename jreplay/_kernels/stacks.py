"""Lets the members of a `vmap` take one path through a loop or a branch."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap


@custom_vmap
def largest_in_stack(value: jax.Array) -> jax.Array:
    """Returns a whole number of at least 0, or under `vmap` the largest that any member has.

    If each member decided for itself, JAX would run all paths and select among whole arrays.
    """
    return value


@largest_in_stack.def_vmap
def _(size: int, is_stacked: list[bool], values: jax.Array) -> tuple[jax.Array, bool]:
    return largest_in_stack(jnp.max(values, initial=0)), False


@custom_vmap
def add_without_stacking(counter: jax.Array, flag: jax.Array) -> jax.Array:
    """Adds a flag to a counter. One that `vmap` shares stays shared, and gets any of the flags."""
    flag = lax.broadcast_in_dim(flag, counter.shape, tuple(range(flag.ndim)))
    return counter + flag.astype(counter.dtype)


@add_without_stacking.def_vmap
def _add_in_stack(
    size: int, stacked: list[bool], counter: jax.Array, flag: jax.Array
) -> tuple[jax.Array, bool]:
    if stacked[0] != stacked[1]:
        flag = lax.broadcast(flag, (size,)) if stacked[0] else flag.any(axis=0)
    return add_without_stacking(counter, flag), stacked[0]
