import functools
import json

import jax
import numpy as np
import pytest

import jreplay

pytest.importorskip("flax.nnx", exc_type=ImportError)
pytest.importorskip("jaxmarl")
pytest.importorskip("matplotlib")
pytest.importorskip("tqdm")

from examples import multi_agent
from examples.multi_agent import AGENTS, ENVS, MODES

TURNS = 800
CHUNK = np.arange(TURNS // 20)
make_run = functools.cache(multi_agent.make_run)  # The tests share compilations.


def stored_steps(mode, buffer):
    """Leaves `[ENVS, AGENTS, time, ...]`."""
    if mode == "shared":
        steps = jreplay.contents(buffer)
        return jax.tree.map(lambda x: x.reshape(ENVS, AGENTS, -1, *x.shape[1:]), steps)
    each = [jreplay.contents(jax.tree.map(lambda x, i=i: x[i], buffer)) for i in range(AGENTS)]
    return jax.tree.map(
        lambda *x: np.stack([y.reshape(ENVS, -1, *y.shape[1:]) for y in x], 1), *each
    )


@pytest.mark.parametrize("mode", MODES)
def test_each_agent_stores_its_own_steps_and_they_obey_the_physics(mode):
    start, train, _ = make_run(mode, TURNS)
    carry = start(jax.random.key(0))
    jreplay.assert_in_place(train, carry, CHUNK)
    steps = stored_steps(mode, train(carry, CHUNK)[1])
    assert steps.action.shape == (ENVS, AGENTS, len(CHUNK))
    assert not steps.terminated.any()
    assert (steps.truncated == (CHUNK % 26 == 25))[..., :-1].all()

    # An observation is velocity, position, then the offsets of 3 landmarks and of 2 other agents.
    velocity, position = steps.obs[..., :2], steps.obs[..., 2:4]
    new_velocity, new_position = steps.next_obs[..., :2], steps.next_obs[..., 2:4]
    assert not velocity[:, :, ::26].any()
    np.testing.assert_allclose(new_position, position + 0.1 * velocity, atol=1e-5)
    np.testing.assert_allclose(
        steps.obs[:, 0, :, 10:12], position[:, 1] - position[:, 0], atol=1e-5
    )

    gaps = np.linalg.norm(steps.obs[..., 10:14].reshape(*steps.action.shape, 2, 2), axis=-1)
    free = gaps.min(axis=-1) > 0.35
    push = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])[steps.action]
    assert free.mean() > 0.5
    np.testing.assert_allclose(new_velocity[free], (0.75 * velocity + 0.5 * push)[free], atol=1e-4)


@pytest.mark.long
def test_a_short_run_beats_the_random_policy_in_both_modes(tmp_path, monkeypatch):
    flags = "--steps", str(TURNS * ENVS), "--out", str(tmp_path)
    monkeypatch.setattr("sys.argv", ["multi_agent.py", *flags])
    monkeypatch.setattr(multi_agent, "make_run", make_run)
    multi_agent.main()
    returns = json.loads((tmp_path / "result.json").read_text())["returns"]
    for mode in MODES:
        assert returns[mode]["mean"] > returns["random"]["mean"] + 3
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
