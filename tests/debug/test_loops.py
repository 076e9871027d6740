"""Ordinary training loops change their buffers in place."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jreplay
from tests.helpers.loops import LOOPS, env_step, native
from tests.helpers.versions import shard_map_of_loops

# Each of these would copy for a reason of its own. The others vary them.
QUICK = (
    "two_adds",
    "learning_under_cond",
    "learn_then_add",
    "four_bit_integers",
    "seeds_with_large_batches",
)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in LOOPS]
)
def test_a_loop_runs_in_place(name):
    make, run = LOOPS[name]
    buffer = jax.eval_shape(lambda: make(2**16))
    jreplay.assert_in_place(jax.jit(run, donate_argnums=0), buffer, 0.5, jax.random.key(0))


def test_counters_that_seeds_share_stay_shared_after_an_add():
    def size_after_add(w):
        buffer = native(jreplay.Items())(64)
        return jreplay.size(jreplay.add(buffer, env_step(w, 1)))

    assert jax.vmap(size_after_add, out_axes=None)(np.arange(3.0)) == 8


def test_seeds_that_share_their_counters_need_no_second_buffer(cpu_by_default):
    """A buffer that is made inside `vmap` is a temporary, which `assert_in_place` cannot follow."""
    make = functools.partial(native(jreplay.Items()), 2**16)

    def train(w):
        return LOOPS["plain"][1](make(), w, jax.random.key(0))[1]

    program = jax.jit(jax.vmap(train)).lower(np.ones(2, np.float32)).compile()
    one = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(make)))
    assert program.memory_analysis().temp_size_in_bytes < 1.1 * 2 * one


def two_adds(buffer, item):
    def turn(buffer, scale):
        return jreplay.add(jreplay.add(buffer, item * scale), item), None

    return jax.lax.scan(turn, buffer, np.arange(3, dtype=np.float32))[0]


def prioritized():
    return jreplay.init(np.zeros(4, np.float32), 2**15, sampler=jreplay.Prioritized())


def test_two_adds_run_in_place_under_pmap(cpu_by_default):
    buffers = jax.eval_shape(jax.vmap(prioritized, axis_size=2))
    run = jax.pmap(two_adds, donate_argnums=0, devices=jax.devices("cpu")[:2])
    jreplay.assert_in_place(run, buffers, np.ones((2, 4), np.float32))


def test_devices_may_write_their_own_items_to_copies_of_one_buffer(cpu_by_default):
    def local(buffer, items):
        return jreplay.sample(jreplay.add(buffer, items[0]), jax.random.key(0), 1).data

    mesh, split = Mesh(np.array(jax.devices("cpu")[:2]), ["x"]), PartitionSpec("x")
    run = shard_map_of_loops(local, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split)
    assert jax.eval_shape(run, jax.eval_shape(prioritized), np.ones((2, 4), "f")).shape == (2, 4)
