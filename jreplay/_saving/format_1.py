"""Reads checkpoints of format 1, which jreplay 0.1 wrote.

Each part is a small Orbax checkpoint of arrays `[*stacked, streams, ...]`, with checksums.
"""

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore as ts
from jax.experimental import multihost_utils

from jreplay._base.stored import has_chunks_for
from jreplay._saving.folder import damaged
from jreplay._saving.form import Outline, Part, parts_in
from jreplay._saving.placement import Placement
from jreplay._saving.structure import Json, check_known
from jreplay._stores.saved import Arrays

Checksums = dict[str, int]


class Parts:
    """Has the methods of `assembly.Blocks`."""

    def __init__(self, root: Path, manifest: Json) -> None:
        self._data, self._manifest = root / manifest["data"], manifest
        self.has_priorities = "priority" in manifest["parts"]["slots-0"]

    def check(self, outline: Outline) -> None:
        self._placement = outline.placement
        self._expected = outline.shapes_of(parts_in(self._manifest))
        for name in reversed(self._expected):  # A false count of slots shows in the last part.
            check_known("array", self._manifest["parts"][name], self._expected[name])
            _check(self._data / name, self._expected[name])

    def read(self, part: Part) -> Arrays:
        expected, checksums = self._expected[part.name], self._manifest["parts"][part.name]
        return _read(self._data / part.name, expected, checksums, self._placement)


@contextlib.contextmanager
def _reading(root: Path, what: str) -> Iterator[None]:
    """Surrounds calls of TensorStore, which reports every failure as a `ValueError`."""
    try:
        yield
    except ValueError as error:
        if str(error).startswith("PERMISSION_DENIED"):
            raise PermissionError(f"Could not read {root}: {error}") from error
        raise damaged(root, f"{what} cannot be read ({error})") from error


def _check(path: Path, expected: Arrays) -> None:
    """Raises unless the part has arrays like the expected ones. It reads none of their data."""
    root, context = path.parent.parent, ts.Context()
    for name, wanted in expected.items():
        with _reading(root, f"its part {path.name}"):
            stored = _open(_place(path, name), context)
            is_whole = has_chunks_for(stored, stored.shape)
        if (stored.shape, stored.dtype.numpy_dtype) != (wanted.shape, wanted.dtype):
            raise damaged(
                root,
                f"its part {path.name} holds {name} as {stored.dtype.name}{list(stored.shape)}, "
                f"but the manifest claims {wanted.dtype}{list(wanted.shape)}",
            )
        if not is_whole:
            raise damaged(root, f"its part {path.name} lacks some of the data of {name}")


def _read(path: Path, expected: Arrays, checksums: Checksums, placement: Placement) -> Arrays:
    """Returns the arrays of a checked part, or raises unless they have these checksums."""
    root = path.parent.parent
    with _reading(root, f"its part {path.name}"):
        arrays = {name: _read_array(_place(path, name), placement) for name in expected}
    for name, checksum in _checksums(arrays, placement).items():
        if checksum != checksums.get(name):
            raise damaged(root, f"{name} in its part {path.name} does not match its checksum")
    return arrays


def _open(place: dict[str, Any], context: Any = None) -> Any:
    return ts.open({"driver": "zarr", "kvstore": place}, read=True, context=context).result()


def _read_array(place: dict[str, Any], placement: Placement) -> Any:
    stored = _open(place)
    if placement.mesh is None:
        return stored.read().result()
    sharding: Any = placement.sharding
    return jax.make_array_from_callback(stored.shape, sharding, lambda i: stored[i].read().result())


def _place(path: Path, name: str) -> dict[str, Any]:
    """Returns where TensorStore keeps one array of a part."""
    files = {"driver": "file", "path": f"{path.as_posix()}/"}
    return {"driver": "ocdbt", "base": files, "path": f"{name}/"}


def _checksums(arrays: Arrays, placement: Placement) -> Checksums:
    names = sorted(arrays)
    sums = np.array([_local_sum(arrays[name], len(placement.stacked) + 1) for name in names], "u4")
    if placement.processes > 1:
        sums = multihost_utils.process_allgather(sums).sum(0, dtype=np.uint32)
    return dict(zip(names, sums.tolist(), strict=True))


def _local_sum(array: Any, lead: int) -> int:
    """Adds up a CRC for each stream held here, so that the total does not depend on sharding."""
    number = np.arange(np.prod(array.shape[:lead])).reshape(array.shape[:lead])
    blocks: Any = [((), array)]
    if isinstance(array, jax.Array):
        blocks = [(s.index, s.data) for s in array.addressable_shards if s.replica_id == 0]
    total = 0
    for index, block in blocks:
        streams = number[index[:lead]].ravel().tolist()
        rows: Any = np.ascontiguousarray(block).reshape(len(streams), -1).view(np.uint8)
        total += sum(map(zlib.crc32, rows, streams))
    return total % 2**32
