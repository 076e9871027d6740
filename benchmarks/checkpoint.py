"""Saves and loads a full buffer with jreplay and with plain Orbax: seconds and extra peak memory.

python -m benchmarks.checkpoint
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import psutil

import jreplay

STREAMS = 16
MOST_MEMORY = 1.25


def steps(rng, obs_bytes, *lead):
    """Random bytes, which no compression shrinks."""
    obs = rng.integers(256, size=(*lead, obs_bytes), dtype=np.uint8)
    return jreplay.Step(
        obs=obs,
        action=rng.integers(18, size=lead),
        reward=rng.normal(size=lead),
        next_obs=obs,
        terminated=rng.random(lead) < 0.001,
        truncated=np.zeros(lead, bool),
    )


def empty(args):
    return jreplay.init(
        steps(np.random.default_rng(0), args.obs_bytes),
        int(args.gigabytes * 1e9 / (args.obs_bytes + 22)),
        streams=STREAMS,
        view=jreplay.Transitions(n=3, stack=4),
        sampler=jreplay.Prioritized(),
    )


def full(args):
    buffer, rng = empty(args), np.random.default_rng(0)
    extend = jax.jit(jreplay.extend, donate_argnums=0)
    lead = (max(1, min(2**22 // args.obs_bytes, 2**14) // STREAMS), STREAMS)
    while not jreplay.is_full(buffer):
        buffer = extend(buffer, steps(rng, args.obs_bytes, *lead), priority=rng.random(lead))
    return jax.block_until_ready(buffer)


def orbax_save(path, buffer):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, buffer)


def orbax_load(path, *, like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, like)


CONTENDERS = {"jreplay": (jreplay.save, jreplay.load), "orbax": (orbax_save, orbax_load)}


def measure(args, contender, verb, path):
    """Runs in a new process, because the peak of a process never falls."""
    save, load = CONTENDERS[contender]
    device = jax.device_put(0).sharding
    buffer = full(args) if verb == "save" else None
    like = jax.tree.map(lambda x: x.update(sharding=device), jax.eval_shape(lambda: empty(args)))
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    if verb == "save":
        save(path, buffer)
    else:
        buffer = jax.block_until_ready(load(path, like=like))
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(buffer)]
    size = sum(leaf.nbytes for leaf in leaves)
    figures = {"bytes": size, "seconds": seconds, "extra_memory": (peak - before) / size}
    return figures, [zlib.crc32(leaf) for leaf in leaves]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--obs-bytes", type=int, default=84 * 84)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--scratch", help="a folder on the disk to measure")
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    args = parser.parse_args(argv)

    results, spawn = {}, multiprocessing.get_context("spawn")
    for contender in args.contenders:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            path, states = Path(scratch).resolve() / "buffer", []
            for verb in ("save", "load"):
                with ProcessPoolExecutor(1, spawn) as pool:
                    figures, state = pool.submit(measure, args, contender, verb, path).result()
                results[f"{contender} {verb}"] = figures
                states.append(state)
                print(
                    f"{contender:8}{verb} {figures['bytes'] / 1e9:.2f} GB: "
                    f"{figures['seconds']:5.1f} s, "
                    f"extra peak memory {figures['extra_memory']:.2f} x the buffer",
                    flush=True,
                )
        if states[0] != states[1]:
            sys.exit(f"{contender} did not load what it saved.")
    if args.out:
        args.out.write_text(json.dumps(results, indent=2))
    for name, figures in results.items():
        if name.startswith("jreplay") and figures["extra_memory"] > MOST_MEMORY:
            sys.exit(f"{name} took more than {MOST_MEMORY} times the buffer's size.")


if __name__ == "__main__":
    main()
