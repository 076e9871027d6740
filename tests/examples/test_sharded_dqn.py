import json
import sys

import jax
import numpy as np
import pytest

import jreplay

pytest.importorskip("flax.nnx", exc_type=ImportError)
pytest.importorskip("gymnax")
from examples import sharded_dqn


@pytest.fixture(autouse=True)
def several_devices(monkeypatch, cpu_by_default):
    """The example takes the default platform's devices, and a machine may have one GPU."""
    devices = jax.devices
    monkeypatch.setattr(jax, "devices", lambda backend="cpu": devices(backend))
    monkeypatch.setattr(jax, "device_count", lambda backend="cpu": len(devices(backend)))


@pytest.mark.long
def test_it_trains_in_place_on_every_device(tmp_path, monkeypatch):
    made = []

    def make(*args, original=sharded_dqn.make_sharded_agent):
        made.append(original(*args))
        return made[0]

    monkeypatch.setattr(sharded_dqn, "make_sharded_agent", make)  # To compile only once.
    monkeypatch.setattr(sys, "argv", ["sharded_dqn", "--steps", "20480", "--out", str(tmp_path)])
    sharded_dqn.main()
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["devices"], result["steps"]) == (4, 20480)
    assert result["greedy_return"] > 60  # A random policy gets 22.
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")

    start, train, _ = made[0]
    carry, turns = start(jax.random.key(0)), np.arange(sharded_dqn.TURNS)
    jreplay.assert_in_place(train, carry, turns)
    (learner, buffer, obs, *_), _ = train(carry, turns)
    assert learner.updates > 0
    assert jreplay.stats(buffer).stale_ids == 0
    assert "shards=4" in repr(buffer)
    assert obs.addressable_shards[0].data.shape == (4, 4)


@pytest.mark.parametrize(("available", "used"), [(1, 1), (3, 2), (4, 4)])
def test_it_uses_as_many_devices_as_divide_the_environments(available, used, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: available)
    assert sharded_dqn.make_mesh().size == used
