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
def test_a_replayed_window_gives_the_values_that_the_actor_saw(monkeypatch, exact_products):
    """While the network stands still, stored state and burn-in must recover the actor's state."""
    monkeypatch.setattr(r2d2.optax, "apply_updates", lambda network, changes: network)
    train = jax.jit(lambda *args: r2d2.train.__wrapped__(*args))
    (network, _, _), buffer, *_ = train(r2d2.start(jax.random.key(0)), np.ones(TURNS), True)
    window = jax.device_get(jreplay.sample(buffer, jax.random.key(1), 256).data)
    starts_in_padding = ~window.mask[0]
    assert starts_in_padding.any() and not starts_in_padding.all()

    replayed = np.asarray(jax.jit(r2d2.unroll)(network, window, True))[:-1]
    act = jax.jit(lambda network, *inputs: jax.vmap(network)(*inputs)[1])
    acted = np.asarray(act(network, window.extras, window.obs[:-1], ~window.first))[r2d2.BURN_IN :]
    real = window.mask[r2d2.BURN_IN :]
    np.testing.assert_allclose(replayed[real], acted[real], atol=1e-5)


@needs_recent_nnx
def test_training_copies_no_buffer():
    jreplay.assert_in_place(r2d2.train, r2d2.start(jax.random.key(0)), np.ones(TURNS), True)
