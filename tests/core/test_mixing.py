"""Mixed batches, with each buffer's rows held to a reference of its own."""

import collections

import jax
import numpy as np
import pytest

import jreplay
from jreplay import Memory, Prioritized, Sequences
from tests.helpers.devices import PREFERRED, over
from tests.helpers.scenario import Scenario, as_item, check_batch, check_rows, extend_to, uids_of
from tests.helpers.setups import KEY

SECOND = 10**6
"""The uids of the second buffer start here."""


def two_scenarios(rng, streams):
    views = Sequences(3, time_major=True), Sequences(3, stride=2, time_major=True)
    scenarios = [
        Scenario(rng, views[0], Prioritized(alpha=1.0), 16, streams),
        Scenario(rng, views[1], Prioritized(normalize="buffer"), 24, streams),
    ]
    scenarios[1].uid = SECOND
    return scenarios


def rows_of(batch, rows):
    rest = jax.tree.map(lambda x: x[rows], batch.replace(data=None))
    return rest.replace(data=jax.tree.map(lambda x: x[:, rows], batch.data))


@pytest.mark.usefixtures("cpu_by_default")
@pytest.mark.parametrize("shards", [None, 2])
def test_random_programs_on_two_buffers(rng, shards):
    scenarios = two_scenarios(rng, (2,))
    buffers = [x.buffer(shards and over(shards, PREFERRED)) for x in scenarios]
    references, view = [x.reference() for x in scenarios], scenarios[0].view
    is_second, id, uids = np.arange(24) % 3 != 1, np.zeros((24, 3), np.uint32), np.zeros(24, int)

    @jax.jit
    def play(buffers, writes, id, errors, mask, key):
        buffers = [
            jreplay.extend(x, as_item(steps, view), mask=m)
            for x, (steps, m) in zip(buffers, writes, strict=True)
        ]
        buffers = jreplay.update_mixed(buffers, id, errors, mask=mask)
        return (
            list(buffers),
            jreplay.sample_mixed(buffers, key, (8, 16)),
            list(map(jreplay.stats, buffers)),
        )

    for key in jax.random.split(KEY, 30):
        writes = [(x.steps(3), x.mask(3)) for x in scenarios]
        errors, mask = scenarios[0].priorities(24), rng.random(24) < 0.8
        buffers, batch, stats = play(buffers, writes, id, errors, mask, key)
        batch = jax.device_get(batch)
        for reference, write, own, counts in zip(
            references, writes, (~is_second, is_second), stats, strict=True
        ):
            extend_to(reference, *write, [None] * 3)
            reference.update((uids * mask)[own].tolist(), errors[own].tolist())
            assert (counts.stale_ids, counts.max_priority) == (
                reference.stale,
                reference.max_priority,
            )
            if shards:
                check_rows(
                    reference,
                    rows_of(batch, own).replace(id=batch.id[own, :2]),
                    uids_of(batch.data, view)[own].tolist(),
                )
            else:
                check_batch(reference, rows_of(batch, own).replace(id=batch.id[own, :2]))
        id, uids = batch.id, uids_of(batch.data, view)
    assert all(reference.stale for reference in references)


def holding(number, **options):
    return jreplay.add(jreplay.init(0, 4, **options), number)


