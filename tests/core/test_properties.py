"""Every view with every sampler, held to the reference buffer."""

import itertools
import math
import os
import zlib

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

# Set JREPLAY_SEED to try other programs and configurations.
SEED = int(os.environ.get("JREPLAY_SEED", "0"))
VIEWS = ["items", "transitions", "sequences", "hindsight"]
SAMPLERS = ["uniform", "distinct", "prioritized", "ranked"]


@pytest.fixture
def rng(request):
    return np.random.default_rng([SEED, zlib.crc32(request.node.name.encode())])


def pick(rng, *options):
    return options[rng.integers(len(options))]


def random_view(rng, kind):
    """Returns a view and the places that a stream needs for it."""
    stack, gamma = pick(rng, None, None, 1, 2, 4), pick(rng, 0.0, 0.5, 0.9, 1.0)
    if kind == "transitions":
        n = pick(rng, 1, 2, 3, 5)
        return jreplay.Transitions(n=n, gamma=gamma, stack=stack), n + (stack or 1)
    if kind == "sequences":
        length, burn_in = pick(rng, 1, 2, 4, 5), pick(rng, 0, 1, 3)
        view = jreplay.Sequences(
            length,
            burn_in=burn_in,
            stride=pick(rng, 1, 2, 3, 7),
            cross_episodes=pick(rng, False, True),
            stack=stack,
            time_major=pick(rng, False, True),
        )
        return view, length + burn_in + (stack or 1)
    if kind == "hindsight":
        horizon = pick(rng, 1, 3, 6)
        return jreplay.Hindsight(horizon, gamma=gamma), horizon + 1
    return jreplay.Items(), 1


def random_sampler(rng, kind):
    if kind in ("uniform", "distinct"):
        return jreplay.Uniform(replace=kind == "uniform")
    options = {
        "alpha": pick(rng, 0.0, 0.6, 1.0, 1.0),
        "beta": pick(rng, 0.4, 1.0),
        "stratified": pick(rng, True, True, False),
        "normalize": pick(rng, "batch", "buffer", "none"),
    }
    if kind == "ranked":
        return jreplay.Ranked(**options)
    return jreplay.Prioritized(eps=pick(rng, 0.0, 0.01), **options)


def random_scenario(rng, view_kind, sampler_kind, spare=None, reject=False):
    view, least = random_view(rng, view_kind)
    streams = pick(rng, (), (1,), (3,), (2, 2))
    slots = least + (pick(rng, 0, 1, 2, 5, 11, 30, 70) if spare is None else spare)
    capacity = slots * math.prod(streams) - rng.integers(math.prod(streams))
    sampler = random_sampler(rng, sampler_kind)
    return Scenario(rng, view, sampler, int(capacity), streams, reject), least


def loop(play_round, carry, rounds):
    seen = []
    for i in range(len(rounds["seed"])):
        carry, now = play_round(carry, jax.tree.map(lambda leaf, i=i: leaf[i], rounds))
        seen.append(now)
    return carry, jax.tree.map(lambda *leaves: np.stack(leaves), *seen)


# The mode "vmap" is a scan under vmap under jit. "jit" donates, and needs no pass over every pair.
@pytest.mark.parametrize(
    ("view", "sampler", "mode"),
    [
        *itertools.product(VIEWS, SAMPLERS, ["plain", "vmap"]),
        *zip(VIEWS, reversed(SAMPLERS), ["jit"] * 4, strict=True),
    ],
)
def test_random_programs(rng, view, sampler, mode):
    scenario, _ = random_scenario(rng, view, sampler)
    programs = [scenario.rounds(40, burst=pick(rng, 2, 5, 13))]

    def scan(rounds):
        return jax.lax.scan(scenario.play_round, scenario.start(), rounds)

    if mode == "vmap":
        programs.append(scenario.rounds(40, burst=programs[0]["masks"].shape[1]))
        stacked = jax.jit(jax.vmap(scan))(jax.tree.map(lambda *x: np.stack(x), *programs))
        results = [jax.tree.map(lambda x, i=i: np.asarray(x)[i], stacked) for i in range(2)]
    else:
        play = jax.jit(scenario.play_round, donate_argnums=0) if mode == "jit" else None
        results = [loop(play or scenario.play_round, scenario.start(), programs[0])]
    for rounds, ((buffer, _), seen) in zip(programs, results, strict=True):
        check_contents(scenario.check_rounds(rounds, seen), buffer)


