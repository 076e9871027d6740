"""Plain lists of what an agent saw, and their comparison with all that a memory can draw."""

import copy
import functools

import gymnasium as gym
import jax
import numpy as np

import jreplay

MODES = "NextStep", "SameStep", "Disabled"


def two_steps(**options):
    """A view whose rows show where each episode ends."""
    return jreplay.Transitions(n=2, gamma=0.5, **options)


def cartpole():
    """Random play ends about as many episodes by a fall as by the limit."""
    return gym.make("CartPole-v1", max_episode_steps=14)


def stacked(padding="reset", size=3):
    return gym.wrappers.FrameStackObservation(cartpole(), size, padding_type=padding)


def example(obs=np.zeros(4, np.float32), **changes):
    flags = {"terminated": False, "truncated": False}
    return jreplay.Step(obs=obs, action=0, reward=0.0, next_obs=obs, **flags).replace(**changes)


class Witness(gym.Wrapper):
    """Lists the episodes of one environment, as `(obs, action, reward, next_obs, terminated)`."""

    def __init__(self, env):
        super().__init__(env)
        self.episodes = []

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        self.obs = copy.deepcopy(obs)
        self.episodes.append([])
        return obs, info

    def step(self, action):
        taken = copy.deepcopy(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        before, self.obs = self.obs, copy.deepcopy(obs)
        self.episodes[-1].append((before, taken, reward, self.obs, terminated))
        return obs, reward, terminated, truncated, info


def witnessed(make, mode, **options):
    """Returns a vector of three, and the episodes of each."""
    makers = [lambda: Witness(make())] * 3
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=mode, **options)
    return envs, [env.episodes for env in envs.envs]


def play(env, steps=60, seed=0):
    """Random play of a single environment, with a reset in mid-episode now and then."""
    env.action_space.seed(seed)
    env.reset(seed=seed)
    for turn in range(steps):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated or turn % 25 == 24:
            env.reset()


def play_vector(envs, mode, steps=90):
    """Likewise, with whole and partial resets, both in mid-episode and just after an end."""
    envs.action_space.seed(0)
    envs.reset(seed=0)
    ends = 0
    for turn in range(steps):
        _, _, terminated, truncated, _ = envs.step(envs.action_space.sample())
        ended = terminated | truncated
        ends += ended.any()
        if turn == 40:
            envs.reset()
        elif ended.any() and (mode == "Disabled" or ends % 3 == 0):
            envs.reset(options={"reset_mask": ended})
        elif ended.any() and ends % 3 == 1 and not ended.all():
            envs.reset(options={"reset_mask": np.arange(3) == np.argmin(ended)})


def drawable(memory):
    """Returns all that can be drawn, stream by stream and oldest first."""
    entries = jax.device_get(memory.entries())
    order = np.lexsort((-entries.age, entries.stream))
    data = jax.device_get(memory.read(entries.id).data)
    return jax.tree.map(lambda leaf: leaf[order[entries.valid[order]]], data)


def assert_same(got, rows):
    """Compares columns with a list of rows, exactly but for the stored dtypes."""
    assert rows
    wanted = jax.tree.map(lambda *values: np.array(values), *rows)
    compare = functools.partial(np.testing.assert_array_equal, strict=True)
    jax.tree.map(lambda x, y: compare(x, y.astype(x.dtype)), got, wanted)


def assert_holds(memory, *streams):
    """Checks a memory of `two_steps`, in which no episode is open, against lists of episodes."""
    rows = []
    for episode in (episode for episodes in streams for episode in episodes):
        for time, (obs, action, *_) in enumerate(episode):
            window = episode[time : time + 2]
            reward = sum(0.5**k * step[2] for k, step in enumerate(window))
            *_, next_obs, terminated = window[-1]
            rows.append((obs, action, reward, 0.5 ** len(window) * (not terminated), next_obs))
    data = drawable(memory)
    assert_same((data.obs, data.action, data.reward, data.discount, data.next_obs), rows)
    assert len(memory) == len(rows) and memory.stats().misfits == 0
