"""A small pure DQN learner on Flax and Optax. `import jreplay` does not load it."""

from jreplay._saving import pickles as _pickles
from jreplay.dqn._heads import Categorical, Quantiles
from jreplay.dqn._heads import Rescaled as _Rescaled  # noqa: F401
from jreplay.dqn._heads import Scalar as _Scalar  # noqa: F401
from jreplay.dqn._learner import ExtendedLearner as _ExtendedLearner  # noqa: F401
from jreplay.dqn._learner import Learner, Metrics, init, network, q_values
from jreplay.dqn._networks import Blueprint as _Blueprint  # noqa: F401
from jreplay.dqn._update import learn, update
from jreplay.dqn._values import epsilon_greedy, q_targets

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

_pickles.register(__name__, "_Blueprint", "_ExtendedLearner", "_Rescaled", "_Scalar")
