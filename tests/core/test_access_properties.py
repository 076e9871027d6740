"""Random programs that read and rewrite by id, held to the reference buffer.

They also cover `Windows`, `Recent`, `max_stored`, reset padding, and `n` and `gamma` for one draw.
"""

import functools

import jax
import numpy as np
import pytest

import jreplay
from jreplay import Hindsight, Items, Prioritized, Ranked, Recent, Sequences, Transitions, Windows
from jreplay._core.access import chances
from tests.helpers import scenario as checks
from tests.helpers.devices import PREFERRED, over
from tests.helpers.scenario import BATCH, Scenario, as_item, extend_to
from tests.helpers.seeded import pick, random_scenario

MAX_STORED = Prioritized(initial="max_stored")


def play_round(scenario, carry, x):
    """The ids are a round old, so some are stale by the time that they are used."""
    (buffer, id), view, key = carry, scenario.view, jax.random.key(x["seed"])
    items = as_item(x["steps"], view)
    buffer = jreplay.extend(buffer, items, mask=x["masks"], priority=x["priorities"])
    buffer = jreplay.extend(buffer, as_item(x["more"], view), mask=x["more_masks"])
    buffer = jreplay.update(buffer, id, x["errors"])
    buffer = jreplay.rewrite(buffer, id, x["values"], mask=x["rewritten"])
    buffer = jax.lax.cond(x["clear"], jreplay.clear, lambda buffer: buffer, buffer)
    entries = jreplay.entries(buffer)
    seen = {
        "batch": jreplay.sample(buffer, key, BATCH, **x["overrides"]),
        "stats": jreplay.stats(buffer),
        "size": jreplay.size(buffer),
        "is_full": jreplay.is_full(buffer),
        "space": jreplay.space(buffer),
        "entries": entries,
        "chances": chances(buffer),
        "old_entries": jreplay.entries(buffer, id),
        "old_rows": jreplay.read(buffer, id, key=key),
    }
    seen["all_rows"] = jreplay.read(buffer, entries.id, key=key)
    return (buffer, seen["batch"].id), seen


def random_round(scenario):
    """Returns the input of `play_round`, and the reference's form of what is rewritten."""
    rng, view = scenario.rng, scenario.view
    (values, rewritten), plain = scenario.rewriting()
    overrides = {"gamma": np.float32(rng.random())} if hasattr(view, "gamma") else {}
    if isinstance(view, Transitions | Hindsight):
        overrides["n"] = np.int32(rng.integers(view.n + 2))
    x = {
        "masks": (masks := scenario.mask(7, rates=(0.0, 0.1, 0.5, 1.0))),
        "steps": scenario.steps(7, mask=masks),
        "priorities": scenario.priorities(7, *scenario.streams),
        "more": scenario.steps(3),
        "more_masks": scenario.mask(3),
        "errors": scenario.priorities(BATCH),
        "values": values,
        "rewritten": rewritten,
        "overrides": overrides,
        "clear": np.asarray(rng.random() < 0.05),
        "seed": np.int32(rng.integers(2**31)),
    }
    return x, plain


def check_rounds(scenario, rounds, seen, buffer, *, shards=1):
    reference, uids, seen = scenario.reference(), [0] * BATCH, jax.device_get(seen)
    for turn, (x, plain) in enumerate(rounds):
        now = jax.tree.map(lambda leaf, turn=turn: leaf[turn], seen)
        extend_to(reference, x["steps"], x["masks"], x["priorities"])
        extend_to(reference, x["more"], x["more_masks"], [None] * 3)
        reference.update(uids, x["errors"].tolist())
        reference.rewrite(uids, *plain)
        if x["clear"]:
            reference.clear()
        checks.check_counts(reference, now)
        checks.check_entries(reference, now["old_entries"], uids)
        checks.check_rows(reference, now["old_rows"], uids)
        rows = now["old_rows"]
        assert rows.weight.tolist() == rows.probability.tolist() == rows.valid.tolist()
        listed = checks.check_all_entries(reference, now["entries"], now["all_rows"], shards)
        law = law_of_shards(reference, shards)
        np.testing.assert_allclose(now["chances"], [law.get(x, 0) for x in listed], 1e-4, 1e-30)

        overrides = jax.tree.map(np.generic.item, jax.tree.map(lambda x: x[()], x["overrides"]))
        if "n" in overrides and not 1 <= overrides["n"] <= scenario.view.n:
            checks.check_rows(reference, now["batch"], uids := [0] * BATCH)
        elif shards == 1:
            uids = checks.check_batch(reference, now["batch"], **overrides)
        else:
            uids = checks.uids_of(now["batch"].data, scenario.view).tolist()
            checks.check_rows(reference, now["batch"], uids, **overrides)
            np.testing.assert_allclose(
                now["batch"].probability, [law.get(x, 0) for x in uids], 1e-4
            )
    checks.check_contents(reference, buffer)
    return reference.stale


