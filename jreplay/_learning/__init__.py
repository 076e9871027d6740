"""The parts of `jreplay.dqn`. Only these modules import Flax and Optax."""

from jreplay._compat.pickles import register_old_learner_names

register_old_learner_names()
