"""`learn` does what `sample`, the step and `update` do, whether or not they share a program."""

import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jreplay
from jreplay import Memory, dqn
from jreplay._memory import program, staging
from tests.helpers.devices import cpus, over
from tests.helpers.networks import nnx
from tests.helpers.pytrees import assert_same
from tests.helpers.setups import SAMPLERS, VIEWS, constant_steps
from tests.helpers.threads import apart

EXACT = jreplay.Prioritized(alpha=1.0, eps=0.0)


@pytest.fixture(autouse=True)
def _shares_soon(monkeypatch):
    monkeypatch.setattr(staging, "_STEP_REPEATS", 1)


@pytest.fixture
def runs(monkeypatch):
    seen, call = [], program.Program.__call__
    monkeypatch.setattr(program.Program, "__call__", lambda *args: seen.append(1) or call(*args))
    return seen


def count_and_report(count, batch, key):
    return count + 1, (batch.id[..., 1] % 5 + count).astype(jnp.float32), batch


def filled(sampler=EXACT, **options):
    memory = Memory(8, sampler=sampler, seed=0, **options)
    memory.extend(np.arange(1, 5), priority=np.arange(1, 5))
    return memory


def check_against_separate_calls(make, item_at, batch_size=4, **options):
    memory, twin, count = make(), make(), jnp.int32(0)
    for t in range(14):
        for each in (memory, twin):
            each.add(item_at(t))
        if len(twin):
            batch = twin.sample(batch_size, **options)
            twin.update(batch.id, count_and_report(count, batch, None)[1])
            count, seen = memory.learn(count_and_report, count, batch_size, **options)
            assert_same(seen.replace(weight=None), batch.replace(weight=None))
            np.testing.assert_allclose(seen.weight, batch.weight, rtol=1e-6)
    assert count > 5
    assert_same(memory.entries(), twin.entries())


@pytest.mark.parametrize(
    ("view", "sampler"),
    [
        *((view, "prioritized") for view in VIEWS),
        *(
            pytest.param("items", sampler, marks=pytest.mark.long)
            for sampler in SAMPLERS
            if sampler != "prioritized"
        ),
    ],
)
def test_it_equals_the_separate_calls(view, sampler):
    def step_at(t):
        return constant_steps(np.float32(1)).replace(reward=np.float32(t))

    check_against_separate_calls(
        lambda: Memory(32, view=VIEWS[view], sampler=SAMPLERS[sampler], seed=0), step_at, beta=0.7
    )


def test_it_works_outside_the_device(storage):
    check_against_separate_calls(
        lambda: Memory(8, sampler=EXACT, seed=0, **storage()), lambda t: np.full(600, t, np.uint8)
    )


@pytest.mark.parametrize("where", ["another device", "sharded", "in several batches"])
def test_it_works(where):
    options = {"another device": {"device": cpus()[1]}, "sharded": {"sharding": over(2)}}
    check_against_separate_calls(
        lambda: Memory(8, streams=2, sampler=EXACT, seed=0, **options.get(where, {})),
        lambda t: np.array([t, -t]),
        (3, 4) if where == "in several batches" else 4,
    )


def test_a_loop_becomes_one_call_and_keeps_its_state(runs):
    memory, counts = filled(), [jnp.int32(0)]
    for _ in range(6):
        runs.clear()
        memory.add(np.int32(5))
        counts.append(memory.learn(count_and_report, counts[-1], 4)[0])
    assert len(runs) == 1 and counts == list(range(7))


def test_each_step_gets_a_new_key_that_the_seed_decides():
    def step(state, batch, key):
        return state, None, jax.random.bits(key)

    words = [[int(x.learn(step, None, 2)[1]) for _ in range(5)] for x in (filled(), filled())]
    assert words[0] == words[1] and len(set(words[0])) == 5


def test_without_errors_no_priority_changes():
    def step(state, batch, key):
        return state, None, None

    memory = filled()
    for _ in range(3):
        memory.learn(step, (), 8)
    assert memory.entries().priority[:4].tolist() == [1, 2, 3, 4]


def test_it_trains_the_learner_as_the_separate_calls_do():
    first = dqn.init(nnx.Linear(1, 2, rngs=nnx.Rngs(0)), optax.sgd(0.1))
    memories = [Memory(8, view=jreplay.Transitions(), sampler=EXACT, seed=0) for _ in range(2)]
    ours, theirs = first, first
    for t in range(4):
        step = constant_steps(np.float32(1)).replace(obs=np.ones(1), next_obs=np.ones(1), action=1)
        for memory in memories:
            memory.add(step.replace(reward=t))
        ours, metrics = memories[0].learn(dqn.learn, ours, 4)
        batch = memories[1].sample(4)
        theirs, errors, _ = dqn.learn(theirs, batch, jax.random.key(0))
        memories[1].update(batch.id, errors)
    assert metrics.learned and ours.updates == 4
    np.testing.assert_allclose(ours.params["kernel"], theirs.params["kernel"], rtol=1e-5)


def fails_at_four(count):
    if count == 4:
        raise ZeroDivisionError
    return count


