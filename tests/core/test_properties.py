"""Every view with every sampler, held to the reference buffer, in both layouts."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest

import jreplay
from tests.helpers.scenario import (
    BATCH,
    Scenario,
    add_to,
    as_item,
    check,
    check_contents,
    extend_to,
    uids_of,
)
from tests.helpers.seeded import pick, random_sampler, random_scenario, rng_named

VIEWS = ["items", "transitions", "sequences", "hindsight"]
SAMPLERS = ["uniform", "distinct", "prioritized", "ranked"]
PAIRS = list(itertools.product(VIEWS, SAMPLERS))
# Each view and each sampler that keeps state, in fewer programs than all pairs.
SOME_PAIRS = [
    ("items", "prioritized"),
    ("items", "ranked"),
    ("transitions", "distinct"),
    ("transitions", "prioritized"),
    ("sequences", "distinct"),
    ("sequences", "ranked"),
    ("hindsight", "prioritized"),
]

# Each sampler that keeps state, once.
FEW_PAIRS = [("items", "ranked"), ("transitions", "prioritized"), ("sequences", "distinct")]


def cases(names, *, cpu, gpu, quick_on_gpu=None):
    """Parametrizes a test with cases of its own for each layout."""
    rows = [("cpu", *case) for case in cpu]
    for case in gpu:
        is_quick = quick_on_gpu is None or case in quick_on_gpu
        marks = () if is_quick else pytest.mark.long_in_other_layouts
        rows.append(pytest.param("gpu", *case, marks=marks))
    return pytest.mark.parametrize(f"layout, {names}", rows, indirect=["layout"])


def shared_scenario(rng, layout, view, sampler):
    """Returns a scenario, its least slots, and the length of its bursts.

    Only the input comes from `rng`. The shapes follow from the other arguments, so that several
    tests use the same traced and compiled verbs.
    """
    shapes = rng_named(f"{layout} {view} {sampler}")
    # The test of resize needs room to shrink.
    spare = pick(shapes, 9, 11, 30) if (view, sampler) in SOME_PAIRS or view == "windows" else None
    scenario, least = random_scenario(shapes, view, sampler, spare)
    scenario.rng = rng
    return scenario, least, pick(shapes, 2, 5, 13)


def check_loop(scenario, play_round, rounds):
    carry, seen = scenario.start(), []
    for i in range(len(rounds["seed"])):
        carry, now = play_round(carry, jax.tree.map(lambda leaf, i=i: leaf[i], rounds))
        seen.append(now)
    seen = jax.tree.map(lambda *leaves: np.stack(leaves), *seen)
    check_contents(scenario.check_rounds(rounds, seen), carry[0])


def scan(scenario, rounds):
    return jax.lax.scan(scenario.play_round, scenario.start(), rounds)


@cases(
    "view, sampler",
    cpu=[*PAIRS, ("windows", "ranked")],
    gpu=PAIRS,
    quick_on_gpu=[*FEW_PAIRS, ("hindsight", "uniform")],
)
def test_random_programs_verb_by_verb(rng, layout, view, sampler):
    scenario, _, burst = shared_scenario(rng, layout, view, sampler)
    check_loop(scenario, scenario.play_round, scenario.rounds(40, burst))


@cases("view, sampler", cpu=[*FEW_PAIRS, ("hindsight", "uniform")], gpu=[FEW_PAIRS[1]])
@pytest.mark.long_in_other_layouts
def test_random_programs_under_a_donating_jit(rng, layout, view, sampler):
    scenario, _, burst = shared_scenario(rng, layout, view, sampler)
    play_round = jax.jit(scenario.play_round, donate_argnums=0)
    check_loop(scenario, play_round, scenario.rounds(40, burst))


@cases("view, sampler", cpu=PAIRS, gpu=[*FEW_PAIRS, ("hindsight", "uniform")])
@pytest.mark.long_in_other_layouts
def test_random_programs_scanned_under_vmap(rng, layout, view, sampler):
    scenario, _, burst = shared_scenario(rng, layout, view, sampler)
    programs = [scenario.rounds(40, burst) for _ in range(2)]
    play = jax.jit(jax.vmap(functools.partial(scan, scenario)))
    stacked = jax.device_get(play(jax.tree.map(lambda *x: np.stack(x), *programs)))
    for i, rounds in enumerate(programs):
        (buffer, _), seen = jax.tree.map(lambda x, i=i: x[i], stacked)
        check_contents(scenario.check_rounds(rounds, seen), buffer)


@cases("view, sampler", cpu=SOME_PAIRS, gpu=FEW_PAIRS)
@pytest.mark.long_in_other_layouts
def test_the_smallest_capacity(rng, layout, view, sampler):
    scenario, _ = random_scenario(rng, view, sampler, spare=0)
    rounds = scenario.rounds(60, burst=3)
    scenario.check_rounds(rounds, jax.jit(functools.partial(scan, scenario))(rounds)[1])


@cases("spare", cpu=[[0], [1], [3], [7]], gpu=[[3]])
@pytest.mark.long_in_other_layouts
def test_more_shapes_of_sequences(rng, layout, spare):
    scenario, _ = random_scenario(rng, "sequences", "prioritized", spare=spare)
    rounds = scenario.rounds(120, burst=2)
    scenario.check_rounds(rounds, jax.jit(functools.partial(scan, scenario))(rounds)[1])


def write_some(scenario, buffer, reference, burst=4):
    masks = scenario.mask(burst, rates=(0.5, 1.0))
    steps = scenario.steps(burst, mask=masks)
    priorities = scenario.priorities(burst, *scenario.streams)
    extend_to(reference, steps, masks, priorities)
    return jreplay.extend(buffer, as_item(steps, scenario.view), mask=masks, priority=priorities)


@cases("view, sampler", cpu=[*SOME_PAIRS, ("windows", "ranked")], gpu=FEW_PAIRS)
@pytest.mark.long_in_other_layouts
def test_resize(rng, layout, view, sampler):
    scenario, least, burst = shared_scenario(rng, layout, view, sampler)
    buffer, reference, look = scenario.buffer(), scenario.reference(), scenario.look
    small = (least + pick(rng, 0, 1, 3)) * math.prod(scenario.streams)
    for turn in range(16):
        for _ in range(rng.integers(5)):
            buffer = write_some(scenario, buffer, reference, burst)
        batch = jax.device_get(look(buffer, turn)["batch"])
        capacity = scenario.capacity if turn % 2 else small
        buffer = jreplay.resize(buffer, capacity)
        reference.resize(capacity)
        buffer = jreplay.update(buffer, batch.id, np.full(BATCH, 50.0))
        reference.update((-uids_of(batch.data, scenario.view)).tolist(), [50.0] * BATCH)
        check(reference, look(buffer, turn))
        check_contents(reference, buffer)


@cases("view", cpu=[["items"], ["sequences"]], gpu=[["sequences"]])
@pytest.mark.long_in_other_layouts
def test_with_sampler_keeps_raw_priorities_and_ids(rng, layout, view):
    scenario, _ = random_scenario(rng, view, "uniform", spare=9)
    buffer, reference = scenario.buffer(), scenario.reference()
    look = jax.jit(scenario.look)
    for turn, kind in enumerate(["prioritized", "ranked", "uniform", "max_stored"]):
        buffer = write_some(scenario, buffer, reference, burst=7)
        seen = look(buffer, turn)
        uids, errors = check(reference, seen), scenario.priorities(BATCH)
        reference.sampler = random_sampler(rng, kind)
        buffer = jreplay.with_sampler(buffer, reference.sampler)
        check(reference, look(buffer, turn))
        buffer = jreplay.update(buffer, seen["batch"].id, errors)
        reference.update(uids, errors.tolist())
        check(reference, look(buffer, turn))


@cases(
    "sampler, reject",
    cpu=itertools.product(["uniform", "prioritized", "ranked"], [True, False]),
    gpu=[("prioritized", True), ("ranked", False)],
)
@pytest.mark.long_in_other_layouts
def test_queue(rng, layout, sampler, reject):
    scenario, _ = random_scenario(rng, "items", sampler, spare=pick(rng, 0, 4, 6), reject=reject)
    buffer, reference = scenario.buffer(), scenario.reference()
    look = jax.jit(scenario.look)
    for turn in range(40):
        seen = look(buffer, turn)
        uids = check(reference, seen)
        if rng.random() < 0.5:
            buffer = write_some(scenario, buffer, reference)
        else:
            buffer, batch = jreplay.pop(buffer, 3)
            expected = reference.pop(3)
            assert batch.data["uid"].tolist() == expected
            assert batch.valid.tolist() == [uid > 0 for uid in expected]
            assert all(batch.stream[row] == row // 3 for row in np.flatnonzero(expected))
        errors = scenario.priorities(BATCH)
        buffer = jreplay.update(buffer, seen["batch"].id, errors)
        reference.update(uids, errors.tolist())
    check_contents(reference, buffer)


def test_many_streams(rng, layout):
    scenario = Scenario(rng, jreplay.Transitions(n=2), jreplay.Uniform(replace=False), 300, (75,))
    buffer, reference = scenario.buffer(), scenario.reference()
    for turn in range(20):
        step, mask = scenario.steps(), scenario.mask(rates=(0.1, 0.5))
        buffer = jreplay.add(buffer, as_item(step, scenario.view), mask=mask)
        add_to(reference, step, mask)
        check(reference, scenario.look(buffer, turn))
