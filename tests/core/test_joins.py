"""Steps that do not join their episode, and values that do not fit their field."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from jreplay import Hindsight, Items, Memory, Prioritized, Sequences, Transitions, Windows
from tests.helpers.scenario import Scenario, add_to, as_item, check, check_contents
from tests.helpers.setups import KEY


def steps(obs, next_obs, reward=0.0):
    zeros = np.zeros(len(obs), np.float32)
    return jreplay.Step(
        obs=obs,
        action=zeros,
        reward=zeros + np.float32(reward),
        next_obs=next_obs,
        terminated=zeros > 0,
        truncated=zeros > 0,
    )


def one(steps, t):
    return jax.tree.map(lambda x: x[t], steps)


RESET = steps(np.float32([0, 1, 100]), np.float32([1, 2, 101]), reward=[1, 1, 50])
RETURNS = Transitions(n=3, gamma=1)


def by_add(view, items, add=jreplay.add):
    buffer = jreplay.init(one(items, 0), 16, view=view)
    for t in range(len(items.reward)):
        buffer = add(buffer, one(items, t))
    return buffer


def by_extend(view, items):
    return jreplay.extend(jreplay.init(one(items, 0), 16, view=view), items)


def by_memory(view, items):
    memory = Memory(16, view=view)
    for t in range(len(items.reward)):
        memory.add(one(items, t))
    assert len(memory) == jreplay.size(memory.to_buffer())
    assert memory.space() == 16 - memory._state.stage.tally.used()
    return memory.to_buffer()


def rows(buffer):
    entries = jreplay.entries(buffer)
    return jreplay.read(buffer, entries.id[entries.valid]).data


@pytest.mark.parametrize("write", [by_add, by_extend, by_memory])
def test_a_reset_by_hand_ends_the_episode(write):
    buffer = write(RETURNS, RESET)
    data = rows(buffer)
    assert data.reward.tolist() == [2, 1] and data.next_obs.tolist() == [2, 2]
    assert data.discount.tolist() == [1, 1]
    assert jreplay.stats(buffer).misfits == 1 and "misfits=1" in repr(buffer)


def test_a_load_does_not_join_the_next_run_to_the_last(tmp_path):
    jreplay.save(tmp_path, by_extend(RETURNS, one(RESET, slice(2))))
    assert "misfits" not in repr(buffer := jreplay.load(tmp_path))
    assert rows(jreplay.add(buffer, one(RESET, 2))).reward.tolist() == [2, 1]


def test_without_the_check_the_next_obs_is_replaced(tmp_path):
    jreplay.save(tmp_path, by_extend(RETURNS.replace(check_joins=False), one(RESET, slice(2))))
    buffer = jreplay.add(jreplay.load(tmp_path), one(RESET, 2))
    assert rows(buffer).reward.tolist() == [52] and jreplay.stats(buffer).misfits == 0
    assert jreplay.contents(buffer).next_obs.tolist() == [1, 100, 101]


def test_like_turns_the_check_off_for_a_saved_buffer(tmp_path):
    jreplay.save(tmp_path, by_extend(RETURNS, one(RESET, slice(2))))
    like = jreplay.init(one(RESET, 0), 16, view=RETURNS.replace(check_joins=False))
    buffer = jreplay.add(jreplay.load(tmp_path, like=like), one(RESET, 2))
    assert rows(buffer).reward.tolist() == [52]


def test_a_return_may_exceed_the_range_of_its_rewards():
    obs = np.float32([0, 1, 2])
    items = steps(obs, obs + 1).replace(reward=np.full(3, 30_000, np.float16))
    assert rows(by_extend(RETURNS, items)).reward.tolist() == [90_000]


def test_shuffled_steps_keep_their_own_next_obs():
    obs = np.float32([3, 0, 5, 1, 2, 4])
    data = rows(by_extend(Transitions(), steps(obs, obs + 1)))
    assert data.obs.tolist() == obs.tolist() and data.next_obs.tolist() == (obs + 1).tolist()


@pytest.mark.parametrize("write", [by_extend, by_memory])
@pytest.mark.parametrize(
    ("dtype", "before", "same", "other"),
    [
        ("float32", [1e6, 1e-3, np.nan], [1e6 + 1, 1e-3 + 1e-9, -np.nan], [1e6, 1.1e-3, np.nan]),
        ("float32", [np.inf, 0.0, 1], [np.inf, -1e-40, 1], [3e38, 0.0, 1]),
        ("bfloat16", [1, 256, np.nan], [1, 258, np.nan], [1, 256, 0]),
        ("complex64", [1j, 1, 1], [1j + 1e-9, 1, 1], [1.01j, 1, 1]),
        ("int32", [2**30, 0, 0], [2**30, 0, 0], [2**30 + 1, 0, 0]),
        ("int4", [1, 2, 3], [1, 2, 3], [1, 2, 4]),
    ],
)
def test_only_rounding_is_forgiven(write, dtype, before, same, other):
    obs, next_obs = np.array([[other, same, other], [before] * 3]).astype(getattr(jnp, dtype))
    stored = jreplay.contents(write(Transitions(), steps(obs, next_obs)))
    assert stored.truncated.tolist() == [False, True, True]


@pytest.mark.parametrize("write", [by_extend, by_memory])
def test_every_leaf_is_compared(write):
    def observed(numbers, seeds):
        keys = jax.vmap(jax.random.key)(np.array(seeds))
        return {"x": np.float32(numbers), "key": keys, "nothing": np.zeros((4, 0))}

    obs, next_obs = observed([0, 1, 1, 9], [0, 1, 9, 1]), observed([1] * 4, [1] * 4)
    items = steps(np.zeros(4), None).replace(obs=obs, next_obs=next_obs)
    assert jreplay.contents(write(Transitions(), items)).truncated.tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize(
    "view",
    [Items(), Sequences(3, burn_in=1, stride=2), Transitions(n=3, stack=2, check_joins=False)],
    ids=lambda view: type(view).__name__,
)
def test_a_traced_value_that_does_not_fit_is_left_out_and_cuts_its_episode(rng, view):
    scenario = Scenario(rng, view, Prioritized(), 30, (2,))
    example = one(scenario.steps(), 0) | {"extras": np.int16(0)}
    buffer = jreplay.init(as_item(example, view), 30, streams=2, view=view, sampler=Prioritized())
    reference, extend, look = scenario.reference(), jax.jit(jreplay.extend), jax.jit(scenario.look)
    for turn in range(30):
        length = (1, 6)[turn % 2]
        mask = scenario.mask(length, rates=(0.5, 1.0))
        columns, lost = scenario.steps(length, mask=mask), rng.random((length, 2)) < 0.2
        columns["extras"] = np.where(lost, 40_000, columns["extras"]).astype(np.int32)
        buffer = extend(buffer, as_item(columns, view), mask=mask)
        for t in range(length):
            reference.truncate(mask[t] & lost[t])
            add_to(reference, one(columns, t), mask[t] & ~lost[t])
        reference.misfits += np.sum(mask & lost)
        check(reference, look(buffer, turn))
    check_contents(reference, buffer)


@pytest.mark.parametrize(("dtype", "values"), [("uint8", [300, 7]), ("float16", [1e5, 7])])
def test_a_traced_value_that_does_not_fit_is_never_stored(dtype, values):
    buffer = jreplay.init({"x": np.zeros(2, dtype), "y": 0}, 4)
    items = {"x": jnp.array([values[:1] * 2, values[1:] * 2]), "y": jnp.array([1, 2])}
    buffer = jax.jit(jreplay.extend)(buffer, items)
    assert jreplay.contents(buffer)["y"].tolist() == [2] and jreplay.stats(buffer).misfits == 1
    id = jreplay.sample(buffer, KEY, 2).id
    buffer = jax.jit(jreplay.rewrite)(buffer, id, one(items | {"y": items["y"] + 4}, np.s_[::-1]))
    stored = jreplay.contents(buffer)
    assert (stored["x"].tolist(), stored["y"].tolist()) == ([[7, 7]], [6])
    assert jreplay.stats(buffer).misfits == 2


def test_windows_refuse_what_they_might_have_to_leave_out():
    buffer, values = jreplay.init({"x": np.uint8(0)}, 8, view=Windows(2)), {"x": jnp.arange(3)}
    assert jreplay.size(jreplay.extend(buffer, values)) == 2
    with pytest.raises(TypeError, match=r"\['x'\] is stored as uint8, got traced int32.*cast it"):
        jax.jit(jreplay.extend)(buffer, values)


def test_a_traced_n_beyond_the_views_gives_no_valid_row():
    obs = np.arange(8, dtype=np.float32)
    buffer = by_extend(RETURNS, steps(obs, obs + 1, reward=1))
    batch = jax.vmap(lambda n: jreplay.sample(buffer, KEY, 4, n=n))(jnp.array([0, 1, 3, 5]))
    assert batch.data.reward.tolist() == [[x] * 4 for x in (0, 1, 3, 0)]
    for leaf in (batch.valid, batch.weight, batch.probability, batch.id[..., 0], batch.data.steps):
        assert (leaf != 0).tolist() == [[x] * 4 for x in (False, True, True, False)]
    with pytest.raises(TypeError, match=r"To sweep n.*sample\(\.\.\., n=n\)"):
        jax.vmap(lambda n: jreplay.init(one(RESET, 0), 9, view=Transitions(n=n)))(jnp.arange(1, 3))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn])
def test_a_gradient_through_a_narrow_float_is_refused(dtype):
    empty = jreplay.init({"narrow": jnp.zeros((), dtype), "wide": 0.0}, 4)

    def loss(x, through=lambda x: x, rewrites=False):
        buffer = jreplay.add(empty, {"narrow": 1.0 if rewrites else through(x), "wide": x})
        if rewrites:
            buffer = jreplay.rewrite(buffer, jreplay.entries(buffer).id[0], {"narrow": x})
        data = jreplay.sample(buffer, KEY, 1).data
        return (data["narrow"].astype(float) * data["wide"]).sum()

    assert jax.grad(loss)(2.0, jax.lax.stop_gradient) == 2
    for rewrites in (False, True):
        with pytest.raises(TypeError, match=r"\['narrow'\] is stored as .*stop_gradient"):
            jax.grad(loss)(2.0, rewrites=rewrites)


def test_contents_ends_each_streams_open_episode():
    items = jax.tree.map(lambda x: np.stack([x, x], 1), one(RESET, slice(2)))
    buffer = jreplay.init(one(RESET, 0), 16, streams=2, view=Hindsight(2))
    buffer = jreplay.extend(buffer, items)
    assert jreplay.contents(buffer).truncated.tolist() == [False, True] * 2


@pytest.mark.parametrize("view", [Items(), Windows(2), Windows(2, stride=3)], ids=repr)
def test_entries_line_up_with_contents_after_a_wrap(view):
    values = np.arange(1, 19, dtype=np.float32).reshape(9, 2)
    buffer = jreplay.init(0.0, 14, streams=2, view=view, sampler=Prioritized())
    buffer = jreplay.extend(buffer, values, priority=values)
    entries, stored = jreplay.entries(buffer), jreplay.contents(buffer)
    assert entries.valid.sum() == jreplay.size(buffer) > 0
    assert entries.priority[entries.valid].tolist() == stored[np.array(entries.valid)].tolist()
