"""`Memory`: the pure functions, with the buffer and the key looked after."""

import collections
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from jreplay import Memory
from tests.helpers.devices import cpus, over
from tests.helpers.pytrees import assert_same

EXACT = jreplay.Prioritized(alpha=1.0, eps=0.0)


def step(t, **changes):
    fields = {"obs": np.float64(t), "action": t, "reward": 0, "next_obs": np.float64(t + 1)}
    return jreplay.Step(**fields | {"terminated": False, "truncated": False} | changes)


def holding(*items, **options):
    memory = Memory(4, sampler=EXACT, **{"seed": 0} | options)
    for item in items:
        memory.add(item, priority=item)
    return memory


def distinct(numbers):
    """Rounded, since an accelerator's powers and quotients may be off in the last bit."""
    return {round(number, 6) for number in numbers.tolist()}


def test_it_behaves_like_a_deque(layout):
    memory, deque, rng = (
        Memory(4, sampler=EXACT),
        collections.deque(maxlen=4),
        np.random.default_rng(0),
    )
    for n in range(1, 200, 3):
        verb = rng.choice(["add", "extend", "pop", "clear"], p=[0.5, 0.25, 0.2, 0.05])
        if verb == "add" or n == 1:
            memory.add(n, priority=n)
            deque.append(n)
        elif verb == "extend":
            memory.extend(np.arange(n, n + 3), priority=np.arange(n, n + 3))
            deque.extend(range(n, n + 3))
        elif verb == "pop":
            assert memory.pop(1).data.tolist() == [deque.popleft() if deque else 0]
        else:
            memory.clear()
            deque.clear()
        assert memory.contents().tolist() == list(deque)
        assert len(memory) == memory.stats().size == 4 - memory.space() == len(deque)
        assert memory.is_full() is (len(deque) == 4)
        if deque:
            batch = memory.sample(8)
            assert set(batch.data.tolist()) <= set(deque)
            np.testing.assert_allclose(batch.probability, batch.data / sum(deque), rtol=1e-6)


def test_update_resize_and_with_sampler():
    memory = holding(1, 2, 3, 4)
    batch = memory.sample(8)
    memory.update(batch.id, np.where(batch.data == 4, -9.0, batch.data))
    memory.resize(2)
    assert memory.contents().tolist() == [3, 4] and memory.is_full()
    assert distinct(memory.sample(8).probability) == {0.25, 0.75}
    assert distinct(memory.sample(8, beta=0.0).weight) == {1.0}
    memory.set_sampler(jreplay.Uniform())
    assert distinct(memory.sample(8).probability) == {0.5}


def test_draws_follow_the_seed_and_never_repeat():
    def draws(seed):
        memory = holding(1, 2, 3, 4, seed=seed)
        return [tuple(memory.sample(8).data.tolist()) for _ in range(6)]

    assert draws(1) == draws(1) != draws(2)
    assert len(set(draws(1))) > 1


def test_the_first_step_is_the_example_and_its_reward_a_float():
    memory = Memory(8, view=jreplay.Transitions(n=2, gamma=0.5))
    memory.add(step(0))
    assert len(memory) == 0
    with pytest.raises(ValueError, match="empty"):
        memory.sample(8)
    memory.add(step(1, reward=0.5))
    data = memory.sample(8).data
    assert set(data.reward.tolist()) == {0.25}
    assert (data.obs.dtype, data.action.dtype) == (jnp.float32, jnp.int32)
    memory.truncate()
    assert len(memory) == 2 and memory.contents().truncated.tolist() == [False, True]


def test_a_first_rollout_of_several_streams_is_the_example():
    memory = Memory(12, streams=2)
    memory.extend({"x": np.ones((3, 2, 5), np.uint8)}, mask=np.array([[1, 0]] * 3))
    assert memory.contents()["x"].shape == (3, 5) and memory.contents()["x"].dtype == np.uint8


def test_a_given_example_decides():
    memory = Memory(4, example=jnp.bfloat16(0))
    memory.add(1)
    assert memory.contents().dtype == jnp.bfloat16


