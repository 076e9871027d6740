"""Opens a source of columns, and finds the arrays in it."""

import contextlib
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jreplay._base.checks import MAX_NESTING
from jreplay._base.pytree import PyTree
from jreplay._base.schema import as_array
from jreplay._datasets.arrow import fields_of, from_arrow, is_arrow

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


@contextlib.contextmanager
def opened(source: Any) -> Iterator[Mapping[str, Any]]:
    """Accepts a mapping, an Arrow table, or the path of a file that holds a mapping."""
    if isinstance(source, Mapping):
        yield source
    elif is_arrow(source) and hasattr(source, "column_names"):
        yield dict(zip(source.column_names, source.columns, strict=True))
    elif not isinstance(source, str | os.PathLike):
        raise TypeError(
            "columns must be a dict of arrays, an Arrow table, an HDF5 group, or the path of an "
            f".npz or HDF5 file, got a {type(source).__name__}."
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
        raise ValueError(
            f"{path} is neither an .npz nor an HDF5 file. Pass a dict of its columns or, for "
            "Parquet, pyarrow.parquet.read_table(path)."
        )
    return h5py.File(path, "r")


def names_in(source: Mapping[str, Any]) -> list[str]:
    """Returns the names of the columns and of the groups of columns."""
    return sorted({str(key).partition("/")[0] for key in source})


def value_at(source: Mapping[Any, Any], key: Any, name: str) -> Any:
    """Returns a column as the source has it, or a mapping for a group."""
    if key not in source:  # An .npz has no groups, so it spells them "observations/position".
        return _Group(source, f"{key}/")
    try:
        value = source[key]
    except _DAMAGE as error:
        raise ValueError(f"{name} cannot be read as an array of numbers: {error}") from None
    return from_arrow(name, value) if is_arrow(value) else value


def peek(source: Mapping[Any, Any], key: Any) -> Any:
    """Like `value_at`, for a column that is not needed. It neither reads nor checks an array."""
    if key not in source:
        return _Group(source, f"{key}/")
    file = source
    while isinstance(file, _Group):
        file = file.source
    value = None if isinstance(file, np.lib.npyio.NpzFile) else source.get(key)
    return fields_of(value) if is_arrow(value) else value


class _Group(Mapping[str, Any]):
    """The keys of a flat mapping that share a prefix, without it."""

    def __init__(self, source: Mapping[Any, Any], prefix: str) -> None:
        self.source = source
        self._keys = {str(k).removeprefix(prefix): k for k in source if str(k).startswith(prefix)}

    def __getitem__(self, key: str) -> Any:
        return self.source[self._keys[key]]

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def renamed(source: Mapping[Any, Any], old: str, new: str) -> Mapping[str, Any]:
    """Returns the source with another name for one column. Unlike a copy, this reads nothing."""
    group = _Group(source, "")
    group._keys[new] = group._keys.pop(old)
    return group


def members(group: Mapping[Any, Any]) -> list[Any]:
    """Returns the keys under which `value_at` finds what a group holds."""
    return names_in(group) if isinstance(group, _Group) else list(group)


def check_path_depth(name: str) -> None:
    """Refuses a path such as "observations/position" that is too deep, or that never ends."""
    if name.count("/") >= MAX_NESTING:
        raise ValueError(
            f"{name.partition('/')[0]} is nested more than {MAX_NESTING} levels deep, or contains "
            "itself. Flatten it."
        )


def arrays_at(source: Mapping[Any, Any], key: Any, name: str) -> PyTree:
    """Returns an array `[N, ...]` that may still be on disk, or nested dicts of them."""
    check_path_depth(name)
    value = value_at(source, key, name)
    if isinstance(value, Mapping):
        if not value:
            raise ValueError(f"{name} holds no arrays.")
        return {k: arrays_at(value, k, f"{name}/{k}") for k in members(value)}
    if isinstance(value, tuple) and any(isinstance(x, list | tuple) or np.ndim(x) for x in value):
        raise TypeError(
            f"{name} is a tuple of arrays, which could be columns or rows. Pass several columns "
            "as a dict, and rows as a list or one array."
        )
    value = _as_lists(value)
    if isinstance(value, list) and value and isinstance(value[0], str):
        raise TypeError(
            f"{name} must be an array or a number, got text such as {value[0]!r}. Convert it to "
            "numbers."
        )
    if isinstance(value, jax.Array) or not isinstance(getattr(value, "dtype", None), np.dtype):
        value = np.asarray(as_array(name, value))
    if not value.shape:
        raise ValueError(f"{name} must have one row per step, got a single value.")
    return value


def _as_lists(value: Any) -> Any:
    """Unpacks arrays of arrays, which is what pandas makes of a column of lists."""
    is_nested = getattr(value, "dtype", None) == np.dtype(object) and value.shape
    return [_as_lists(row) for row in value] if is_nested else value
