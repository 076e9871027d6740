"""A part is a small Orbax checkpoint of arrays `[*stacked, streams, ...]`, with checksums."""

import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jreplay._io.checkpoint.folder import damaged
from jreplay._io.checkpoint.placement import Placement
from jreplay._stores.saved import Arrays

Checksums = dict[str, int]


def write(path: Path, arrays: Arrays, placement: Placement) -> Checksums:
    """Writes the arrays, each process its own streams."""
    import orbax.checkpoint as ocp  # It takes as long to import as JAX does.

    if placement.mesh is None:  # Then the part names no device.
        arrays = jax.device_get(arrays)
    try:
        with _checkpointer(placement) as checkpointer:
            checkpointer.save(path, args=ocp.args.PyTreeSave(arrays))
    except (OSError, MemoryError):
        raise
    except Exception as error:  # TensorStore reports a full disk as a ValueError.
        raise OSError(f"Could not write {path}: {error}") from error
    return _checksums(arrays, placement)


def read(path: Path, expected: Arrays, checksums: Checksums, placement: Placement) -> Arrays:
    """Returns arrays like the expected ones and with these checksums, or raises."""
    import orbax.checkpoint as ocp

    root = path.parent.parent
    how: Any = ocp.RestoreArgs(restore_type=np.ndarray)
    if placement.mesh is not None:
        how = ocp.ArrayRestoreArgs(sharding=placement.sharding)
    args = ocp.args.PyTreeRestore(restore_args=dict.fromkeys(expected, how))
    try:
        with _checkpointer(placement) as checkpointer:
            arrays = checkpointer.restore(path, args=args)
        found = {name: (array.shape, array.dtype) for name, array in arrays.items()}
    except (PermissionError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax raises every type there is, the bare one included.
        raise damaged(root, f"its part {path.name} cannot be read ({error})") from error
    if found != {name: (array.shape, array.dtype) for name, array in expected.items()}:
        raise damaged(root, f"its part {path.name} holds other arrays than were saved")
    for name, checksum in _checksums(arrays, placement).items():
        if checksum != checksums.get(name):
            raise damaged(root, f"{name} in its part {path.name} does not match its checksum")
    return arrays


def write_and_verify(path: Path, arrays: Arrays, placement: Placement) -> Checksums:
    """Also reads the arrays back: Orbax can report success for a part that it cannot load."""
    checksums = write(path, arrays, placement)
    try:
        read(path, arrays, checksums, placement)
    except ValueError as error:
        raise OSError(
            f"Could not read back {path}, so nothing was saved. Try another path."
        ) from error
    return checksums


def _checkpointer(placement: Placement) -> Any:
    import orbax.checkpoint as ocp

    options = ocp.options.MultiprocessingOptions()
    if placement.processes < jax.process_count():  # The others may not be loading at all.
        me = jax.process_index()
        options = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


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