def test_arrays_may_be_reused_after_the_call():
    memory, frame = Memory(64), np.zeros(50_000, np.float32)
    for i in range(64):
        frame[:] = i
        memory.add(frame)
    assert (memory.contents() == np.arange(64)[:, None]).all()


def test_an_empty_memory():
    memory = Memory(4)
    memory.clear(), memory.truncate(), memory.resize(2), memory.set_sampler(EXACT)
    assert len(memory) == 0 and not memory.is_full() and "no example yet" in repr(memory)
    with pytest.raises(ValueError, match="empty"):
        memory.sample(8)
    for method in (memory.contents, memory.to_buffer, memory.stats, lambda: memory.pop(1)):
        with pytest.raises(ValueError, match="Add an item first"):
            method()
    for item in (2, 3, 1):
        memory.add(item, priority=item)
    assert distinct(memory.sample(8).probability) == {0.25, 0.75}
    memory.clear()
    with pytest.raises(ValueError, match="empty"):
        memory.sample(8)


@pytest.fixture
def starts_small(monkeypatch):
    monkeypatch.setattr("jreplay._memory.options._FIRST_CAPACITY", 4)


def test_without_a_capacity_it_grows_and_ids_stay_good(layout, starts_small):
    memory = Memory(None, sampler=EXACT)
    memory.add(0, priority=1)
    early = memory.sample(8)
    for n in range(1, 6):
        memory.add(n, priority=1)
    memory.extend(np.arange(6, 40))
    assert memory.contents().tolist() == list(range(40)) and not memory.is_full()
    memory.update(early.id, np.full(8, 39))
    batch = memory.sample(8)
    assert distinct(batch.probability[batch.data == 0]) == {0.5}


def test_growing_leaves_room_for_final_observations(starts_small):
    memory = Memory(None, view=jreplay.Transitions())
    for t in range(7):
        memory.add(step(t, terminated=t != 0))
    assert memory.contents().action.tolist() == list(range(7)) and len(memory) == 7


def test_resize_starts_and_stops_the_growth():
    memory = holding(1, 2, 3, 4)
    memory.resize(None)
    memory.add(5, priority=5)
    assert memory.contents().tolist() == [1, 2, 3, 4, 5]
    memory.resize(4)
    memory.add(6, priority=6)
    assert memory.contents().tolist() == [3, 4, 5, 6]


def test_storage_stays_on_its_device_and_batches_come_to_the_default_one(tmp_path):
    first, (home, other) = jax.devices()[0], cpus()[1:3]
    memory = holding(1, 2, device=home)
    memory.add(jax.device_put(3, other), priority=jnp.float32(3))
    batch = memory.sample(8)
    memory.update(batch.id, batch.weight)
    memory.resize(2)
    memory.save(tmp_path)
    copies = [Memory.load(tmp_path, device=home), Memory.load(tmp_path, like=memory)]
    for each in (memory, *copies, Memory.from_buffer(memory.to_buffer(), device=home)):
        delivered = each.sample(8), each.stats(), each.to_buffer()
        assert all(leaf.devices() == {first} for leaf in jax.tree.leaves(delivered))
        assert all(leaf.devices() == {home} for leaf in jax.tree.leaves(each._state.stage.buffer()))
    with jax.default_device(other):
        assert memory.sample(8).data.devices() == {other}


def test_one_thread_adds_while_another_samples():
    memory, done = Memory(64, sampler=EXACT), threading.Event()
    memory.add({"n": 0, "twice": 0})

    def write():
        try:
            for n in range(1, 500):
                memory.add({"n": n, "twice": 2 * n})
        finally:
            done.set()

    with ThreadPoolExecutor() as pool:
        writer, batches = pool.submit(write), 0
        while not done.is_set() or batches < 100:
            batch, batches = memory.sample(8), batches + 1
            np.testing.assert_array_equal(batch.data["twice"], 2 * np.asarray(batch.data["n"]))
            memory.update(batch.id, np.ones(8))
        writer.result()
    assert memory.contents()["n"].tolist() == list(range(436, 500))


