"""Times contenders in turns, so that a busy moment hits them alike."""

import statistics
import time

import jax
import jax.numpy as jnp

from benchmarks.workload import random_steps


class Compiled:
    """A contender's cycle inside a donated `lax.scan`. A call returns the seconds of one cycle."""

    def __init__(self, contender, case, cycles):
        self.case, self.cycles, self.key = case, cycles, jax.random.key(1)
        self.state, cycle = contender(case, jax.random.key(0))
        if case.buffers:
            self.state = jax.tree.map(lambda x: jnp.stack([x] * case.buffers), self.state)
            cycle = jax.vmap(cycle)

        def body(state, inputs):
            state, errors = cycle(state, *inputs)
            return state, errors.sum()

        self.inputs = jax.jit(self._inputs)
        inputs = jax.block_until_ready((self.inputs(self.key), self.state))[0]
        loop = jax.jit(lambda state, inputs: jax.lax.scan(body, state, inputs), donate_argnums=0)
        start = time.perf_counter()
        self.loop = loop.lower(self.state, inputs).compile()
        self.compile_seconds = time.perf_counter() - start

    def _inputs(self, key):
        def one(key):
            data, draws = jax.random.split(key)
            return random_steps(self.case, data, self.cycles), jax.random.split(draws, self.cycles)

        if self.case.buffers:
            return jax.vmap(one, out_axes=1)(jax.random.split(key, self.case.buffers))
        return one(key)

    def __call__(self):
        self.key, key = jax.random.split(self.key)
        inputs = jax.block_until_ready(self.inputs(key))
        start = time.perf_counter()
        self.state, totals = jax.block_until_ready(self.loop(self.state, inputs))
        seconds = time.perf_counter() - start
        if not jnp.isfinite(totals).all():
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