# Each view and each sampler that keeps state, in fewer programs than all pairs.
SOME_PAIRS = pytest.mark.parametrize(
    ("view", "sampler"),
    [
        ("items", "prioritized"),
        ("items", "ranked"),
        ("transitions", "distinct"),
        ("transitions", "prioritized"),
        ("sequences", "distinct"),
        ("sequences", "ranked"),
        ("hindsight", "prioritized"),
    ],
)


@SOME_PAIRS
def test_the_smallest_capacity(rng, view, sampler):
    scenario, _ = random_scenario(rng, view, sampler, spare=0)
    rounds = scenario.rounds(60, burst=3)
    scenario.check_rounds(rounds, jax.lax.scan(scenario.play_round, scenario.start(), rounds)[1])


@pytest.mark.parametrize("case", [0, 1, 3, 7])
def test_more_shapes_of_sequences(rng, case):
    scenario, _ = random_scenario(rng, "sequences", "prioritized", spare=case)
    rounds = scenario.rounds(120, burst=2)
    scenario.check_rounds(rounds, jax.lax.scan(scenario.play_round, scenario.start(), rounds)[1])


def write_some(scenario, buffer, reference, burst=4):
    steps, masks = scenario.steps(burst), scenario.mask(burst, rates=(0.5, 1.0))
    priorities = scenario.priorities(burst, *scenario.streams)
    extend_to(reference, steps, masks, priorities)
    return jreplay.extend(buffer, as_item(steps, scenario.view), mask=masks, priority=priorities)


@SOME_PAIRS
def test_resize(rng, view, sampler):
    scenario, least = random_scenario(rng, view, sampler, spare=9)
    buffer, reference = scenario.buffer(), scenario.reference()
    look = jax.jit(scenario.look)
    small = (least + pick(rng, 0, 1, 3)) * math.prod(scenario.streams)
    for turn in range(16):
        for _ in range(rng.integers(5)):
            buffer = write_some(scenario, buffer, reference)
        batch = look(buffer, turn)["batch"]
        capacity = scenario.capacity if turn % 2 else small
        buffer = jreplay.resize(buffer, capacity)
        reference.resize(capacity)
        buffer = jreplay.update(buffer, batch.id, np.full(BATCH, 50.0))
        reference.update((-uids_of(batch.data, scenario.view)).tolist(), [50.0] * BATCH)
        check(reference, look(buffer, turn))
        check_contents(reference, buffer)


@pytest.mark.parametrize("view", ["items", "sequences"])
def test_with_sampler_keeps_raw_priorities_and_ids(rng, view):
    scenario, _ = random_scenario(rng, view, "uniform", spare=9)
    buffer, reference = scenario.buffer(), scenario.reference()
    look = jax.jit(scenario.look)
    for turn, kind in enumerate(["prioritized", "ranked", "uniform", "prioritized"]):
        buffer = write_some(scenario, buffer, reference, burst=7)
        seen = look(buffer, turn)
        uids, errors = check(reference, seen), scenario.priorities(BATCH)
        reference.sampler = random_sampler(rng, kind)
        buffer = jreplay.with_sampler(buffer, reference.sampler)
        check(reference, look(buffer, turn))
        buffer = jreplay.update(buffer, seen["batch"].id, errors)
        reference.update(uids, errors.tolist())
        check(reference, look(buffer, turn))


@pytest.mark.parametrize("reject", [True, False])
@pytest.mark.parametrize("sampler", ["uniform", "prioritized", "ranked"])
def test_queue(rng, sampler, reject):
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


def test_many_streams(rng):
    scenario = Scenario(rng, jreplay.Transitions(n=2), jreplay.Uniform(replace=False), 300, (75,))
    buffer, reference = scenario.buffer(), scenario.reference()
    for turn in range(20):
        step, mask = scenario.steps(), scenario.mask(rates=(0.1, 0.5))
        buffer = jreplay.add(buffer, as_item(step, scenario.view), mask=mask)
        add_to(reference, step, mask)
        check(reference, scenario.look(buffer, turn))