ONES = jnp.ones(2, jnp.int32)
REFUSED = {
    "shape": lambda m: m.add(np.zeros(2, int)),
    "dtype": lambda m: m.add(0.5),
    "range": lambda m: m.add(2**40),
    "structure": lambda m: m.extend({"x": np.arange(2)}),
    "priority": lambda m: m.add(1, priority=[1, 2]),
    "mask": lambda m: m.truncate(mask=[True, False]),
    "batch size": lambda m: m.sample(0),
    "beta": lambda m: m.sample(8, beta=-1),
    "id": lambda m: m.update(np.arange(2), np.ones(2)),
    "capacity": lambda m: m.resize(0),
    "sampler": lambda m: m.set_sampler(jreplay.Prioritized(alpha=-1)),
    "count": lambda m: m.pop(0),
    "add under jit": lambda m: jax.jit(m.add)(1),
    "sample under jit": lambda m: jax.jit(lambda: m.sample(8))(),
    "clear under jit": lambda m: jax.jit(m.clear)(),
    "resize under jit": lambda m: jax.jit(lambda: m.resize(2))(),
    "add under vmap": lambda m: jax.vmap(m.add)(ONES),
    "add under grad": lambda m: jax.grad(lambda p: m.add(1, priority=p) or p)(1.0),
    "truncate under vmap": lambda m: jax.vmap(lambda x: m.truncate(mask=x))(ONES),
    "update under vmap": lambda m: jax.vmap(lambda p: m.update(np.ones(2, "u4"), p))(ONES),
    "sample under vmap": lambda m: jax.vmap(lambda beta: m.sample(8, beta=beta))(ONES),
    "with_sampler under vmap": lambda m: jax.vmap(
        lambda alpha: m.set_sampler(jreplay.Prioritized(alpha=alpha))
    )(ONES),
}


@pytest.mark.parametrize("call", REFUSED)
def test_a_refused_call_changes_nothing(call):
    memory, twin = holding(1, 2, 3), holding(1, 2, 3)
    with pytest.raises((TypeError, ValueError)):
        REFUSED[call](memory)
    assert_same(memory.to_buffer(), twin.to_buffer())
    for each in (memory, twin):
        each.add(4, priority=4)
    assert_same(memory.sample(8), twin.sample(8))


def test_a_refused_first_item_sets_no_example():
    memory = Memory(4)
    with pytest.raises(ValueError, match="priority"):
        memory.add(np.zeros(3), priority=[1, 2])
    memory.add(7)
    assert memory.contents().tolist() == [7]


def test_a_resize_that_a_rule_refuses_changes_nothing():
    memory = Memory(2, when_full=jreplay.Reservoir(jax.random.key(0)))
    memory.extend(np.arange(3))
    before = memory.contents()
    for call in (lambda: memory.resize(None), lambda: memory.resize(4), lambda: memory.pop(1)):
        with pytest.raises(ValueError, match="Reservoir"):
            call()
    assert memory.is_full() and memory.contents().tolist() == before.tolist()


def test_nothing_handed_in_or_out_is_deleted():
    buffer = jreplay.add(jreplay.init(0, 4, sampler=EXACT), 1, priority=1)
    memory, item = Memory.from_buffer(buffer), jnp.int32(2)
    copy, stats, space = memory.to_buffer(), memory.stats(), memory.space()
    memory.add(item, priority=2)
    assert_same(copy, buffer)
    assert (item, stats.max_priority, space) == (2, 1, 3)
    donate = jax.jit(jreplay.clear, donate_argnums=0)
    donate(buffer), donate(memory.to_buffer())
    assert memory.contents().tolist() == [1, 2]


def test_a_loaded_memory_goes_on_drawing_and_growing(layout, tmp_path, starts_small):
    memory = Memory(None, seed=5, sampler=EXACT)
    for n in range(1, 6):
        memory.add(n, priority=n)
    early = memory.sample(8)
    memory.save(tmp_path)

    def go_on(memory):
        for n in range(6, 12):
            memory.add(n, priority=n)
        memory.update(early.id, np.full(8, 20))
        return memory.sample(8), memory.sample(8), memory.to_buffer()

    like = Memory(None, example=0, sampler=EXACT)
    resumed = [Memory.load(tmp_path), Memory.load(str(tmp_path), like=like)]
    expected = go_on(memory)
    for each in resumed:
        assert_same(go_on(each), expected)
    assert jreplay.contents(jreplay.load(tmp_path)).tolist() == [1, 2, 3, 4, 5]


