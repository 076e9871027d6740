"""Frame stacks of a real Atari game against Gymnasium's, and the memory that a million take."""

import math

import jax
import numpy as np
import pytest

import jreplay

STEPS, CHUNK, STACK = 3000, 250, 4
CAPACITY = 2000  # Less than the steps, so the oldest frames are overwritten.
FRAME = jax.ShapeDtypeStruct((84, 84), np.uint8)
EXAMPLE = jreplay.Step(
    obs=FRAME, action=0, reward=0.0, next_obs=FRAME, terminated=False, truncated=False
)
# The suite's unoptimized code would take longer over these pixels than the optimizer does.
optimized_sample = jax.jit(
    jreplay.sample, static_argnums=2, compiler_options={"xla_backend_optimization_level": 2}
)


@pytest.fixture(scope="module", params=["zero", "reset"])
def pad(request):
    return request.param


@pytest.fixture(scope="module")
def game(pad):
    """Random play as `Step`s `[STEPS, ...]` of Gymnasium's stacks. `extras` numbers them from 1."""
    gymnasium = pytest.importorskip("gymnasium")
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    env = gymnasium.make("ALE/Breakout-v5", obs_type="grayscale", max_episode_steps=200)
    # Picking rows and columns spares the tests OpenCV, which Gymnasium's resizing needs.
    pixels = np.ix_(*(np.linspace(0, n - 1, 84).astype(int) for n in env.observation_space.shape))
    space = gymnasium.spaces.Box(0, 255, FRAME.shape, FRAME.dtype)
    env = gymnasium.wrappers.TransformObservation(env, lambda screen: screen[pixels], space)
    env = gymnasium.wrappers.FrameStackObservation(env, STACK, padding_type=pad)
    steps, (obs, _) = [], env.reset(seed=0)
    for number, action in enumerate(np.random.default_rng(0).integers(4, size=STEPS), 1):
        next_obs, reward, terminated, truncated, _ = env.step(action)
        step = jreplay.Step(
            obs=obs,
            action=action,
            reward=reward,
            next_obs=next_obs,
            terminated=terminated,
            truncated=truncated,
            extras=number,
        )
        steps.append(step)
        obs = env.reset()[0] if terminated or truncated else next_obs
    env.close()
    game = jax.tree.map(lambda *leaves: np.stack(leaves), *steps)
    assert game.terminated.sum() >= 3 and game.truncated.sum() >= 3 and game.reward.any()
    return game


def every_row(game, view):
    """Stores only the newest frame of each stack, then yields each drawable position once."""
    frames = game.replace(obs=game.obs[:, -1], next_obs=game.next_obs[:, -1])
    example, sampler = EXAMPLE.replace(extras=0), jreplay.Uniform(replace=False)
    buffer = jreplay.init(example, CAPACITY, view=view, sampler=sampler)
    for rows in np.arange(STEPS).reshape(-1, CHUNK):
        buffer = jreplay.extend(buffer, jax.tree.map(lambda x, rows=rows: x[rows], frames))
    size = int(jreplay.size(buffer))
    data = jax.device_get(optimized_sample(buffer, jax.random.key(0), size).data)
    for row in range(len(data.action)):
        yield jax.tree.map(lambda x, row=row: x[row], data)


def same_pixels(got, expected):
    """Several times as fast as NumPy's assertion, which looks for NaN."""
    return got.dtype == expected.dtype and np.array_equal(got, expected)


def episode_of(game):
    ends = game.terminated | game.truncated
    return np.cumsum(ends) - ends


def test_transitions_hold_the_stacks_of_gymnasium(game, pad):
    episode, seen = episode_of(game), []
    for row in every_row(game, jreplay.Transitions(n=3, gamma=0.5, stack=STACK, pad=pad)):
        at = row.extras - 1
        window = [t for t in range(at, at + 3) if episode[t] == episode[at]]
        assert same_pixels(row.obs, game.obs[at])
        assert same_pixels(row.next_obs, game.next_obs[window[-1]])
        assert row.action == game.action[at]
        assert row.reward == sum(0.5 ** (t - at) * game.reward[t] for t in window)
        assert row.discount == (0 if game.terminated[window[-1]] else 0.5 ** len(window))
        seen.append(at)
    # No step is missing, so every start and end of the stored episodes was compared.
    assert sorted(seen) == list(range(min(seen), STEPS - 2))
    assert len(seen) >= CAPACITY - len(set(episode[seen])) - STACK - 2


@pytest.mark.parametrize("cross_episodes", [False, True])
def test_sequences_hold_the_stacks_of_gymnasium(game, pad, cross_episodes):
    view = jreplay.Sequences(
        6, burn_in=2, stride=5, stack=STACK, cross_episodes=cross_episodes, pad=pad
    )
    episode, seen, crossings = episode_of(game), set(), 0
    for row in every_row(game, view):
        where, at = np.flatnonzero(row.mask), row.extras[row.mask] - 1
        np.testing.assert_array_equal(np.diff(at), 1)
        assert same_pixels(row.obs[where], game.obs[at])
        assert same_pixels(row.obs[where + 1], game.next_obs[at])
        if not cross_episodes:
            assert not np.delete(row.obs, [*where, where[-1] + 1], axis=0).any()
        crossings += episode[at[0]] != episode[at[-1]]
        seen.update(at)
    assert (crossings > 0) == cross_episodes
    assert seen == set(range(min(seen), max(seen) + 1))
    assert len(seen) > 0.98 * CAPACITY


def test_a_million_steps_take_at_most_7_1_gb():
    steps, episode_length = 1_000_000, 500
    capacity = steps + steps // episode_length  # Each episode's final frame takes a place.
    view, sampler = jreplay.Transitions(n=3, stack=STACK), jreplay.Prioritized()
    buffer = jax.eval_shape(lambda: jreplay.init(EXAMPLE, capacity, view=view, sampler=sampler))
    size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(buffer))
    assert capacity * 84 * 84 < size <= 7.1e9
