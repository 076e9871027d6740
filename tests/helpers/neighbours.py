"""A loop that draws, reads neighbours and updates, for the checks that nothing is copied."""

import jax
import jax.numpy as jnp
import numpy as np

import jreplay
from tests.helpers.own_samplers import Clipped
from tests.helpers.setups import constant_steps

KINDS = {
    "chunks": {"view": jreplay.Chunks(16, history=2)},
    "full": {"view": jreplay.Sequences(4, burn_in=1, stride=2, full=True)},
    "goals": {"view": jreplay.Hindsight(1000, n=3, future_discount=0.99, beyond="last")},
    "best": {"when_full": jreplay.KeepBest(by="score")},
}


def neighbourly_cycles(kind, capacity):
    """Returns the loop, and a function that makes its arguments."""

    def cycle(buffer, inputs):
        step, key = inputs
        buffer = jreplay.add(buffer, step, priority=step.reward)
        share = jax.random.randint(key, (), 0, 33)
        batch = jreplay.sample_mixed((buffer, buffer), key, (share, 32 - share), total=32)
        id, leaves = batch.id[:, :2], jax.tree.leaves(batch.data)
        errors = sum(x.reshape(32, -1).sum(1, dtype=jnp.float32) for x in leaves)
        if kind != "best":
            id = id.at[:4].set(jreplay.newest(buffer)[0])
            id, _ = jreplay.shift(buffer, id, errors.astype(jnp.int32))
        return jreplay.update(buffer, id, errors * batch.weight), None

    def arguments():
        example, steps = constant_steps(np.float32(0)), constant_steps(np.float32(0), 3, 4)
        buffer = jreplay.init(example, capacity, streams=4, sampler=Clipped(), **KINDS[kind])
        return buffer, (steps, jax.random.split(jax.random.key(0), 3))

    return lambda *args: jax.lax.scan(cycle, *args), arguments
