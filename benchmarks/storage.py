"""`Memory` with real Atari frames on the device, on disk and compressed, beside cpprb on disk.

Each measurement has a process of its own, because freed memory does not return to the system.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ale_py
import jax
import numpy as np
import psutil
from tqdm import tqdm

import jreplay
from benchmarks import report
from benchmarks.timing import race
from benchmarks.workload import N_STEP, STACK

GAMES, ENVS, CHUNK = ("breakout", "ms_pacman"), 4, 64
FRAME_BYTES, DISK_BYTES = 84 * 84, 4e9


def record(game, steps, folder):
    """Writes so many steps of random play, as columns `[T, ENVS]` in files."""
    env = ale_py.AtariVectorEnv(game, ENVS, stack_num=1, autoreset_mode="SameStep")
    rng, obs, rows = np.random.default_rng(0), env.reset(seed=0)[0][:, 0].copy(), []
    for _ in tqdm(range(steps // ENVS // CHUNK * CHUNK), game, leave=False):
        action = rng.integers(env.single_action_space.n, size=ENVS, dtype=np.int32)
        new, reward, terminated, truncated, info = env.step(action)
        ended = (terminated | truncated)[:, None, None]
        next_obs = np.where(ended, info.get("final_obs", new)[:, 0], new[:, 0])
        rows.append((obs, action, reward.astype(np.float32), next_obs, terminated, truncated))
        obs = new[:, 0].copy()
    for i, column in enumerate(zip(*rows, strict=True)):
        np.save(folder / f"{game}-{i}.npy", np.stack(column))


def chunks(game, folder):
    """Yields the recorded steps. They are mapped, and so are no private memory."""
    names = "obs", "action", "reward", "next_obs", "terminated", "truncated"
    columns = {name: np.load(folder / f"{game}-{i}.npy", "r") for i, name in enumerate(names)}
    for start in range(0, len(columns["obs"]), CHUNK):
        yield jreplay.Step(**{name: x[start : start + CHUNK] for name, x in columns.items()})


def new_memory(capacity, **storage):
    view = jreplay.Transitions(n=N_STEP, stack=STACK)
    return jreplay.Memory(
        capacity, streams=ENVS, view=view, sampler=jreplay.Prioritized(), **storage
    )


def private_bytes():
    """What is resident and belongs to no file. The system can drop the pages of a file."""
    info = psutil.Process().memory_info()
    return info.rss - info.shared


def fill(memory, game, folder, laps, first=None):
    """Writes the recording so many times, and returns the most private memory that it saw."""
    most = 0
    for _ in range(laps):
        for steps in itertools.islice(chunks(game, folder), first):
            memory.extend(steps)
            batch = memory.sample(32)
            memory.update(batch.id, np.ones(32))
            most = max(most, private_bytes())
        memory.truncate()
    return most


def compressed_ram(game, folder, steps):
    """A second lap overwrites the first, so the rows that wait for a sweep are counted."""
    memory = new_memory(steps, compress=True)
    fill(memory, game, folder, laps=2, first=20)  # Compiling takes memory too, but only once.
    memory.clear()
    before = private_bytes()
    grown = fill(memory, game, folder, laps=2) - before
    return {
        "case": f"{game}, compressed",
        "steps": steps,
        "process at the start MB": round(before / 1e6),
        "growth MB": round(grown / 1e6),
        "scaled to a million steps MB": round((before + grown * 1e6 / steps) / 1e6),
    }


def disk_ram(game, folder, steps, capacity):
    with new_memory(capacity, directory=folder / "work") as memory:
        most = fill(memory, game, folder, laps=-(-capacity // steps))
        memory.save(folder / "saved")
    with jreplay.Memory.load(folder / "saved", directory=folder / "work") as memory:
        return {
            "case": f"{game}, on disk",
            "frames GB": round(len(memory) * FRAME_BYTES / 1e9, 2),
            "most private RAM MB": round(most / 1e6),
            "after save and load MB": round(private_bytes() / 1e6),
        }


def with_cpprb(game, folder, steps):
    """It stores whole stacks, and `next_of` and `stack_compress` make them share their frames."""
    from cpprb import PrioritizedReplayBuffer

    fields = {
        "obs": {"shape": (84, 84, STACK), "dtype": np.uint8},
        "act": {},
        "rew": {},
        "done": {},
    }
    buffer = PrioritizedReplayBuffer(
        steps, fields, next_of="obs", stack_compress="obs", mmap_prefix=str(folder / "cpprb")
    )
    for env in range(ENVS):
        stack = np.zeros((84, 84, STACK), np.uint8)
        for chunk in chunks(game, folder):
            for frame in chunk.next_obs[:, env]:
                after = np.dstack([stack[..., 1:], frame])
                buffer.add(obs=stack, next_obs=after, act=0, rew=0, done=0)
                stack = after
        buffer.on_episode_end()
    return lambda: buffer.sample(32)


def batch_times(game, folder, steps, rounds):
    def timed(draw):
        def run():
            start = time.perf_counter()
            for _ in range(20):
                jax.block_until_ready(draw())
            return (time.perf_counter() - start) / 20

        return run

    kinds = {
        "plain": {},
        "on disk": {"directory": folder / "work"},
        "compressed": {"compress": True},
    }
    with contextlib.ExitStack() as stack:
        draws = {}
        for name, storage in kinds.items():
            memory = stack.enter_context(new_memory(steps, **storage))
            fill(memory, game, folder, laps=1)
            draws[name] = lambda memory=memory: memory.sample(32)
        draws["cpprb, mmap_prefix"] = with_cpprb(game, folder, steps)
        timings = race({name: timed(draw) for name, draw in draws.items()}, rounds)
    return [
        {
            "game": game,
            "storage": name,
            "µs": round(x["seconds"] * 1e6),
            "times as long": round(x["ratio"], 2),
        }
        for name, x in timings.items()
    ]


def alone(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.storage", description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="to record of each game")
    parser.add_argument("--disk-steps", type=int, default=int(DISK_BYTES / FRAME_BYTES) + 10_000)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/storage"), help="on the disk to test"
    )
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.out) as name:
        folder = Path(name)
        for game in GAMES:
            record(game, args.steps, folder)
        results = {
            "setting": [report.setting()],
            "compressed": [alone(compressed_ram, game, folder, args.steps) for game in GAMES],
            "disk": [alone(disk_ram, GAMES[0], folder, args.steps, args.disk_steps)],
            "batches": [
                row
                for game in GAMES
                for row in alone(batch_times, game, folder, args.steps, args.rounds)
            ],
        }
    print(*map(report.table, results.values()), sep="\n\n")
    (args.out / "result.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
