"""`assert_in_place` on programs compiled for an H100 and a TPU. No device is needed.

XLA's own account of its temporary memory is the independent oracle.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jreplay
from benchmarks import devices
from jreplay._core import verbs
from jreplay._core.buffer import config_of
from jreplay._kernels import platforms
from jreplay._memory import calls, drawing, writes
from jreplay._memory.program import Program
from tests.helpers.neighbours import KINDS, neighbourly_cycles
from tests.helpers.setups import SAMPLERS, VIEWS, constant_steps

# A TPU can keep a temporary in up to 128 MiB of fast memory, where the oracle would not see it.
CAPACITIES = {"gpu": 2**18, "tpu": 2**26}
STREAMS, BATCH = 4, 32


@pytest.fixture(params=["gpu", "tpu"])
def platform(request):
    """Gives buffers the layout and kernels of a platform whose compiler is installed."""
    name = request.param
    if not devices.has_compiler(name):
        pytest.skip(f"Compiling for the {devices.NAMES[name]} needs {devices.COMPILERS[name]}.")
    with platforms.forced(name):
        yield name


def steps(*lead):
    return constant_steps(np.float32(0), *lead)


def cycle(buffer, inputs):
    step, key = inputs
    buffer = jreplay.add(buffer, step)
    batch = jreplay.sample(buffer, key, BATCH)
    leaves = jax.tree.leaves(batch.data)
    errors = sum(x.reshape(BATCH, -1).sum(1, dtype=jnp.float32) for x in leaves)
    return jreplay.update(buffer, batch.id, errors), errors * batch.weight


def empty(platform, view=jreplay.Items(), sampler=jreplay.Uniform()):
    return jreplay.init(steps(), CAPACITIES[platform], streams=STREAMS, view=view, sampler=sampler)


def check(platform, function, make_arguments):
    """Returns the accusation or an empty string, and the temporary bytes per slot."""
    jitted = devices.jit_for(platform, function)
    args = devices.placed(jax.eval_shape(make_arguments), platform)
    message = ""
    try:
        jreplay.assert_in_place(jitted, *args)
    except AssertionError as error:
        message = str(error)
    memory = jitted.lower(*args).compile().memory_analysis()
    return message, memory.temp_size_in_bytes / CAPACITIES[platform]


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("view", VIEWS)
def test_a_scan_of_cycles_works_in_place(platform, view, sampler):
    def arguments():
        keys = jax.random.split(jax.random.key(0), 3)
        return empty(platform, VIEWS[view], SAMPLERS[sampler]), (steps(3, STREAMS), keys)

    message, temporaries = check(platform, lambda *args: lax.scan(cycle, *args), arguments)
    assert not message
    # The smallest column has one byte per slot. The merges of `Ranked` do need room.
    assert sampler == "ranked" or temporaries < 1


@pytest.mark.parametrize(
    "sampler",
    [jreplay.Prioritized(initial="max_stored"), jreplay.Recent(1000)],
    ids=["max_stored", "recent"],
)
@pytest.mark.parametrize("view", [jreplay.Windows(4), VIEWS["sequences"]], ids=["windows", "tape"])
def test_reading_and_rewriting_work_in_place(platform, view, sampler):
    def refresh(buffer, inputs):
        buffer = jreplay.add(buffer, inputs[0])
        id = jreplay.sample(buffer, inputs[1], BATCH).id
        reward = jnp.tanh(jreplay.read(buffer, id).data.reward)
        buffer = jreplay.rewrite(buffer, id, {"reward": reward})
        return jreplay.update(buffer, id, reward.sum(1) + jreplay.entries(buffer, id).age), None

    def arguments():
        keys = jax.random.split(jax.random.key(0), 3)
        return empty(platform, view, sampler), (steps(3, STREAMS), keys)

    message, temporaries = check(platform, lambda *args: lax.scan(refresh, *args), arguments)
    assert not message and temporaries < 1


@pytest.mark.parametrize("kind", KINDS)
def test_neighbours_and_own_samplers_work_in_place(platform, kind):
    message, temporaries = check(platform, *neighbourly_cycles(kind, CAPACITIES[platform]))
    assert not message and temporaries < 1


@pytest.mark.parametrize("view", ["items", "transitions"])
def test_the_cycle_of_a_memory_works_in_place(platform, view):
    """It updates before it adds, in one program, which XLA could take as a reason to copy."""
    buffer = jax.eval_shape(lambda: empty(platform, VIEWS[view], jreplay.Prioritized()))
    write = writes.Intake(config_of(buffer)).exact(steps(STREAMS))
    id, errors = np.zeros((BATCH, 2), np.uint32), np.ones(BATCH, np.float32)
    together = [
        calls.change(verbs.reprioritize, id, errors, None),
        write.as_call(STREAMS),
        calls.read(drawing.draw, np.zeros(2, np.uint32), None, {}, shape=(BATCH,)),
    ]
    program = Program(jax.tree.structure(buffer), tuple(call.verb for call in together))
    arguments = program._arguments(together)

    def run(buffer, arguments):
        leaves, batch = program._traced(jax.tree.leaves(buffer), arguments)
        return jax.tree.unflatten(jax.tree.structure(buffer), leaves), batch

    message, temporaries = check(
        platform, run, lambda: (empty(platform, VIEWS[view], jreplay.Prioritized()), arguments)
    )
    assert not message and temporaries < 1


def read_data(buffer, key):
    return jreplay.sample(buffer, key, BATCH).data.obs.sum()


def read_index(buffer, key):
    return jreplay.sample(buffer, key, BATCH).probability.sum()


def turn(read, planted):
    """With `planted`, the old buffer is read where the new one says, so both must exist at once."""

    def step(carry):
        old, total = carry
        new = jreplay.add(old, steps(STREAMS))
        key = jax.random.key(read(new, jax.random.key(0)).astype(jnp.int32))
        return new, total + read(old if planted else new, key)

    return step


WRAPPERS = {
    "no loop": lambda step, carry: step(carry),
    "counted loop": lambda step, carry: lax.scan(lambda c, _: (step(c), None), carry, length=3)[0],
    "uncounted loop": lambda step, carry: lax.while_loop(lambda c: c[1] < 9, step, carry),
}


def check_turns(platform, wrapper, step, sampler):
    def arguments():
        return empty(platform, sampler=sampler), jnp.float32(0)

    return check(platform, lambda *carry: WRAPPERS[wrapper](step, carry), arguments)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_planted_copy_of_the_data_is_caught(platform, wrapper):
    (clean, little), (message, much) = (
        check_turns(platform, wrapper, turn(read_data, planted), jreplay.Uniform())
        for planted in (False, True)
    )
    assert not clean
    assert ("inside the function" if wrapper == "no loop" else "inside a loop") in message
    assert "of the stored data" in message
    assert little < 1 < steps().obs.nbytes <= much


@pytest.mark.parametrize("sampler", ["prioritized", "ranked"])
def test_a_planted_copy_of_the_index_alone_is_caught(platform, sampler):
    step = turn(read_index, planted=True)
    message, temporaries = check_turns(platform, "uncounted loop", step, SAMPLERS[sampler])
    assert "of the sampler's index" in message
    assert "of the stored data" not in message
    assert temporaries >= 4


def test_a_rewrite_is_caught_though_it_needs_no_memory(platform):
    def fade(carry):
        buffer, total = carry
        faded = jax.tree.map(lambda x: x * total if x.dtype == total.dtype else x, buffer)
        return faded, total + 1

    message, temporaries = check_turns(platform, "counted loop", fade, jreplay.Uniform())
    assert "of the stored data" in message
    assert temporaries < 1
