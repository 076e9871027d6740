"""The cycle as a Python loop with NumPy input and NumPy errors: `Memory` and cpprb."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import jreplay
from benchmarks.workload import ALPHA, BETA, example_of, random_steps


def _errors(data, weight):
    """`workload.errors` on the host."""
    checksum = 0.37 * sum(x.reshape(len(weight), -1).sum(axis=1) for x in data.values())
    return checksum - np.floor(checksum) + 0.01 * weight + 0.01


def with_memory(case):
    sampler = jreplay.Prioritized(alpha=ALPHA, beta=BETA)
    memory = jreplay.Memory(case.capacity, streams=case.streams, sampler=sampler)

    def cycle(step):
        memory.add(step)
        batch = memory.sample(case.batch)
        data = jax.tree.map(np.asarray, batch.data)
        memory.update(batch.id, _errors(data, np.asarray(batch.weight)))

    return memory.extend, {"cycle": cycle, "add": memory.add}


def with_cpprb(case):
    import cpprb

    fields = {k: {"shape": x.shape or 1, "dtype": x.dtype} for k, x in example_of(case).items()}
    buffer = cpprb.PrioritizedReplayBuffer(case.capacity, fields, alpha=ALPHA)

    def extend(steps):
        buffer.add(**{name: x.reshape(-1, *x.shape[2:]) for name, x in steps.items()})

    def cycle(step):
        buffer.add(**step)
        data = buffer.sample(case.batch, BETA)
        index, weight = data.pop("indexes"), data.pop("weights")
        buffer.update_priorities(index, _errors(data, weight))

    return extend, {"cycle": cycle, "add": lambda step: buffer.add(**step)}


def without_buffer(case):
    """The floor: one call into JAX that does no work, and returns a batch of JAX arrays."""
    memory = jreplay.Memory(case.streams, streams=case.streams, sampler=jreplay.Prioritized())
    memory.add(random_steps(case, np.random.default_rng(0)))
    like = memory.sample(case.batch)
    blank = jax.jit(lambda x: jax.tree.map(lambda y: jnp.full_like(y, x.ravel()[0] > 0), like))

    def cycle(step):
        batch = blank(step["obs"])
        _errors(jax.tree.map(np.asarray, batch.data), np.asarray(batch.weight))

    return lambda steps: None, {"cycle": cycle}


class Looped:
    """A full buffer and one of its jobs. A call returns the seconds of one turn."""

    def __init__(self, contender, case, cycles, job="cycle"):
        self.case, self.cycles, self.rng = case, cycles, np.random.default_rng(1)
        extend, jobs = contender(case)
        self.cycle = jobs[job]
        chunk = min(case.slots, 2**16 // case.streams)
        steps = random_steps(case, self.rng, chunk)
        for _ in range(case.slots // chunk + 1):
            extend(steps)

    def __call__(self):
        steps = [random_steps(self.case, self.rng) for _ in range(self.cycles)]
        start = time.perf_counter()
        for step in steps:
            self.cycle(step)
        return (time.perf_counter() - start) / self.cycles
