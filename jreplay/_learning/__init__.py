"""The parts of `jreplay.dqn`. Only these modules import Flax and Optax."""
