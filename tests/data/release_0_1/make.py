"""Wrote the files in this folder. Run it only with the released commit, d90e89f, on a CPU.

Files written by later code would prove nothing. Copy this folder's two modules to the same place
in a checkout of that commit, and there run `python -m tests.data.release_0_1.make`. The committed
files come from Python 3.11, JAX 0.10.2 and NumPy 2.4.
"""

import gzip
import pickle
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp

import jreplay
from tests.data.release_0_1 import recipes

FOLDER = Path(__file__).parent


def write(name, data):
    (FOLDER / f"{name}.gz").write_bytes(gzip.compress(data, mtime=0))


def filled(name):
    _, steps, options = recipes.BUFFERS[name]
    columns, mask, priority = recipes.history(steps)
    buffer = recipes.empty(name)
    for t in range(steps):  # Single steps go through the rank order's logs.
        step = recipes.as_written({name: x[t] for name, x in columns.items()}, options)
        buffer = jreplay.add(buffer, step, mask=mask[t], priority=priority[t])
    return buffer


def main():
    if not (Path(jreplay.__file__).parent / "_layout.py").exists():
        raise SystemExit("This is not release 0.1 of jreplay.")

    buffers = {name: filled(name) for name in recipes.BUFFERS}
    leaves = jax.tree.leaves_with_path(buffers["ranked_with_logs"])
    assert [bool(leaf.any()) for path, leaf in leaves if "sign" in str(path[-1])] == [True, True]
    offers = np.arange(1, 21)
    buffers["reservoir"] = jreplay.extend(recipes.empty_reservoir(1), offers, priority=offers)
    for name, buffer in buffers.items():
        write(f"{name}.pickle", pickle.dumps(buffer))
        batch = jreplay.sample(buffer, jax.random.key(0), recipes.BATCH)
        write(f"{name}_batch.pickle", pickle.dumps(batch))

    memory = jreplay.Memory(None, sampler=jreplay.Prioritized(alpha=1, eps=0), seed=3)
    write("unused_memory.pickle", pickle.dumps(memory))
    for item in (1, 2, 3):
        memory.add(item, priority=item)
    batch = memory.sample(8)
    write("memory.pickle", pickle.dumps((memory, batch, memory.stats())))
    write("memory_next_batch.pickle", pickle.dumps(memory.sample(8)))

    write("settings.pickle", pickle.dumps(recipes.SETTINGS))
    write("reservoir_setting.pickle", pickle.dumps(jreplay.Reservoir(jax.random.key(1))))
    write("learner.pickle", pickle.dumps(recipes.learn(recipes.linen_learner())))

    state = {"learner": recipes.learn(recipes.nnx_learner()), "buffers": buffers}
    write("train_state.msgpack", flax.serialization.to_bytes(state))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER.resolve() / "train_state_orbax", state)
    # Orbax notes the absolute path here, and never reads it.
    (FOLDER / "train_state_orbax" / "commit_success.txt").write_text("")


if __name__ == "__main__":
    main()
