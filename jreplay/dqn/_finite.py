"""Finding the rows that are not finite, and keeping them away from the others.

A weight of 0 is not enough: the gradient multiplies it by the row's activations, and 0 * NaN is
NaN. So the numbers must be replaced before the network sees them.
"""

import jax
import jax.numpy as jnp

from jreplay._base.pytree import PyTree
from jreplay._base.schema import Shape


def _may_be_mask(shape: Shape, q_shape: Shape, atoms: Shape) -> bool:
    """Whether it has an axis of actions, and can be added to the values or to the head's atoms."""

    def fits(full: Shape) -> bool:
        pairs = zip(shape[::-1], full[::-1], strict=False)
        return len(shape) <= len(full) and all(n in (1, size) for n, size in pairs)

    actions = q_shape[-1:]
    return (fits(q_shape) and shape[-1:] == actions) or (
        bool(atoms) and fits(q_shape + atoms) and shape[-2:-1] == actions
    )


def screened(obs: PyTree, q_shape: Shape, atoms: Shape) -> tuple[jax.Array, PyTree]:
    """Returns which rows are finite, as `bool[B]`, and the observations with 0 for what is not."""
    leaves, structure = jax.tree.flatten(obs)
    rows = jnp.ones(q_shape[0], bool)
    for index, leaf in enumerate(leaves):
        # A transform may also put constants, such as Python numbers, into an observation.
        if not hasattr(leaf, "dtype") or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            continue
        # A mask that is added to the network's output may hold `-inf`.
        is_mask = _may_be_mask(leaf.shape, q_shape, atoms) and not jnp.iscomplexobj(leaf)
        is_sound = jnp.less(leaf, jnp.inf) if is_mask else jnp.isfinite(leaf)
        is_batched = leaf.shape[:1] == q_shape[:1]
        rows &= is_sound.all(axis=tuple(range(is_batched, leaf.ndim)))
        leaves[index] = jnp.where(is_sound, leaf, 0)
    return rows, jax.tree.unflatten(structure, leaves)


def only_rows(keep: jax.Array, values: jax.Array) -> jax.Array:
    """Replaces the other rows with zeros, through which no gradient flows."""
    return jnp.where(jnp.expand_dims(keep, range(keep.ndim, values.ndim)), values, 0)


def refilled(keep: jax.Array, obs: PyTree) -> PyTree:
    """Replaces the other rows with kept ones in turn, so that batch statistics see real data."""
    kept_first = jnp.argsort(~keep, stable=True)
    donor = kept_first[jnp.cumsum(~keep) % jnp.maximum(jnp.sum(keep), 1)]
    source = jnp.where(keep, jnp.arange(len(keep), dtype=donor.dtype), donor)
    return jax.tree.map(
        lambda x: x[source] if getattr(x, "shape", ())[:1] == keep.shape else x, obs
    )
