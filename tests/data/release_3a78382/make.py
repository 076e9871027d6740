"""Wrote the files in this folder. Run it only with the released commit, 3a78382, on a CPU.

Files written by later code would prove nothing. Copy this folder's two modules to the same place
in a checkout of that commit, and there run `python -m tests.data.release_3a78382.make`. The
committed files come from Python 3.11, JAX 0.10.2 and NumPy 2.4.
"""

import gzip
import json
import pickle
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp

import jreplay
from jreplay._kernels import platforms
from tests.data.release_3a78382 import recipes

FOLDER = Path(__file__).parent.resolve()


def write(name, data):
    (FOLDER / f"{name}.gz").write_bytes(gzip.compress(data, mtime=0))


def write_train_state(name, state):
    write(f"{name}.msgpack", flax.serialization.to_bytes(state))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER / f"{name}_orbax", state)
    # Orbax notes the absolute path here, and never reads it.
    (FOLDER / f"{name}_orbax" / "commit_success.txt").write_text("")


def filled(name):
    if name == "reservoir":
        offers = np.arange(1, 21)
        return jreplay.extend(recipes.empty(name), offers, priority=offers)
    columns, mask, priority = recipes.history(recipes.STEPS)
    steps = recipes.as_written(columns, name)
    return jreplay.extend(recipes.empty(name), steps, mask=mask, priority=priority)


def drop_in_state(name, functions):
    """It took `ADDED`. The queue gave two steps back, and each window's priority is its start."""
    added = recipes.ADDED.ravel() if name == "item" else recipes.ADDED
    state = functions.add(functions.init(0), added)
    if name == "queue":
        return functions.sample(state)[0]
    for seed in range(4) if name == "prioritised" else ():
        drawn = functions.sample(state.replace(buffer=flat(state.buffer)), jax.random.key(seed))
        state = functions.set_priorities(state, drawn.indices, np.float32(drawn.experience[:, 0]))
    return state


def flat(buffer):
    """The same buffer with equal priorities, so that a few batches reach every window."""
    ids = jreplay.entries(buffer).id
    return jreplay.update(buffer, ids, np.ones(len(ids)))


def memory(capacity, items, **options):
    """It took the items at priorities 1, 2 and so on."""
    memory = jreplay.Memory(capacity, sampler=recipes.BY_PRIORITY, seed=3, **options)
    for priority, item in enumerate(items, 1):
        memory.add(item, priority=priority)
    return memory


def memories():
    return {
        "plain": memory(2, [1, 2, 3]),
        "growing": memory(None, [1, 2, 3]),
        "unused": memory(2, []),
        "episodes": memory(8, map(recipes.step, range(3)), view=jreplay.Transitions(n=2)),
        "limited": memory(2, [1, 2, 3], samples_per_insert=recipes.LIMIT),
    }


def main():
    if not (Path(jreplay.__file__).parent / "_io" / "datasets" / "warn.py").exists():
        raise SystemExit("This is not commit 3a78382 of jreplay.")

    drop_ins = recipes.drop_ins()
    buffers = {name: filled(name) for name in (*recipes.BUFFERS, "reservoir")}
    states = {name: drop_in_state(name, functions) for name, functions in drop_ins.items()}
    learners = {name: recipes.learn(recipes.learner(name), name) for name in recipes.LEARNERS}
    state = {"buffers": buffers, "drop_ins": states, "learners": learners}
    write("cpu.pickle", pickle.dumps(state))
    write_train_state("cpu", state)

    with platforms.forced("gpu"):
        state = {
            "buffers": {name: filled(name) for name in recipes.ON_A_GPU},
            "drop_ins": {"prioritised": drop_in_state("prioritised", drop_ins["prioritised"])},
        }
        write("gpu.pickle", pickle.dumps(state))
        write_train_state("gpu", state)
        write("gpu_memory.pickle", pickle.dumps(memory(2, [1, 2, 3])))

    key = jax.random.key(0)
    records = {
        "batches": {name: jreplay.sample(x, key, recipes.BATCH) for name, x in buffers.items()},
        "entries": jreplay.entries(buffers["reservoir"]),
        "stats": jreplay.stats(buffers["reservoir"]),
        "samples": {name: drop_ins[name].sample(states[name], key) for name in ("flat", "item")},
    }
    write("records.pickle", pickle.dumps(records))
    write("settings.pickle", pickle.dumps(recipes.SETTINGS))
    write("drop_in_functions.pickle", pickle.dumps(drop_ins))
    write("memories.pickle", pickle.dumps(memories()))
    compressed = memory(2, map(recipes.frame, [1, 2, 3]), compress=True)
    write("compressed_memory.pickle", pickle.dumps(compressed))

    ordered = jreplay.extend(jreplay.init(recipes.in_order(0), 4), recipes.in_order(np.arange(3)))
    jreplay.save(FOLDER / "ordered_dict", ordered)

    # What the release itself went on to do.
    offers = np.arange(21, 41)
    later = jreplay.extend(buffers["reservoir"], offers, priority=offers)
    facts = {
        "kept": [sorted(jreplay.contents(x).tolist()) for x in (buffers["reservoir"], later)],
        "kernels": {
            name: [
                x.params["kernel"][0, 1].tolist() for x in (learner, recipes.learn(learner, name))
            ]
            for name, learner in learners.items()
        },
    }
    (FOLDER / "facts.json").write_text(json.dumps(facts) + "\n")


if __name__ == "__main__":
    main()
