"""Calls wait and share programs, and nobody can tell but by the clock."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jreplay
from jreplay import Memory
from jreplay._memory import program, staging, state, writes
from jreplay._memory.parcel import Parcel
from tests.helpers.compilations import compilations
from tests.helpers.devices import PREFERRED, cpus, over
from tests.helpers.pytrees import pointers
from tests.helpers.setups import constant_steps
from tests.helpers.threads import apart
from tests.helpers.versions import enable_x64

EXACT = jreplay.Prioritized(alpha=1.0, eps=0.0)


@pytest.fixture
def runs(monkeypatch):
    """Lists the programs that are run."""
    seen, call = [], program.Program.__call__
    monkeypatch.setattr(
        program.Program, "__call__", lambda *args: seen.append(args[0]) or call(*args)
    )
    return seen


@pytest.fixture
def shares_at_once(monkeypatch):
    monkeypatch.setattr(staging, "_REPEATS", 0)


def priorities(memory):
    """Maps each item to its chance of a draw."""
    batch = jax.device_get(memory.sample(64))
    return dict(zip(batch.data.tolist(), batch.probability.round(6).tolist(), strict=True))


@pytest.mark.parametrize("view", [jreplay.Items(), jreplay.Transitions(n=3)], ids=repr)
def test_a_cycle_is_one_program_that_works_in_place(layout, view, runs, shares_at_once):
    step = constant_steps(np.float32(0))
    memory = Memory(2**18, view=view, sampler=EXACT)

    def cycle():
        memory.add(step.replace(terminated=np.True_))
        assert len(memory)
        memory.update(memory.sample(8).id, np.ones(8))

    def addresses():
        return pointers([x for x in memory._state.stage._leaves if x.size >= 2**18])

    cycle(), cycle()
    before, runs[:] = addresses(), []
    with compilations() as compiled:
        cycle(), cycle()
    assert len(runs) == 2 and not compiled
    assert addresses() == before
    if layout == jax.default_backend():  # A copy of the priorities would take four times this.
        assert runs[0]._scratch < 2**18


def test_add_and_len_do_not_call_into_jax():
    memory, step = Memory(8, view=jreplay.Transitions(n=2)), constant_steps(np.float32(0))
    memory.add(step)
    entered = set()
    sys.setprofile(lambda frame, *_: entered.add(frame.f_code.co_name))
    try:
        sizes = [memory.add(step) or len(memory) for _ in range(8)]
    finally:
        sys.setprofile(None)
    assert sizes == [1, 2, 3, 4, 5, 6, 6, 6]
    assert "__len__" in entered and not entered & {"run", "bind", "device_put", "__array__"}


def test_episodes_of_many_lengths_need_few_programs():
    memory, stored = Memory(4000, example=0, sampler=EXACT), []
    with compilations() as compiled:
        for length in range(1, 64):
            episode = np.arange(len(stored), len(stored) + length, dtype=np.int32)
            memory.extend(jax.device_put(episode) if length % 2 else episode)
            stored += episode.tolist()
            assert int(memory.stats().size) == len(stored)
    assert len(compiled) <= 4 + 2  # Lengths of 1, 4, 16 and 64; `stats`; and 64 with `stats`.
    assert memory.contents().tolist() == stored

    id = np.asarray(memory.sample(32).id)
    with compilations() as compiled:
        for rows in range(9, 33):
            memory.update(jax.device_put(id[:rows]), np.ones(rows))
            memory.stats()
    assert len(compiled) <= 2 + 2 * 4  # Lengths of 16 and 32, and four that may stay on a GPU.


def test_large_arrays_stay_on_their_device_for_a_few_lengths(monkeypatch, runs):
    monkeypatch.setattr(state, "_LARGE_LEAF", 8)
    memory, stored = Memory(64, view=jreplay.Transitions(), streams=2), 0
    for length in range(5, 11):
        steps = constant_steps(np.float32(length), length, 2)
        steps = jax.device_put(steps.replace(terminated=np.ones((length, 2), np.int32)))
        memory.extend(steps, mask=np.tile([True, False], (length, 1)))
        for leaf in jax.tree.leaves(steps):
            leaf.delete()
        stored = min(stored + length, 16)
        # On the device, a write also asks for its breaks. The host then asks where it left off.
        assert len(memory) == stored and len(runs) == min(2 * (length - 4), 2 * 4 + 1)
    assert memory.contents().reward.tolist() == [9] * 6 + [10] * 10


def test_a_long_extend_goes_in_parts(monkeypatch):
    monkeypatch.setattr(writes, "MOST_BYTES", 4 * 9)
    memory, numbers = Memory(4, sampler=EXACT), np.arange(1, 12)
    memory.extend(numbers, mask=numbers != 10, priority=numbers)
    assert priorities(memory) == pytest.approx({n: n / 35 for n in (7, 8, 9, 11)}, abs=1e-5)


@pytest.mark.parametrize("where", [np.array, jnp.array])
def test_no_argument_is_read_after_the_call(layout, where):
    memory = Memory(4, sampler=EXACT)
    item, priority, mask = map(where, (np.arange(4), np.zeros(4), np.ones(4, bool)))
    memory.extend(item, priority=np.ones(4), mask=mask)
    batch = jax.device_get(memory.sample(64))
    id = where(batch.id[np.unique(batch.data, return_index=True)[1]])
    memory.update(id, errors := where([0.0, 1.0, 0.0, 3.0]), mask=mask)
    memory.update(last := where(batch.id[batch.data == 0][:1]), np.full(1, 4.0))
    for array in (item, priority, mask, id, errors, last):
        array.fill(0) if where is np.array else array.delete()
    assert priorities(memory) == {0: 0.5, 1: 0.125, 3: 0.375}


def test_the_pure_update_does_not_read_its_ids_later(monkeypatch):
    buffer, id = jreplay.init(0, 4, sampler=EXACT), np.ones((2, 2), np.uint32)
    monkeypatch.setattr(jreplay._core.verbs, "reprioritize", lambda buffer, id, *_: id)
    assert not np.shares_memory(jreplay.update(buffer, id, np.ones(2)), id)


def test_errors_from_another_device_are_accepted():
    memory = Memory(4, sampler=EXACT, device=cpus()[1])
    memory.extend(np.arange(2))
    batch = memory.sample(64)
    memory.update(batch.id, jax.device_put(1.0 + 2 * np.asarray(batch.data), cpus()[2]))
    assert priorities(memory) == {0: 0.25, 1: 0.75}


def test_padded_ids_stay_with_their_shard(shares_at_once):
    memory = Memory(8, streams=2, sampler=EXACT, sharding=over(2))
    memory.extend(np.arange(4).reshape(2, 2))
    for _ in range(2):
        batch = memory.sample(6)
        memory.update(batch.id, 1.0 + 2 * (np.asarray(batch.data) >= 2))
    assert memory.stats().stale_ids == 0 and len(memory) == 4
    assert priorities(memory) == {0: 0.125, 1: 0.125, 2: 0.375, 3: 0.375}


def test_a_call_without_room_stays_staged(monkeypatch):
    def refuse(*_):
        raise MemoryError

    memory = Memory(4, sampler=EXACT)
    memory.add(1, priority=1), memory.add(3)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(program, "check_room", refuse)
        memory.sample(64)
    memory.add(2, priority=2)
    assert len(memory) == 3 and priorities(memory) == {1: 0.25, 3: 0.25, 2: 0.5}


def test_a_memory_can_be_read_while_jit_traces():
    memory = Memory(4)
    memory.add(1)
    assert jax.jit(lambda: memory.stats().size + len(memory))() == 2
    assert jax.grad(lambda x: x * memory.sample(8).data[0])(1.0) == 1
    with pytest.raises(TypeError, match="cannot be used under jit"):
        jax.jit(lambda: memory.add(2))()
    assert memory.contents().tolist() == [1]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_errors_on_another_mesh_cannot_block_the_memory(is_sharded):
    sharding = over(2) if is_sharded else None
    memory = Memory(8, streams=2, sampler=EXACT, sharding=sharding)
    memory.extend(np.arange(4).reshape(2, 2))
    batch = memory.sample(6)
    mesh = Mesh(cpus()[1::-1] if sharding else cpus()[:1], "other", axis_types=(PREFERRED,))
    errors = 1.0 + 2 * (np.asarray(batch.data) >= 2)
    memory.update(batch.id, jax.device_put(errors, NamedSharding(mesh, PartitionSpec("other"))))
    assert memory.stats().max_priority == 3


def test_staged_calls_ignore_the_settings_of_the_call_that_runs_them():
    with enable_x64(True):
        memory = Memory(4)
        memory.add(0.1)
    assert "size=1" in repr(memory)
    with enable_x64(True):
        item = jax.device_put(np.nan)
        with jax.debug_nans(True), jax.transfer_guard("disallow"):
            memory.add(item)
            assert jax.device_get(memory.stats().size) == 2
        np.testing.assert_array_equal(memory.contents(), [0.1, np.nan])


def test_a_parcel_gives_back_every_bit(rng):
    bits = rng.integers(2**32, size=64, dtype=np.uint32)
    leaves = [bits[:3] % 2 == 0, bits.view(np.float32).reshape(8, 8), np.int32([]), bits[:5]]
    leaves += [np.float32([np.nan, -0.0, 1e-45]), bits.view(np.int8), np.array(-7, np.int32)]
    parcel = Parcel([(leaf.shape, leaf.dtype) for leaf in leaves])
    words, others = parcel.pack(leaves)
    assert len(others) == 1
    for got, leaf in zip(jax.jit(parcel.unpack)(words, others), leaves, strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (leaf.dtype, leaf.shape, leaf.tobytes())


@pytest.mark.parametrize("method", ["update", "add", "rewrite", "learn"])
def test_an_argument_whose_computation_fails_does_not_spoil_the_memory(method, monkeypatch):
    def fail(x):
        raise ZeroDivisionError

    # JAX returns from `failing` at once only while its argument is still being computed.
    slow = jax.jit(lambda x: jnp.linalg.matrix_power(x * jnp.eye(1000), 64)[0, :2])
    failing = jax.jit(lambda x: jax.pure_callback(fail, x, x)).lower(slow(1.0)).compile()

    def step(weights, batch, key):
        return weights, weights, None

    monkeypatch.setattr(state, "_LARGE_LEAF", 1)
    monkeypatch.setattr(staging, "_STEP_REPEATS", 0)
    memory = Memory(4, streams=2, sampler=EXACT)
    memory.add(np.float32([1, 2]))
    id = memory.sample(2).id
    args = {"update": (id,), "add": (), "rewrite": (id,), "learn": (step,)}[method]

    def call(value):
        return getattr(memory, method)(*args, value, *[2] * (method == "learn"))

    call(jnp.float32([1, 2]))
    before = memory.contents().tolist()
    with pytest.raises(Exception, match="ZeroDivisionError"):
        apart(lambda: call(failing(slow(1.0))))
    assert memory.contents().tolist() == before and memory.sample(2).valid.all()
