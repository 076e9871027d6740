"""`jax.jit(jax.vmap(train))(keys)`, with the keys split over a mesh as `jax.make_mesh` gives it."""

import contextlib
import functools

import jax
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jreplay
import jreplay.flashbax as fbx
from jreplay import dqn
from tests.helpers.devices import cpu_mesh, over
from tests.helpers.networks import linear_learner
from tests.helpers.setups import KEY, SETUPS, constant_steps, every_verb
from tests.helpers.versions import set_mesh

pytestmark = pytest.mark.usefixtures("cpu_by_default")


def split_keys():
    return jax.device_put(jax.random.split(KEY, 8), over(4, AxisType.Explicit))


@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.long_in_other_layouts
def test_every_verb_can_be_traced(name, layout):
    batch, _ = jax.eval_shape(jax.vmap(functools.partial(every_verb, SETUPS[name])), split_keys())
    assert batch.valid.shape == (8, 4)


def train_dqn(key):
    obs = jax.random.normal(key, (2,))
    example, sampler = constant_steps(1.0).replace(obs=obs), jreplay.Prioritized()
    buffer = jreplay.init(example, 16, view=jreplay.Transitions(), sampler=sampler)

    def turn(carry, key):
        learner, buffer, obs = carry
        action = dqn.epsilon_greedy(key, dqn.q_values(learner, obs[None]), 0.5)[0]
        next_obs = jax.random.normal(key, (2,))
        buffer = jreplay.add(buffer, example.replace(obs=obs, action=action, next_obs=next_obs))
        learner, buffer, metrics = dqn.update(learner, buffer, key, 2)
        learner, errors, _ = dqn.learn(learner, jreplay.sample(buffer, key, 2), key)
        return (learner, buffer, next_obs), (metrics.loss, errors)

    learner = linear_learner(key, 2, optax.adam(0.01))
    return lax.scan(turn, (learner, buffer, obs), jax.random.split(key, 5))[1]


def train_drop_in(key):
    buffer = fbx.make_prioritised_flat_buffer(16, 2, 4)

    def turn(state, key):
        state = buffer.add(state, jax.random.uniform(key))
        batch = buffer.sample(state, key)
        return buffer.set_priorities(state, batch.indices, batch.experience.first), batch

    return lax.scan(turn, buffer.init(0.0), jax.random.split(key, 5))[1]


def act_on_pixels(key):
    class Network(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Conv(2, (2, 2))(x).sum((1, 2))

    obs, weights = jax.random.normal(key, (3, 4, 4, 1)), jax.random.normal(key, (2, 2, 1, 2))
    variables = {"params": {"Conv_0": {"kernel": weights, "bias": weights[0, 0, 0]}}}
    return dqn.q_values(dqn.init(Network(), optax.sgd(0.1), variables=variables), obs)


def use_module_functions(key):
    module = fbx.trajectory_buffer
    state = module.add(module.init(jax.random.normal(key), 2, 8), jax.random.normal(key, (2, 3)))
    return module.sample(state, key, 2, 2, 1)


@pytest.mark.parametrize(
    ("train", "sets_mesh"),
    [
        (train_dqn, False),
        (train_drop_in, True),
        (act_on_pixels, True),
        (use_module_functions, True),
    ],
)
def test_each_seed_trains_as_on_one_device(train, sets_mesh):
    keys, run = split_keys(), jax.jit(jax.vmap(train))
    with set_mesh(keys.sharding.mesh) if sets_mesh else contextlib.nullcontext():
        got = run(keys)
    expected = run(jax.random.split(KEY, 8))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)
        assert a.addressable_shards[0].data.shape[0] == 2 and np.any(b)


def test_seeds_take_one_axis_of_a_mesh_and_shards_another():
    mesh = cpu_mesh((2, 2), ("seeds", "data"), AxisType.Explicit, AxisType.Explicit)
    seeds, data = (NamedSharding(mesh, PartitionSpec(axis)) for axis in mesh.axis_names)

    def run(key):
        items = jax.random.normal(key, (2,))
        buffer = jreplay.init(0.0, 16, streams=2, sampler=jreplay.Prioritized(), sharding=data)
        return items, jreplay.sample(jreplay.add(buffer, items), key, 2).data

    with set_mesh(mesh):
        items, drawn = jax.jit(jax.vmap(run))(jax.device_put(jax.random.split(KEY, 4), seeds))
    np.testing.assert_array_equal(drawn, items)  # Each shard has one item, and draws one row.
