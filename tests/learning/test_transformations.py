"""Each kind of learner under `vmap`, on a sharded buffer, and with strict types."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.sharding import AxisType

import jreplay
from jreplay import dqn
from tests.helpers.devices import PREFERRED, over
from tests.helpers.pytrees import types
from tests.helpers.setups import strict
from tests.helpers.tables import DESCENT, KEY, assert_close, moves, tabular, weighted

pytestmark = pytest.mark.usefixtures("exact_products", "cpu_by_default")

OPTIONS = {
    "categorical": {"head": dqn.Categorical(2, -3, 3)},
    "quantiles": {"head": dqn.Quantiles(2)},
    "sum": {"mixer": "sum"},
    "learned": weighted([1, 2], np.arange(8)),
}
each_kind = pytest.mark.parametrize("kind", OPTIONS)


def random_case(kind, rng):
    """Returns a learner and a batch of four rows, one of which is not finite."""
    action = rng.integers(2, size=(4, 2) if "mixer" in OPTIONS[kind] else 4)
    batch = moves(action, [np.nan, *rng.normal(size=3)], 0.5)
    return tabular(*rng.normal(size=(2, 8, 2, 2)), **OPTIONS[kind]), batch


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def sharded(data):
    """Returns a buffer with two of the four rows on each of two devices, which draws them all."""
    example, sampler = jax.tree.map(lambda x: x[0], data), jreplay.Uniform(replace=False)
    buffer = jreplay.init(example, 4, streams=4, sampler=sampler, sharding=over(2, PREFERRED))
    return jreplay.add(buffer, data)


@each_kind
def test_vmap_equals_separate_learners(kind, rng):
    cases = [random_case(kind, rng) for _ in range(2)]
    together = jax.vmap(dqn.learn, (0, 0, None))(*stacked(cases), KEY)
    assert_close(together, stacked([dqn.learn(*case, KEY) for case in cases]))


@each_kind
def test_a_sharded_buffer_teaches_what_its_rows_do(kind, rng):
    learner, batch = random_case(kind, rng)
    got, _, metrics = dqn.update(learner, sharded(batch.data), KEY, 4)
    # Each shard has an equal say, so the one sound row of the first weighs as much as two.
    weight = np.float32([0, 2, 1, 1]) * 3 / 4
    expected, _, expected_metrics = dqn.learn(learner, batch.replace(weight=weight), KEY)
    assert_close((got, metrics), (expected, expected_metrics))


@pytest.mark.parametrize("kind", ["categorical", pytest.param("learned", marks=pytest.mark.long)])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_learn_takes_a_batch_that_is_split_over_devices(kind, axis_type, rng):
    learner, batch = random_case(kind, rng)
    split = jax.device_put(batch, over(2, axis_type))
    assert_close(dqn.learn(learner, split, KEY), dqn.learn(learner, batch, KEY))


def test_a_transform_outside_jit_gets_the_rows_of_all_shards():
    learner, buffer = tabular(np.zeros((8, 2))), sharded(moves([0] * 4, [1, 2, 3, 6], 0).data)

    def centered(data):
        return data.replace(reward=data.reward - data.reward.mean())

    assert dqn.update(learner, buffer, KEY, 4, transform=centered)[2].td_error == 1.5


class Stateful(linen.Module):
    @linen.compact
    def __call__(self, obs):
        is_fixed = not self.is_mutable_collection("batch_stats")
        x = linen.BatchNorm(is_fixed, momentum=0.0, name="norm")(obs["state"])
        return 0 * x[:, :2] + jax.random.normal(self.make_rng("noise"), (1, 1))


def test_shards_draw_their_own_noise_and_share_their_statistics():
    data = moves([0] * 4, 0, 0).data
    variables = Stateful().init({"params": KEY, "noise": KEY}, data.obs)
    options = {"variables": variables, "loss": "squared"}
    learner, _, metrics = dqn.update(
        dqn.init(Stateful(), DESCENT, **options), sharded(data), KEY, 4
    )
    assert_close(dqn.network(learner)["batch_stats"]["norm"]["mean"], [0.25] * 4 + [0] * 4)
    # If both shards had one noise, the mean of the squares would be the square of the mean.
    assert 2 * metrics.loss > metrics.q**2 + 1e-3


@each_kind
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_strict_promotion_keeps_the_types_of_the_state(kind, dtype, rng):
    def cast(tree):
        return jax.tree.map(lambda x: x.astype(dtype) if x.dtype == np.float32 else x, tree)

    learner, batch = random_case(kind, rng)
    learner, batch = learner.replace(params=cast(learner.params)), cast(batch)
    with strict(True):
        after, _, _ = jax.eval_shape(functools.partial(dqn.learn, key=KEY), learner, batch)
    assert types(after) == types(learner)
