"""The host's count of what can be drawn, held to the reference buffer. Nothing is compiled."""

import math

import jax
import numpy as np
import pytest

from jreplay._base.schema import Schema, fields_of
from jreplay._memory import tally
from jreplay._memory.continuity import Joins
from tests.helpers.scenario import as_item, extend_to
from tests.helpers.seeded import pick, random_scenario


@pytest.mark.parametrize("kind", ["items", "transitions", "sequences", "hindsight", "windows"])
def test_the_tally_follows_random_writes(rng, kind):
    for _ in range(100 if kind in ("sequences", "windows") else 15):
        scenario, _ = random_scenario(rng, kind, "uniform", spare=pick(rng, 0, 1, 3, 12))
        reference, streams = scenario.reference(), math.prod(scenario.streams)
        counted = tally.of_nothing(scenario.view, reference.slots, streams)
        joins = None
        if getattr(scenario.view, "check_joins", False):
            example = jax.tree.map(lambda x: x.flat[0], as_item(scenario.steps(), scenario.view))
            joins = Joins(Schema.of(fields_of(example)), streams)
        for _ in range(40):
            length = pick(rng, 1, 1, 1, 2, 9)
            mask = scenario.mask(length, rates=(0.5, 1, 1))
            steps = scenario.steps(length, mask=mask)
            extend_to(reference, steps, mask, np.ones(mask.shape))
            flags = mask, steps["terminated"], steps["truncated"]
            flags = tally.Flags(*(x.tobytes() for x in flags))
            leaves = [x.tobytes() for x in jax.tree.leaves(as_item(steps, scenario.view))]
            counted.write(joins.follow(leaves, flags) if joins else flags)
            if (dice := rng.random()) < 0.1:
                reference.truncate(cut := np.ravel(scenario.mask()))
                counted.truncate(cut)
                if joins:
                    joins.truncate(cut)
            elif dice < 0.13:
                reference.slots += 5
                counted.grow(reference.slots)
            assert counted.size() == len(reference.drawable()), scenario.view
            assert (joins.breaks if joins else 0) == reference.misfits
            assert counted.is_empty() == (not reference.drawable())
            assert (reference.slots - counted.used()).tolist() == reference.space()