def fails_when_traced(count, batch, key):
    return count + 1, 9.0 * jnp.ones(1 // (count.dtype == jnp.int32) * 4), None


def fails_when_run(count, batch, key):
    return jax.pure_callback(fails_at_four, count, count) + 1, jnp.ones(4), None


def gives_nan(count, batch, key):
    return count + 1, jnp.ones(4), 0.0 / (4 - count)


@pytest.mark.parametrize("step", [fails_when_traced, fails_when_run, gives_nan])
def test_a_step_that_fails_leaves_the_memory_whole(step):
    memory, count = filled(), jnp.int32(0)
    for _ in range(4):
        count, _ = memory.learn(step, count, 4)
    memory.add(5)
    count = count.astype(float) if step is fails_when_traced else count

    def learn():
        with jax.debug_nans(step is gives_nan):
            return memory.learn(step, count, 4)

    with pytest.raises(Exception, match=r"ZeroDiv|by zero|nan"):
        apart(learn)
    memory.add(6)
    assert memory.contents().tolist() == [1, 2, 3, 4, 5, 6] and memory.sample(4).valid.all()


def test_ctrl_c_stops_a_step_that_is_being_traced():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("Only the main thread gets signals.")
    memory, reached = filled(), []

    def step(state, batch, key):
        signal.raise_signal(signal.SIGINT)
        reached.append(True)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            memory.learn(step, None, 4)
    finally:
        signal.signal(signal.SIGINT, before)
    assert not reached and memory.entries().priority[:4].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda state, batch, key: (state, batch.weight), r"\(state, errors, aux\), got 2 values"),
        (lambda state, batch, key: (state, batch.weight.mean(), None), r"must have shape \(4,\)"),
        (0.5, "step must be a function"),
    ],
)
def test_a_wrong_step_is_refused(step, message):
    with pytest.raises((TypeError, ValueError), match=message):
        filled().learn(step, 0.0, 4)


def test_a_state_on_another_device_does_not_move_the_buffer():
    memory, count = filled(), jnp.int32(0)
    for turn in range(6):
        count = jax.device_put(count, cpus()[2]) if turn == 3 else count
        count, _ = memory.learn(count_and_report, count, 4)
    assert count == 6 and memory._state.stage.devices == {jax.devices()[0]}


def test_it_waits_for_the_rate_limit_and_counts_toward_it():
    memory = Memory(8, samples_per_insert=jreplay.RateLimit(4, min_size=1, tolerance=0))
    memory.add(0)
    count, _ = memory.learn(count_and_report, jnp.int32(0), 4)
    for n in range(4):
        with pytest.raises(TimeoutError):
            memory.learn(count_and_report, count, 4, timeout=0)
        memory.add(n, timeout=0)
        count, _ = memory.learn(count_and_report, count, 4, timeout=0)
    assert count == 5


def test_a_step_that_gains_a_failing_callback_later_leaves_the_memory_whole():
    def step(count, batch, key):
        is_checked = count.dtype == jnp.int32
        return jax.pure_callback(fails_at_four, count, count) if is_checked else count, None, None

    memory = filled()
    for _ in range(4):
        memory.learn(step, jnp.float32(4), 4)
    with pytest.raises(Exception, match="ZeroDiv"):
        apart(lambda: memory.learn(step, jnp.int32(4), 4))
    assert memory.contents().tolist() == [1, 2, 3, 4]


def test_one_leaf_on_another_device_does_not_move_the_buffer():
    memory, weights = filled(), jax.device_put(1.0, cpus()[1])
    for _ in range(4):
        memory.learn(with_two_leaves, (jnp.zeros(()), weights), 4)
    assert memory._state.stage.devices == {jax.devices()[0]}


def with_two_leaves(state, batch, key):
    return state, state[0] + state[1] * batch.weight, None


def test_without_jit_the_step_always_sees_values():
    memory, seen = filled(jreplay.Uniform()), []

    def step(state, batch, key):
        seen.append(int(batch.data[0]))
        return state, None, None

    with jax.disable_jit():
        for _ in range(4):
            memory.learn(step, None, 1)
    assert len(seen) == 4 and set(seen) <= {1, 2, 3, 4}


def test_a_numpy_state_may_be_overwritten_after_the_call():
    def step(state, batch, key):
        slow = jnp.linalg.matrix_power(jnp.eye(300) * batch.valid[0], 64)
        return state * slow[0, 0], None, None

    block = np.zeros(2**13 + 16, np.float32)
    memory, state = filled(), block[-block.ctypes.data % 64 // 4 :][: 2**13]  # JAX would not copy.
    for turn in range(4):
        state[:] = turn
        result, _ = memory.learn(step, state, 4)
        state[:] = -1
        assert (np.asarray(result) == turn).all()


def failing(like):
    """Returns an array whose computation fails, after the call that began it has returned."""
    slowly = jax.jit(lambda x: jnp.linalg.matrix_power(x, 64))
    matrix = jnp.eye(1000)
    fail = jax.jit(lambda x: jax.pure_callback(lambda _: 1 // 0, like, x)).lower(matrix).compile()
    return fail(slowly(matrix))


def test_errors_whose_computation_fails_leave_the_memory_whole(layout):
    memory = filled()
    batch = memory.sample(4)

    def update():
        memory.update(batch.id, failing(batch.weight))
        memory.add(5)
        memory.sample(4)

    with pytest.raises(Exception, match="ZeroDiv"):
        apart(update)
    assert memory.entries().priority[:4].tolist() == [1, 2, 3, 4] and memory.sample(4).valid.all()


def test_a_state_whose_computation_fails_leaves_the_memory_whole(layout):
    memory, count = filled(), jnp.int32(0)
    for _ in range(4):
        count, _ = memory.learn(count_and_report, count, 4)
    with pytest.raises(Exception, match="ZeroDiv"):
        apart(lambda: memory.learn(count_and_report, failing(count), 4))
    assert memory.contents().tolist() == [1, 2, 3, 4]
