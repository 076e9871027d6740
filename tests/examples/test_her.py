import json

import jax
import numpy as np
import pytest

import jreplay

pytest.importorskip("flax.nnx", exc_type=ImportError)
pytest.importorskip("matplotlib")
pytest.importorskip("tqdm")

from examples import her

BITS, TURNS = 8, 50


@pytest.mark.long
def test_hindsight_learns_faster_than_plain_dqn(tmp_path):
    her.main(["--bits", str(BITS), "--steps", str(20 * her.ENVS * TURNS), "--out", str(tmp_path)])
    solved = json.loads((tmp_path / "result.json").read_text())["solved"]
    assert solved["with hindsight"] > max(0.8, solved["plain DQN"] + 0.3)
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_relabelling_changes_the_goals_of_most_rows_and_pays_for_reaching_them():
    carry = her.train(her.start(jax.random.key(0), BITS, True), np.ones(TURNS), True)
    data = jreplay.sample(carry[1], jax.random.key(1), 100).data
    old, new = jax.device_get((data, jax.jit(her.relabel)(data)))
    goals = np.concatenate([old.future_obs["state"][:80], old.obs["goal"][80:]])
    np.testing.assert_array_equal(new.obs["goal"], goals)
    np.testing.assert_array_equal(new.next_obs["goal"], goals)
    reached = np.array(
        [list(a) == list(b) for a, b in zip(old.next_obs["state"], goals, strict=True)]
    )
    assert 0 < reached.sum() < 80
    np.testing.assert_array_equal(new.reward, np.where(reached, 0, -1))
    np.testing.assert_allclose(new.discount, np.where(reached, 0, her.GAMMA))


def test_no_episode_starts_solved():
    assert not her.is_solved(her.reset(jax.random.key(0), 100, 2)).any()


@pytest.mark.parametrize("hindsight", [True, False])
def test_training_copies_no_buffer(hindsight):
    carry = jax.eval_shape(lambda: her.start(jax.random.key(0), BITS, hindsight))
    jreplay.assert_in_place(her.train, carry, np.ones(TURNS), hindsight)
