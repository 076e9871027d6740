"""The cases, and the data and arithmetic that every contender shares."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

ALPHA, BETA, GAMMA = 0.6, 0.4, 0.99
STACK, N_STEP = 4, 3
LENGTH, STRIDE = 80, 40


@dataclasses.dataclass(frozen=True)
class Case:
    view: str
    """One of items, transitions, frames, sequences and windows."""
    sampler: str
    """One of uniform, distinct, prioritized and ranked."""
    capacity: int
    streams: int
    batch: int
    buffers: int | None = None
    """How many buffers run under `vmap`."""

    def __str__(self):
        stacked = f", vmap {self.buffers}" if self.buffers else ""
        size = f"2**{math.log2(self.capacity):g}"
        return f"{self.view}, {self.sampler}, {size}, {self.streams} x {self.batch}{stacked}"

    @property
    def slots(self):
        return self.capacity // self.streams

    @property
    def weighted(self):
        return self.sampler in ("prioritized", "ranked")


ITEMS = [Case("items", "prioritized", 2**20, *shape) for shape in [(1, 32), (16, 256), (128, 1024)]]
CASES = [
    *ITEMS,
    Case("items", "prioritized", 2**17, 16, 256, buffers=8),
    Case("transitions", "prioritized", 2**20, 16, 256),
    Case("items", "uniform", 2**20, 16, 256),
    Case("transitions", "uniform", 2**20, 16, 256),
    Case("frames", "prioritized", 2**17, 8, 32),
    Case("sequences", "prioritized", 2**20, 16, 64),
    Case("windows", "prioritized", 2**20, 16, 64),
]
# Sizes that only an accelerator runs: a sweep over seeds, and a simulator with thousands of copies.
LARGE_CASES = [
    Case("items", "prioritized", 2**17, 16, 256, buffers=128),
    Case("items", "prioritized", 2**24, 4096, 8192),
]


def random_steps(case, rng, *time):
    """NumPy columns `[*time, streams, ...]`. Steps join, and about one in 100 ends an episode."""
    lead = (*time, case.streams)

    def obs():
        if case.view == "frames":
            return rng.integers(256, size=(*lead, 84, 84), dtype=np.uint8)
        return rng.standard_normal((*lead, 16), np.float32)

    now = obs()
    return {
        "obs": now,
        "next_obs": np.roll(now, -1, axis=0) if time else obs(),
        "action": rng.integers(18, size=lead, dtype=np.int32),
        "reward": rng.standard_normal(lead, np.float32),
        "done": rng.random(lead) < 0.01,
    }


def example_of(case):
    """One step of one stream."""
    return {name: x[0] for name, x in random_steps(case, np.random.default_rng(0)).items()}


def filled(case, state, extend):
    """Writes one chunk of steps over and over, until every stream has wrapped."""
    most = (2**11 if case.view == "frames" else 2**16) // case.streams
    chunk = min(case.slots // 4, most)
    steps = jax.device_put(random_steps(case, np.random.default_rng(0), chunk))
    write = jax.jit(extend, donate_argnums=0)
    for _ in range(case.slots // chunk + 1):
        state = write(state, steps)
    return state


def errors(data, weight):
    """Stands in for the learner: every sampled byte, and the weight, feeds the result `[B]`."""

    def total(leaf):
        # Frames are summed modulo 256, or this would take longer than the buffers do.
        dtype = leaf.dtype if leaf.dtype == jnp.uint8 else jnp.float32
        return leaf.sum(axis=tuple(range(1, leaf.ndim)), dtype=dtype)

    checksum = sum(map(total, jax.tree.leaves(data))) * 0.37
    return checksum - jnp.floor(checksum) + 0.01 * weight + 0.01
