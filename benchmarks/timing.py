"""Times contenders in turns, so that a busy moment hits them alike."""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workload import random_steps


def scanned(cycle, case, unroll=1):
    """Returns `loop(state, inputs)`, which runs one cycle for each of the inputs."""
    cycle = jax.vmap(cycle) if case.buffers else cycle

    def body(state, inputs):
        state, errors = cycle(state, *inputs)
        return state, errors.sum()

    return lambda state, inputs: jax.lax.scan(body, state, inputs, unroll=unroll)


def stacked(state, case):
    """Returns the state once for each of the case's buffers."""
    if not case.buffers:
        return state
    return jax.tree.map(lambda x: jnp.repeat(jnp.asarray(x)[None], case.buffers, axis=0), state)


def random_inputs(case, rng, cycles):
    """Returns the steps and keys of so many cycles."""
    lead = (cycles, case.buffers) if case.buffers else (cycles,)
    keys = jax.random.wrap_key_data(rng.integers(2**32, size=(*lead, 2), dtype=np.uint32))
    return jax.device_put(random_steps(case, rng, *lead)), keys


class Compiled:
    """A contender's cycle inside a donated `lax.scan`. A call returns the seconds of one cycle."""

    def __init__(self, contender, case, cycles, unroll=1):
        self.case, self.cycles, self.rng = case, cycles, np.random.default_rng(1)
        state, cycle = contender(case)
        self.state = stacked(state, case)
        inputs = jax.block_until_ready((random_inputs(case, self.rng, cycles), self.state))[0]
        loop = jax.jit(scanned(cycle, case, unroll), donate_argnums=0)
        start = time.perf_counter()
        self.loop = loop.lower(self.state, inputs).compile()
        self.compile_seconds = time.perf_counter() - start

    def __call__(self):
        inputs = jax.block_until_ready(random_inputs(self.case, self.rng, self.cycles))
        start = time.perf_counter()
        self.state, totals = jax.block_until_ready(self.loop(self.state, inputs))
        seconds = time.perf_counter() - start
        if not np.isfinite(totals).all():
            raise FloatingPointError(f"{self.case}: the cycle turned to NaN, so its time is void.")
        return seconds / self.cycles


def race(runners, rounds):
    """Returns each runner's median seconds, and the median of its time over the first one's."""
    for run in runners.values():
        run()
    turns = [{name: run() for name, run in runners.items()} for _ in range(rounds)]
    first = next(iter(runners))
    return {
        name: {
            "seconds": statistics.median(turn[name] for turn in turns),
            "ratio": statistics.median(turn[name] / turn[first] for turn in turns),
        }
        for name in runners
    }
