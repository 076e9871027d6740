"""Random programs with `newest`, `shift` and `remove`, held to the reference buffer.

They also cover `Chunks`, full windows, the options of `Hindsight`, `KeepBest` and a user's sampler.
"""

import functools

import jax
import numpy as np
import pytest

import jreplay
from jreplay import Chunks, Hindsight, Items, Prioritized, Ranked, Sequences, Transitions, Windows
from tests.helpers import scenario as checks
from tests.helpers.devices import PREFERRED, over
from tests.helpers.own_samplers import Clipped
from tests.helpers.scenario import BATCH, Scenario, add_to, as_item, extend_to, uids_of
from tests.helpers.seeded import pick, random_scenario

NEWEST = 4


def play_round(scenario, buffer, x):
    view, key = scenario.view, jax.random.key(x["seed"])
    items = as_item(x["steps"], view)
    buffer = jreplay.extend(buffer, items, mask=x["masks"], priority=x["priorities"])
    buffer = jreplay.add(buffer, as_item(x["step"], view), mask=x["mask"], priority=x["score"])
    buffer = jreplay.truncate(buffer, mask=x["cut"])
    seen = {"batch": (batch := jreplay.sample(buffer, key, BATCH))}
    buffer = jreplay.update(buffer, batch.id, x["errors"])
    if not scenario.keep_best:
        id, seen["went"] = jreplay.shift(buffer, batch.id, x["by"])
        newest = jreplay.newest(buffer, NEWEST).reshape(-1, 2)
        seen["shifted"], seen["newest"] = (jreplay.read(buffer, x, key=key) for x in (id, newest))
    if not isinstance(view, Windows):
        buffer = jreplay.remove(buffer, batch.id * x["goes"][:, None])
    entries = jreplay.entries(buffer)
    return buffer, seen | {
        "stats": jreplay.stats(buffer),
        "size": jreplay.size(buffer),
        "is_full": jreplay.is_full(buffer),
        "space": jreplay.space(buffer),
        "entries": entries,
        "all_rows": jreplay.read(buffer, entries.id, key=key),
        "old_rows": jreplay.read(buffer, batch.id, key=key),
    }


def random_round(scenario, burst=7):
    rng = scenario.rng
    return {
        "masks": (masks := scenario.mask(burst, rates=(0.0, 0.5, 1.0, 1.0))),
        "steps": scenario.steps(burst, mask=masks),
        "priorities": scenario.priorities(burst, *scenario.streams),
        "mask": (mask := scenario.mask()),
        "step": scenario.steps(mask=mask),
        "score": scenario.priorities(*scenario.streams) if scenario.keep_best == "score" else None,
        "cut": scenario.mask(rates=(0.0, 0.0, 0.0, 0.5)),
        "errors": scenario.priorities(BATCH),
        "by": (rng.integers(-4, 5, BATCH) * rng.choice([1, 1, 13, 2**28], BATCH)).astype(np.int32),
        "goes": (rng.random(BATCH) < rng.choice([0, 0, 0.02, 0.05])).astype(np.uint32),
        "seed": np.int32(rng.integers(2**31)),
    }


def check_rounds(scenario, rounds, seen, buffer, shards=1):
    reference, seen, went = scenario.reference(), jax.device_get(seen), set()
    for turn, x in enumerate(rounds):
        now = jax.tree.map(lambda leaf, turn=turn: leaf[turn], seen)
        extend_to(reference, x["steps"], x["masks"], x["priorities"])
        add_to(reference, x["step"], x["mask"], x["score"])
        reference.truncate(np.ravel(x["cut"]))
        uids = uids_of(now["batch"].data, scenario.view).tolist()
        if shards == 1:
            checks.check_batch(reference, now["batch"])
        reference.update(uids, x["errors"].tolist())
        if not scenario.keep_best:
            shifted, steps = zip(*map(reference.shift, uids, x["by"].tolist()), strict=True)
            assert now["went"].tolist() == list(steps)
            checks.check_rows(reference, now["shifted"], shifted)
            checks.check_rows(reference, now["newest"], reference.newest(NEWEST))
            went.update(np.sign(steps))
        if not isinstance(scenario.view, Windows):
            reference.remove((uids * x["goes"]).tolist())
        checks.check_counts(reference, now)
        checks.check_all_entries(reference, now["entries"], now["all_rows"], shards)
        # An earlier id may have become stale, but it never names another entry.
        checks.check_rows(reference, now["old_rows"], (uids * now["old_rows"].valid).tolist())
        assert (
            scenario.keep_best
            or x["goes"].any()
            or now["old_rows"].valid.tolist() == list(map(bool, uids))
        )
    checks.check_contents(reference, buffer)
    return went


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def check_under_vmap(scenario, burst=7):
    programs = [[random_round(scenario, burst) for _ in range(50)] for _ in range(2)]

    def play(rounds):
        return jax.lax.scan(functools.partial(play_round, scenario), scenario.buffer(), rounds)

    results = jax.device_get(jax.jit(jax.vmap(play))(stacked(list(map(stacked, programs)))))
    went = set()
    for i, rounds in enumerate(programs):
        buffer, seen = jax.tree.map(lambda x, i=i: x[i], results)
        went |= check_rounds(scenario, rounds, seen, buffer)
    return went


