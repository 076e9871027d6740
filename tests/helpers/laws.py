"""The law of each sampler in NumPy, and the means to compare draws with it."""

import functools

import jax
import numpy as np
from scipy import stats

import jreplay
from jreplay import Prioritized, Ranked, Uniform
from tests.helpers.setups import KEY

SAMPLERS = {
    "uniform": Uniform(),
    "distinct": Uniform(replace=False),
    "prioritized": Prioritized(alpha=0.8, beta=1, eps=0.1, normalize="none"),
    "prioritized, independent": Prioritized(alpha=0.8, beta=1, stratified=False, normalize="none"),
    "ranked": Ranked(beta=1, normalize="none"),
    "ranked, independent": Ranked(beta=1, stratified=False, normalize="none"),
}


def law_of(sampler, priority):
    size = np.abs(priority)
    if isinstance(sampler, Prioritized):
        mass = (size + sampler.eps) ** sampler.alpha
    elif isinstance(sampler, Ranked):
        mass = stats.rankdata(-size) ** -sampler.alpha
    else:
        mass = np.ones(len(size))
    return mass / mass.sum()


def assert_follows(outcomes, law):
    counts = np.bincount(np.ravel(outcomes), minlength=len(law))
    assert stats.chisquare(counts, np.asarray(law) * counts.sum()).pvalue > 1e-4


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draws(buffer, batches, size):
    return jax.vmap(lambda key: jreplay.sample(buffer, key, size))(jax.random.split(KEY, batches))


def draws(buffer, batches, size):
    return jax.device_get(_draws(buffer, batches, size))


def with_leaves(buffer, **values):
    """Sets private counters, to stand in for a run of billions of steps."""
    found = set()

    def change(path, leaf):
        name = getattr(path[-1], "name", None)
        found.add(name)
        return (
            np.broadcast_to(np.array(values[name], leaf.dtype), leaf.shape)
            if name in values
            else leaf
        )

    changed = jax.tree.map_with_path(change, buffer)
    assert found >= values.keys()
    return changed
