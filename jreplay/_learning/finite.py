"""Finding the rows that are not finite, and keeping them away from the others.

A weight of 0 is not enough: the gradient multiplies it by the row's activations, and 0 * NaN is
NaN. So the numbers must be replaced before the network sees them.
"""

import jax
import jax.numpy as jnp

from jreplay._base.pytree import PyTree


def _is_sound(leaf: jax.Array, q_shape: tuple[int, ...]) -> jax.Array:
    """A leaf shaped like the action values may be a mask to add to them, so it may hold `-inf`."""
    is_mask = leaf.shape == q_shape and not jnp.iscomplexobj(leaf)
    return leaf < jnp.inf if is_mask else jnp.isfinite(leaf)


def _is_inexact(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def finite_rows(obs: PyTree, q_shape: tuple[int, ...]) -> jax.Array:
    """Returns `bool[B]`."""
    rows = jnp.ones(q_shape[0], bool)
    for leaf in filter(_is_inexact, jax.tree.leaves(obs)):
        is_batched = leaf.shape[:1] == q_shape[:1]
        rows &= _is_sound(leaf, q_shape).all(axis=tuple(range(is_batched, leaf.ndim)))
    return rows


def made_finite(obs: PyTree, q_shape: tuple[int, ...]) -> PyTree:
    """Replaces each number that `finite_rows` objects to with 0."""
    return jax.tree.map(
        lambda x: jnp.where(_is_sound(x, q_shape), x, 0) if _is_inexact(x) else x, obs
    )


def only_rows(keep: jax.Array, values: jax.Array) -> jax.Array:
    """Replaces the other rows with zeros, through which no gradient flows."""
    return jnp.where(jnp.expand_dims(keep, range(keep.ndim, values.ndim)), values, 0)


def refilled(keep: jax.Array, obs: PyTree) -> PyTree:
    """Replaces the other rows with kept ones in turn, so that batch statistics see real data."""
    kept_first = jnp.argsort(~keep, stable=True)
    donor = kept_first[jnp.cumsum(~keep) % jnp.maximum(jnp.sum(keep), 1)]
    source = jnp.where(keep, jnp.arange(len(keep), dtype=donor.dtype), donor)
    return jax.tree.map(lambda x: x[source] if x.shape[:1] == keep.shape else x, obs)
