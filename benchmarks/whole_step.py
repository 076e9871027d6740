"""A whole step from a Python loop: `add`, `len`, a draw, a gradient step, and priorities back.

Every contender calls the same jitted Q-learner, a 64 x 64 network under Adam.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jreplay
from benchmarks.workload import ALPHA, BETA, GAMMA, example_of

OPTIMIZER = optax.adam(1e-3)


def first_state():
    rng, widths = np.random.default_rng(0), itertools.pairwise((16, 64, 64, 18))
    params = [(rng.normal(0, a**-0.5, (a, b)), np.zeros(b)) for a, b in widths]
    params = jax.device_put(jax.tree.map(np.float32, params))
    return params, OPTIMIZER.init(params)


def _q_values(params, x):
    for w, b in params[:-1]:
        x = jax.nn.relu(x @ w + b)
    return x @ params[-1][0] + params[-1][1]


@jax.jit
def learner(state, data, weight):
    """Returns the new state and the errors. cpprb gives each scalar an axis of its own."""
    params, opt_state = state
    action, reward, done = (data[name].reshape(-1) for name in ("action", "reward", "done"))
    target = reward + GAMMA * ~done * _q_values(params, data["next_obs"]).max(axis=1)

    def loss(params):
        taken = jnp.take_along_axis(_q_values(params, data["obs"]), action[:, None], axis=1)
        errors = target - taken[:, 0]
        return jnp.mean(weight * optax.huber_loss(errors)), jnp.abs(errors)

    grads, errors = jax.grad(loss, has_aux=True)(params)
    changes, opt_state = OPTIMIZER.update(grads, opt_state)
    return (optax.apply_updates(params, changes), opt_state), errors


def _step(state, batch, key):
    return *learner(state, batch.data, batch.weight), None


def with_memory(case):
    sampler, state = jreplay.Prioritized(alpha=ALPHA, beta=BETA), first_state()
    memory = jreplay.Memory(case.capacity, streams=case.streams, sampler=sampler)

    def learn(step):
        nonlocal state
        memory.add(step)
        if len(memory) >= case.batch:
            state, _ = memory.learn(_step, state, case.batch)
        state[0][0][0].block_until_ready()  # The agent needs the network to act.

    def apart(step):
        nonlocal state
        memory.add(step)
        if len(memory) >= case.batch:
            batch = memory.sample(case.batch)
            state, errors = learner(state, batch.data, batch.weight)
            memory.update(batch.id, errors)
        state[0][0][0].block_until_ready()

    return memory.extend, {"learn": learn, "apart": apart}


def with_cpprb(case):
    import cpprb

    fields = {k: {"shape": x.shape or 1, "dtype": x.dtype} for k, x in example_of(case).items()}
    buffer, state = cpprb.PrioritizedReplayBuffer(case.capacity, fields, alpha=ALPHA), first_state()

    def extend(steps):
        buffer.add(**{name: x.reshape(-1, *x.shape[2:]) for name, x in steps.items()})

    def apart(step):
        nonlocal state
        buffer.add(**step)
        if buffer.get_stored_size() >= case.batch:
            data = buffer.sample(case.batch, BETA)
            index, weight = data.pop("indexes"), data.pop("weights")
            state, errors = learner(state, data, weight)
            buffer.update_priorities(index, np.array(errors))

    return extend, {"apart": apart}


def without_buffer(case):
    """The floor: the learner alone, on one batch that is on the device already."""
    example, state = example_of(case), first_state()
    data = {name: jnp.stack([x] * case.batch) for name, x in example.items()}
    weight = jnp.ones(case.batch)

    def alone(step):
        nonlocal state
        state, errors = learner(state, data, weight)
        errors.block_until_ready()

    return lambda steps: None, {"alone": alone}
