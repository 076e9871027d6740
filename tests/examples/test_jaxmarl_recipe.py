"""The JaxMARL recipe of docs/environments.md, against environments with a later time limit."""

import jax
import numpy as np
import pytest

from tests.helpers.recipes import recipe_with, run

jaxmarl = pytest.importorskip("jaxmarl")
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore:max_dist_to_goal",
    "ignore:scatter inputs",
)
BOTH = {"terminated", "truncated"}
KEYS = jax.random.split(jax.random.key(0), 601)


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes its warnings to a file in the working directory.


def recipe_for(env):
    """Returns the page's `advance`."""
    page = run(recipe_with("jaxmarl.make").partition("\nkeys = ")[0])
    page["env"] = env
    return page["advance"]


def make(name, limit, **options):
    if name == "hopper_3x1":
        pytest.importorskip("brax")
        return jaxmarl.make(name, episode_length=limit, **options)
    env = jaxmarl.make(name, **options)
    getattr(env, "_env", env).max_steps = limit  # Not every environment takes it as an argument.
    return env


def long(name, *values):
    return pytest.param(name, *values, marks=pytest.mark.long, id=name)


@pytest.mark.parametrize(
    ("name", "limit", "options", "ends"),
    [
        ("switch_riddle", 3, {}, BOTH),
        long("overcooked", 5, {}, {"truncated"}),
        long("overcooked_v2", 5, {}, {"truncated"}),
        long("MPE_simple_tag_v3", 5, {}, {"truncated"}),
        long("HeuristicEnemySMAX", 14, {}, BOTH),
        long("hanabi", 1, {}, {"terminated"}),
        long("jaxnav", 25, {"num_agents": 2, "lidar_num_beams": 2, "evaporating": True}, BOTH),
        long("hopper_3x1", 20, {"auto_reset": False}, BOTH),
    ],
)
def test_an_end_is_a_termination_if_it_also_comes_with_time_left(name, limit, options, ends):
    env, patient = make(name, limit, **options), make(name, 1000, **options)
    advance = recipe_for(env)

    def watched(carry, key):
        step_key, _, *keys = jax.random.split(key, 2 + env.num_agents)
        actions = {a: env.action_space(a).sample(k) for a, k in zip(env.agents, keys, strict=True)}
        obs, _, _, done, _ = env.step_env(step_key, carry[1], actions)
        anyway = patient.step_env(step_key, carry[1], actions)[3]
        carry, step = advance(carry, key)
        return carry, (step, obs, done["__all__"], anyway["__all__"])

    played = jax.jit(lambda: jax.lax.scan(watched, env.reset(KEYS[0]), KEYS[1:])[1])()
    steps, obs, over, decided = jax.device_get(played)
    expected = {"terminated": decided, "truncated": over & ~decided}
    assert {flag for flag in expected if expected[flag].any()} == ends
    for number, agent in enumerate(env.agents):
        for flag in expected:
            np.testing.assert_array_equal(getattr(steps, flag)[:, number], expected[flag])
        own = steps.next_obs[:, number, : obs[agent].shape[1]]
        np.testing.assert_allclose(own, obs[agent], atol=1e-5)
    np.testing.assert_array_equal(steps.obs[1:][~over[:-1]], steps.next_obs[:-1][~over[:-1]])
    assert over.mean() < 0.6  # An environment that was not reset would stay at its end.


@pytest.mark.long
def test_the_coin_game_is_cut_at_the_observation_that_a_longer_game_goes_on_from():
    def play(rounds):
        env = jaxmarl.make("coin_game", num_inner_steps=3, num_outer_steps=rounds)
        return jax.lax.scan(recipe_for(env), env.reset(KEYS[0]), KEYS[1:8])[1]

    short, longer = play(2), play(3)
    assert short.truncated[:, 0].tolist() == [False] * 5 + [True, False]
    assert not short.terminated.any()
    np.testing.assert_array_equal(short.next_obs[:6], longer.obs[1:])


@pytest.mark.parametrize(
    ("name", "message"), [("storm_2p", "Add a case"), ("hopper_3x1", "auto_reset=False")]
)
def test_an_environment_whose_ends_cannot_be_read_is_refused(name, message):
    env = make(name, 5)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(recipe_for(env), jax.eval_shape(env.reset, KEYS[0]), KEYS[1])
