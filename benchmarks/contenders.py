"""The cycle of add, sample with importance weights, and update, in each library.

A contender is a function `(case) -> (full state, cycle)`, where
`cycle(state, step, key) -> (state, errors)`.
"""

import functools
import importlib.util
from unittest import mock

import jax
import jax.numpy as jnp

import jreplay
from benchmarks.workload import (
    ALPHA,
    BETA,
    GAMMA,
    LENGTH,
    N_STEP,
    STACK,
    STRIDE,
    errors,
    example_of,
    filled,
)

VIEWS = {
    "items": jreplay.Items(),
    "transitions": jreplay.Transitions(gamma=GAMMA),
    "frames": jreplay.Transitions(n=N_STEP, gamma=GAMMA, stack=STACK),
    "sequences": jreplay.Sequences(LENGTH, stride=STRIDE),
    "windows": jreplay.Windows(LENGTH, stride=STRIDE),
}
SAMPLERS = {
    "uniform": jreplay.Uniform(),
    "distinct": jreplay.Uniform(replace=False),
    "prioritized": jreplay.Prioritized(alpha=ALPHA, beta=BETA),
    "ranked": jreplay.Ranked(),
}
ORDERS = ("add first", "cond", "sample first")
"""How scripts arrange a cycle. Under "cond", they learn inside `lax.cond(can_sample, ...)`."""


def as_item(case, step):
    if case.view == "items":
        return step
    if case.view == "windows":
        return {name: leaf for name, leaf in step.items() if name != "next_obs"}
    fields = {name: step[name] for name in ("obs", "action", "reward", "next_obs")}
    return jreplay.Step(**fields, terminated=step["done"], truncated=jnp.zeros_like(step["done"]))


def empty_buffer(case):
    return jreplay.init(
        as_item(case, example_of(case)),
        case.capacity,
        streams=case.streams,
        view=VIEWS[case.view],
        sampler=SAMPLERS[case.sampler],
    )


def with_jreplay(case):
    def cycle(buffer, step, key):
        buffer = jreplay.add(buffer, as_item(case, step))
        batch = jreplay.sample(buffer, key, case.batch)
        error = errors(batch.data, batch.weight)
        return jreplay.update(buffer, batch.id, error), error

    def extend(buffer, steps):
        return jreplay.extend(buffer, as_item(case, steps))

    return filled(case, empty_buffer(case), extend), cycle


def _flashbax_buffer(case, device, fbx):
    options = {"priority_exponent": ALPHA, "device": device} if case.weighted else {}
    if case.view == "items":
        make = fbx.make_prioritised_item_buffer if case.weighted else fbx.make_item_buffer
        return make(case.capacity, 1, case.batch, add_sequences=True, add_batches=True, **options)
    if case.view == "transitions":
        make = fbx.make_prioritised_flat_buffer if case.weighted else fbx.make_flat_buffer
        return make(case.capacity, case.streams, case.batch, True, case.streams, **options)
    length, period = (STACK + N_STEP, 1) if case.view == "frames" else (LENGTH, STRIDE)
    return fbx.make_prioritised_trajectory_buffer(
        case.streams, case.batch, length, period, length, max_length_time_axis=case.slots, **options
    )


def stacked_transition(window):
    """What `Transitions(n=3, stack=4)` gives, worked out from seven consecutive steps."""
    now, done = STACK - 1, window["done"].astype(jnp.int32)
    episode = jnp.cumsum(done, axis=1) - done
    inside = episode == episode[:, now, None]
    frames = jnp.where(inside[..., None, None], window["obs"], 0)
    counts = inside[:, now : now + N_STEP]
    rewards = window["reward"][:, now : now + N_STEP] * GAMMA ** jnp.arange(N_STEP)
    return {
        "obs": frames[:, :STACK],
        "action": window["action"][:, now],
        "reward": jnp.sum(rewards, axis=1, where=counts),
        "discount": jnp.where(inside[:, -1], GAMMA**N_STEP, 0),
        "next_obs": frames[:, N_STEP:],
        "steps": counts.sum(axis=1),
    }