@pytest.mark.parametrize(
    ("layout", "view", "sampler", "slots"),
    [
        ("cpu", Chunks(3, history=2, gamma=0.9), Clipped(), 40),
        ("gpu", Sequences(3, burn_in=1, stride=2, full=True), Clipped(floor=0.5), 30),
        ("cpu", Sequences(2, burn_in=3, cross_episodes=True, stride=3), Prioritized(), 150),
        ("cpu", Hindsight(40, n=2, stack=2, beyond="last"), jreplay.Uniform(), 60),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("gpu", Items(), Ranked(), 9),
                ("cpu", Windows(3, stride=2), Clipped(), 20),
                ("cpu", Sequences(3, full=True, stack=2), Ranked(), 14),
                ("gpu", Hindsight(35, future_discount=0.9, stack=3, pad="reset"), Clipped(), 45),
            ]
        ),
    ],
    indirect=["layout"],
    ids=lambda x: x if isinstance(x, str | int) else type(x).__name__,
)
def test_random_programs_scanned_under_vmap(rng, layout, view, sampler, slots):
    scenario = Scenario(rng, view, sampler, 2 * slots, (2,))
    scenario.endings = (0.0, 0.0, 0.05, 0.3)
    scenario.jumps = (0.0, 0.0, 0.0, 0.1)
    assert check_under_vmap(scenario) == {-1, 0, 1}


@pytest.mark.parametrize(
    ("layout", "sampler", "slots", "by"),
    [
        ("cpu", Ranked(), 37, "score"),
        pytest.param("cpu", Ranked(), 11, "error", marks=pytest.mark.long),
        pytest.param("cpu", jreplay.Prioritized(), 11, "error", marks=pytest.mark.long),
        pytest.param("gpu", jreplay.Uniform(), 5, "error", marks=pytest.mark.long),
    ],
    indirect=["layout"],
    ids=["ranked", "ranked errors", "prioritized", "uniform"],
)
def test_random_programs_that_keep_the_best(rng, layout, sampler, slots, by):
    check_under_vmap(Scenario(rng, Items(), sampler, 3 * slots, (3,), keep_best=by))


@pytest.mark.long
@pytest.mark.parametrize("view", ["full", "chunks", "sequences"])
def test_random_shapes(rng, view):
    scenario, _ = random_scenario(rng, view, "prioritized", spare=pick(rng, 0, 1, 5, 11))
    check_under_vmap(scenario, burst=pick(rng, 2, 7, 20))


@pytest.mark.usefixtures("cpu_by_default")
@pytest.mark.parametrize(
    ("view", "keep_best"),
    [
        (Sequences(2, stride=2, full=True), None),
        pytest.param(Transitions(n=2), None, marks=pytest.mark.long),
        pytest.param(Items(), "score", marks=pytest.mark.long),
    ],
    ids=["full", "transitions", "best"],
)
def test_random_programs_on_shards(rng, view, keep_best):
    scenario = Scenario(rng, view, Clipped(), 4 * 140, (2, 2), keep_best=keep_best)
    scenario.capacity = 40 if keep_best else scenario.capacity
    buffer, seen = scenario.buffer(over(2, PREFERRED)), []
    rounds, play = (
        [random_round(scenario) for _ in range(30)],
        functools.partial(play_round, scenario),
    )
    play = jax.jit(play)
    for x in rounds:
        buffer, now = play(buffer, x)
        seen.append(jax.device_get(now))
    check_rounds(scenario, rounds, stacked(seen), buffer, shards=2)
