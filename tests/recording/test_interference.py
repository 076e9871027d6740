"""What happens around a recorder: wrappers below it, a reset's info, and cuts by the memory."""

import numpy as np
import pytest

import jreplay

gym = pytest.importorskip("gymnasium")

from gymnasium.vector import AutoresetMode  # noqa: E402


class Counter(gym.Env):
    """Observes its time, and reports it as a cost, which is 0 at a reset."""

    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(1)

    def __init__(self, length):
        self.length = length

    def reset(self, **options):
        self.time = 0
        return np.float32([0]), {"cost": 0, "more": {"twice": np.zeros(2)}}

    def step(self, action):
        self.time += 1
        info = {"cost": self.time, "more": {"twice": np.full(2, 2.0 * self.time)}}
        return np.float32([self.time]), 0.0, self.time == self.length, False, info


def counters(mode):
    return gym.vector.SyncVectorEnv([lambda: Counter(2), lambda: Counter(3)], autoreset_mode=mode)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_extras_get_the_info_of_the_step_and_not_of_the_reset(mode):
    memory = jreplay.Memory(64)
    envs = memory.record(counters(mode), extras=lambda x: (x["cost"], x["more"]["twice"][:, 1]))
    envs.reset()
    for _ in range(7):
        envs.step(np.zeros(2, int))
    steps = memory.contents()
    assert steps.terminated.sum() >= 3
    np.testing.assert_array_equal(steps.extras, [steps.next_obs[:, 0], 2 * steps.next_obs[:, 0]])


def test_an_unknown_vector_wrapper_is_refused_under_same_step_reset():
    class Halved(gym.vector.VectorWrapper):
        def step(self, actions):
            obs, *rest = self.env.step(actions)
            return obs / 2, *rest

    with pytest.raises(ValueError, match="put it around the recorder"):
        jreplay.Memory(64).record(Halved(counters(AutoresetMode.SAME_STEP)))


@pytest.mark.parametrize("cut", ["clear", "truncate"])
def test_a_cut_in_mid_episode_needs_a_reset_under_stacks(cut):
    memory = jreplay.Memory(64, view=jreplay.Transitions(stack=3))
    env = memory.record(gym.wrappers.FrameStackObservation(Counter(9), 3))
    env.reset(), env.step(0), env.step(0)
    getattr(memory, cut)()
    with pytest.raises(gym.error.ResetNeeded, match="has ended this episode"):
        env.step(0)
    env.reset(), env.step(0), env.step(0), env.reset(), env.step(0), env.step(0)
    stacks = np.asarray(memory.sample(64).data.next_obs)[..., 0]
    assert set(map(tuple, stacks.tolist())) == {(0, 0, 1), (0, 1, 2)}


def test_without_stacks_the_episode_goes_on_after_a_clear():
    memory = jreplay.Memory(64)
    env = memory.record(Counter(9))
    env.reset(), env.step(0), memory.clear(), env.step(0)
    assert memory.contents().obs.tolist() == [[1]]
