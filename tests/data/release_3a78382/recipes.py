"""What the files in this folder hold. This runs on commit 3a78382 and on every later one.

The pickled learners refer to this module's names, so neither they nor the module may be renamed.
"""

import collections

import jax
import numpy as np
import optax
from flax import linen

import jreplay
import jreplay.flashbax as fbx
from jreplay import dqn
from tests.data.release_0_1.recipes import descend, history, start_descent

BATCH, CAPACITY, STEPS = 48, 24, 17
BUFFERS = {
    "queue": {"sampler": jreplay.Uniform(replace=False), "when_full": jreplay.Reject()},
    "windows": {
        "view": jreplay.Windows(3, stride=2),
        "sampler": jreplay.Prioritized(normalize="buffer", initial="max_stored"),
    },
    "transitions": {
        "view": jreplay.Transitions(n=2, gamma=0.5, stack=2, pad="reset"),
        "sampler": jreplay.Recent(3, beta=0.5),
    },
    "sequences": {
        "view": jreplay.Sequences(2, burn_in=1, stride=2, cross_episodes=True),
        "sampler": jreplay.Ranked(alpha=0.5),
    },
    "hindsight": {"view": jreplay.Hindsight(3, gamma=0.9, future_discount=0.5)},
}
# The others have the same arrays in both layouts.
ON_A_GPU = ("windows", "sequences")
BY_PRIORITY = jreplay.Prioritized(alpha=1, eps=0)
LIMIT = jreplay.RateLimit(2, min_size=2, tolerance=1)
SETTINGS = [
    *(setting for options in BUFFERS.values() for setting in options.values()),
    jreplay.Items(),
    jreplay.Hindsight(2),
    jreplay.Uniform(),
    jreplay.Overwrite(),
    LIMIT,
    dqn.Categorical(3, 0.0, 4.0),
    dqn.Quantiles(3),
]


def as_written(columns, name):
    if name in ("queue", "windows"):
        return columns
    fields = {field: column for field, column in columns.items() if field != "uid"}
    return jreplay.Step(action=columns["uid"], **fields)


def empty(name):
    if name == "reservoir":
        return jreplay.init(
            0, 4, sampler=BY_PRIORITY, when_full=jreplay.Reservoir(np.ones(2, "u4"))
        )
    example = jax.tree.map(lambda column: column[0, 0], history(1)[0])
    return jreplay.init(as_written(example, name), CAPACITY, streams=2, **BUFFERS[name])


def in_order(x):
    """An observation as Gymnasium gives it, whose keys are not sorted."""
    return collections.OrderedDict(velocity=x, position=collections.OrderedDict({2: -x, 1: 2 * x}))


def frame(number):
    """An item that is large enough to be compressed."""
    return np.full(512, number, np.uint8)


def step(t):
    """Step `t` of an episode that never ends."""
    flags = {"terminated": False, "truncated": False}
    return jreplay.Step(obs=float(t), action=t, reward=1.0, next_obs=t + 1.0, **flags)


def drop_ins():
    """The functions of each kind of state. All but `item` take two streams of time."""
    lengths = {"min_length_time_axis": 2, "max_length_time_axis": 6}
    return {
        "item": fbx.make_item_buffer(6, 1, 4, add_batches=True),
        "flat": fbx.make_flat_buffer(12, 2, 8, add_sequences=True, add_batch_size=2),
        "prioritised": fbx.make_prioritised_trajectory_buffer(
            2, 8, 2, 1, priority_exponent=1.0, **lengths
        ),
        "queue": fbx.make_trajectory_queue(6, 2, 4, 2),
    }


ADDED = np.array([[1, 2, 3, 4], [11, 12, 13, 14]], np.int32)
LEARNERS = {
    "plain": {"loss": "squared"},
    "categorical": {"head": dqn.Categorical(3, 0.0, 4.0)},
    "quantiles": {"head": dqn.Quantiles(3)},
    "team": {"loss": "squared", "mixer": "sum"},
}


class Table(linen.Module):
    """The kernel's row for each one-hot state."""

    @linen.compact
    def __call__(self, obs):
        return jax.numpy.tensordot(obs, self.variables["params"]["kernel"], 1)


def learner(name):
    options = LEARNERS[name]
    kernel = np.zeros((2, 2, 3) if "head" in options else (2, 2), np.float32)
    optimizer = optax.GradientTransformation(start_descent, descend)
    return dqn.init(
        Table(), optimizer, variables={"params": {"kernel": kernel}}, tau=0.5, **options
    )


def learn(learner, name):
    """One update towards a return of 3 for action 1 in state 0. A team has one agent."""
    agents = (1,) if name == "team" else ()
    obs, action = np.float32([1, 0]).reshape(*agents, 2), np.ones(agents, np.int32)
    flags = {"terminated": True, "truncated": False}
    last = jreplay.Step(obs=obs, action=action, reward=3.0, next_obs=obs, **flags)
    buffer = jreplay.add(jreplay.init(last, 4, view=jreplay.Transitions()), last)
    return dqn.update(learner, buffer, jax.random.key(0), 1)[0]