@pytest.mark.parametrize("sizes", [(12, 12), (4, 0, 36), (8, 12, 28)])
def test_equal_slices_hold_equal_shares(sizes):
    batch = jreplay.sample_mixed([holding(i) for i in range(len(sizes))], KEY, sizes)
    for slices in (1, 2, 4):
        for part in np.reshape(batch.data, (slices, -1)):
            assert np.bincount(part, minlength=len(sizes)).tolist() == [x // slices for x in sizes]


def test_the_buffers_draw_independently_and_beta_reaches_them():
    buffer = jreplay.init(0, 50, sampler=Prioritized(stratified=False, beta=0.0))
    buffer = jreplay.extend(buffer, np.arange(50), priority=np.arange(50))
    batch = jreplay.sample_mixed((buffer, buffer), KEY, (12, 12), beta=1.0)
    data, weight, chance = (
        np.reshape(x, (12, 2)) for x in (batch.data, batch.weight, batch.probability)
    )
    assert (data[:, 0] != data[:, 1]).sum() > 8
    np.testing.assert_allclose(weight, chance.min(axis=0) / chance, rtol=1e-5)


def test_memories_mix_and_a_refusal_changes_nothing():
    offline, online, twin = (Memory(8, sampler=Prioritized(), seed=0) for _ in range(3))
    for memory in (offline, twin):
        memory.extend(collections.OrderedDict(b=np.arange(8.0), a=np.full(8, 3)))
    online.add({"a": 5, "b": 0.0}, mask=False)
    with pytest.raises(ValueError, match="empty"):
        Memory.sample_mixed((offline, online), (4, 4))
    online.add({"a": 5, "b": 0.0})
    batch = Memory.sample_mixed((offline, online), (4, 4))
    assert batch.data["a"].tolist() == [3, 5] * 4
    assert batch.data["b"][::2].tolist() == twin.sample(4).data["b"].tolist()
    with pytest.raises(ValueError, match=r"rows of buffers\[1\]"):
        Memory.update_mixed([offline], batch.id, np.full(8, 9.0))
    Memory.update_mixed((offline, online), batch.id, batch.data["a"])
    assert (offline.stats().max_priority, online.stats().max_priority) == (3, 5)


def test_a_memory_that_gives_no_rows_needs_no_example():
    online, offline = Memory(4), Memory(4, sampler=Prioritized())
    offline.add(7)
    batch = Memory.sample_mixed((online, offline), (0, 2))
    Memory.update_mixed((online, offline), batch.id, batch.data)
    assert batch.data.tolist() == [7, 7] and offline.stats().max_priority == 7
    with pytest.raises(ValueError, match="empty"):
        Memory.sample_mixed((online, offline), (1, 2))
    with pytest.raises(ValueError, match="Add an item first"):
        Memory.update_mixed((offline, online), batch.id, batch.data)


def test_the_two_kinds_of_id_are_not_mistaken():
    buffers = holding(0, sampler=Prioritized()), holding(1)
    mixed, ones = jreplay.sample_mixed(buffers, KEY, (1, 1)).id, np.ones(2)
    for call in (
        lambda: jreplay.update(buffers[0], mixed, ones),
        lambda: jreplay.read(buffers[0], mixed),
    ):
        with pytest.raises(TypeError, match="Pass it to update_mixed"):
            call()
    with pytest.raises(TypeError, match="from sample_mixed"):
        jreplay.update_mixed(buffers, mixed[:, :2], ones)
    (first,) = jax.jit(jreplay.update_mixed)(buffers[:1], mixed, ones)
    assert jreplay.stats(first).stale_ids == 1


@pytest.mark.parametrize(
    ("example", "options", "sizes", "message"),
    [
        (0.0, {}, (1, 1), r"a row of data is float32\[\], and not int32\[\]"),
        (0, {"view": jreplay.Windows(2)}, (1, 1), r"int32\[2\], and not int32\[\]"),
        ((0, 0), {}, (1, 1), r"a row of data is a tuple, and not int32\[\]"),
        ({"x": 0}, {}, (1, 1), "data must be an array, got a dict"),
        (0, {"view": jreplay.Windows(2, time_major=True)}, (1, 1), "same time_major"),
        (0, {"streams": 2, "sharding": over(2)}, (2, 2), "same sharding"),
        (0, {}, (1,), "1 numbers for 2 buffers"),
        (0, {}, (0, 0), "all 0"),
        (0, {}, (0.5, 0.5), r"sizes\[0\] must be a whole number"),
    ],
)
def test_what_cannot_be_mixed_is_refused(example, options, sizes, message):
    with pytest.raises(ValueError, match=message):
        jreplay.sample_mixed((holding(0), jreplay.init(example, 4, **options)), KEY, sizes)
