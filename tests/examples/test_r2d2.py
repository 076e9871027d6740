import json

import jax
import numpy as np
import pytest

import jreplay
from tests.helpers.networks import needs_recent_nnx

pytest.importorskip("flax.nnx", exc_type=ImportError)
pytest.importorskip("matplotlib")
pytest.importorskip("tqdm")

from examples import r2d2

TURNS = 40


@pytest.mark.long
@needs_recent_nnx
def test_both_agents_train_and_are_compared(tmp_path):
    r2d2.main(["--steps", str(r2d2.ENVS * TURNS), "--out", str(tmp_path)])
    catches = json.loads((tmp_path / "result.json").read_text())["catches"]
    assert set(catches) == {"with memory", "without memory"}
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


@needs_recent_nnx
def test_training_copies_no_buffer():
    carry = jax.eval_shape(r2d2.start, jax.random.key(0), True)
    jreplay.assert_in_place(r2d2.train, carry, np.ones(TURNS))
