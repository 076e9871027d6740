"""A small pure DQN learner on Flax and Optax. `import jreplay` does not load it."""

from jreplay._io.flax_state import register as _register_with_flax
from jreplay._learning.learner import Learner, Metrics, init, network, q_values, update
from jreplay._learning.values import epsilon_greedy, q_targets

_register_with_flax()

__all__ = [
    "Learner",
    "Metrics",
    "epsilon_greedy",
    "init",
    "network",
    "q_targets",
    "q_values",
    "update",
]
