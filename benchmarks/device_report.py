"""Checks and times jreplay on JAX's default device, and prints one Markdown table.

It needs pytest, and no network. The exit status is 1 if any part fails.
"""

import argparse
import dataclasses
import functools
import importlib.util
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import jax
import numpy as np

from benchmarks import suites
from benchmarks.workload import CASES, ITEMS, LARGE_CASES
from jreplay._kernels import Layout

ROOT = Path(__file__).parent.parent
VIEWS = ("items", "windows", "transitions", "sequences", "hindsight")
DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
SEEDS, SOLVED = 4, 475
# Each process takes some of the device's memory for itself.
MOST_PROCESSES = 8


class Mismatch(Exception):
    """A result is wrong."""


def run_tests(files, keywords, flags=""):
    """Runs tests in a process of their own, and returns pytest's summary."""
    # Any XLA_FLAGS keep the tests from turning off the compiler's optimizations.
    env = os.environ | {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()}
    command = [sys.executable, "-m", "pytest", "-q", "-Wignore", "--tb=short", "-k", keywords]
    ran = subprocess.run([*command, *files], cwd=ROOT, env=env, capture_output=True, text=True)
    summary = ran.stdout.strip().rpartition("\n")[2].partition(" in ")[0]
    summary = ", ".join(part for part in summary.split(", ") if "deselected" not in part)
    if ran.returncode:
        print(ran.stdout, ran.stderr, file=sys.stderr)
        raise Mismatch(summary or f"pytest ended with status {ran.returncode}")
    return summary


def checks(platform):
    """Returns the files and keywords of the tests that need little memory, by name."""
    layout = "cpu" if platform == "cpu" else "gpu"  # The tests' name for any accelerator's.
    laws = "follow_the_law or follows_its_law or any_slice or unbiased or deep_tree"
    return {
        "Memory": (["tests/memory/test_properties.py"], f"longer_mixes and {layout}"),
        "Checkpoints": (["tests/io/test_checkpoint.py"], f"resumed_run and {layout}"),
        "Sampling laws": (["tests/samplers"], f"({laws}) and {layout}"),
    } | {f"Random programs, {view}": (["tests/device/test_programs.py"], view) for view in VIEWS}


def time_cycle(case, effort):
    row, _ = suites.beside_flashbax(effort.sized(case), effort)
    ours, floor = row["jreplay µs"], row["floor µs"]
    result = f"{ours} µs; floor {floor} µs ({ours / floor:.1f} times as long)"
    if "flashbax µs" not in row:
        return f"{result}; flashbax is not installed"
    return f"{result}; flashbax {row['flashbax µs']} µs ({row['times as fast']} times as fast)"


def train_dqn():
    try:
        from examples import dqn
    except ImportError as error:
        return f"skipped: {error}"
    name = "CartPole-v1"
    settings = dqn.SETTINGS[name]
    start, step, evaluate = dqn.make_agent(name, dqn.SAMPLERS["prioritized"], settings)
    carry = jax.jit(jax.vmap(start))(jax.random.split(jax.random.key(0), SEEDS))
    turns = np.arange(settings.steps // dqn.ENVS)
    train = dqn.make_trainer(step).lower(carry, turns).compile()
    began = time.perf_counter()
    carry, _ = jax.block_until_ready(train(carry, turns))
    speed = SEEDS * settings.steps / (time.perf_counter() - began)
    returns = jax.jit(jax.vmap(evaluate))(carry[0], carry[-1]).tolist()
    result = f"returns {', '.join(f'{x:.0f}' for x in returns)}; {speed:,.0f} steps a second"
    if not np.median(returns) >= SOLVED:
        raise Mismatch(f"{result}; the median should reach {SOLVED}")
    return result


def parts(platform, effort):
    """Returns the parts that may run together, and those that need the device to themselves."""
    modes = {"": ""} | ({", deterministic": DETERMINISTIC} if platform == "gpu" else {})
    together = {
        name + mode: functools.partial(run_tests, *tests, flags)
        for mode, flags in modes.items()
        for name, tests in checks(platform).items()
    }
    long_column = functools.partial(run_tests, ["tests/device/test_long_column.py"], "")
    alone = {
        f"A column above 2**32 elements{mode}": functools.partial(long_column, flags)
        for mode, flags in modes.items()
        if platform == "gpu"
    }
    # At its usual capacity, the largest stack and its two rivals would take 7 GB.
    for case in (ITEMS[1], CASES[3], dataclasses.replace(LARGE_CASES[0], capacity=2**15)):
        alone[f"Cycle: {case}"] = functools.partial(time_cycle, case, effort)
    return together, alone | {f"DQN on CartPole, {SEEDS} seeds under vmap": train_dqn}


def row_of(name, part):
    """Runs a part. Returns whether it passed, and its line of the table."""
    began = time.perf_counter()
    try:
        has_passed, result = True, part()
    except Exception as error:  # The later parts must still run.
        has_passed, result = False, f"**FAILED**: {(str(error) or repr(error)).splitlines()[0]}"
    return has_passed, f"| {name} | {result} | {time.perf_counter() - began:.0f} |"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device_report", description=__doc__)
    parser.add_argument("--only", default="", help="run the parts whose names contain this")
    parser.add_argument("--tiny", action="store_true", help="time small buffers, once")
    parser.add_argument("--out", type=Path, default=Path("runs/device-report.md"))
    args = parser.parse_args(arguments)
    if not importlib.util.find_spec("pytest"):
        parser.error('the checks need the extra "test": pip install ".[test]"')
    # This process and the tests' share the device, so none may reserve most of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    effort = suites.Effort(rounds=1, shrink=256) if args.tiny else suites.Effort(rounds=15)
    together, alone = (
        {name: part for name, part in group.items() if args.only in name}
        for group in parts(Layout.of().value, effort)
    )
    if not together and not alone:
        parser.error(f"--only {args.only!r} is in no part's name")

    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("w", encoding="utf-8") as file:

        def write(has_passed, line):
            for stream in (file, sys.stdout):
                print(line, file=stream, flush=True)
            return has_passed

        device = f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"
        write(True, f"| {device} | Result | Seconds |\n|---|---|---|")
        with ThreadPoolExecutor(min(os.cpu_count(), MOST_PROCESSES)) as pool:
            rows = [pool.submit(row_of, *part) for part in together.items()]
            passed = [write(*row.result()) for row in as_completed(rows)]
        passed += [write(*row_of(*part)) for part in alone.items()]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
