"""The Gymnasium recipe of docs/environments.md, against single environments."""

import numpy as np
import pytest

from tests.helpers.recipes import recipe_with, run

gym = pytest.importorskip("gymnasium")


def played_alone(seed):
    env = gym.make("CartPole-v1", max_episode_steps=9)
    obs, _ = env.reset(seed=seed)
    while True:
        next_obs, _, terminated, truncated, _ = env.step(1)
        yield obs, next_obs, terminated, truncated
        obs = env.reset()[0] if terminated or truncated else next_obs


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_one_loop_stores_what_happened_in_either_mode(mode):
    options = f'"sync", max_episode_steps=9, vector_kwargs={{"autoreset_mode": "{mode}"}}'
    stored = run(recipe_with("gym.make_vec").replace('"sync"', options))["stored"]
    expected = []
    for seed in range(4):
        calls, steps = 0, played_alone(seed)
        while calls < 30:
            expected.append(next(steps))
            calls += 1 + (mode == "NextStep" and any(expected[-1][2:]))
        expected[-1] = (*expected[-1][:3], True)  # `contents` ends an episode that is open.
    obs, next_obs, terminated, truncated = map(np.array, zip(*expected, strict=True))
    assert terminated.any() and (truncated & ~terminated).any()
    np.testing.assert_array_equal(stored.obs, obs)
    np.testing.assert_array_equal(stored.next_obs, next_obs)
    np.testing.assert_array_equal(stored.terminated, terminated)
    np.testing.assert_array_equal(stored.truncated & ~terminated, truncated & ~terminated)
