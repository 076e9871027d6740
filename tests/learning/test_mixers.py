"""Teams of two agents, against cases worked out by hand."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

from jreplay import dqn
from tests.helpers.networks import nnx
from tests.helpers.tables import KEY, assert_close, change, moves, tabular, weighted

pytestmark = pytest.mark.usefixtures("exact_products")

# [state, agent, action]. In the next state, the online network prefers the actions 1 and 0.
ONLINE = [[[1, 2], [3, 4]], [[0, 1], [1, 0]]]
TARGET = [[[0, 0], [0, 0]], [[10, 6], [2, 8]]]
ACTION = [[1, 0]]  # Worth 2 and 3.
EMPTY = [[0, 0], [0, 0]]


@pytest.mark.parametrize(
    ("double", "next_legal", "future"),
    [
        (True, True, 6 + 2),
        (False, True, 10 + 8),
        (True, [[True, False], [True, True]], 10 + 2),
        (True, [[True, True], [False, False]], 6),
        (True, False, 0),
    ],
)
def test_the_sum_by_hand(double, next_legal, future):
    before = tabular(ONLINE, TARGET, mixer="sum", loss="squared", double=double)
    after, errors, metrics = dqn.learn(before, moves(ACTION, 3, 0.5, next_legal=next_legal), KEY)
    error = 3 + 0.5 * future - (2 + 3)
    assert_close(change(before, after)["table"], [[[0, error], [error, 0]], EMPTY])
    assert_close((errors, metrics.q, metrics.loss), ([error], 5, error**2 / 2))


def test_an_agent_without_a_legal_action_adds_nothing():
    before = tabular(ONLINE, TARGET, mixer="sum", loss="squared")
    batch = moves(ACTION, 3, 0, legal=[[True, True], [False, False]])
    after, _, _ = dqn.learn(before, batch, KEY)
    assert_close(change(before, after)["table"], [[[0, 3 - 2], [0, 0]], EMPTY])


def in_nnx(weights, bias):
    class Weighted(nnx.Module):
        def __init__(self):
            self.weights, self.bias = nnx.Param(jnp.float32(weights)), nnx.Param(jnp.float32(bias))

        def __call__(self, q, obs):
            return q @ self.weights[...] + obs["state"] @ self.bias[...]

    return {"mixer": Weighted()}


@pytest.mark.parametrize("mixer", [weighted, in_nnx])
@pytest.mark.parametrize(("next_legal", "future"), [(True, 1 * 6 + 3 * 2 + 4), (False, 0)])
def test_a_mixer_learns_and_has_a_target_copy(mixer, next_legal, future):
    options = mixer(np.array([2, 0.5]), np.array([1, 100]))
    before = tabular(ONLINE, TARGET, loss="squared", tau=0.5, **options)
    copy = {"weights": jnp.float32(np.array([1, 3])), "bias": jnp.float32(np.array([-100, 4]))}
    before = before.replace(target_params=before.target_params | {"mixer": copy})
    after, errors, _ = dqn.learn(before, moves(ACTION, 0.5, 0.5, next_legal=next_legal), KEY)

    error = 0.5 + 0.5 * future - (2 * 2 + 0.5 * 3 + 1)
    assert_close(errors, [error])
    assert_close(
        change(before, after),
        {
            "network": {"table": [[[0, 2 * error], [0.5 * error, 0]], EMPTY]},
            "mixer": {"weights": [2 * error, 3 * error], "bias": [error, 0]},
        },
    )
    assert_close(after.target_params["mixer"]["bias"], [(-100 + 1 + error) / 2, (4 + 100) / 2])


def test_agents_act_on_their_own_values_without_the_mixer():
    learner = tabular(ONLINE, **weighted([2, 2], [1, 1]))
    q = dqn.q_values(learner, moves(ACTION, 0, 0, legal=[[True, False], [True, True]]).data.obs)
    assert q.tolist() == [[[1, -np.inf], [3, 4]]]
    assert dqn.epsilon_greedy(KEY, q, 0).tolist() == [[0, 1]]
    assert_close(dqn.network(learner), {"params": {"table": ONLINE}})


class Column(linen.Module):
    def __call__(self, q, obs):
        return q.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("table", "options", "action", "message"),
    [
        (ONLINE, {"mixer": "mean"}, ACTION, "mixer must be 'sum' or a Flax module"),
        (ONLINE, {"mixer": Column()}, ACTION, r"needs mixer_variables=mixer\.init\(key, q, obs\)"),
        (ONLINE, {"mixer": "sum", "mixer_variables": {}}, ACTION, "is for a Linen mixer"),
        (ONLINE, weighted([1, 1], [0, 0]) | {"mixer": Column()}, ACTION, "one value for each row"),
        (ONLINE, {"mixer": "sum"}, [1], "one action per agent"),
        (ONLINE[0], {"mixer": "sum"}, [1], r"must return \[B, agents, actions\]"),
        (ONLINE, {}, ACTION, "for an axis of agents, mixer="),
    ],
)
def test_refusals(table, options, action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dqn.learn(tabular(table, **options), moves(action, 0, 1), KEY)
