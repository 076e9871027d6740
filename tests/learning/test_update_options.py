"""`learn` on batches from elsewhere, and the options that hold for one `update`."""

import jax
import numpy as np
import pytest

import jreplay
from jreplay import dqn
from tests.helpers.tables import KEY, assert_close, moves, tabular

pytestmark = pytest.mark.usefixtures("exact_products")

TABLE = [[1, 0], [4, 0], [16, 0]]


def step(state, reward):
    obs, next_obs = (
        {"state": np.eye(3, dtype=np.float32)[i], "legal": np.ones(2, bool)}
        for i in (state, state + 1)
    )
    return jreplay.Step(
        obs=obs, action=0, reward=reward, next_obs=next_obs, terminated=False, truncated=state == 1
    )


OPTIONS = {
    "view": jreplay.Transitions(n=2, gamma=0.5),
    "sampler": jreplay.Prioritized(alpha=1, eps=0),
}


def holding(reward=2.0):
    """Only the first of the two steps is ever drawn."""
    buffer = jreplay.add(jreplay.init(step(0, 0.0), 8, **OPTIONS), step(0, reward), priority=1.0)
    return jreplay.add(buffer, step(1, 6.0), priority=0.0)


def rescaled(data, scale):
    return data.replace(reward=data.reward * scale["reward"])


@pytest.mark.parametrize(
    ("n", "gamma", "scale", "target"),
    [
        (2, 0.5, 1.0, 2 + 0.5 * 6 + 0.25 * 16),
        (1, 0.5, 1.0, 2 + 0.5 * 4),
        (2, 0.25, 1.0, 2 + 0.25 * 6 + 16 / 16),
        (1, 0.5, 10.0, 20 + 0.5 * 4),
    ],
)
def test_n_gamma_and_the_arguments_of_the_transform_hold_for_one_update(n, gamma, scale, target):
    options = {"n": n, "gamma": gamma, "transform_args": ({"reward": scale},)}
    _, _, metrics = dqn.update(tabular(TABLE), holding(), KEY, 2, transform=rescaled, **options)
    assert_close(metrics.td_error, target - 1)


def test_learn_on_a_mixed_batch_gives_errors_for_each_buffer():
    @jax.jit
    def run(learner, buffers):
        batch = jreplay.sample_mixed(buffers, KEY, (3, 1))
        learner, errors, _ = dqn.learn(learner, batch, KEY)
        buffers = jreplay.update_mixed(buffers, batch.id, errors)
        return learner, [jreplay.entries(buffer).priority.max() for buffer in buffers]

    learner, priorities = run(tabular(TABLE, loss="squared"), (holding(), holding(-10.0)))
    assert_close(priorities, [8, 4])
    assert_close(learner.params["table"][0], [1 + (3 * 8 - 4) / 4, 0])


BATCH = moves([0], 0, 0)


def update(**options):
    dqn.update(tabular(TABLE), holding(), KEY, 2, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: update(n=3), "n must be"),
        (lambda: update(gamma=2), "gamma must be"),
        (lambda: update(transform=rescaled, transform_args={}), r"transform_args=\(value,\)"),
        (lambda: update(transform_args=(1,)), "Pass that too"),
        (lambda: dqn.learn(tabular(np.eye(2)), BATCH.data, KEY), "the whole Batch"),
        (lambda: dqn.learn(tabular(np.eye(2)), BATCH.replace(data={}), KEY), "data is a dict"),
        (lambda: dqn.learn(tabular(np.eye(2)), BATCH, 0), "key must be"),
        (
            lambda: dqn.learn(tabular(np.eye(2)), BATCH.replace(weight=np.ones((1, 1))), KEY),
            r"batch\.weight must have shape \(1,\)",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
