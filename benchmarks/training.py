"""The training loop of examples/dqn.py on CartPole, for one seed."""

import jax

SAMPLERS = ("uniform", "prioritized", "ranked")


def dqn_training(sampler):
    """Returns `start() -> carry` and `train(carry, turns)`."""
    from examples import dqn  # It needs gymnax.

    name = "CartPole-v1"
    start, step, _ = dqn.make_agent(name, dqn.SAMPLERS[sampler], dqn.SETTINGS[name])
    return (
        jax.jit(lambda: jax.vmap(start)(jax.random.split(jax.random.key(0), 1))),
        dqn.make_trainer(step),
    )
