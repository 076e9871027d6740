"""One of two processes, each with two devices, that share a buffer. Arguments: id, port, folder."""

import inspect
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jreplay
from jreplay._saving.delta import Delta


def local(array):
    return np.concatenate([np.asarray(shard.data) for shard in array.addressable_shards])


def main(process, port, folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    # A busy machine may delay a heartbeat for long, and newer versions of JAX let us allow for it.
    patience = {"heartbeat_timeout_seconds": 900}
    if not patience.keys() <= inspect.signature(jax.distributed.initialize).parameters.keys():
        patience = {}
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=2,
        process_id=process,
        cluster_detection_method="deactivate",
        initialization_timeout=900,
        **patience,
    )
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    sampler, key = jreplay.Prioritized(alpha=1.0, eps=0.0), jax.random.key(0)
    buffer = like = jreplay.init(0, 16, streams=4, sampler=sampler, sharding=sharding)
    path = folder / "buffer"
    jreplay.save(path, buffer)

    for items in np.arange(24, dtype=np.int32).reshape(6, 2, 2)[:, process]:
        buffer = jreplay.add(buffer, jax.make_array_from_process_local_data(sharding, items))
    batch = jreplay.sample(buffer, key, 4)
    assert (local(batch.data) % 4).tolist() == [2 * process, 2 * process + 1]
    np.save(folder / f"drawn-{process}.npy", local(batch.data))
    buffer = jreplay.update(buffer, batch.id, batch.valid * 100.0)

    jreplay.save(path, buffer)
    loaded = jreplay.load(path, like=like)
    for got, saved in zip(jax.tree.leaves(loaded), jax.tree.leaves(buffer), strict=True):
        np.testing.assert_array_equal(local(got), local(saved))
    assert jreplay.size(loaded) == 16

    # Refusals reach both processes, so neither is left waiting.
    with pytest.raises(OSError, match=["is a file", "Process 0 could not save"][process]):
        jreplay.save(folder / "drawn-0.npy", buffer)
    with (
        mock.patch.object(Delta, "finish", side_effect=OSError("Full") if process else None),
        pytest.raises(OSError, match=["Process 1 could not save", "Full"][process]),
    ):
        jreplay.save(path, like)
    with pytest.raises(ValueError, match="lives in 1 of this job's 2 processes"):
        jreplay.save(folder / "local", jreplay.init(0, 4))
    if process == 1:  # An unsharded load is one process's own business.
        assert jreplay.size(jreplay.load(path)) == 16
    jreplay.save(path, loaded)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
