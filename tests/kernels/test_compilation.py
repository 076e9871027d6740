"""What the compiled cycle of add, sample and update holds, on CPU and lowered for accelerators."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from jreplay._base import versions
from jreplay._kernels import Layout, platforms
from tests.helpers.neighbours import KINDS, neighbourly_cycles
from tests.helpers.setups import SAMPLERS, VIEWS

CAPACITY = 2**18


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def steps(*lead):
    obs, flag = jnp.zeros((*lead, 8)), jnp.zeros(lead, bool)
    action, reward = jnp.zeros(lead, jnp.int32), jnp.zeros(lead)
    return jreplay.Step(
        obs=obs, action=action, reward=reward, next_obs=obs, terminated=flag, truncated=flag
    )


def loop(view, sampler, streams=(4,), masked=False, stacked=False, batch_size=72, **options):
    """Returns a donated scan of cycles, and the shapes of its arguments."""

    def cycle(buffer, inputs):
        step, mask, key = inputs
        buffer = jreplay.add(buffer, step, mask=mask if masked else None)
        batch = jreplay.sample(buffer, key, batch_size)
        leaves = jax.tree.leaves(batch.data)
        errors = sum(x.reshape(batch_size, -1).sum(1, dtype=jnp.float32) for x in leaves)
        return jreplay.update(buffer, batch.id, errors), (errors, batch.weight)

    def start(key):
        buffer = jreplay.init(
            steps(), CAPACITY, streams=streams, view=view, sampler=sampler, **options
        )
        return buffer, (steps(3, *streams), jnp.ones((3, *streams), bool), jax.random.split(key, 3))

    def scan(buffer, inputs):
        return jax.lax.scan(cycle, buffer, inputs)

    key = jax.random.key(0)
    if stacked:
        scan, start, key = jax.vmap(scan), jax.vmap(start), jax.random.split(key, 2)
    return jax.jit(scan, donate_argnums=0), jax.eval_shape(start, key)


@pytest.mark.parametrize(
    "shape",
    [
        {"streams": ()},
        {"masked": True},
        {"stacked": True},
        {"masked": True, "stacked": True, "streams": ()},
    ],
    ids=["one-stream", "masked", "vmap", "masked-vmap"],
)
@pytest.mark.parametrize(
    ("view", "sampler"),
    [
        ("items", "prioritized"),
        ("transitions", "prioritized"),
        ("sequences", "uniform"),
        ("hindsight", "distinct"),
    ],
)
def test_a_donated_loop_has_no_buffer_sized_temporary(view, sampler, shape):
    function, args = loop(VIEWS[view], SAMPLERS[sampler], **shape)
    compiled = function.lower(*args).compile()
    # The smallest column has a byte a position.
    assert compiled.memory_analysis().temp_size_in_bytes < CAPACITY
    jreplay.assert_in_place(function, *args)


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": jreplay.Prioritized(normalize="buffer")},
        {"sampler": jreplay.Prioritized(normalize="none"), "streams": (), "batch_size": 1},
        {"sampler": jreplay.Prioritized(), "when_full": jreplay.Reject()},
        {"sampler": jreplay.Prioritized(), "when_full": jreplay.Reservoir(np.zeros(2, np.uint32))},
        {"sampler": jreplay.Ranked()},
        {"sampler": jreplay.Ranked(), "stacked": True},
    ],
    ids=["minima", "one-row", "reject", "reservoir", "ranked", "ranked-vmap"],
)
def test_the_other_choices_work_in_place(options):
    function, args = loop(jreplay.Items(), **options)
    jreplay.assert_in_place(function, *args)


@pytest.mark.parametrize("kind", KINDS)
def test_neighbours_and_own_samplers_work_in_place(kind):
    run, arguments = neighbourly_cycles(kind, CAPACITY)
    function, args = jax.jit(run, donate_argnums=0), jax.eval_shape(arguments)
    jreplay.assert_in_place(function, *args)
    assert function.lower(*args).compile().memory_analysis().temp_size_in_bytes < CAPACITY


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("view", VIEWS)
def test_lowering_for_accelerators_needs_no_host(view, sampler):
    function, args = loop(VIEWS[view], SAMPLERS[sampler], masked=True)
    traced = function.trace(*args)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.scatter" in text
        assert not any(word in text for word in ("callback", "infeed", "outfeed", "host_transfer"))


@pytest.mark.parametrize("view", ["transitions", "sequences"])
def test_in_one_layout_the_kernels_of_a_gpu_give_the_results_of_a_cpu(view, monkeypatch):
    def run(platform):
        function, _ = loop(VIEWS[view], jreplay.Prioritized(), batch_size=73)
        rng = np.random.default_rng(0)
        items = steps(400, 4).replace(
            obs=rng.integers(9, size=(400, 4, 8)).astype(np.float32),
            terminated=rng.random((400, 4)) < 0.1,
        )
        # A field with the platform's name keeps JAX from reusing the other platform's trace.
        items, example = (x.replace(extras={platform: None}) for x in (items, steps()))
        inputs = items, np.ones((400, 4), bool), jax.random.split(jax.random.key(0), 400)
        with platforms.forced(platform):
            options = {"streams": 4, "view": VIEWS[view], "sampler": jreplay.Prioritized()}
            return jax.tree.leaves(function(jreplay.init(example, 1000, **options), inputs))

    monkeypatch.setattr(versions, "CPU_FUSES_LOOPS", True)
    monkeypatch.setattr(Layout, "of", lambda device: Layout.CPU)
    jax.tree.map(np.testing.assert_array_equal, run("cpu"), run("gpu"))


@pytest.mark.parametrize("view", [jreplay.Items(), jreplay.Transitions(n=3)], ids=repr)
def test_a_long_extend_leaves_the_compiler_no_long_constant_to_work_out(view):
    length = 2**14
    buffer = jreplay.init(steps(), CAPACITY, view=view)
    program = jax.jit(jreplay.extend).lower(buffer, steps(length)).compile().as_text()
    shapes = re.findall(r"\[([\d,]*)\]\S* constant\(", program)
    assert max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes) < length // 16
