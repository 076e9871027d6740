"""Learners whose network is a table, so that an update can be worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

import jreplay
from jreplay import dqn

KEY = jax.random.key(0)
# With this optimizer, an update moves the parameters by exactly minus the gradient.
DESCENT = optax.sgd(1.0)


class Table(linen.Module):
    """Looks up a one-hot "state", and gives `-inf` for the actions that are not "legal"."""

    def __call__(self, obs):
        values = jnp.tensordot(obs["state"], self.get_variable("params", "table"), 1)
        legal = jnp.expand_dims(obs["legal"], range(obs["legal"].ndim, values.ndim))
        return jnp.where(legal, values, -jnp.inf)


class Weighted(linen.Module):
    """A mixer: a weighted sum of the agents' values, plus a bias for each state."""

    def __call__(self, q, obs):
        weights, bias = (self.get_variable("params", name) for name in ("weights", "bias"))
        return q @ weights.astype(q.dtype) + (obs["state"] @ bias).astype(q.dtype)


def tabular(online, target=None, **options):
    """Returns a learner for tables `[states, ...]`. The target's is the online one by default."""
    variables = {"params": {"table": np.float32(online)}}
    learner = dqn.init(Table(), DESCENT, variables=variables, **options)
    if target is None:
        return learner
    table = {"table": jnp.asarray(target, jnp.float32)}
    has_parts = "mixer" in learner.params
    return learner.replace(
        target_params=learner.target_params | {"network": table} if has_parts else table
    )


def weighted(weights, bias):
    """Returns the options of `dqn.init` for a `Weighted` mixer."""
    params = {"weights": np.float32(weights), "bias": np.float32(bias)}
    return {"mixer": Weighted(), "mixer_variables": {"params": params}}


def batch_of(obs, action, reward, discount, next_obs, weight=1.0):
    rows = len(action)
    ones = np.ones(rows, np.float32)
    data = jreplay.Transition(
        obs=obs,
        action=np.int32(action),
        reward=ones * np.float32(reward),
        discount=ones * np.float32(discount),
        next_obs=next_obs,
        steps=np.ones(rows, np.int32),
    )
    return jreplay.Batch(
        data=data,
        id=None,
        stream=np.zeros(rows, np.int32),
        probability=ones,
        weight=ones * np.float32(weight),
        valid=np.ones(rows, bool),
    )


def moves(action, reward, discount, *, actions=2, legal=True, next_legal=True, weight=1.0):
    """Returns a batch of B rows for a table of 2B states. Row i goes from state i to B + i."""
    states = np.split(np.eye(2 * len(action), dtype=np.float32), 2)
    obs, next_obs = (
        {"state": state, "legal": np.broadcast_to(np.bool_(mask), (*np.shape(action), actions))}
        for state, mask in zip(states, (legal, next_legal), strict=True)
    )
    return batch_of(obs, action, reward, discount, next_obs, weight)


def change(before, after):
    """Returns how far each parameter moved."""
    return jax.tree.map(lambda old, new: np.subtract(new, old), before.params, after.params)


def assert_close(got, expected, atol=1e-5):
    """Compares pytrees. In `expected`, nested lists may stand for arrays."""
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=atol), got, expected)
