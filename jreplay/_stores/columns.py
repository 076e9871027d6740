"""Rows of a pytree, one array per leaf."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base import versions
from jreplay._base.pytree import Node, PyTree, static
from jreplay._base.schema import Field, Schema, Shape, is_key, is_narrow_float
from jreplay._kernels import NOWHERE, Layout, fetch, fetch_windows, put_all, put_distinct, take


def _encode(value: jax.Array) -> jax.Array:
    if is_key(value.dtype):  # Serializers refuse typed keys.
        return jax.random.key_data(value)
    if is_narrow_float(value.dtype):  # XLA:CPU would widen the whole column at every write.
        return lax.bitcast_convert_type(value, f"uint{jnp.finfo(value.dtype).bits}")
    return value


def _decode(stored: jax.Array, field: Field) -> jax.Array:
    if is_key(field.dtype):
        return versions.wrap_key_data(stored, field.dtype)
    if is_narrow_float(field.dtype):
        return lax.bitcast_convert_type(stored, field.dtype)
    return stored


def rearranged(change: Callable[[jax.Array], jax.Array], leaf: jax.Array) -> jax.Array:
    """Slices or transposes a leaf bit for bit. XLA:CPU can alter the NaNs of narrow floats."""
    if not is_narrow_float(leaf.dtype):
        return change(leaf)
    return lax.bitcast_convert_type(change(_encode(leaf)), leaf.dtype)


def encoded(field: Field) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype of a field as plain numbers."""
    like = jax.ShapeDtypeStruct(field.shape, field.dtype)
    is_plain = not is_key(field.dtype) and not is_narrow_float(field.dtype)
    return like if is_plain else jax.eval_shape(_encode, like)


def _column_dtype(dtype: Any) -> Any:
    """XLA packs integers of 2 or 4 bits, and would unpack the whole column at every write."""
    if jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits < 8:
        return jnp.int8
    return dtype


def _padded(rows: jax.Array, leading: int, row_shape: Shape) -> jax.Array:
    """Returns rows in the shape that a column stores, which is their own or flat and longer."""
    if rows.shape[leading:] == row_shape:
        return rows
    flat = rows.reshape(*rows.shape[:leading], -1)
    return jnp.pad(flat, [(0, 0)] * leading + [(0, row_shape[0] - flat.shape[-1])])


def _unpadded(rows: jax.Array, lead: Shape, shape: Shape) -> jax.Array:
    """The inverse of `_padded`."""
    if rows.shape == lead + shape:
        return rows
    return rows[..., : math.prod(shape)].reshape(lead + shape)


def _as_rows(value: jax.Array | None, lead: Shape, array: jax.Array) -> jax.Array:
    """Returns a leaf `[*lead, ...]`, or zeros for None, as rows of the array."""
    if value is None:
        return jnp.zeros(lead + array.shape[1:], array.dtype)
    return _padded(_encode(value).astype(array.dtype), len(lead), array.shape[1:])


def _read(array: jax.Array | None, row: jax.Array, field: Field, windows: bool) -> jax.Array:
    stored = encoded(field)
    if array is None:
        return _decode(jnp.zeros(row.shape + stored.shape, stored.dtype), field)
    rows = _unpadded((fetch_windows if windows else fetch)(array, row), row.shape, stored.shape)
    return _decode(rows.astype(stored.dtype), field)


class Columns(Node):
    """Arrays `[rows + 1, ...]`. The last row stays zero: reading `NOWHERE` gives padding for free.

    `with_layout` may store a field's rows flat and padded. A field without elements has no array,
    because Orbax refuses empty ones.
    """

    arrays: tuple[jax.Array | None, ...]
    schema: Schema = static()

    @classmethod
    def zeros(cls, fields: PyTree, rows: int) -> Self:
        schema = Schema.of(fields)
        arrays = tuple(
            jnp.zeros((rows + 1, *x.shape), _column_dtype(x.dtype)) if x.size else None
            for x in map(encoded, schema.fields)
        )
        return cls(arrays=arrays, schema=schema)

    def write(self, *writes: tuple[jax.Array, PyTree]) -> Self:
        """Writes pairs of rows and leaves `[*rows.shape, ...]`; None stands for leaves of zeros.

        No row may be in two of the pairs.
        """
        rows = [row for row, _ in writes]
        leaves = [jax.tree.leaves(values) or [None] * len(self.arrays) for _, values in writes]

        def written(array: jax.Array | None, *values: jax.Array | None) -> jax.Array | None:
            if array is None:
                return None
            pairs = zip(rows, values, strict=True)
            return put_all(array, [(row, _as_rows(x, row.shape, array)) for row, x in pairs])

        return self.replace(arrays=tuple(map(written, self.arrays, *leaves)))

    def rewrite(self, row: jax.Array, values: PyTree) -> Self:
        """Writes the leaves `[K, ...]` that are not None."""

        def written(array: jax.Array | None, value: jax.Array | None) -> jax.Array | None:
            if array is None or value is None:
                return array
            return put_distinct(array, row, _as_rows(value, row.shape, array))

        leaves = self.schema.structure.flatten_up_to(values)
        return self.replace(arrays=tuple(map(written, self.arrays, leaves)))

    def read(self, row: jax.Array, *, windows: bool = False) -> PyTree:
        """Returns leaves `[*row.shape, ...]`. `windows` says that the rows `[B, T]` count up."""
        pairs = zip(self.arrays, self.schema.fields, strict=True)
        return self.schema.structure.unflatten(
            _read(array, row, field, windows) for array, field in pairs
        )

    def moved(self, source: jax.Array) -> Self:
        """Returns new columns whose row `i` is this one's row `source[i]`."""
        source = jnp.append(source, NOWHERE)
        return self.replace(arrays=jax.tree.map(lambda array: take(array, source), self.arrays))


def with_layout(store: PyTree, layout: Layout) -> PyTree:
    """Returns a store with the same rows in all its columns, stored in the layout's shapes."""

    def stored(array: jax.Array | None, field: Field) -> jax.Array | None:
        if array is None:
            return None
        shape = encoded(field).shape
        return _padded(_unpadded(array, array.shape[:1], shape), 1, layout.row_shape(shape))

    def laid_out(part: Any) -> Any:
        if not isinstance(part, Columns):
            return part
        return part.replace(arrays=tuple(map(stored, part.arrays, part.schema.fields)))

    return jax.tree.map(laid_out, store, is_leaf=lambda part: isinstance(part, Columns))
