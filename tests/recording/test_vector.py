"""`Memory.record` on Gymnasium's vector environments."""

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import jreplay
from tests.recording.witness import (
    MODES,
    Witness,
    assert_holds,
    assert_same,
    cartpole,
    drawable,
    example,
    play,
    play_vector,
    stacked,
    two_steps,
    witnessed,
)


def in_a_dict():
    return gym.wrappers.TimeAwareObservation(cartpole(), flatten=False)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("make", "stack"),
    [
        (cartpole, None),
        (in_a_dict, None),
        (lambda: gym.make("Blackjack-v1"), None),
        (stacked, 3),
        (lambda: stacked("zero"), 3),
    ],
)
def test_a_memory_holds_what_each_environment_did(make, stack, mode):
    envs, streams = witnessed(make, mode, copy=False)
    witnessed(make, MODES[MODES.index(mode) - 1])  # This overwrites the mode in `envs.metadata`.
    memory = jreplay.Memory(768, view=two_steps(stack=stack))
    play_vector(envs := memory.record(envs), mode)
    envs.close()
    assert_holds(memory, *streams)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("mode", "shared_memory"), [*((mode, True) for mode in MODES), ("NextStep", False)]
)
@pytest.mark.parametrize("stack", [None, 3])
def test_so_it_does_when_they_are_asynchronous(mode, shared_memory, stack):
    makers = [lambda: Witness(stacked() if stack else cartpole())] * 3
    options = {"autoreset_mode": mode, "shared_memory": shared_memory, "copy": False}
    memory = jreplay.Memory(768, view=two_steps(stack=stack))
    envs = memory.record(gym.vector.AsyncVectorEnv(makers, **options))
    play_vector(envs, mode)
    streams = envs.unwrapped.get_attr("episodes")
    envs.close(terminate=True)
    assert_holds(memory, *streams)


@pytest.mark.parametrize("normalizes", [False, True])
def test_the_default_cartpole_with_jax_actions(normalizes, rng):
    envs, memory = gym.make_vec("CartPole-v1", 3), jreplay.Memory(768, view=two_steps())
    if normalizes:
        envs = gym.wrappers.vector.NormalizeObservation(envs)
    envs = memory.record(envs)
    (obs, _), streams, ended = envs.reset(seed=0), [[[]], [[]], [[]]], np.zeros(3, bool)
    for actions in rng.integers(2, size=(90, 3)):
        next_obs, reward, terminated, truncated, _ = envs.step(jnp.asarray(actions))
        for i, episodes in enumerate(streams):
            if ended[i]:
                episodes.append([])
            else:
                episodes[-1].append((obs[i], actions[i], reward[i], next_obs[i], terminated[i]))
        obs, ended = next_obs, terminated | truncated
    envs.close()
    assert_holds(memory, *streams)


def test_a_partial_reset_that_resets_everything_is_refused():
    envs = jreplay.Memory(768).record(gym.make_vec("CartPole-v1", 3))
    envs.reset(seed=0)
    with pytest.raises(ValueError, match="has no partial resets"):
        envs.reset(options={"reset_mask": np.array([True, False, False])})


def test_without_autoreset_an_end_needs_a_reset():
    envs, streams = witnessed(cartpole, "Disabled")
    memory = jreplay.Memory(768, view=two_steps())
    envs = memory.record(envs)
    with pytest.raises(ResetNeeded, match="Leave out reset_mask"):
        envs.reset(options={"reset_mask": np.array([True, False, False])})
    envs.reset(seed=0)
    with pytest.raises(ResetNeeded, match="has ended"):
        for _ in range(20):
            envs.step(np.ones(3, int))
    envs.close()
    assert_holds(memory, *streams)


def test_a_pause_follows_the_ends_that_it_does_not_store():
    envs, streams = witnessed(cartpole, "NextStep")
    memory = jreplay.Memory(768, view=two_steps())
    envs, right = memory.record(envs), np.ones(3, int)
    envs.reset(seed=0)
    with envs.paused():
        while not envs.step(right)[2].any():
            pass
    for episodes in streams:
        episodes[-1].clear()
    for _ in range(20):
        envs.step(right)
    envs.close()
    assert_holds(memory, *streams)


def test_a_vector_and_a_single_environment_share_a_memory():
    memory, (envs, streams) = jreplay.Memory(1024, streams=(2, 2)), witnessed(cartpole, "NextStep")
    play_vector(memory.record(envs, stream=1, extras=lambda _: jnp.arange(1, 4)), "NextStep")
    play(memory.record(single := Witness(cartpole()), stream=0, extras=lambda _: 0))
    data, streams = drawable(memory), enumerate([single.episodes, *streams])
    rows = [(step[0], i) for i, episodes in streams for episode in episodes for step in episode]
    assert_same((data.obs, data.extras), rows)


def test_the_streams_come_from_the_environment_unless_the_memory_is_in_use():
    envs, _ = witnessed(cartpole, "NextStep")
    unused, used = jreplay.Memory(100), jreplay.Memory(100)
    unused.record(envs)
    assert (unused.streams, unused.capacity) == ((3,), 102)
    play(single := used.record(cartpole()), 3)
    with pytest.raises(ValueError, match=r"memory.resize\(memory.capacity, streams=3\)"):
        used.record(envs)
    used.resize(used.capacity, streams=3)
    play_vector(used.record(envs), "NextStep", 5)
    single.close()
    assert len(used) == 3 + 15


def test_a_memory_with_an_example_and_a_directory_takes_the_streams_too(tmp_path):
    def make():
        large = gym.spaces.Box(-np.inf, np.inf, (160,))
        return gym.wrappers.TransformObservation(cartpole(), lambda obs: obs.repeat(40), large)

    envs, streams = witnessed(make, "SameStep")
    with jreplay.Memory(
        768, example=example(np.zeros(160)), view=two_steps(), directory=tmp_path
    ) as memory:
        play_vector(envs := memory.record(envs), "SameStep")
        envs.close()
        assert_holds(memory, *streams)


def test_what_cannot_be_pieced_together_is_refused():
    class Silent(gym.vector.VectorEnv):
        num_envs, single_observation_space, single_action_space = 1, *[gym.spaces.Discrete(2)] * 2

    class Forgetful(gym.vector.SyncVectorEnv):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    (envs, _), record = witnessed(cartpole, "SameStep"), jreplay.Memory(768).record
    witnessed(cartpole, "NextStep")  # Now Gymnasium's own check of the next wrapper passes.
    with pytest.raises(ValueError, match="may leave the final ones unchanged"):
        record(gym.wrappers.vector.TransformObservation(envs, np.negative))
    with pytest.raises(ValueError, match="Put DictInfoToList around the recorder"):
        record(gym.wrappers.vector.DictInfoToList(envs))
    with pytest.raises(ValueError, match="does not say when it resets"):
        record(Silent())
    with pytest.raises(ValueError, match='no "final_obs"'):
        play_vector(record(Forgetful([cartpole] * 3, autoreset_mode="SameStep")), "SameStep")
