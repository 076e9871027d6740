"""Loads LeRobot datasets of two sizes into a memory on disk: seconds and the most private RAM.

python -m benchmarks.lerobot
"""

import argparse
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

import jreplay
from tests.helpers.lerobot import write_dataset

EPISODE = 200


def private_bytes():
    """The pages of mapped files are the system's to drop, so they do not count."""
    usage = psutil.Process().memory_info()
    return usage.rss - usage.shared


def measure(dataset, directory):
    """Runs in a new process, as a program that loads one dataset does."""
    seen, is_done = [], threading.Event()

    def watch():
        while not is_done.wait(0.02):
            seen.append(private_bytes())

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    try:
        with jreplay.Memory(None, directory=directory) as memory:
            jreplay.from_lerobot(dataset, image_size=96, into=memory).stats()
            return time.perf_counter() - start, max(seen)
    finally:
        is_done.set()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, nargs="+", default=[10_000, 100_000])
    for frames in parser.parse_args(argv).frames:
        with tempfile.TemporaryDirectory() as folder:
            lengths = [EPISODE] * (frames // EPISODE)
            dataset = write_dataset(Path(folder, "in"), "v3.0", lengths, images=False, per_file=25)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, most = pool.submit(measure, dataset, Path(folder, "out")).result()
        print(f"{frames:9,} frames: {seconds:5.1f} s, at most {most / 1e6:.0f} MB of private RAM")


if __name__ == "__main__":
    main()
