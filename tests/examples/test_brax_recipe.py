"""The Brax recipe of docs/environments.md, against the environment without its wrappers."""

import jax
import numpy as np
import pytest

from tests.helpers.recipes import recipe_with, run


@pytest.mark.long
def test_the_steps_follow_the_physics_and_end_for_the_right_reason(tmp_path, monkeypatch):
    pytest.importorskip("brax")
    monkeypatch.chdir(tmp_path)  # MuJoCo writes its warnings to a file in the working directory.
    page = run(recipe_with("brax.envs.create"))
    steps, bare = jax.device_get(page["steps"]), page["env"].unwrapped

    def replayed(obs, action):
        """The pendulum shows its whole state: two positions, then two velocities."""
        physics = bare.pipeline_init(obs[:2], obs[2:])
        return bare.step(bare.reset(jax.random.key(0)).replace(pipeline_state=physics), action)

    after = jax.jit(jax.vmap(jax.vmap(replayed)))(steps.obs, steps.action)
    np.testing.assert_allclose(steps.next_obs, after.obs, atol=1e-3)
    fallen, age = np.asarray(after.done) > 0, np.zeros(4, int)
    np.testing.assert_array_equal(steps.terminated, fallen)
    for truncated, fell in zip(steps.truncated, fallen, strict=True):
        np.testing.assert_array_equal(truncated, (age == 19) & ~fell)
        age = np.where(truncated | fell, 0, age + 1)
    assert steps.terminated.any() and steps.truncated.any()
