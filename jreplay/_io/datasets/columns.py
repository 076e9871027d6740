"""Finds and checks the columns of a dict, an `.npz` or an HDF5 group."""

import contextlib
import dataclasses
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jreplay._base.pytree import PyTree
from jreplay._base.schema import FLAG, Field, as_array, field_of

_REQUIRED = ("observations", "actions", "rewards", "terminals")
# Loading without an optional column that is there under another name would lose what it says.
_OPTIONAL = {
    "timeouts": re.compile(r"time_?outs?|truncat(ed|eds|ions?)", re.IGNORECASE),
    "next_observations": re.compile(r"next_?(obs|observations?|states?)", re.IGNORECASE),
    "extras": re.compile(r"extra", re.IGNORECASE),
}
# What a damaged .npz raises, depending on the layer that meets the damage.
_DAMAGE = (
    ValueError,
    EOFError,
    OSError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)


@dataclasses.dataclass(frozen=True)
class Column:
    """An array `[N, ...]` that may still be on disk, and how its rows are stored."""

    name: str
    array: Any
    field: Field

    def read(self, start: int, stop: int) -> np.ndarray:
        rows = np.asarray(self.array[start:stop])
        return self.field.check(self.name, rows.reshape(len(rows), *self.field.shape))


@contextlib.contextmanager
def opened(source: Any) -> Iterator[Mapping[str, Any]]:
    """Accepts a mapping, or the path of a file that holds one."""
    if isinstance(source, Mapping):
        yield source
    elif not isinstance(source, str | os.PathLike):
        raise TypeError(
            "columns must be a dict of arrays, an HDF5 group, or the path of an .npz or HDF5 file, "
            f"got a {type(source).__name__}."
        )
    else:
        with _open(os.path.expanduser(source)) as file:
            yield file


def _open(path: str) -> Any:
    with open(path, "rb") as file:
        is_zip = file.read(2) == b"PK"
    if is_zip:
        try:
            zipfile.ZipFile(path).close()
        except _DAMAGE:
            raise ValueError(f"{path} is not a whole .npz file. Write or copy it again.") from None
        return np.load(path)
    try:
        import h5py
    except ImportError:
        raise ImportError(f"{path} is not an .npz file. To read HDF5, install h5py.") from None
    if not h5py.is_hdf5(path):
        raise ValueError(f"{path} is neither an .npz nor an HDF5 file. Pass a dict of its columns.")
    return h5py.File(path, "r")


def find_columns(source: Mapping[str, Any]) -> dict[str, PyTree]:
    """Returns a tree of `Column`s, all of one length, for each known name that is there."""
    names = sorted({str(key).partition("/")[0] for key in source})
    _check_names(names)
    columns = {
        name: _find(source, name, name) for name in (*_REQUIRED, *_OPTIONAL) if name in names
    }
    first, *rest = jax.tree.leaves(list(columns.values()))
    for column in rest:
        if len(column.array) != len(first.array):
            raise ValueError(
                f"{column.name} has {len(column.array)} rows, but {first.name} has "
                f"{len(first.array)}. Every column needs one row per step."
            )
    if not len(first.array):
        raise ValueError("The columns have no rows.")
    for name in columns.keys() & {"terminals", "timeouts"}:
        columns[name] = _as_flags(name, columns[name])
    columns["rewards"] = jax.tree.map(_as_rewards, columns["rewards"])
    columns["actions"] = jax.tree.map(_as_actions, columns["actions"])
    if "next_observations" in columns:
        columns["next_observations"] = _like(columns["observations"], columns["next_observations"])
    return columns


def _check_names(names: list[str]) -> None:
    if missing := [name for name in _REQUIRED if name not in names]:
        raise ValueError(
            f"The data has no column named {' or '.join(missing)}. It has {names}. "
            "Pass a dict that gives the columns these names."
        )
    for name, pattern in _OPTIONAL.items():
        if name not in names and (alike := next(filter(pattern.fullmatch, names), None)):
            raise ValueError(
                f"The data has a column named {alike} but none named {name}. "
                "Pass a dict that renames it, or leaves it out."
            )
    if "timeouts" not in names and "next_observations" not in names:
        raise ValueError(
            "The data has no column named timeouts or next_observations, so an episode that was "
            "cut short would run into the next. If none was, pass timeouts that are all False."
        )


def _find(source: Mapping[Any, Any], key: Any, name: str) -> PyTree:
    if key not in source:  # An .npz has no groups, so it spells them "observations/position".
        keys = {k.split("/")[key.count("/") + 1] for k in source if str(k).startswith(key + "/")}
        return {k: _find(source, f"{key}/{k}", f"{name}/{k}") for k in keys}
    try:
        value = source[key]
    except _DAMAGE as error:
        raise ValueError(f"{name} cannot be read as an array of numbers: {error}") from None
    if isinstance(value, Mapping):
        if not value:
            raise ValueError(f"{name} holds no arrays.")
        return {k: _find(value, k, f"{name}/{k}") for k in value}
    if isinstance(value, tuple) and any(isinstance(x, list | tuple) or np.ndim(x) for x in value):
        raise TypeError(
            f"{name} is a tuple of arrays, which could be columns or rows. Pass several columns "
            "as a dict, and rows as a list or one array."
        )
    if isinstance(value, jax.Array) or not isinstance(getattr(value, "dtype", None), np.dtype):
        value = np.asarray(as_array(name, value))
    if not value.shape:
        raise ValueError(f"{name} must have one row per step, got a single value.")
    return Column(name, value, field_of(name, np.zeros(value.shape[1:], value.dtype)))


def _as_flags(name: str, column: Any) -> Column:
    if not isinstance(column, Column) or column.field.shape not in ((), (1,)):
        got = f"shape {column.array.shape}" if isinstance(column, Column) else "a group"
        raise ValueError(f"{name} must have shape [N] or [N, 1], one flag per step, got {got}.")
    return dataclasses.replace(column, field=FLAG)


def _as_rewards(column: Column) -> Column:
    shape, dtype = column.field.shape, column.field.dtype
    dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else np.dtype(np.float32)
    return dataclasses.replace(column, field=Field(() if shape == (1,) else shape, dtype))


def _as_actions(column: Column) -> Column:
    """A column `[N, 1]` of integers holds discrete actions; one of floats holds vectors."""
    if column.field.shape == (1,) and jnp.issubdtype(column.field.dtype, jnp.integer):
        return dataclasses.replace(column, field=Field((), column.field.dtype))
    return column


def _like(obs: PyTree, next_obs: PyTree) -> PyTree:
    wanted, got = (jax.tree.map(lambda c: c.field.shape, tree) for tree in (obs, next_obs))
    if got != wanted:
        raise ValueError(
            f"The rows of next_observations must be shaped like those of observations, {wanted}, "
            f"got {got}."
        )
    return jax.tree.map(lambda a, b: dataclasses.replace(b, field=a.field), obs, next_obs)