def with_flashbax(case, device=None, library="flashbax", order="add first"):
    """The cycle in flashbax's words. `library` may be the drop-in, and `order` is one of ORDERS."""
    fbx = importlib.import_module(library)
    # flashbax falls back to its CPU code for a device that JAX does not list.
    with mock.patch("jax.devices"):
        buffer = _flashbax_buffer(case, device or jax.default_backend(), fbx)

    def stored(step):  # Its episodic buffers take the next observation from the next step.
        return {k: v for k, v in step.items() if k != "next_obs" or case.view == "items"}

    def extend(state, steps):
        return buffer.add(state, jax.tree.map(lambda x: x.swapaxes(0, 1), stored(steps)))

    def cycle(state, step, key):
        steps = jax.tree.map(lambda x: x[None], step)
        if order == "sample first":
            state, error = learn(state, key)
            return extend(state, steps), error
        state = extend(state, steps)
        if order == "cond":
            return jax.lax.cond(buffer.can_sample(state), learn, rest, state, key)
        return learn(state, key)

    def rest(state, key):
        return state, jnp.zeros(case.batch)

    def learn(state, key):
        batch = buffer.sample(state, key)
        data = batch.experience
        if case.view == "transitions":
            data = data.first, data.second["obs"]
        elif case.view == "frames":
            data = stacked_transition(data)
        if not case.weighted:
            return state, errors(data, jnp.ones(case.batch))
        # Its tree drifts into drawing empty leaves. Unguarded, it turns to NaN and falsely fast.
        drawn = batch.probabilities > 0
        weight = jnp.where(drawn, (case.capacity * batch.probabilities) ** -BETA, 0)
        error = errors(data, weight / jnp.maximum(weight.max(), 1e-30))
        return buffer.set_priorities(state, batch.indices, error), error

    return filled(case, buffer.init(stored(example_of(case))), extend), cycle


def contenders_on(device=None):
    """Returns the contenders by name. flashbax is left out if it is not installed."""
    found = {"jreplay": with_jreplay}
    if importlib.util.find_spec("flashbax"):
        found["flashbax"] = functools.partial(with_flashbax, device=device)
    return found | {"floor": without_sampler}


def without_sampler(case):
    """The floor: the same bytes written and read, at places that cost next to nothing to choose."""
    width, steps = {
        "transitions": (2, 1),
        "frames": (STACK + N_STEP, N_STEP),
        "sequences": (LENGTH + 1, LENGTH),
        "windows": (LENGTH, LENGTH),
    }.get(case.view, (1, 1))
    example = {k: v for k, v in example_of(case).items() if k != "next_obs" or case.view == "items"}
    columns = {k: jnp.zeros((case.capacity, *v.shape), v.dtype) for k, v in example.items()}

    def extend(state, steps):
        columns, head = state
        time = (head + jnp.arange(len(steps["done"]))) % case.slots
        rows = time[:, None] + jnp.arange(case.streams) * case.slots
        return {k: v.at[rows].set(steps[k]) for k, v in columns.items()}, time[-1] + 1

    def cycle(state, step, key):
        state = extend(state, jax.tree.map(lambda x: x[None], step))
        seed = jax.random.key_data(key)
        mixed = (jnp.arange(case.batch, dtype=jnp.uint32) + seed[0]) * (seed[1] | 1)
        rows = ((mixed ^ (mixed >> 15)) % (case.capacity - width)).astype(jnp.int32)[:, None]
        data = {
            name: column[rows + jnp.arange(width if name == "obs" else steps)]
            for name, column in state[0].items()
        }
        return state, errors(data, jnp.ones(case.batch))

    return filled(case, (columns, jnp.int32(0)), extend), cycle
