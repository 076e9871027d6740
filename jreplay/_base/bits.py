"""Moves values as integers, since XLA can alter a NaN or the sign of a zero among floats."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base.schema import is_key


def bitwise(move: Callable[..., jax.Array], *leaves: jax.Array) -> jax.Array:
    """Returns `move(*leaves)` bit for bit, for leaves of any one dtype.

    `move` may select, join and reorder along the leading axes, and add zeros.
    """
    dtype = leaves[0].dtype
    if is_key(dtype):
        data = move(*map(jax.random.key_data, leaves))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaves[0]))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return lax.complex(*(bitwise(move, *map(part, leaves)) for part in (jnp.real, jnp.imag)))
    if jnp.issubdtype(dtype, jnp.floating):
        if jnp.finfo(dtype).bits < 8:
            return bitwise(move, *(leaf.astype(jnp.float32) for leaf in leaves)).astype(dtype)
        return _as_integers(move, *leaves)
    if dtype == jnp.bool_ or jnp.iinfo(dtype).bits < 8:
        return move(*(leaf.astype(jnp.int8) for leaf in leaves)).astype(dtype)
    return move(*leaves)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_integers(move: Callable[..., jax.Array], *leaves: jax.Array) -> jax.Array:
    dtype = leaves[0].dtype
    bits = (lax.bitcast_convert_type(leaf, f"uint{8 * dtype.itemsize}") for leaf in leaves)
    return lax.bitcast_convert_type(move(*bits), dtype)


@_as_integers.defjvp
def _as_integers_jvp(
    move: Callable[..., jax.Array], leaves: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    return _as_integers(move, *leaves), move(*tangents)
