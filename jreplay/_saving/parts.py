"""A part is a small Orbax checkpoint of arrays `[*stacked, streams, ...]`, with checksums.

Orbax needs Python's thread pools, which refuse work once the main thread has ended. So a single
process writes the same files with TensorStore, as Orbax does inside, and can still save at exit.
"""

import contextlib
import json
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
from jreplay._saving.placement import Placement
from jreplay._stores.saved import Arrays

Checksums = dict[str, int]


def write(path: Path, arrays: Arrays, placement: Placement) -> Checksums:
    """Writes the arrays, each process its own streams."""
    try:
        if placement.processes == 1:
            arrays = jax.device_get(arrays)
            _write_alone(path, arrays)
        else:
            _write_together(path, arrays)
    except (OSError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # TensorStore reports a full disk as a ValueError.
        raise OSError(f"Could not write {path}: {error}") from error
    return _checksums(arrays, placement)


def _write_alone(path: Path, arrays: Arrays) -> None:
    options, context = {"compressor": {"id": "zstd", "level": 1}}, ts.Context()
    with ts.Transaction() as transaction:
        for name, array in arrays.items():
            spec = {"driver": "zarr", "metadata": options, "kvstore": _place(path, name)}
            form = {"shape": array.shape, "dtype": array.dtype, "transaction": transaction}
            stored = ts.open(spec, context=context, create=True, **form).result()
            stored.write(array).result()
    tree = {
        str((name,)): {
            "key_metadata": [{"key": name, "key_type": 2}],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for name in arrays
    }
    listing = {"tree_metadata": tree, "use_ocdbt": True, "use_zarr3": False}
    (path / "_METADATA").write_text(json.dumps(listing))


def _write_together(path: Path, arrays: Arrays) -> None:
    import orbax.checkpoint as ocp  # It takes as long to import as JAX does.

    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(arrays))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """TensorStore reports every failure as a `ValueError`."""
    try:
        yield
    except ValueError as error:
        if str(error).startswith("PERMISSION_DENIED"):
            raise PermissionError(f"Could not read {path}: {error}") from error
        cause = f"its part {path.name} cannot be read ({error})"
        raise damaged(path.parent.parent, cause) from error


def check(path: Path, expected: Arrays) -> None:
    """Raises unless the part has arrays like the expected ones. It reads none of their data."""
    root, context = path.parent.parent, ts.Context()
    for name, wanted in expected.items():
        with _reading(path):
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


def read(path: Path, expected: Arrays, checksums: Checksums, placement: Placement) -> Arrays:
    """Returns the arrays of a checked part, or raises unless they have these checksums."""
    root = path.parent.parent
    with _reading(path):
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


def write_and_verify(path: Path, arrays: Arrays, placement: Placement) -> Checksums:
    """Also reads the arrays back: Orbax can report success for a part that cannot be loaded."""
    checksums = write(path, arrays, placement)
    try:
        check(path, arrays)
        read(path, arrays, checksums, placement)
    except ValueError as error:
        raise OSError(
            f"Could not read back {path}, so nothing was saved. Try another path."
        ) from error
    return checksums


def _place(path: Path, name: str) -> dict[str, Any]:
    """Returns where TensorStore keeps one array of a part."""
    # `commit` syncs every file, so TensorStore need not.
    files = {"driver": "file", "path": f"{path.as_posix()}/", "file_io_sync": False}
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
