"""Every scatter that tells XLA that its indices are distinct must tell the truth."""

import jax
import numpy as np
import pytest
from jax import lax

import jreplay
from jreplay._kernels import indexing
from tests.helpers.scenario import BATCH, Scenario, as_item


@pytest.fixture
def repeats(monkeypatch):
    """Collects, for each such scatter that runs, how many of its indices are repeats."""
    found = []

    def scatter(array, index, *args, unique_indices, **options):
        if unique_indices:
            jax.debug.callback(lambda x: found.append(x.size - np.unique(x).size), index)
        return lax.scatter(array, index, *args, unique_indices=unique_indices, **options)

    monkeypatch.setitem(indexing._SCATTERS, "set", scatter)
    return found


@pytest.mark.parametrize("layout", ["gpu"], indirect=True)
@pytest.mark.parametrize(
    "options",
    [
        {"view": jreplay.Sequences(2, burn_in=1), "sampler": jreplay.Ranked()},
        {"view": jreplay.Windows(2)},
        {"when_full": jreplay.Reservoir(np.zeros(2, np.uint32))},
    ],
    ids=["tape", "windows", "reservoir"],
)
def test_promised_indices_are_distinct(rng, layout, options, repeats):
    # No other test has these shapes, so the verbs are traced anew. A burst laps each stream.
    scenario = Scenario(rng, options.get("view", jreplay.Items()), None, 7 * 5, (7,))

    @jax.jit
    def turn(buffer, steps, mask, values):
        buffer = jreplay.extend(buffer, as_item(steps, scenario.view), mask=mask)
        id = jreplay.sample(buffer, jax.random.key(0), BATCH).id
        return jreplay.truncate(jreplay.rewrite(buffer, id, values), mask=mask[0])

    example = as_item(jax.tree.map(lambda x: x[0], scenario.steps()), scenario.view)
    buffer = jreplay.init(example, scenario.capacity, streams=scenario.streams, **options)
    for _ in range(8):
        buffer = turn(buffer, scenario.steps(11), scenario.mask(11), scenario.rewriting()[0][0])
    jax.effects_barrier()
    assert len(repeats) > 8 * 8 and not any(repeats)
