"""`Memory.record` on ALE's environments."""

import gymnasium as gym
import numpy as np
import pytest

import jreplay
from tests.recording.witness import Witness, assert_holds, two_steps

ale_py = pytest.importorskip("ale_py")
FIRE = 1  # Serving and standing still loses a life of Breakout about every 25 steps.


def breakout(**options):
    return ale_py.AtariVectorEnv("breakout", 2, img_height=24, img_width=24, **options)


def watch(envs, mode, *, lives_end=False):
    """Plays for longer than a game lasts, and returns the episodes of each environment."""
    (obs, info), streams, waits = envs.reset(seed=0), [[[]], [[]]], np.zeros(2, bool)
    for turn in range(190):
        actions, lives = np.array([FIRE, turn % 4]), info["lives"]
        new_obs, reward, terminated, truncated, info = envs.step(actions)
        ended = terminated | truncated
        for i, episodes in enumerate(streams):
            is_lost = lives_end and info["lives"][i] < lives[i]
            next_obs = info["final_obs"][i] if ended[i] and mode == "SameStep" else new_obs[i]
            if is_lost and not ended[i]:  # The agent gets a new stack, and the last one is stored.
                assert not next_obs[:-1].any() and next_obs[-1].any()
                next_obs = np.concatenate([obs[i, 1:], next_obs[-1:]])
            if not waits[i]:
                episodes[-1].append(
                    (obs[i], actions[i], reward[i], next_obs, terminated[i] | is_lost)
                )
            if ended[i] or is_lost:
                episodes.append([])
        obs, waits = new_obs, ended & (mode == "NextStep")
        if turn == 10:
            obs, info = envs.reset(options={"reset_mask": np.array([False, True])})
            streams[1].append([])
    envs.close()
    return streams


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(
    "options", [{}, {"episodic_life": True}, {"max_num_frames_per_episode": 120}, {"batch_size": 2}]
)
def test_the_vector_environment(mode, options):
    memory = jreplay.Memory(512, view=two_steps(stack=4, pad="reset"), compress=True)
    streams = watch(memory.record(breakout(autoreset_mode=mode, **options)), mode)
    assert len(streams[0]) > 1
    assert_holds(memory, *streams)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_lost_life_is_a_terminal_and_begins_a_new_stack(mode):
    memory = jreplay.Memory(512, view=two_steps(stack=4), compress=True)
    envs = memory.record(breakout(autoreset_mode=mode), terminal_on_life_loss=True)
    streams = watch(envs, mode, lives_end=True)
    assert len(streams[0]) > 6
    assert_holds(memory, *streams)


class LifeWitness(Witness):
    def step(self, action):
        lives = self.unwrapped.ale.lives()
        result = super().step(action)
        if self.unwrapped.ale.lives() < lives:
            self.episodes[-1][-1] = (*self.episodes[-1][-1][:-1], True)
            self.episodes.append([])
        return result


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
def test_a_lost_life_in_single_games(mode):
    game = LifeWitness(gym.make("ALE/Breakout-v5", obs_type="ram"))
    env = gym.vector.SyncVectorEnv([lambda: game], autoreset_mode=mode) if mode else game
    memory = jreplay.Memory(256, view=two_steps())
    env, games = memory.record(env, terminal_on_life_loss=True), 0
    env.reset(seed=0)
    for _ in range(190):
        is_over = np.any(env.step(np.array([FIRE]) if mode else FIRE)[2])
        games += is_over
        if is_over and not mode:
            env.reset()
    env.close()
    assert games == 1 and len(game.episodes) > 6
    assert_holds(memory, game.episodes)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ends_without_a_reset_are_refused(mode):
    envs = jreplay.Memory(512).record(breakout(autoreset_mode=mode, life_loss_info=True))
    with pytest.raises(ValueError, match=r"life_loss_info=True.*terminal_on_life_loss=True"):
        watch(envs, mode)


def test_games_that_come_in_any_order_are_refused():
    with pytest.raises(ValueError, match="With batch_size"):
        jreplay.Memory(512).record(breakout(batch_size=1))