def test_a_buffer_loads_as_a_memory_of_its_capacity(tmp_path):
    jreplay.save(tmp_path, holding(1, 2, 3, 4).to_buffer())
    memory = Memory.load(tmp_path)
    memory.add(5, priority=5)
    assert memory.contents().tolist() == [2, 3, 4, 5]
    with pytest.raises(ValueError, match="capacity was saved as 4, but like has 2"):
        Memory.load(tmp_path, like=Memory(2, example=0, sampler=EXACT))
    with pytest.raises(TypeError, match=r"memory = jreplay.Memory.load\(path\)"):
        memory.load(tmp_path)
    with pytest.raises(ValueError, match="Add an item first"):
        Memory(4).save(tmp_path)


def test_a_sharded_memory_loads_onto_other_devices(tmp_path):
    def sharded(devices):
        return Memory(8, example=0, streams=4, sharding=over(devices))

    memory = sharded(4)
    memory.add(np.arange(4))
    memory.sample(4)
    memory.save(tmp_path)
    batch = Memory.load(tmp_path, like=sharded(2)).sample(64)
    assert set(batch.data.tolist()) == {0, 1, 2, 3} and len(batch.data.devices()) == 2


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
@pytest.mark.parametrize("device", [None, 1])
def test_a_copy_goes_its_own_way(clone, device):
    memory = jreplay.Memory(8, device=device and cpus()[device])
    memory.add(1.0)
    other = clone(memory)
    other.add(2.0)
    assert (memory.contents().tolist(), other.contents().tolist()) == ([1], [1, 2])
    assert other._state.stage.devices == memory._state.stage.devices


def test_a_deep_copy_copies_what_a_subclass_adds():
    memory = type("Logged", (Memory,), {})(4)
    memory.returns = []
    copy.deepcopy(memory).returns.append(1)
    assert memory.returns == []


def test_a_sharded_memory_can_be_copied_but_not_pickled():
    memory = Memory(8, example=0, streams=4, sharding=over(4))
    memory.add(np.arange(4))
    assert copy.deepcopy(memory).contents().tolist() == [0, 1, 2, 3]
    with pytest.raises(TypeError, match="Use save"):
        pickle.dumps(memory)


def test_a_first_list_of_items_is_not_read_as_one_item():
    with pytest.raises(TypeError, match=r"got a list.*np\.stack"):
        jreplay.Memory(8).extend([np.zeros(4)] * 3)


@pytest.mark.parametrize("made_from", ["options", "example", "buffer"])
def test_the_settings_can_be_read_and_outlive_later_writes(made_from):
    # They come back as float32, which holds these values exactly.
    settings = jreplay.Transitions(n=2, gamma=0.5), EXACT.replace(beta=0.25)
    options = {"streams": 3, "view": settings[0], "sampler": settings[1]}
    if made_from == "buffer":
        memory = Memory.from_buffer(jreplay.init(step(0), 10, **options))
    else:
        memory = Memory(10, example=step(0) if made_from == "example" else None, **options)
    view, sampler = memory.view, memory.sampler
    assert (memory.capacity, memory.streams) == (12, (3,))

    memory.add(jax.tree.map(lambda x: np.full(3, x), step(0)))
    memory.set_sampler(jreplay.Uniform())
    memory.resize(None)
    assert (view, sampler) == settings
    assert (memory.capacity, memory.sampler) == (None, jreplay.Uniform())


def test_a_vector_environment_of_one_is_told_to_pass_streams():
    memory = Memory(10, view=jreplay.Transitions())
    with pytest.raises(ValueError, match="even of one, pass streams=N"):
        memory.add(jax.tree.map(lambda x: np.full(1, x), step(0)))
