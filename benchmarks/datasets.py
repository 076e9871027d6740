"""Loads one dataset into one stream and into many: seconds, with compilation, from each source.

python -m benchmarks.datasets
"""

import argparse
import contextlib
import io
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np

import jreplay

MOST_RATIO = 2
SOURCES = ("dict", "npz", "hdf5", "hdf5-gzip", "robomimic", "vault", "minari")


def dataset(steps, features, episode):
    """Columns shaped like those of D4RL's locomotion tasks."""
    rng = np.random.default_rng(0)
    obs = rng.standard_normal((steps + 1, features), np.float32)
    return {
        "observations": obs[:-1],
        "next_observations": obs[1:],
        "actions": rng.standard_normal((steps, 6), np.float32),
        "rewards": rng.standard_normal(steps, np.float32),
        "terminals": np.zeros(steps, bool),
        "timeouts": np.arange(1, steps + 1) % episode == 0,
    }


def episodes(columns):
    stops = np.flatnonzero(columns["timeouts"][:-1]) + 1
    parts = zip(*(np.split(column, stops) for column in columns.values()), strict=True)
    return [dict(zip(columns, part, strict=True)) for part in parts]


def write_minari(columns, folder):
    import minari
    from gymnasium.spaces import Box

    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=np.concatenate([x["observations"][:1], x["next_observations"]]),
            actions=x["actions"],
            rewards=x["rewards"],
            terminations=x["terminals"],
            truncations=x["timeouts"],
        )
        for x in episodes(columns)
    ]
    obs, action = (Box(-np.inf, np.inf, columns[x].shape[1:]) for x in ("observations", "actions"))
    with warnings.catch_warnings(action="ignore"):  # Minari asks for an author and a link.
        return minari.create_dataset_from_buffers(
            "all-v0", buffers, observation_space=obs, action_space=action
        )


def write_robomimic(columns, file):
    names = {"observations": "obs/x", "next_observations": "next_obs/x", "terminals": "dones"}
    for i, episode in enumerate(episodes(columns)):
        del episode["timeouts"]
        file.update({f"data/demo_{i}/{names.get(name, name)}": x for name, x in episode.items()})


def write(source, columns, folder):
    """Returns the reader for this kind of source, and its argument."""
    path = folder / source
    if source == "dict":
        return jreplay.from_arrays, columns
    if source == "npz":
        np.savez(path, **columns)
        return jreplay.from_arrays, path.with_suffix(".npz")
    if source == "minari":
        return jreplay.from_minari, write_minari(columns, folder)
    if source == "vault":
        from flashbax.buffers.trajectory_buffer import TrajectoryBufferState
        from flashbax.vault import Vault

        tree, steps = jax.tree.map(lambda x: x[None], columns), len(columns["rewards"])
        with contextlib.redirect_stdout(io.StringIO()):
            vault = Vault("all", tree, rel_dir=str(folder), vault_uid=source)
        vault.write(TrajectoryBufferState(experience=tree, current_index=steps, is_full=False))
        return jreplay.from_vault, folder / "all" / source
    import h5py

    with h5py.File(path, "w") as file:
        if source == "robomimic":
            write_robomimic(columns, file)
        else:
            for name, column in columns.items():
                file.create_dataset(name, data=column, compression=source.partition("-")[2] or None)
    return jreplay.from_arrays, path


def seconds(reader, source, streams):
    jax.clear_caches()  # A program loads a dataset once, so it pays for the compilation.
    start = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        jax.block_until_ready(reader(source, streams=streams))
    return time.perf_counter() - start


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--features", type=int, default=17)
    parser.add_argument("--episode", type=int, default=100)
    parser.add_argument("--streams", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    args = parser.parse_args(argv)

    columns, slow = dataset(args.steps, args.features, args.episode), []
    for name in args.sources:
        with tempfile.TemporaryDirectory() as folder:
            source = write(name, columns, Path(folder))
            runs = [[seconds(*source, n) for n in (1, args.streams)] for _ in range(args.repeats)]
        one, many = map(statistics.median, zip(*runs, strict=True))
        ratio = many / one
        print(f"{name:10} 1 stream {one:5.2f} s, {args.streams} {many:5.2f} s: {ratio:.2f} x")
        slow += [name] * (ratio > MOST_RATIO)
    if slow:
        sys.exit(f"Many streams took more than {MOST_RATIO} times as long from {', '.join(slow)}.")


if __name__ == "__main__":
    main()
