import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay

pytest.importorskip("flax.nnx", exc_type=ImportError)
pytest.importorskip("gymnax")
pytest.importorskip("matplotlib")

from examples import rainbow

KEY = jax.random.key(0)


def test_actions_are_sticky_but_stored_as_chosen():
    env = rainbow.MinAtar("Breakout")
    assert env.env.num_actions == 6 and env.params.max_steps_in_episode > 10**9

    @jax.jit
    @jax.vmap
    def move_left(key):
        step, (_, state, _) = env.step(key, env.reset(key), jnp.int32(1))
        return step.action, state.pos

    action, paddle = jax.device_get(move_left(jax.random.split(KEY, 2000)))
    assert (action == 1).all() and np.unique(paddle).tolist() == [3, 4]
    assert np.mean(paddle == 4) == pytest.approx(0.1, abs=0.02)


def test_the_torso_is_a_convolution(rng, exact_products):
    torso, obs = rainbow.Torso(4, rainbow.nnx.Rngs(0)), rng.random((2, 10, 10, 4)) < 0.5
    kernel = np.reshape(torso.filters.kernel[...], (3, 3, 4, 16))
    patches = np.lib.stride_tricks.sliding_window_view(obs, (3, 3), axis=(1, 2))
    expected = np.maximum(np.einsum("bhwcyx,yxcf->bhwf", patches, kernel), 0)
    np.testing.assert_allclose(jax.jit(lambda: torso(obs))(), expected.reshape(2, -1), atol=1e-5)


@pytest.mark.long
@pytest.mark.usefixtures("optimized_code")
def test_both_agents_run_and_rainbow_learns_breakout(tmp_path):
    rainbow.main(["--agent", "dqn", "--steps", "64", "--seeds", "2", "--out", str(tmp_path)])
    assert json.loads((tmp_path / "result.json").read_text())["seeds"] == [0, 1]
    rainbow.main(["--agent", "rainbow", "--steps", "40000", "--out", str(tmp_path)])
    result = json.loads((tmp_path / "result.json").read_text())["results"]["Breakout"]["rainbow"]
    # The first part of the run is played at random.
    assert result["final_return"][0] > 3 * result["curves"][0][0] > 0
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_training_copies_no_buffer():
    start, train = rainbow.make_run("Breakout", "rainbow", 10)
    jreplay.assert_in_place(train, jax.eval_shape(start, jax.random.split(KEY)), np.arange(10))
