"""Saves and loads a buffer of frames: whole, nearly empty, and again after a few steps.

python -m benchmarks.checkpoint
"""

import argparse
import json
import multiprocessing
import os
import resource
import shutil
import statistics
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
    """Random bytes, which no compression shrinks. The steps of one call join."""
    obs = rng.integers(256, size=(*lead, obs_bytes), dtype=np.uint8)
    return jreplay.Step(
        obs=obs,
        action=rng.integers(18, size=lead),
        reward=rng.normal(size=lead),
        next_obs=np.roll(obs, -1, axis=0) if lead else obs,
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


def add_share(args, extend, share, rng):
    """Calls `extend(steps, priority=)` until that share of the capacity is new."""
    left = int(share * args.gigabytes * 1e9 / args.obs_bytes / STREAMS)
    most = max(1, min(2**22 // args.obs_bytes, 2**14) // STREAMS)
    for done in range(0, left, most):
        lead = min(most, left - done), STREAMS
        extend(steps(rng, args.obs_bytes, *lead), priority=rng.random(lead))


class Held:
    """A buffer that is extended in place."""

    def __init__(self, args):
        self.buffer, self._extend = empty(args), jax.jit(jreplay.extend, donate_argnums=0)

    def extend(self, steps, priority):
        self.buffer = jax.block_until_ready(self._extend(self.buffer, steps, priority=priority))


def full(args):
    add_share(args, (held := Held(args)).extend, 1.05, np.random.default_rng(0))
    return held.buffer


def timed(function, *args, **options):
    start = time.perf_counter()
    result = function(*args, **options)
    return time.perf_counter() - start, result


def raw_write(path, buffer):
    with open(path, "wb") as file:
        for leaf in jax.tree.leaves(buffer):
            file.write(np.asarray(leaf).data)
        file.flush()
        os.fsync(file.fileno())


def saves(args, folder):
    """Returns the median seconds of each kind of save, and its median ratio to a full one."""
    rng, held, few = np.random.default_rng(0), Held(args), Held(args)
    add_share(args, few.extend, 0.01, rng)
    add_share(args, held.extend, 1.05, rng)
    memory, rounds = jreplay.Memory.from_buffer(held.buffer), []
    memory.save(folder / "memory")
    for _ in range(args.rounds):
        times = {"raw write": timed(raw_write, folder / "raw", held.buffer)[0]}
        times["full save"] = timed(jreplay.save, folder / "full", held.buffer)[0]
        times["1% held"] = timed(jreplay.save, folder / "few", few.buffer)[0]
        for extend in (held.extend, memory.extend):
            add_share(args, extend, 0.01, rng)
        # Updates reach every part of the priorities.
        batch = memory.sample(2**10)
        memory.update(batch.id, rng.random(2**10))
        held.buffer = jax.jit(jreplay.update, donate_argnums=0)(held.buffer, batch.id, batch.weight)
        jax.block_until_ready((held.buffer, memory.stats()))
        times["1% new"] = timed(jreplay.save, folder / "full", held.buffer)[0]
        times["1% new, stall of Memory"], saving = timed(memory.save, folder / "memory", wait=False)
        saving.result()
        rounds.append(times)
        (folder / "raw").unlink()
        for name in ("full", "few"):
            shutil.rmtree(folder / name)
        os.sync()
    return {
        name: {
            "seconds": statistics.median(times[name] for times in rounds),
            "of a full save": statistics.median(
                times[name] / times["full save"] for times in rounds
            ),
        }
        for name in rounds[0]
    }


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
    parser.add_argument("--rounds", type=int, default=5)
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
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        kinds = saves(args, Path(scratch))
    for name, figures in kinds.items():
        print(
            f"{name:24}{figures['seconds']:7.3f} s, {figures['of a full save']:.3f} of a full save"
        )
    if args.out:
        args.out.write_text(json.dumps(results | kinds, indent=2))
    for name, figures in results.items():
        if name.startswith("jreplay") and figures["extra_memory"] > MOST_MEMORY:
            sys.exit(f"{name} took more than {MOST_MEMORY} times the buffer's size.")


if __name__ == "__main__":
    main()