def law_of_shards(reference, shards):
    """Each shard draws an equal part of the batch from its own streams."""
    each, drawable, law = len(reference.streams) // shards, reference.drawable(), {}
    for shard in range(shards):
        own = {uid: at for uid, at in drawable.items() if at[0] // each == shard}
        law |= {uid: p / shards for uid, p in reference.law(own).items()} if own else {}
    return law


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def scan(scenario, inputs):
    return jax.lax.scan(functools.partial(play_round, scenario), scenario.start(), inputs)


def check_under_vmap(scenario):
    programs = [[random_round(scenario) for _ in range(40)] for _ in range(2)]
    inputs = stacked([stacked([x for x, _ in rounds]) for rounds in programs])
    results = jax.device_get(jax.jit(jax.vmap(functools.partial(scan, scenario)))(inputs))
    stale = 0
    for i, rounds in enumerate(programs):
        (buffer, _), seen = jax.tree.map(lambda x, i=i: x[i], results)
        stale += check_rounds(scenario, rounds, seen, buffer)
    assert stale > 0


@pytest.mark.parametrize(
    ("layout", "view", "sampler", "slots"),
    [
        ("cpu", Items(), MAX_STORED, 6),
        ("cpu", Windows(3, stride=2, time_major=True), Prioritized(eps=0.0), 9),
        ("gpu", Windows(2), Recent(3, beta=0.5), 5),
        ("gpu", Transitions(n=3, stack=3, pad="reset"), MAX_STORED, 13),
        ("cpu", Sequences(3, burn_in=2, stride=2, stack=2, pad="reset"), Recent(2, beta=1), 14),
        ("cpu", Hindsight(4, future_discount=0.5), jreplay.Uniform(), 11),
    ],
    indirect=["layout"],
    ids=lambda x: x if isinstance(x, str | int) else type(x).__name__,
)
def test_random_programs_scanned_under_vmap(rng, layout, view, sampler, slots):
    check_under_vmap(Scenario(rng, view, sampler, 3 * slots, (3,)))


@pytest.mark.long
@pytest.mark.parametrize(
    ("layout", "view", "sampler"),
    [
        ("cpu", "items", "recent"),
        ("gpu", "items", "ranked"),
        ("gpu", "windows", "max_stored"),
        ("cpu", "windows", "distinct"),
        ("cpu", "transitions", "recent"),
        ("cpu", "sequences", "max_stored"),
        ("tpu", "sequences", "ranked"),
        ("cpu", "hindsight", "max_stored"),
    ],
    indirect=["layout"],
)
def test_random_shapes(rng, layout, view, sampler):
    check_under_vmap(random_scenario(rng, view, sampler, spare=pick(rng, 0, 1, 5, 11))[0])


@pytest.mark.usefixtures("cpu_by_default")
@pytest.mark.parametrize(
    ("view", "sampler"),
    [
        (Windows(2, stride=2), MAX_STORED),
        (Sequences(2, burn_in=1, cross_episodes=True, time_major=True), Recent(2)),
        pytest.param(Transitions(n=2), Ranked(), marks=pytest.mark.long),
        pytest.param(Hindsight(3, future_discount=0.9), MAX_STORED, marks=pytest.mark.long),
    ],
    ids=lambda x: type(x).__name__,
)
def test_random_programs_on_shards(rng, view, sampler):
    scenario = Scenario(rng, view, sampler, 32, (2, 2))
    carry = scenario.buffer(over(2, PREFERRED)), np.zeros((BATCH, 2), np.uint32)
    rounds, seen = [random_round(scenario) for _ in range(30)], []
    play = jax.jit(functools.partial(play_round, scenario))
    for x, _ in rounds:
        (buffer, id), now = play(carry, x)
        carry = buffer, np.asarray(id)
        seen.append(jax.device_get(now))
    assert check_rounds(scenario, rounds, stacked(seen), carry[0], shards=2) > 0
