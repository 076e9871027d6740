"""Writes checkpoints in one environment, and checks them in another with another JAX and Orbax.

python -m tests.compat.exchange write FOLDER
python -m tests.compat.exchange read FOLDER
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jreplay

OBS = np.arange(24.0).reshape(6, 2, 2).astype(jnp.bfloat16)
PRIORITY = np.arange(1.0, 11).reshape(5, 2)


def filled(sharding):
    flags, keys = np.zeros((5, 2), bool), jax.random.split(jax.random.key(0), (5, 2))
    steps = jreplay.Step(
        obs=OBS[:-1],
        action=np.arange(10).reshape(5, 2),
        reward=PRIORITY,
        next_obs=OBS[1:],
        terminated=flags,
        truncated=flags,
        extras=keys,
    )
    options = {"view": jreplay.Transitions(), "sampler": jreplay.Prioritized(alpha=1.0, eps=0.0)}
    example = jax.tree.map(lambda leaf: leaf[0, 0], steps)
    buffer = jreplay.init(example, 16, streams=2, sharding=sharding, **options)
    return jreplay.extend(buffer, steps, priority=PRIORITY)


def check(buffer):
    stored = jreplay.contents(buffer)
    np.testing.assert_array_equal(stored.action, [0, 2, 4, 6, 8, 1, 3, 5, 7, 9])
    np.testing.assert_array_equal(stored.next_obs, OBS[1:].reshape(10, 2)[stored.action])
    keys = jax.random.key_data(jax.random.split(jax.random.key(0), (5, 2))).reshape(10, 2)
    np.testing.assert_array_equal(jax.random.key_data(stored.extras), keys[stored.action])
    batch = jax.device_get(jreplay.sample(buffer, jax.random.key(1), 16))
    np.testing.assert_allclose(batch.probability, batch.data.reward / PRIORITY.sum(), rtol=1e-6)


def main(action, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    split = NamedSharding(Mesh(np.array(jax.devices("cpu")), "data"), PartitionSpec("data"))
    for name, sharding in (("whole", None), ("sharded", split)):
        if action == "write":
            jreplay.save(Path(folder, name), filled(sharding))
        check(jreplay.load(Path(folder, name)))
    print(f"JAX {jax.__version__} read the checkpoints in {folder}")


if __name__ == "__main__":
    main(*sys.argv[1:])
