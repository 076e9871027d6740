"""The host's count of what can be drawn, held to the reference buffer. Nothing is compiled."""

import math

import jax
import numpy as np
import pytest

from jreplay._base.schema import Schema, fields_of
from jreplay._memory import tally
from jreplay._memory.joins import Joins
from jreplay._memory.writes import Write
from tests.helpers.scenario import as_item, extend_to
from tests.helpers.seeded import pick, random_scenario


@pytest.mark.parametrize("kind", ["items", "transitions", "sequences", "hindsight", "windows"])
def test_the_tally_follows_random_writes(rng, kind):
    for _ in range(100 if kind in ("sequences", "windows") else 15):
        scenario, _ = random_scenario(rng, kind, "uniform", spare=pick(rng, 0, 1, 3, 12))
        reference, streams = scenario.reference(), math.prod(scenario.streams)
        counted = tally.of_nothing(scenario.view, reference.slots, streams)
        example = jax.tree.map(lambda x: x.flat[0], as_item(scenario.steps(), scenario.view))
        joins, misfits = None, 0
        if getattr(scenario.view, "check_joins", False):
            joins = Joins(Schema.of(fields_of(example)), None, np.zeros(streams, bool))
        for _ in range(40):
            length = pick(rng, 1, 1, 1, 2, 9)
            mask = scenario.mask(length, rates=(0.5, 1, 1))
            steps = scenario.steps(length, mask=mask)
            extend_to(reference, steps, mask, np.ones(mask.shape))
            leaves = jax.tree.leaves(as_item(steps, scenario.view))
            write = Write.of(length, leaves, None if mask.all() else mask, None)
            ends = (steps["terminated"] | steps["truncated"]).ravel()
            counted.write(write, ends, breaks := joins and joins.follow(write, ends))
            misfits += np.count_nonzero(breaks)
            if rng.random() < 0.1:
                reference.truncate(cut := np.ravel(scenario.mask()))
                counted.truncate(cut)
                if joins:
                    joins.truncate(cut)
            assert counted.size() == len(reference.drawable()), scenario.view
            assert misfits == reference.misfits
            assert counted.is_empty() == (not reference.drawable())
            assert (reference.slots - counted.used()).tolist() == reference.space()
