import json

import numpy as np
import pytest

from tests.helpers.networks import needs_recent_nnx

gym = pytest.importorskip("gymnasium")
pytest.importorskip("flax.nnx", exc_type=ImportError)
pytest.importorskip("matplotlib")
pytest.importorskip("tqdm")

from examples import gymnasium_dqn  # noqa: E402

FIELDS = "obs", "action", "reward", "next_obs", "terminated", "truncated"


class Recorder(gym.Wrapper):
    """Notes what one environment really did, below the vector environment and its resets."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=18))
        self.rows = []

    def reset(self, **options):
        self.obs, info = self.env.reset(**options)
        return self.obs, info

    def step(self, action):
        next_obs, reward, terminated, truncated, info = self.env.step(action)
        self.rows.append((self.obs, action, reward, next_obs, terminated, truncated))
        self.obs = next_obs
        return next_obs, reward, terminated, truncated, info


def recorded_envs(mode):
    return gym.vector.SyncVectorEnv([Recorder] * gymnasium_dqn.ENVS, autoreset_mode=mode)


@pytest.mark.parametrize("mode", gymnasium_dqn.MODES.values())
@needs_recent_nnx
def test_the_memory_holds_exactly_what_the_environments_did(mode):
    envs = recorded_envs(mode)
    _, memory, episodes = gymnasium_dqn.train(envs, turns=60, seed=0)
    still_open = [env.rows for env in envs.envs if not any(env.rows[-1][-2:])]
    for rows in still_open:
        rows[-1] = (*rows[-1][:-1], True)
    rows = [row for env in envs.envs for row in env.rows]
    stored = memory.contents()
    for name, column in zip(FIELDS, zip(*rows, strict=True), strict=True):
        np.testing.assert_array_equal(getattr(stored, name), column, err_msg=name)
    assert (stored.terminated & ~stored.truncated).any()
    assert (stored.truncated & ~stored.terminated).any()
    assert len(episodes) + len(still_open) == np.sum(stored.terminated | stored.truncated)


@pytest.mark.parametrize("mode", gymnasium_dqn.MODES.values())
def test_evaluation_counts_one_whole_episode_of_each_environment(mode):
    envs, rng = recorded_envs(mode), np.random.default_rng(0)
    score = gymnasium_dqn.evaluate(envs, lambda obs: rng.integers(2, size=len(obs)), seed=0)
    lengths = [1 + [any(row[-2:]) for row in env.rows].index(True) for env in envs.envs]
    assert len(set(lengths)) > 1
    assert score == pytest.approx(np.mean(lengths))


@pytest.mark.parametrize("autoreset", gymnasium_dqn.MODES)
@pytest.mark.long
@needs_recent_nnx
def test_a_short_run_learns(autoreset, tmp_path, monkeypatch):
    flags = "--autoreset", autoreset, "--steps", "8000", "--out", str(tmp_path)
    monkeypatch.setattr("sys.argv", ["gymnasium_dqn.py", *flags])
    gymnasium_dqn.main()
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["greedy_return"] > 60  # A random policy scores about 22.
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
