"""Opens a source of columns, and finds the arrays in it."""

import collections
import contextlib
import os
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jreplay._base.checks import MAX_NESTING
from jreplay._base.pytree import PyTree
from jreplay._base.schema import as_array
from jreplay._datasets.arrow import from_arrow, is_arrow, unpacked
from jreplay._datasets.columns import Column, as_column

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

_LARGE_BYTES = 2**24

Source = Mapping[Any, Any]
"""Columns by name, as the user or a file has them, and groups of them as further mappings."""


@contextlib.contextmanager
def opened(source: Any, *, spares_ram: bool) -> Iterator[Source]:
    """Accepts a mapping, an Arrow table, or the path of a file that holds a mapping."""
    with _opened(source) as mapping:
        is_unpacked = spares_ram and isinstance(mapping, np.lib.npyio.NpzFile)
        yield {key: _Unread(_Unpacked(mapping), key) for key in mapping} if is_unpacked else mapping


class _Unpacked:
    """NumPy would read an array of an .npz whole. This maps a large one from a temporary file."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def __getitem__(self, key: str) -> Any:
        archive, name = self._file.zip, f"{key}.npy"
        if name not in archive.namelist() or archive.getinfo(name).file_size < _LARGE_BYTES:
            return self._file[key]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return np.load(archive.extract(name, folder), mmap_mode="r")


def _opened(source: Any) -> contextlib.AbstractContextManager[Source]:
    if is_arrow(source) and hasattr(source, "column_names"):
        source = dict(zip(source.column_names, source.columns, strict=True))
    if isinstance(source, Mapping):
        return contextlib.nullcontext(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "columns must be a dict of arrays, an Arrow table, an HDF5 group, or the path of an "
            f".npz or HDF5 file, got a {type(source).__name__}."
        )
    path = os.path.expanduser(source)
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


class _Unread(NamedTuple):
    """An array of an .npz, which NumPy would read whole as soon as it is looked up."""

    file: Any
    key: str


def peek(value: Any) -> Any:
    """Returns a mapping for a group of any kind. It neither reads nor checks an array."""
    if isinstance(value, np.lib.npyio.NpzFile):
        return {key: _Unread(value, key) for key in value}
    return unpacked(value) if is_arrow(value) else value


def nested(value: Any) -> Source:
    """Returns what a group holds, with keys such as "observations/position" made into groups."""
    if not isinstance(source := peek(value), Mapping):
        return {}
    groups: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for path in source:
        name, is_group, rest = str(path).partition("/")
        if is_group:
            check_path_depth(str(path))
            groups[name][rest] = source[path]
    if not groups:
        return source  # A copy would open every array of an HDF5 file.
    plain = {key: source[key] for key in source if "/" not in str(key)}
    return {name: nested(group) for name, group in groups.items()} | plain


def check_path_depth(name: str) -> None:
    """Refuses a path such as "observations/position" that is too deep, or that never ends."""
    if name.count("/") >= MAX_NESTING:
        raise ValueError(
            f"{name.partition('/')[0]} is nested more than {MAX_NESTING} levels deep, or contains "
            "itself. Flatten it."
        )


def read(name: str, value: Any) -> Any:
    """Returns a value of a source, now that it is needed. An array may still be on disk."""
    if isinstance(value, _Unread):
        try:
            return value.file[value.key]
        except _DAMAGE as error:
            raise ValueError(f"{name} cannot be read as an array of numbers: {error}") from None
    value = peek(value)
    return from_arrow(name, value) if is_arrow(value) else value


def columns_of(name: str, value: Any, make: Callable[[str, Any], Column] = as_column) -> PyTree:
    """Returns a `Column` for a value of a source, or nested dicts of them for a group."""
    check_path_depth(name)
    if not isinstance(value := read(name, value), Mapping):
        return make(name, _as_rows(name, value))
    if not value:
        raise ValueError(f"{name} holds no arrays.")
    return {key: columns_of(f"{name}/{key}", value[key], make) for key in value}


def _as_rows(name: str, value: Any) -> Any:
    """Accepts an array `[N, ...]`, or a list of rows."""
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
