"""A small buffer of each kind, plain input for it, and a program that calls every verb."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jreplay
from tests.helpers.versions import (
    enable_x64,
)

LAYOUTS = ["cpu", "gpu", "tpu"]

KEY = jax.random.key(0)


VIEWS = {
    "items": jreplay.Items(),
    "transitions": jreplay.Transitions(n=3, stack=2),
    "sequences": jreplay.Sequences(4, burn_in=2, stride=2),
    "hindsight": jreplay.Hindsight(4),
}
SAMPLERS = {
    "uniform": jreplay.Uniform(),
    "distinct": jreplay.Uniform(replace=False),
    "prioritized": jreplay.Prioritized(),
    "ranked": jreplay.Ranked(),
}
SETUPS = {
    "items": {"sampler": jreplay.Uniform(replace=False)},
    "reservoir": {"when_full": jreplay.Reservoir(KEY), "sampler": jreplay.Ranked()},
    "queue": {"when_full": jreplay.Reject()},
    "transitions": {
        "view": jreplay.Transitions(n=2, stack=2),
        "sampler": jreplay.Prioritized(normalize="buffer"),
    },
    "sequences": {
        "view": jreplay.Sequences(2, burn_in=1, stride=2, cross_episodes=True),
        "sampler": jreplay.Prioritized(stratified=False, normalize="none"),
    },
    "hindsight": {"view": jreplay.Hindsight(2)},
    "windows": {"view": jreplay.Windows(2), "sampler": jreplay.Prioritized(initial="max_stored")},
    "recent": {"view": jreplay.Hindsight(2, future_discount=0.5), "sampler": jreplay.Recent(3)},
}


def constant_steps(reward, *lead, shape=(2,)):
    flags, obs = np.zeros(lead, bool), np.zeros((*lead, *shape), np.float32)
    return jreplay.Step(
        obs=obs,
        action=np.zeros(lead, np.int32),
        reward=np.full(lead, reward),
        next_obs=obs,
        terminated=flags,
        truncated=flags,
    )


def every_verb(options, key):
    steps = functools.partial(constant_steps, shape=(9, 15))  # A TPU's layout pads such rows.
    buffer = jreplay.init(steps(np.float32(1)), 16, streams=2, **options)
    mask, priority = jnp.ones((5, 2), jnp.int8), jnp.ones((5, 2), jnp.bfloat16)
    buffer = jreplay.extend(buffer, steps(1, 5, 2), mask=mask, priority=priority)
    buffer = jreplay.truncate(jreplay.add(buffer, steps(1.0, 2)), mask=mask[0])
    batch = jreplay.sample(buffer, key, 4, beta=jnp.float16(0.5))
    buffer = jreplay.update(buffer, batch.id, jnp.arange(4))
    data = jreplay.read(buffer, jreplay.entries(buffer, batch.id).id, key=key).data
    buffer = jreplay.rewrite(buffer, batch.id, {"action": data.action}, mask=batch.valid)
    mixed = jreplay.sample_mixed((buffer, buffer), key, (4, 4), beta=jnp.float16(0.5))
    buffer, _ = jreplay.update_mixed((buffer, buffer), mixed.id, mixed.weight)
    buffer = jreplay.with_sampler(jreplay.resize(buffer, 16), jreplay.Prioritized())
    if "view" not in options and not isinstance(options.get("when_full"), jreplay.Reservoir):
        buffer, _ = jreplay.pop(buffer, 1)
    asked = jreplay.stats(buffer), jreplay.space(buffer), jreplay.is_full(jreplay.clear(buffer))
    return batch, asked


@contextlib.contextmanager
def strict(x64):
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        enable_x64(x64),
    ):
        yield
