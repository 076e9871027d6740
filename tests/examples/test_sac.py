import json

import jax
import numpy as np
import pytest

import jreplay

pytest.importorskip("gymnax")
pytest.importorskip("matplotlib")

from examples import sac

pytestmark = pytest.mark.long


@pytest.mark.usefixtures("optimized_code")
def test_sac_does_better_than_its_dataset(tmp_path):
    sac.main(["--out", str(tmp_path)])
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["return"] > -200 > result["dataset_return"]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_half_of_every_minibatch_is_from_the_dataset():
    (_, (offline, online), world, key), _ = sac.start(jax.random.key(0))
    step = sac.act(key, *world, np.zeros(()))[1].replace(reward=1.0)  # Real rewards are negative.
    minibatches = sac.draw((offline, jreplay.add(online, step)), key)
    assert minibatches.valid.all()
    assert (minibatches.data.reward > 0).mean(axis=1).tolist() == [0.5] * sac.UPDATES


def test_training_copies_no_buffer():
    carry, _ = jax.eval_shape(sac.start, jax.random.key(0))
    jreplay.assert_in_place(sac.train, carry, 200)
