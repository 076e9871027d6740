"""A memory counts the steps that do not join their episode as its buffer does."""

import jax
import numpy as np
import pytest

import jreplay
from jreplay import Memory
from jreplay._memory import state


def steps(obs, next_obs, ends=False):
    """Takes `[2]` or `[T, 2]` numbers. Every observation also has a NaN."""

    def observed(x):
        return {"x": np.float32(x), "nan": np.full((*np.shape(x), 3), np.nan, np.float16)}

    zeros = np.zeros(np.shape(obs), np.float32)
    return jreplay.Step(
        obs=observed(obs),
        action=zeros,
        reward=zeros,
        next_obs=observed(next_obs),
        terminated=zeros > 0,
        truncated=(zeros + ends) > 0,
    )


@pytest.fixture
def memory():
    memory = Memory(16, streams=2, view=jreplay.Transitions(n=2))
    memory.add(steps([0, 0], [1, 1]))
    return memory


def counts(memory):
    stats = memory.stats()
    assert len(memory) == stats.size
    return stats.size, stats.misfits


def test_it_says_once_that_most_steps_break_and_points_at_the_call(memory):
    with pytest.warns(UserWarning, match=r"In 6 of 8 steps.*check_joins=False") as caught:
        for _ in range(40):
            memory.add(steps([5, 5], [6, 6]))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("on_device", [False, True])
def test_after_a_load_an_episode_goes_on_only_if_it_joins(memory, on_device, tmp_path, monkeypatch):
    monkeypatch.setattr(state, "_LARGE_LEAF", 1)
    put = jax.device_put if on_device else lambda step: step
    memory.save(tmp_path)
    resumed = Memory.load(tmp_path)
    resumed.add(put(steps([1, 0], [2, 1])))
    assert counts(resumed) == (2, 1) and resumed.space().tolist() == [5, 4]
    assert resumed.contents().truncated.tolist() == [False, True, True, True]


def test_writes_from_the_host_and_from_the_device_follow_each_other(memory, monkeypatch):
    monkeypatch.setattr(state, "_LARGE_LEAF", 1)
    memory.add(jax.device_put(steps([1, 7], [2, 8])))
    memory.add(steps([0, 8], [1, 9]))
    memory.extend(jax.device_put(steps([[1, 9], [2, 0]], [[2, 10], [3, 1]])))
    assert counts(memory) == (8, 3)
    assert memory._state.stage.tally.used().tolist() == [7, 8]


def test_rounding_joins_in_a_leaf_that_is_on_disk(tmp_path):
    obs = np.float32([0, 1 + 1e-6, 5]).repeat(16).reshape(3, 16)
    items = steps([0, 1, 2], [1, 2, 3]).replace(obs=obs, next_obs=obs.round() + 1)
    with Memory(16, view=jreplay.Transitions(n=2), directory=tmp_path) as memory:
        memory.extend(items)
        assert counts(memory) == (2, 1)
        memory.truncate()
        memory.add(steps(3, 4).replace(obs=obs[2] + 1.00001, next_obs=obs[0]))
        assert memory.contents().obs[-1, 0] == obs[2, 0] + np.float32(1.00001) != 6


def test_ends_masks_and_clear_are_no_jumps(memory):
    memory.add(steps([1, 1], [2, 2], ends=[False, True]))
    memory.add(steps([9, 0], [9, 1]), mask=[False, True])
    obs, next_obs = [[2, 9], [3, 1], [0, 2]], [[3, 9], [4, 2], [1, 3]]
    ends, mask = [[0, 1], [1, 0], [0, 0]], [[1, 0], [1, 1], [1, 1]]
    memory.extend(steps(obs, next_obs, ends), mask=mask)
    memory.add(steps([1, 3], [2, 4]))
    memory.clear()
    memory.add(steps([7, 7], [8, 8]))
    assert counts(memory) == (0, 0)


def test_it_sees_a_jump_inside_an_extend_and_across_a_masked_step(memory):
    obs, next_obs = [[1, 1], [2, 2], [3, 3]], [[2, 2], [3, 3], [4, 4]]
    memory.extend(steps(obs, next_obs), mask=[[1, 1], [1, 0], [1, 1]])
    assert counts(memory) == (5, 1)
