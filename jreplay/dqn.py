"""A small pure DQN learner on Flax and Optax. `import jreplay` does not load it."""

from jreplay._io.flax_state import register as _register_with_flax
from jreplay._learning.heads import Categorical, Quantiles
from jreplay._learning.learner import Learner, Metrics, init, network, q_values
from jreplay._learning.update import learn, update
from jreplay._learning.values import epsilon_greedy, q_targets

_register_with_flax()

__all__ = [
    "Categorical",
    "Learner",
    "Metrics",
    "Quantiles",
    "epsilon_greedy",
    "init",
    "learn",
    "network",
    "q_targets",
    "q_values",
    "update",
]
