"""The cases, and the data and arithmetic that every contender shares."""

import dataclasses
import math

import jax
import jax.numpy as jnp

ALPHA, BETA, GAMMA = 0.6, 0.4, 0.99
STACK, N_STEP = 4, 3
LENGTH, STRIDE = 80, 40


@dataclasses.dataclass(frozen=True)
class Case:
    view: str
    """One of items, transitions, frames and sequences."""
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


def random_steps(case, key, number):
    """Columns `[number, streams, ...]`. About one step in 100 ends an episode."""
    lead, keys = (number, case.streams), jax.random.split(key, 5)

    def obs(key):
        if case.view == "frames":
            return jax.random.bits(key, (*lead, 84, 84), jnp.uint8)
        return jax.random.normal(key, (*lead, 16))

    return {
        "obs": obs(keys[0]),
        "next_obs": obs(keys[1]),
        "action": jax.random.randint(keys[2], lead, 0, 18),
        "reward": jax.random.normal(keys[3], lead),
        "done": jax.random.bernoulli(keys[4], 0.01, lead),
    }


def filled(case, state, extend, key):
    """Writes until every stream has wrapped."""
    chunk = min(
        case.slots // 4, max(1, (2**11 if case.view == "frames" else 2**17) // case.streams)
    )
    write = jax.jit(
        lambda state, key: extend(state, random_steps(case, key, chunk)), donate_argnums=0
    )
    for key_of_chunk in jax.random.split(key, case.slots // chunk + 1):
        state = write(state, key_of_chunk)
    return state


def errors(data, weight):
    """Stands in for the learner: every sampled byte, and the weight, feeds the result `[B]`."""

    def total(leaf):
        rows = leaf.reshape(len(weight), -1)
        exact = rows if rows.dtype == jnp.float32 else rows.astype(jnp.int32)
        return exact.sum(axis=1).astype(jnp.float32)

    checksum = sum(map(total, jax.tree.leaves(data))) * 0.37
    return checksum - jnp.floor(checksum) + 0.01 * weight + 0.01
