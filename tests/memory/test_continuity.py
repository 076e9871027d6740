"""The warning about a step that does not go on from the one before it."""

import jax
import numpy as np
import pytest

import jreplay
from jreplay import Memory
from jreplay._memory import state

JUMP = r"stream 1.*memory\.truncate\(\)"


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
    memory = Memory(16, streams=2, view=jreplay.Transitions())
    memory.add(steps([0, 0], [1, 1]))
    return memory


def test_it_warns_once_and_points_at_the_call(memory):
    with pytest.warns(UserWarning, match=JUMP) as caught:
        memory.add(steps([1, 7], [2, 8]))
        memory.add(steps([5, 5], [6, 6]))
    assert [warning.filename for warning in caught] == [__file__]
    assert len(memory) == 6


@pytest.mark.parametrize("on_device", [False, True])
def test_it_warns_after_a_load_unless_the_episodes_were_truncated(
    memory, on_device, tmp_path, monkeypatch
):
    monkeypatch.setattr(state, "_LARGE_LEAF", 1)
    put = jax.device_put if on_device else lambda step: step
    memory.save(tmp_path)
    Memory.load(tmp_path).add(put(steps([1, 1], [2, 2])))
    resumed = Memory.load(tmp_path)
    with pytest.raises(UserWarning, match=JUMP):  # These tests turn warnings into errors.
        resumed.add(put(steps([1, 0], [2, 1])))
    resumed.truncate(mask=[False, True])
    resumed.add(put(steps([1, 0], [2, 1])))
    assert resumed.contents().truncated.tolist() == [False, False, True, False]


def test_it_warns_of_large_arrays_that_stay_on_their_device(memory, monkeypatch):
    monkeypatch.setattr(state, "_LARGE_LEAF", 1)
    for time in range(1, 4):
        memory.add(jax.device_put(steps([time] * 2, [time + 1] * 2)))
    with pytest.warns(UserWarning, match=JUMP):
        memory.add(jax.device_put(steps([4, 0], [5, 1])))


def test_ends_masks_and_clear_are_no_jumps(memory):
    memory.add(steps([1, 1], [2, 2], ends=[False, True]))
    memory.add(steps([9, 0], [9, 1]), mask=[False, True])
    obs, next_obs = [[2, 9], [3, 1], [0, 2]], [[3, 9], [4, 2], [1, 3]]
    ends, mask = [[0, 1], [1, 0], [0, 0]], [[1, 0], [1, 1], [1, 1]]
    memory.extend(steps(obs, next_obs, ends), mask=mask)
    memory.add(steps([1, 3], [2, 4]))
    memory.clear()
    memory.add(steps([7, 7], [8, 8]))
    assert len(memory) == 2


def test_it_sees_a_jump_inside_an_extend_and_across_a_masked_step(memory):
    obs, next_obs = [[1, 1], [2, 2], [3, 3]], [[2, 2], [3, 3], [4, 4]]
    with pytest.warns(UserWarning, match=JUMP):
        memory.extend(steps(obs, next_obs), mask=[[1, 1], [1, 0], [1, 1]])
