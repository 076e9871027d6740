"""The JaxMARL recipe of docs/environments.md on SMAX, against the state of the battle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from tests.test_docs import BLOCK, ROOT


@pytest.mark.long
def test_every_agent_of_smax_ends_its_episode_with_the_team():
    pytest.importorskip("jaxmarl")
    blocks = BLOCK.findall((ROOT / "docs/environments.md").read_text())
    (recipe,) = [block for block in blocks if "jaxmarl.make" in block]
    recipe = recipe.replace('"MPE_simple_spread_v3"', '"HeuristicEnemySMAX", max_steps=11')
    page = {"jax": jax, "jnp": jnp, "jreplay": jreplay}
    exec(recipe.partition("\nkeys = ")[0], page)
    env = page["env"]

    def watched(carry, key):
        actions = dict.fromkeys(env.agents, jnp.int32(1))
        after = env.step_env(jax.random.split(key)[0], carry[1], actions)[1].state
        carry, step = page["advance"](carry, key)
        return carry, (step, after.unit_alive, after.step, carry[1].state.step == 0)

    keys = jax.random.split(jax.random.key(0), 301)
    _, played = jax.lax.scan(watched, (*env.reset(keys[0]), 0), keys[1:])
    steps, alive, time, was_reset = jax.device_get(played)
    allies, enemies = np.split(alive, [env.num_agents], axis=1)
    decided, at_limit = ~allies.any(axis=1) | ~enemies.any(axis=1), time > 11
    # The run has lost battles, agents that outlive an episode, and deaths in the middle of one.
    assert (decided & ~at_limit).any() and allies[at_limit].any()
    assert not allies[~decided & ~at_limit].all()
    np.testing.assert_array_equal(was_reset, decided | at_limit)

    example = jax.tree.map(lambda x: x[0, 0], steps)
    buffer = jreplay.init(example, 2000, streams=env.num_agents, view=jreplay.Transitions())
    stored = jreplay.contents(jreplay.extend(buffer, steps))
    for name, expected in [("terminated", decided & ~at_limit), ("truncated", at_limit)]:
        np.testing.assert_array_equal(getattr(stored, name), np.tile(expected, env.num_agents))
    np.testing.assert_array_equal(stored.next_obs, np.concatenate(steps.next_obs.swapaxes(0, 1)))
