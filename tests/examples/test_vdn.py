import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from tests.helpers.networks import needs_recent_nnx

pytest.importorskip("flax.nnx", exc_type=ImportError)
pytest.importorskip("matplotlib")
pytest.importorskip("tqdm")

from examples import vdn

TURNS = 100


@pytest.mark.long
@needs_recent_nnx
def test_the_team_beats_a_random_policy(tmp_path):
    vdn.main(["--steps", str(20 * vdn.ENVS * TURNS), "--out", str(tmp_path)])
    returns = json.loads((tmp_path / "result.json").read_text())["return"]
    assert returns["vdn"] > 3 * returns["random"] > 0
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_two_agents_on_one_landmark_are_paid_once():
    agents, landmarks = jnp.array([[0, 0], [0, 1], [4, 4]]), jnp.array([[0, 0], [2, 2], [3, 4]])
    grid, reward = vdn.move(vdn.Grid(agents, landmarks, 0), jnp.array([3, 3, 4]))
    assert grid.agents.tolist() == [[0, 0], [0, 0], [3, 4]]
    assert reward == pytest.approx(2 / 3)


@needs_recent_nnx
def test_training_copies_no_buffer():
    jreplay.assert_in_place(vdn.train, jax.eval_shape(vdn.start, jax.random.key(0)), np.ones(TURNS))
