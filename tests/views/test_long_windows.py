"""Windows so long that a write on a CPU refreshes only the entries that changed."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jreplay
from tests.helpers.scenario import Scenario
from tests.helpers.setups import KEY, constant_steps
from tests.helpers.versions import shard_map_of_loops

ROUNDS = 150
PRIORITIZED = jreplay.Prioritized(normalize="buffer")


def long_episodes(scenario):
    scenario.endings = (0.0, 0.0, 0.004)
    rounds = scenario.rounds(ROUNDS, burst=3)
    rounds["clear"] = np.arange(ROUNDS) == ROUNDS - 20
    rounds["cut"] &= scenario.rng.random(rounds["cut"].shape) < 0.05
    return rounds


@pytest.mark.parametrize(
    ("view", "sampler"),
    [
        (jreplay.Sequences(70, burn_in=5), PRIORITIZED),
        pytest.param(jreplay.Sequences(2, burn_in=70), PRIORITIZED, marks=pytest.mark.long),
        pytest.param(
            jreplay.Sequences(9, burn_in=66, cross_episodes=True),
            PRIORITIZED,
            marks=pytest.mark.long,
        ),
        pytest.param(jreplay.Hindsight(70), jreplay.Ranked(), marks=pytest.mark.long),
    ],
    ids=["ahead", "behind", "crossing", "ranked"],
)
def test_random_programs_under_vmap(rng, view, sampler):
    scenario = Scenario(rng, view, sampler, 2 * 120, (2,))
    programs = [long_episodes(scenario) for _ in range(2)]
    play = jax.vmap(lambda rounds: jax.lax.scan(scenario.play_round, scenario.start(), rounds)[1])
    seen = jax.device_get(jax.jit(play)(jax.tree.map(lambda *x: np.stack(x), *programs)))
    assert np.abs(np.diff(seen["size"])).max() > 64, "Some change must take several chunks."
    for i, rounds in enumerate(programs):
        scenario.check_rounds(rounds, jax.tree.map(lambda x, i=i: x[i], seen))


def test_gradients_and_shard_map_pass_through_the_loop(cpu_by_default):
    def mean_reward(reward):
        steps = constant_steps(0.0, 2).replace(reward=reward * np.ones(2, np.float32))
        example = constant_steps(np.float32(0))
        buffer = jreplay.init(example, 2 * 99, view=jreplay.Sequences(90), streams=2)
        buffer = jreplay.with_sampler(buffer, PRIORITIZED)
        buffer = jreplay.truncate(jreplay.add(buffer, steps))
        return jreplay.sample(buffer, KEY, 4).data.reward[:, 0].mean()

    def local(rewards):
        return jax.vmap(jax.value_and_grad(mean_reward))(rewards)

    mesh, spec = Mesh(np.array(jax.devices("cpu")[:2]), ["x"]), PartitionSpec("x")
    run = shard_map_of_loops(local, mesh=mesh, in_specs=spec, out_specs=spec)
    values, slopes = jax.jit(run)(np.arange(4, dtype=np.float32))
    assert (values.tolist(), slopes.tolist()) == ([0, 1, 2, 3], [1, 1, 1, 1])


def test_a_gradient_passes_back_through_the_samplers_index():
    def chance(alpha):
        view, sampler = jreplay.Sequences(150), jreplay.Prioritized(alpha=alpha, eps=0.0)
        step = constant_steps(np.float32(0)).replace(terminated=True)
        buffer = jreplay.init(step, 200, view=view, sampler=sampler)
        for priority in (1.0, 4.0):
            buffer = jreplay.add(buffer, step, priority=priority)
        return jreplay.sample(buffer, KEY, 8).probability.max()

    # The chance is sigmoid(alpha * log(4)).
    np.testing.assert_allclose(jax.jit(jax.grad(chance))(1.0), 0.8 * 0.2 * np.log(4), rtol=1e-4)
