"""The host's count of what can be drawn, held to the reference buffer. Nothing is compiled."""

import math

import numpy as np
import pytest

from jreplay._memory import tally
from tests.helpers.scenario import extend_to
from tests.helpers.seeded import pick, random_scenario


@pytest.mark.parametrize("kind", ["items", "transitions", "sequences", "hindsight", "windows"])
def test_the_tally_follows_random_writes(rng, kind):
    for _ in range(100 if kind in ("sequences", "windows") else 15):
        scenario, _ = random_scenario(rng, kind, "uniform", spare=pick(rng, 0, 1, 3, 12))
        reference, streams = scenario.reference(), math.prod(scenario.streams)
        counted = tally.of_nothing(scenario.view, reference.slots, streams)
        for _ in range(40):
            length = pick(rng, 1, 1, 1, 2, 9)
            steps, mask = scenario.steps(length), scenario.mask(length, rates=(0.5, 1, 1))
            extend_to(reference, steps, mask, np.ones(mask.shape))
            counted.write(
                tally.Flags(*(x.tobytes() for x in (mask, steps["terminated"], steps["truncated"])))
            )
            if (dice := rng.random()) < 0.1:
                reference.truncate(cut := np.ravel(scenario.mask()))
                counted.truncate(cut)
            elif dice < 0.13:
                reference.slots += 5
                counted.grow(reference.slots)
            assert counted.size() == len(reference.drawable()), scenario.view
            assert counted.is_empty() == (not reference.drawable())
            assert (reference.slots - counted.used()).tolist() == reference.space()
