"""What the files in this folder hold. This runs on release 0.1 and on every later one.

The pickled learner refers to this module's names, so neither they nor the module may be renamed.
"""

import jax
import numpy as np
import optax
from flax import linen

import jreplay
from jreplay import dqn

BATCH = 48
MOMENTUM = optax.sgd(0.5, momentum=0.5)
# Each is a capacity, the steps written to each of two streams, and the options of `init`.
BUFFERS = {
    "items": (10, 9, {}),
    "queue": (10, 9, {"sampler": jreplay.Uniform(replace=False), "when_full": jreplay.Reject()}),
    "transitions": (
        24,
        17,
        {
            "view": jreplay.Transitions(n=2, gamma=0.5, stack=2),
            "sampler": jreplay.Prioritized(alpha=0.8, beta=0.5, eps=0.01, normalize="buffer"),
        },
    ),
    "sequences": (
        24,
        17,
        {
            "view": jreplay.Sequences(2, burn_in=1, stride=2, cross_episodes=True),
            "sampler": jreplay.Ranked(alpha=0.5, normalize="buffer"),
        },
    ),
    "hindsight": (
        24,
        17,
        {
            "view": jreplay.Hindsight(3, gamma=0.9),
            "sampler": jreplay.Prioritized(stratified=False, normalize="none"),
        },
    ),
    # Above 32,768 positions, the rank order keeps two logs of edits.
    "ranked_with_logs": (33_000, 700, {"sampler": jreplay.Ranked()}),
}
SETTINGS = [
    jreplay.Items(),
    jreplay.Transitions(n=3, gamma=0.5, stack=4),
    jreplay.Sequences(5, burn_in=2, stride=3, cross_episodes=True, stack=2, time_major=True),
    jreplay.Hindsight(7, gamma=0.25),
    jreplay.Uniform(replace=False),
    jreplay.Prioritized(alpha=0.5, beta=0.25, eps=0.125, stratified=False, normalize="buffer"),
    jreplay.Ranked(alpha=0.5, beta=0.25, stratified=False, normalize="none"),
    jreplay.Overwrite(),
    jreplay.Reject(),
]


def history(steps):
    """The columns, masks and priorities of so many steps in two streams. The uids count from 1."""
    uid = np.arange(1, 2 * steps + 1, dtype=np.int32).reshape(steps, 2)
    columns = {
        "uid": uid,
        "obs": np.float32(uid + 0.25),
        "next_obs": np.float32(uid + 0.5),
        "reward": np.float32(uid % 5 - 2),
        "terminated": uid % 9 == 0,
        "truncated": uid % 14 == 0,
        "extras": -uid,
    }
    return columns, uid % 11 != 0, np.where(uid == 5, np.nan, uid * 7 % 23 / 4)


def as_written(columns, options):
    if "view" not in options:
        return columns
    fields = {name: column for name, column in columns.items() if name != "uid"}
    return jreplay.Step(action=columns["uid"], **fields)


def empty(name):
    capacity, _, options = BUFFERS[name]
    example = jax.tree.map(lambda column: column[0, 0], history(1)[0])
    return jreplay.init(as_written(example, options), capacity, streams=2, **options)


def empty_reservoir(seed):
    rule, sampler = jreplay.Reservoir(jax.random.key(seed)), jreplay.Prioritized(alpha=1, eps=0)
    return jreplay.init(0, 4, sampler=sampler, when_full=rule)


class Table(linen.Module):
    """Action values `[state, action]` for one-hot states."""

    @linen.compact
    def __call__(self, obs):
        return obs @ self.variables["params"]["kernel"]


# Optax's own optimizers are closures, which pickle refuses. These two are descent at rate 0.5.
def start_descent(params):
    return ()


def descend(gradients, state, params=None):
    return jax.tree.map(lambda gradient: -0.5 * gradient, gradients), state


def linen_learner(optimizer=optax.GradientTransformation(start_descent, descend)):
    variables = {"params": {"kernel": np.zeros((2, 2), np.float32)}}
    return dqn.init(Table(), optimizer, variables=variables, loss="squared", tau=0.5)


def nnx_learner():
    from flax import nnx  # Beside some versions of JAX this fails, and the rest must still work.

    zeros = nnx.initializers.zeros_init()
    network = nnx.Linear(2, 2, use_bias=False, kernel_init=zeros, rngs=nnx.Rngs(0))
    return dqn.init(network, MOMENTUM, loss="squared", tau=0.5)


def learn(learner):
    """One update towards a value of 3 for action 1 in state 0."""
    obs = np.float32([1, 0])
    step = jreplay.Step(
        obs=obs, action=1, reward=3.0, next_obs=obs, terminated=True, truncated=False
    )
    buffer = jreplay.add(jreplay.init(step, 4, view=jreplay.Transitions()), step)
    return dqn.update(learner, buffer, jax.random.key(0), 1)[0]
