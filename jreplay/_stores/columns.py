"""Rows of a pytree, one array a leaf."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base.pytree import Node, PyTree, static
from jreplay._base.schema import Field, Schema, is_key
from jreplay._kernels.cpu import fetch
from jreplay._kernels.indexing import NOWHERE, put, take


def _is_narrow_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating)) and jnp.finfo(dtype).bits in (8, 16)


def _encode(value: jax.Array) -> jax.Array:
    if is_key(value.dtype):  # Serializers refuse typed keys.
        return jax.random.key_data(value)
    if _is_narrow_float(value.dtype):  # XLA:CPU would widen the whole column at every write.
        return lax.bitcast_convert_type(value, f"uint{jnp.finfo(value.dtype).bits}")
    return value


def _decode(stored: jax.Array, field: Field) -> jax.Array:
    if is_key(field.dtype):
        return jax.random.wrap_key_data(stored, dtype=field.dtype)
    if _is_narrow_float(field.dtype):
        return lax.bitcast_convert_type(stored, field.dtype)
    return stored


def _blank(field: Field, *lead: int) -> jax.Array:
    stored = jax.eval_shape(_encode, jax.ShapeDtypeStruct(field.shape, field.dtype))
    return jnp.zeros(lead + stored.shape, stored.dtype)


class Columns(Node):
    """Arrays `[rows + 1, ...]`. The last row stays zero: reading `NOWHERE` gives padding for free.

    A field without elements has no array, because Orbax refuses empty ones.
    """

    arrays: tuple[jax.Array | None, ...]
    schema: Schema = static()

    @classmethod
    def zeros(cls, fields: PyTree, rows: int) -> Self:
        schema = Schema.of(fields)
        arrays = tuple(_blank(f, rows + 1) if math.prod(f.shape) else None for f in schema.fields)
        return cls(arrays=arrays, schema=schema)

    def write(self, row: jax.Array, values: PyTree) -> Self:
        """Writes leaves `[*row.shape, ...]`."""
        arrays = tuple(
            None if array is None else put(array, row, _encode(leaf))
            for array, leaf in zip(self.arrays, jax.tree.leaves(values), strict=True)
        )
        return self.replace(arrays=arrays)

    def erase(self, row: jax.Array) -> Self:
        """Sets rows to zero."""

        def erase(array: jax.Array) -> jax.Array:
            return put(array, row, jnp.zeros(row.shape + array.shape[1:], array.dtype))

        return self.replace(arrays=jax.tree.map(erase, self.arrays))

    def read(self, row: jax.Array) -> PyTree:
        """Returns leaves `[*row.shape, ...]`."""
        return self.schema.structure.unflatten(
            _decode(_blank(field, *row.shape) if array is None else fetch(array, row), field)
            for array, field in zip(self.arrays, self.schema.fields, strict=True)
        )

    def moved(self, source: jax.Array) -> Self:
        """Returns new columns whose row `i` is this one's row `source[i]`."""
        source = jnp.append(source, NOWHERE)
        return self.replace(arrays=jax.tree.map(lambda array: take(array, source), self.arrays))
