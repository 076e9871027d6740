"""Lets the members of a `vmap` take one path through a loop or a branch."""

import jax
import jax.numpy as jnp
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
