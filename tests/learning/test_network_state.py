"""Random streams and batch statistics, in NNX and in Linen."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, serialization

from jreplay import dqn
from tests.helpers.networks import nnx
from tests.helpers.pytrees import assert_same, types
from tests.helpers.tables import KEY, assert_close, batch_of

pytestmark = pytest.mark.usefixtures("exact_products")

FROZEN = optax.sgd(0.0)
OTHER_KEY = jax.random.key(1)
ONES = np.ones((256, 1), np.float32)
OBS = np.float32([[1], [3], [5], [7]])  # The mean is 4, and the variance 5.


class Layer(linen.Module):
    kind: str

    @linen.compact
    def __call__(self, x):
        if self.kind == "batch_stats":
            is_fixed = not self.is_mutable_collection("batch_stats")
            return linen.BatchNorm(is_fixed, momentum=0.5, epsilon=0)(x)
        x *= self.param("scale", lambda _: jnp.ones(()))
        if self.kind == "dropout":
            return linen.Dropout(0.5, deterministic=not self.has_rng("dropout"))(x)
        return x + jax.random.normal(self.make_rng("noise"), x.shape)


def in_linen(kind, **options):
    variables = Layer(kind).init({"params": KEY, "noise": KEY}, OBS)
    return dqn.init(Layer(kind), FROZEN, variables=variables, **options)


@functools.cache
def nnx_layer(kind):
    class Random(nnx.Module):
        def __init__(self):
            self.scale = nnx.Param(jnp.ones(()))
            if kind == "dropout":
                self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
            else:
                self.rngs = nnx.Rngs(noise=0)

        def __call__(self, x):
            x *= self.scale[...]
            if kind == "dropout":
                return self.dropout(x)
            return x + jax.random.normal(self.rngs.noise(), x.shape)

    if kind == "batch_stats":
        return nnx.BatchNorm(1, momentum=0.5, epsilon=0, rngs=nnx.Rngs(0))
    return Random()


def in_nnx(kind, **options):
    """Returns a learner with one action, whose value is the observation after one layer."""
    return dqn.init(nnx_layer(kind), FROZEN, **options)


in_both = pytest.mark.parametrize("make", [in_nnx, in_linen])


def statistics(learner):
    network = dqn.network(learner)
    if isinstance(network, dict):
        return [network["batch_stats"]["BatchNorm_0"][name][0] for name in ("mean", "var")]
    return [network.mean[0], network.var[0]]


@in_both
def test_noise_follows_the_key_and_is_never_silently_repeated(make):
    learner = make("noise", rngs="noise")
    first, again, other = (dqn.q_values(learner, ONES, key=k) for k in (KEY, KEY, OTHER_KEY))
    assert_same(again, first)
    assert np.std(first - other) == pytest.approx(2**0.5, rel=0.2)
    with pytest.raises(ValueError, match=r"key= to dqn\.q_values"):
        dqn.q_values(learner, ONES)


@in_both
def test_each_pass_of_each_update_has_its_own_noise(make):
    learner, batch = make("noise"), batch_of(ONES, [0] * 256, 0, 1, ONES)
    first, second = (dqn.learn(learner, batch, key)[1] for key in (KEY, OTHER_KEY))
    # An error is the target's noise minus the prediction's. Shared noise would cancel.
    assert np.std(first) == pytest.approx(2**0.5, rel=0.2)
    assert np.std(first - second) == pytest.approx(2, rel=0.2)


@in_both
def test_dropout_is_on_where_there_is_a_key(make):
    learner = make("dropout", rngs=("dropout",))
    assert np.unique(dqn.q_values(learner, ONES)).tolist() == [1]
    assert np.unique(dqn.q_values(learner, ONES, key=KEY)).tolist() == [0, 2]
    errors = dqn.learn(learner, batch_of(ONES, [0] * 256, 0, 0, ONES), KEY)[1]
    assert np.unique(errors).tolist() == [-2, 0]


@in_both
def test_batch_statistics_by_hand(make):
    before = make("batch_stats", mutable="batch_stats", tau=0.25)
    batch = batch_of(OBS, [0] * 4, 0, 1, OBS + 10)
    after, errors, _ = dqn.learn(before, batch, KEY)
    assert types(after) == types(before)
    # The pass that learns uses the batch's statistics, and the target network its own: 0 and 1.
    predicted = (OBS[:, 0] - 4) / 5**0.5
    assert_close(errors, OBS[:, 0] + 10 - predicted)
    assert_close(statistics(after), [(0 + 4) / 2, (1 + 5) / 2])
    assert_close(dqn.q_values(after, OBS), (OBS - 2) / 3**0.5)
    # The target's have moved a quarter of the way to 2 and 3.
    assert_close(dqn.learn(after, batch, KEY)[1], (OBS[:, 0] + 10 - 0.5) / 1.5**0.5 - predicted)


@in_both
def test_statistics_see_only_the_rows_that_count(make):
    before = make("batch_stats", mutable="batch_stats")
    batch = batch_of(np.float32([[np.nan], [3], [5], [999]]), [0] * 4, 0, 1, OBS)
    after, _, _ = dqn.learn(before, batch.replace(valid=np.bool_([1, 1, 1, 0])), KEY)
    assert_close(statistics(after), [(0 + 4) / 2, (1 + 1) / 2])
    assert_same(dqn.learn(before, batch.replace(valid=np.zeros(4, bool)), KEY)[0], before)


@in_both
def test_statistics_are_saved(make):
    fresh = make("batch_stats", mutable="batch_stats")
    trained, _, _ = dqn.learn(fresh, batch_of(OBS, [0] * 4, 0, 1, OBS), KEY)
    assert_same(serialization.from_bytes(fresh, serialization.to_bytes(trained)), trained)


def test_a_type_of_nnx_variable_may_be_mutable_beside_one_that_a_pass_makes():
    class Count(nnx.Variable):
        pass

    class Counting(nnx.Module):
        def __init__(self):
            self.scale, self.passes = nnx.Param(jnp.ones(())), Count(jnp.int32(0))

        def __call__(self, x):
            nnx.update(self, jax.tree.map(lambda n: n + 1, nnx.state(self, Count)))
            self.a_new_variable = nnx.Intermediate(jnp.int32(9))
            return x * self.scale[...]

    learner = dqn.init(Counting(), FROZEN, mutable=Count)
    for _ in range(2):
        learner, _, _ = dqn.learn(learner, batch_of(OBS, [0] * 4, 0, 1, OBS), KEY)
    assert dqn.network(learner).passes[...] == 2
    with pytest.raises(ValueError, match="pass mutable=Count"):
        dqn.learn(dqn.init(Counting(), FROZEN), batch_of(OBS, [0] * 4, 0, 1, OBS), KEY)


@in_both
def test_by_default_the_target_network_reads_the_online_statistics(make):
    batch = batch_of(OBS, [0] * 4, 0, 1, OBS + 10)
    after, _, _ = dqn.learn(make("batch_stats"), batch, KEY)
    assert_close(statistics(after), [2, 3])
    predicted = (OBS[:, 0] - 4) / 5**0.5
    assert_close(dqn.learn(after, batch, KEY)[1], (OBS[:, 0] + 10 - 2) / 3**0.5 - predicted)


def test_without_a_key_an_nnx_layer_that_always_draws_has_new_noise_after_each_update():
    before = in_nnx("noise")
    after, _, _ = dqn.learn(before, batch_of(ONES, [0] * 256, 0, 1, ONES), KEY)
    first, second = dqn.q_values(before, ONES), dqn.q_values(after, ONES)
    assert np.std(first - second) == pytest.approx(2**0.5, rel=0.2)


def linen_norm(**options):
    network = linen.Sequential([linen.BatchNorm(use_running_average=True)])
    learner = dqn.init(network, FROZEN, variables=network.init(KEY, OBS), **options)
    dqn.learn(learner, batch_of(OBS, [0] * 4, 0, 1, OBS), KEY)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: in_nnx("noise", rngs="nois"), r"streams that the network holds are \['noise'\]"),
        (lambda: in_linen("noise", rngs=KEY), "rngs must be a name or a tuple of names"),
        (lambda: in_linen("noise", mutable=True), "mutable must be a name or a tuple of names"),
        (lambda: in_linen("noise", mutable="batch_stats"), "there are no such variables"),
        (lambda: in_linen("noise", mutable="params"), "there are no such variables"),
        (lambda: dqn.q_values(in_linen("noise", rngs=()), OBS, key=KEY), "name the stream"),
        (lambda: linen_norm(mutable="batch_stats"), "but does not change it"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
