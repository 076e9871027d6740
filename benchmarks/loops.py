"""Other ways to write a cycle, each beside the plain loop that does the same work.

A turn is `(buffer, step, key) -> (buffer, errors)`.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

import jreplay
from benchmarks.contenders import SAMPLERS, as_item
from benchmarks.workload import ALPHA, BETA, N_STEP, STACK, Case, errors, example_of, filled

STEPS = Case("transitions", "prioritized", 2**20, 16, 256)
FRAMES = Case("frames", "prioritized", 2**16, 8, 32)


@dataclasses.dataclass(frozen=True)
class Loop:
    """A contender. `extras` makes a step's extras from its action."""

    turn: object
    view: object = jreplay.Transitions(n=N_STEP)
    extras: object = lambda action: None
    unroll: int = 1
    sampler: object = None
    """Replaces the case's."""

    def __call__(self, case):
        def item(step):
            return as_item(case, step).replace(extras=self.extras(step["action"]))

        sampler = self.sampler or SAMPLERS[case.sampler]
        options = {"streams": case.streams, "view": self.view, "sampler": sampler}
        buffer = jreplay.init(item(example_of(case)), case.capacity, **options)
        buffer = filled(case, buffer, lambda buffer, steps: jreplay.extend(buffer, item(steps)))
        return buffer, lambda buffer, step, key: self.turn(case.batch, buffer, item(step), key)


def learn(size, buffer, key, shaped=lambda leaf: leaf):
    batch = jreplay.sample(buffer, key, size)
    error = errors(jax.tree.map(shaped, batch.data), batch.weight)
    return jreplay.update(buffer, batch.id, error), error


def plain(size, buffer, step, key, **options):
    return learn(size, jreplay.add(buffer, step), key, **options)


def two_adds(size, buffer, step, key):
    return plain(size, jreplay.add(buffer, step), step, key)


def under_cond(size, buffer, step, key):
    buffer, rest = jreplay.add(buffer, step), lambda buffer, _: (buffer, jnp.zeros(size))
    return lax.cond(jreplay.size(buffer) > 1000, functools.partial(learn, size), rest, buffer, key)


def truncating(size, buffer, step, key):
    return learn(size, jreplay.truncate(jreplay.add(buffer, step), mask=step.reward > 2.5), key)


def learning_first(size, buffer, step, key):
    buffer, error = learn(size, buffer, key)
    return jreplay.add(buffer, step), error


def adding(size, buffer, step, key):
    return jreplay.add(buffer, step), jnp.zeros(size)


def with_newest(size, buffer, step, key):
    """Dreamer's online queue: each stream's newest entry replaces a drawn one."""
    buffer = jreplay.add(buffer, step)
    batch, newest = jreplay.sample(buffer, key, size), jreplay.newest(buffer)[0]
    id = batch.id.at[: len(newest)].set(newest)
    error = errors(jreplay.read(buffer, id).data, batch.weight)
    return jreplay.update(buffer, id, error), error


def with_shift(size, buffer, step, key, by):
    """The errors go to other entries of the same episodes."""
    buffer = jreplay.add(buffer, step)
    batch = jreplay.sample(buffer, key, size)
    error = errors(batch.data, batch.weight)
    id, _ = jreplay.shift(buffer, batch.id, by(error))
    return jreplay.update(buffer, id, error), error


class OwnPrioritized(jreplay.Sampler):
    """The law of `Prioritized`, from public names."""

    beta: float = BETA

    def init(self, size):
        return jreplay.SumTree.empty(size)

    def refresh(self, state, position, entries):
        return state.set(position, jnp.where(entries.valid, (entries.priority + 1e-6) ** ALPHA, 0))

    def draw(self, state, key, count):
        return state.draw(key, count)


PLAIN = Loop(plain)
STACKED = Loop(plain, jreplay.Transitions(n=N_STEP, stack=STACK))
flattening = functools.partial(plain, shaped=lambda leaf: leaf.reshape(len(leaf), -1))

PAIRS = {
    "two adds a step": (STEPS, PLAIN, Loop(two_adds)),
    "unroll=2": (STEPS, PLAIN, Loop(plain, unroll=2)),
    "learning under lax.cond": (STEPS, PLAIN, Loop(under_cond)),
    "add, then truncate": (STEPS, PLAIN, Loop(truncating)),
    "learning before add": (STEPS, PLAIN, Loop(learning_first)),
    "flattened frames": (FRAMES, STACKED, dataclasses.replace(STACKED, turn=flattening)),
    "an int4 field, over int8": (
        STEPS,
        *(Loop(plain, extras=lambda x, to=to: x.astype(to)) for to in (jnp.int8, jnp.int4)),
    ),
    "a sampler of your own": (STEPS, PLAIN, Loop(plain, sampler=OwnPrioritized())),
    "newest": (STEPS, PLAIN, Loop(with_newest)),
    "shift by -1": (STEPS, PLAIN, Loop(functools.partial(with_shift, by=lambda _: -1))),
    "shift by up to 25, traced": (
        STEPS,
        PLAIN,
        Loop(functools.partial(with_shift, by=lambda error: (25 * error).astype(jnp.int32))),
    ),
    "Hindsight(1000), over Hindsight(10)": (
        STEPS,
        *(Loop(plain, jreplay.Hindsight(horizon)) for horizon in (10, 1000)),
    ),
    "add under Sequences(1000), over Sequences(10)": (
        STEPS,
        *(Loop(adding, jreplay.Sequences(length)) for length in (10, 1000)),
    ),
}
"""The case, the plain loop and the other one."""
