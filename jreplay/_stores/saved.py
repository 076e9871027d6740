"""How the parts of a buffer give their arrays to a checkpoint, and take them back.

Every field says under which name it is stored, or why it is not, so that new state cannot be left
out by accident. The names and their meanings belong to the checkpoint format, and never change.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp

from jreplay._base.pytree import Node, static
from jreplay._base.schema import Field
from jreplay._kernels import NOWHERE, put_distinct, take
from jreplay._stores.columns import Columns

Arrays = dict[str, Any]


def per_stream(name: str) -> Any:
    """Declares an array `[streams, ...]`, or None."""
    return dataclasses.field(metadata={"saved": "per stream", "name": name})


def per_slot(name: str) -> Any:
    """Declares an array with a row for each slot of each stream, or None."""
    return dataclasses.field(metadata={"saved": "per slot", "name": name})


def data(name: str | tuple[str, ...]) -> Any:
    """Declares `Columns` of the user's data. Columns of a tuple have a name for each part."""
    return dataclasses.field(metadata={"saved": "data", "name": name})


def nested() -> Any:
    """Declares a field that is itself `Saved`."""
    return dataclasses.field(metadata={"saved": "nested"})


def elsewhere() -> Any:
    """Declares a field that the manifest holds, or that `load` computes from the others."""
    return dataclasses.field(metadata={"saved": "elsewhere"})


@dataclass_transform(
    frozen_default=True,
    kw_only_default=True,
    field_specifiers=(static, per_stream, per_slot, data, nested, elsewhere),
)
class Saved(Node):
    """A node whose arrays a checkpoint stores."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for field in dataclasses.fields(cls):
            if not field.metadata.keys() & {"static", "saved"}:
                raise TypeError(
                    f"{cls.__name__}.{field.name} would be missing from checkpoints. Declare it "
                    "with per_stream, per_slot, data, nested or elsewhere."
                )

    def _saved(self, kind: str) -> Iterator[tuple[str, Any, Any]]:
        """Yields the attribute, stored name and value of each field of a kind that has a value."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.metadata.get("saved") == kind and value is not None:
                yield field.name, field.metadata.get("name"), value

    def stream_arrays(self) -> Arrays:
        """Returns the arrays `[streams, ...]` by name."""
        arrays = {name: array for _, name, array in self._saved("per stream")}
        for _, _, part in self._saved("nested"):
            arrays |= part.stream_arrays()
        return arrays

    def with_stream_arrays(self, arrays: Arrays) -> Self:
        """The inverse of `stream_arrays`."""
        return self.replace(
            **{field: arrays[name] for field, name, _ in self._saved("per stream")},
            **{field: part.with_stream_arrays(arrays) for field, _, part in self._saved("nested")},
        )

    def slot_columns(self) -> dict[str, tuple[jax.Array, Field | None]]:
        """Returns the other arrays by name, as they are, each with its field if it holds data."""
        arrays: Arrays = {name: (array, None) for _, name, array in self._saved("per slot")}
        for _, name, columns in self._saved("data"):
            triples = _leaf_names(name, columns), columns.arrays, columns.schema.fields
            arrays |= {x: (y, field) for x, y, field in zip(*triples, strict=True) if y is not None}
        for _, _, part in self._saved("nested"):
            arrays |= part.slot_columns()
        return arrays

    def slot_arrays(self, row: jax.Array, in_use: jax.Array) -> Arrays:
        """Returns these rows of the `slot_columns`, with zeros for data not in use."""
        arrays = {name: take(array, row) for _, name, array in self._saved("per slot")}
        for _, name, columns in self._saved("data"):
            leaves = jax.tree.leaves(columns.read(jnp.where(in_use, row, NOWHERE)))
            pairs = zip(_leaf_names(name, columns), leaves, strict=True)
            arrays |= {leaf_name: leaf for leaf_name, leaf in pairs if leaf.size}
        for _, _, part in self._saved("nested"):
            arrays |= part.slot_arrays(row, in_use)
        return arrays

    def with_slot_arrays(self, row: jax.Array, arrays: Arrays) -> Self:
        """The inverse of `slot_arrays`."""
        changes = {
            field: put_distinct(x, row, arrays[name]) for field, name, x in self._saved("per slot")
        }
        for field, name, columns in self._saved("data"):
            # A leaf without elements is not stored, and its columns have no array to write.
            leaves = [arrays.get(leaf_name, 0) for leaf_name in _leaf_names(name, columns)]
            changes[field] = columns.write((row, leaves))
        for field, _, part in self._saved("nested"):
            changes[field] = part.with_slot_arrays(row, arrays)
        return self.replace(**changes)


def _leaf_names(name: str | tuple[str, ...], columns: Columns) -> list[str]:
    """Numbers the leaves depth first, as in `obs_0` and `obs_1`."""
    fields = columns.schema.tree()
    parts = [(name, fields)] if isinstance(name, str) else zip(name, fields, strict=True)
    return [f"{part}_{i}" for part, tree in parts for i in range(len(jax.tree.leaves(tree)))]
