"""A random run in turns, which a test can interrupt with a checkpoint."""

import jax
import numpy as np

import jreplay

STEP = jreplay.Step(
    obs=np.zeros(2),
    action=0,
    reward=0.0,
    next_obs=np.zeros(2),
    terminated=False,
    truncated=False,
)


def random_turn(rng, steps, streams, stacked=()):
    """The input of `turn`."""
    lead = (*stacked, steps, *streams)
    items = jreplay.Step(
        obs=rng.normal(size=(*lead, 2)),
        action=rng.integers(1000, size=lead),
        reward=rng.normal(size=lead),
        next_obs=rng.normal(size=(*lead, 2)),
        terminated=rng.random(lead) < 0.05,
        truncated=rng.random(lead) < 0.02,
    )
    priority = np.where(rng.random(lead) < 0.05, np.nan, rng.normal(size=lead).round(2) * 3)
    errors = rng.normal(size=(*stacked, 32)) * 3
    return items, rng.random(lead) < 0.8, priority, errors, rng.integers(2**31, size=stacked)


def turn(buffer, id, items, mask, priority, errors, seed):
    """The ids are from the turn before, so they cross the checkpoint too."""
    buffer = jreplay.update(jreplay.extend(buffer, items, mask=mask, priority=priority), id, errors)
    batch = jreplay.sample(buffer, jax.random.key(seed), 32)
    return buffer, batch.id, (batch, jreplay.stats(buffer), jreplay.space(buffer))


def play(step, buffer, id, inputs):
    seen = []
    for x in inputs:
        buffer, id, now = step(buffer, id, *x)
        seen.append(now)
    return buffer, id, seen
