"""A row that is not finite must count for as little as a row that was never drawn."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import jreplay
from jreplay import dqn
from tests.helpers.networks import linear_learner
from tests.helpers.pytrees import assert_same
from tests.helpers.tables import DESCENT, KEY, assert_close, batch_of, moves, tabular, weighted

pytestmark = pytest.mark.usefixtures("exact_products")

KINDS = {
    "scalar": ((2,), {"loss": "squared"}),
    "categorical": ((2, 3), {"head": dqn.Categorical(3, -2, 2)}),
    "quantiles": ((2, 3), {"head": dqn.Quantiles(3)}),
    "mixer": ((2, 2), weighted([1, 2], np.arange(6))),
}


def spoil(batch, where, value):
    """Puts the value into the middle row of a field."""
    batch = jax.tree.map(np.array, batch)
    leaf = getattr(batch if where == "weight" else batch.data, where)
    (leaf["state"] if isinstance(leaf, dict) else leaf)[1] = value
    return batch


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("where", ["reward", "discount", "obs", "next_obs", "weight"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_bad_row_is_left_out(kind, where, value, rng):
    shape, options = KINDS[kind]
    learner = tabular(rng.normal(size=(6, *shape)), **options)
    batch = moves(rng.integers(2, size=(3, 2) if kind == "mixer" else 3), [1, 2, 3], 0.5)
    got = dqn.learn(learner, spoil(batch, where, value), KEY)
    learner, errors, metrics = dqn.learn(learner, jax.tree.map(lambda x: x[::2], batch), KEY)
    assert_close(got, (learner, np.insert(np.asarray(errors), 1, 0), metrics))
    assert metrics.learned


@pytest.mark.parametrize(
    ("batch", "errors"),
    [
        pytest.param(moves([0] * 3, [1, 1e30, 1], 0), [1, 0, 1], id="the loss overflows"),
        pytest.param(moves([0] * 3, 1, 0, legal=[[1], [0], [1]]), [1, 0, 1], id="illegal action"),
        pytest.param(spoil(moves([0] * 3, 1, 0), "next_obs", np.nan), [1, 1, 1], id="terminal"),
        pytest.param(moves([0] * 3, 1, 0.9, next_legal=False), [1, 1, 1], id="none legal next"),
    ],
)
def test_which_rows_count(batch, errors):
    learner, got, _ = dqn.learn(tabular(np.zeros((6, 2)), loss="squared"), batch, KEY)
    assert_close(got, errors)
    assert_close(learner.params["table"][:3, 0], np.divide(errors, sum(errors)))


class Masked(linen.Module):
    """Gives zeros for two actions, plus the observation's mask."""

    atoms: tuple[int, ...]

    @linen.compact
    def __call__(self, obs):
        layer = linen.DenseGeneral((2, *self.atoms), kernel_init=linen.initializers.zeros)
        return layer(obs["state"] * obs["scale"]) + obs["mask"]


@pytest.mark.parametrize(("atoms", "shape"), [((), (2,)), ((), (1, 2)), ((4,), (3, 2, 1))])
def test_an_observation_may_hold_a_mask_that_broadcasts_and_a_python_number(atoms, shape):
    mask = np.float32([0, -np.inf]).reshape(2, *[1] * len(atoms))
    obs = {"state": np.ones((3, 1), "f"), "scale": 0.5, "mask": np.broadcast_to(mask, shape)}
    network, head = Masked(atoms), dqn.Quantiles(*atoms) if atoms else None
    learner = dqn.init(network, DESCENT, variables=network.init(KEY, obs), head=head)
    data = batch_of(obs, [0] * 3, 1, 0.5, obs).data
    buffer = jreplay.add(jreplay.init(0, 4), 0)
    metrics = dqn.update(learner, buffer, KEY, 3, min_size=1, transform=lambda _: data)[2]
    assert metrics.learned and metrics.td_error == 1


def test_a_batch_of_bad_rows_changes_nothing():
    before = tabular(np.ones((6, 2)), loss="squared")
    after, errors, metrics = dqn.learn(before, moves([0] * 3, np.nan, 0.5), KEY)
    assert_same(after, before)
    assert not metrics.learned and not errors.any()


class Root(linen.Module):
    """Its values are finite at 0, but their gradient is not. It adds a mask to them."""

    def __call__(self, obs):
        return jnp.sqrt(self.get_variable("params", "square"))[None] + obs


@pytest.mark.parametrize(("square", "learned"), [(0.0, False), (1.0, True)])
def test_a_gradient_that_is_not_finite_skips_the_step(square, learned):
    before = dqn.init(Root(), DESCENT, variables={"params": {"square": np.full(2, square)}})
    mask = np.float32([[0, -np.inf]])
    after, errors, metrics = dqn.learn(before, batch_of(mask, [0], 3, 1, mask), KEY)
    assert (metrics.learned, after.updates, errors[0]) == (learned, int(learned), 3)
    if not learned:
        assert_same(after, before)


def test_q_targets_values_an_observation_without_legal_actions_at_zero():
    data = moves([0], 3, 0.5).data
    assert dqn.q_targets([[7, 8]], data, np.full((1, 2), -np.inf)).tolist() == [[3, 8]]


def test_one_bad_reward_among_a_thousand_loses_its_priority_and_the_run_goes_on():
    obs, reward = np.ones((1000, 1), np.float32), np.ones(1000, np.float32)
    reward[500] = np.nan
    yes = np.ones(1000, bool)
    steps = jreplay.Step(
        obs=obs, action=0 * yes, reward=reward, next_obs=obs, terminated=yes, truncated=~yes
    )
    example = jax.tree.map(lambda x: x[0], steps)

    @jax.jit
    def run(learner):
        view, sampler = jreplay.Transitions(), jreplay.Prioritized()
        buffer = jreplay.extend(jreplay.init(example, 2048, view=view, sampler=sampler), steps)

        def turn(carry, key):
            *carry, metrics = dqn.update(*carry, key, 64)
            return carry, metrics

        (learner, buffer), metrics = jax.lax.scan(
            turn, [learner, buffer], jax.random.split(KEY, 99)
        )
        entries = jreplay.entries(buffer)
        is_bad = jnp.isnan(jreplay.read(buffer, entries.id).data.reward)
        return dqn.q_values(learner, obs[:1]), metrics, entries.priority, is_bad

    q, metrics, priority, is_bad = jax.device_get(run(linear_learner(KEY, 1, optax.sgd(0.1))))
    assert q[0, 0] == pytest.approx(1, abs=0.05)
    assert metrics.learned.all() and np.isfinite(metrics.loss).all()
    assert priority[is_bad].tolist() == [0]
