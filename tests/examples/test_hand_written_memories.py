"""The designs that docs/memory.md and docs/concepts.md translate, each as a user would write it."""

import jax
import jax.numpy as jnp
import numpy as np

import jreplay
from jreplay import dqn

ENVS, AGENTS = 4, 3


def test_a_deque_that_is_filled_one_rollout_at_a_time():
    memory = jreplay.Memory(100, sampler=jreplay.Uniform(replace=False))
    for first in range(0, 120, 40):
        rollout = {
            "time": np.arange(first, first + 40),
            "obs": {"image": np.zeros((40, 8, 8), np.uint8), "speed": np.zeros((40, 2))},
            "action": np.zeros(40, int),
        }
        memory.extend(rollout)

    assert memory.contents()["time"].tolist() == list(range(20, 120))
    batch = memory.sample(32)
    assert batch.data["obs"]["image"].shape == (32, 8, 8)
    assert len(set(batch.data["time"].tolist())) == 32


def test_a_sum_tree_that_takes_errors_at_insertion():
    sampler = jreplay.Prioritized(alpha=1.0, beta=1.0, eps=0.0, initial="max_stored")
    memory = jreplay.Memory(100, sampler=sampler)
    for item, error in enumerate([1.0, -3.0, 4.0]):
        memory.add(item, priority=error)

    batch = memory.sample(8)
    assert np.allclose(batch.probability, np.array([1, 3, 4])[batch.data] / 8)
    assert np.allclose(batch.weight, 1 / np.array([1, 3, 4])[batch.data])

    memory.update(batch.id, np.full(8, 0.5))
    assert memory.stats().max_priority == 0.5


def test_a_heap_of_ranks():
    memory = jreplay.Memory(100, sampler=jreplay.Ranked(alpha=1.0))
    memory.extend(np.arange(3), priority=np.array([0.1, 1000.0, -2.0]))

    batch = memory.sample(8)
    rank = np.array([3, 1, 2])[batch.data]
    assert np.allclose(batch.probability, (1 / rank) / (1 + 1 / 2 + 1 / 3))


def test_one_column_for_each_agent():
    memory = jreplay.Memory(300, streams=3, view=jreplay.Transitions())
    for time in range(10):
        step = jreplay.Step(
            obs=np.full((3, 4), time, float),
            action=np.arange(3),
            reward=np.zeros(3),
            next_obs=np.full((3, 4), time + 1, float),
            terminated=np.array([False, False, time == 4]),
            truncated=np.zeros(3, bool),
        )
        memory.add(step, mask=np.array([True, True, time <= 4]))

    assert len(memory) == 10 + 10 + 5
    batch = memory.sample(16)
    assert np.array_equal(batch.stream, batch.data.action)


def test_a_resizable_memory_that_returns_q_targets():
    def predict(obs):
        return obs * np.array([1.0, 2.0])

    memory = jreplay.Memory(None, view=jreplay.Transitions(gamma=0.5))
    for time in range(10):
        obs = np.array([time], float)
        memory.add(
            jreplay.Step(
                obs=obs, action=0, reward=1, next_obs=obs + 1, terminated=False, truncated=False
            )
        )

    memory.resize(4)
    assert memory.contents().obs[:, 0].tolist() == [7, 8, 9]

    data = memory.sample(8).data
    targets = dqn.q_targets(predict(data.obs), data, predict(data.next_obs))
    assert np.allclose(targets[:, 0], 1 + 0.5 * predict(data.next_obs).max(axis=1))
    assert np.allclose(targets[:, 1], predict(data.obs)[:, 1])


def agents_step():
    """Returns a step in which each agent's action is its number, and the example for `init`."""
    obs, no = jnp.zeros((ENVS, AGENTS, 18)), jnp.zeros((ENVS, AGENTS), bool)
    action, reward = jnp.tile(jnp.arange(AGENTS), (ENVS, 1)), jnp.zeros((ENVS, AGENTS))
    step = jreplay.Step(
        obs=obs, action=action, reward=reward, next_obs=obs, terminated=no, truncated=no
    )
    return step, jax.tree.map(lambda x: x[0, 0], step)


def test_agents_that_pool_their_experience():
    step, example = agents_step()
    buffer = jreplay.init(example, 1200, streams=(ENVS, AGENTS), view=jreplay.Transitions())
    batch = jreplay.sample(jreplay.add(buffer, step), jax.random.key(0), 32)
    assert (batch.stream % AGENTS == batch.data.action).all()


def test_independent_agents_draw_only_their_own():
    step, example = agents_step()
    options = {"streams": ENVS, "view": jreplay.Transitions()}
    buffers = jax.vmap(lambda: jreplay.init(example, 400, **options), axis_size=AGENTS)()
    buffers = jax.vmap(jreplay.add, in_axes=(0, 1))(buffers, step)
    keys = jax.random.split(jax.random.key(0), AGENTS)
    batches = jax.vmap(lambda buffer, key: jreplay.sample(buffer, key, 32))(buffers, keys)
    assert (batches.data.action == jnp.arange(AGENTS)[:, None]).all()
