import json

import jax
import numpy as np
import pytest

pytest.importorskip("flax.nnx", exc_type=ImportError)
pytest.importorskip("gymnax")
pytest.importorskip("matplotlib")

from examples import sweep


@pytest.mark.long
def test_each_run_has_its_own_settings_and_all_devices_take_part(tmp_path):
    carry = sweep.start_all([(0, 1e-3, 1), (0, 1e-3, 1000), (0, 0.0, 1)])
    before = jax.device_get(carry[0].params)
    learner = sweep.train(carry, np.ones(80))[0][0]
    assert jax.tree.leaves(learner.params)[0].sharding.device_set == set(jax.devices())

    def are_equal(one, other):
        pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
        same = [np.isclose(a, b, atol=1e-7).reshape(len(a), -1).all(axis=1) for a, b in pairs]
        return np.all(same, axis=0)[:3].tolist()

    assert are_equal(learner.params, before) == [False, False, True]
    assert are_equal(learner.target_params, learner.params) == [True, False, True]

    sweep.main(["--steps", "160", "--seeds", "1", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "result.json").read_text())["settings"]
    assert [(x["rate"], x["period"]) for x in results][1::2] == [(3e-4, 500), (3e-3, 500)]
