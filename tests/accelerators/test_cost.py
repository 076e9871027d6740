"""What the benchmark's cycle costs when compiled for an H100 or a TPU. No device is needed."""

import jax.numpy as jnp
import pytest
from jax import lax

import jreplay
from benchmarks import compiling, devices
from benchmarks.contenders import VIEWS, with_jreplay
from benchmarks.training import dqn_training
from benchmarks.workload import LARGE_CASES, Case
from jreplay._kernels import platforms

MOST_LAUNCHES = {
    Case("items", "prioritized", 2**20, 16, 256): 26,
    Case("items", "prioritized", 2**17, 16, 256, buffers=8): 32,
    Case("transitions", "prioritized", 2**20, 16, 256): 31,
    Case("frames", "prioritized", 2**17, 8, 32): 35,
    Case("sequences", "prioritized", 2**20, 16, 64): 35,
    Case("items", "uniform", 2**20, 16, 256): 13,
    Case("transitions", "uniform", 2**20, 16, 256): 19,
    Case("items", "distinct", 2**20, 16, 256): 24,
    Case("items", "ranked", 2**20, 16, 256): 60,
    Case("items", "ranked", 2**22, 16, 256): 60,
    **dict.fromkeys(LARGE_CASES, 40),
}
needs_gpu, needs_tpu = (
    pytest.mark.skipif(not devices.has_compiler(name), reason=f"needs {devices.COMPILERS[name]}")
    for name in ("gpu", "tpu")
)


def cost_in_place(platform, case):
    with platforms.forced(platform):
        jitted, args = compiling.cycle_program(platform, with_jreplay, case)
        jreplay.assert_in_place(jitted, *args)
        return compiling.cost_of(platform, jitted, args)


@needs_gpu
@pytest.mark.parametrize("case", MOST_LAUNCHES, ids=str)
def test_a_cycle_on_an_h100_takes_few_launches_and_never_waits_or_copies(case):
    cost = cost_in_place("gpu", case)
    assert cost.launches <= MOST_LAUNCHES[case]
    assert cost.waits == 0
    # The smallest column has one byte per slot.
    assert case.sampler == "ranked" or cost.temporary_bytes < case.capacity * (case.buffers or 1)


@needs_gpu
def test_transitions_take_two_launches_fewer_without_the_check_of_joins(monkeypatch):
    monkeypatch.setitem(VIEWS, "transitions", jreplay.Transitions(check_joins=False))
    assert cost_in_place("gpu", Case("transitions", "prioritized", 2**20, 16, 256)).launches <= 29


@needs_gpu
def test_ranked_writes_only_its_run_anew_and_once_for_each_verb():
    case = Case("items", "ranked", 2**22, 16, 256)
    with platforms.forced("gpu"):
        jitted, args = compiling.cycle_program("gpu", with_jreplay, case)
        text = jitted.lower(*args).compile().as_text()
    # `add` and `update` each write a key and a position for every entry.
    assert compiling.count_rewritten(text, least=case.capacity) == 2 * 2


@needs_gpu
@pytest.mark.parametrize("sampler", ["prioritized", "ranked"])
def test_the_dqn_example_never_waits_for_the_host(sampler):
    pytest.importorskip("gymnax")
    assert compiling.cost_of_training("gpu", *dqn_training(sampler)).waits == 0


@needs_gpu
def test_the_count_sees_inner_loops_and_waits():
    def cost(step):
        jitted = devices.jit_for("gpu", lambda x: lax.fori_loop(0, 3, lambda _, x: step(x), x))
        return compiling.cost_of("gpu", jitted, devices.placed((jnp.zeros(64),), "gpu"))

    def repeated(turns):
        return lambda x: lax.fori_loop(0, turns, lambda _, x: jnp.sin(x), x)

    # A turn launches the sine, and the addition to its loop's counter.
    assert (cost(jnp.sin).launches, cost(jnp.sin).waits) == (2, 0)
    assert cost(repeated(30)).launches - cost(repeated(20)).launches == 2 * 10
    assert cost(lambda x: lax.while_loop(lambda x: x[0] > 0.1, jnp.sin, x)).waits == 1
    assert cost(lambda x: lax.cond(x[0] > 0, jnp.sort, jnp.sin, x)).waits == 1


@needs_tpu
@pytest.mark.parametrize(
    "case",
    [Case("items", "prioritized", 2**22, 16, 256), Case("frames", "prioritized", 2**17, 8, 32)],
    ids=str,
)
def test_a_cycle_on_a_tpu_needs_few_temporaries(case):
    cost = cost_in_place("tpu", case)
    assert cost.temporary_bytes < 0.05 * cost.state_bytes
