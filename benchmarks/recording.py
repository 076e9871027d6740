"""Random play of CartPole, with and without `Memory.record`."""

import time

import numpy as np

import jreplay


def _single():
    import gymnasium as gym

    return gym.make("CartPole-v1")


def _stacked():
    import gymnasium as gym

    return gym.wrappers.FrameStackObservation(_single(), 4)


def _vector():
    import gymnasium as gym

    return gym.make_vec("CartPole-v1", 16)


CASES = {
    "one environment": (_single, jreplay.Transitions()),
    "one environment, stacks of 4": (_stacked, jreplay.Transitions(stack=4)),
    "a vector of 16": (_vector, jreplay.Transitions()),
}


class Played:
    """An environment, recorded if there is a memory. A call returns the seconds of one step."""

    def __init__(self, env, steps, memory=None):
        self.env, self.memory = env if memory is None else memory.record(env), memory
        self.is_single = not hasattr(env, "num_envs")
        actions = np.random.default_rng(0).integers(2, size=(steps, *env.action_space.shape))
        self.actions = list(actions)
        self.env.reset(seed=0)

    def __call__(self):
        start = time.perf_counter()
        for action in self.actions:
            _, _, terminated, truncated, _ = self.env.step(action)
            if self.is_single and (terminated or truncated):
                self.env.reset()
        if self.memory is not None:
            self.memory.space().block_until_ready()  # It waits for every write.
        return (time.perf_counter() - start) / len(self.actions)
