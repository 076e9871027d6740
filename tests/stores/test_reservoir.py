"""Every item ever offered to a `Reservoir` is equally likely to be held."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jreplay
from tests.helpers.devices import PREFERRED, over
from tests.helpers.laws import SAMPLERS, assert_follows, draws, law_of, with_leaves
from tests.helpers.setups import KEY


def reservoir(slots, streams=1, key=KEY, **options):
    return jreplay.init(
        0, slots * streams, streams=streams, when_full=jreplay.Reservoir(key), **options
    )


def offers(number, streams, first=0):
    return np.tile(np.arange(first, first + number)[:, None], streams)


def held(buffer, streams):
    return jreplay.contents(buffer).reshape(streams, -1)


def test_every_subset_is_equally_likely_and_streams_are_independent():
    buffer = reservoir(3, 4000)
    for item in offers(7, 4000):
        buffer = jreplay.add(buffer, item)
    subsets = list(itertools.combinations(range(7), 3))
    outcomes = np.array([subsets.index(tuple(sorted(row))) for row in held(buffer, 4000).tolist()])
    assert_follows(outcomes, np.full(35, 1 / 35))
    assert_follows(outcomes[::2] % 5 * 5 + outcomes[1::2] % 5, np.full(25, 1 / 25))


@pytest.mark.parametrize(("number", "streams"), [(40, 2000), (1500, 200)])
def test_the_law_holds_within_one_big_extend(number, streams):
    kept = held(jreplay.extend(reservoir(10, streams), offers(number, streams)), streams)
    assert all(len(set(row)) == 10 for row in kept.tolist())
    assert_follows(kept * 20 // number, np.full(20, 1 / 20))


def test_masked_offers_do_not_count():
    items = offers(40, 2000)
    kept = held(jreplay.extend(reservoir(10, 2000), items, mask=items % 2 == 1), 2000)
    assert (kept % 2 == 1).all()
    assert_follows(kept // 2, np.full(20, 1 / 20))


def test_after_clear_the_law_starts_anew_with_new_draws():
    first = jreplay.extend(reservoir(10, 2000), offers(40, 2000))
    second = held(jreplay.extend(jreplay.clear(first), offers(40, 2000)), 2000)
    assert_follows(second, np.full(40, 1 / 40))
    assert (second == held(first, 2000)).mean() < 0.1


def test_the_law_survives_growing_before_it_is_full():
    buffer = jreplay.resize(jreplay.extend(reservoir(6, 2000), offers(5, 2000)), 20_000)
    kept = held(jreplay.extend(buffer, offers(35, 2000, first=5)), 2000)
    assert_follows(kept, np.full(40, 1 / 40))


@pytest.mark.parametrize("before", [2**31 - 2**17, 2**32 - 2**17, 3 * 2**32])
def test_the_chance_is_right_after_billions_of_offers(before):
    slots, number = 2**22, 2**18
    buffer = jreplay.init(np.int8(0), slots, when_full=jreplay.Reservoir(KEY))
    buffer = with_leaves(buffer, held=slots, offered=[before % 2**32, before >> 32])
    for half in (1, 2):
        buffer = jreplay.extend(buffer, np.full(number // 2, half, np.int8))
    for count in np.bincount(jreplay.contents(buffer), minlength=3)[1:]:
        assert stats.binomtest(count, number // 2, slots / (before + number)).pvalue > 1e-4


@pytest.mark.parametrize("name", ["uniform", "distinct", "prioritized", "ranked"])
@pytest.mark.long_in_other_layouts
def test_extend_equals_scanned_add_and_draws_follow_the_sampler(name, layout):
    rng, items = np.random.default_rng(0), np.arange(120).reshape(60, 2)
    mask, priority = rng.random((60, 2)) < 0.7, rng.uniform(1, 9, (60, 2))
    empty = reservoir(5, 2, sampler=SAMPLERS[name])

    def add(buffer, row):
        return jreplay.add(buffer, row[0], mask=row[1], priority=row[2]), None

    scanned, _ = jax.lax.scan(add, empty, (items, mask, priority))
    buffer = jreplay.extend(empty, items, mask=mask, priority=priority)
    kept = jreplay.contents(buffer)
    np.testing.assert_array_equal(jreplay.contents(scanned), kept)
    assert jreplay.stats(scanned) == jreplay.stats(buffer)
    assert mask.ravel()[kept].all() and kept.max() > 20

    batch, other = draws(buffer, 2000, 4), draws(scanned, 2000, 4)
    jax.tree.map(np.testing.assert_array_equal, batch, other)
    kept = np.sort(kept)
    assert np.isin(batch.data, kept).all()
    assert_follows(
        np.searchsorted(kept, batch.data), law_of(SAMPLERS[name], priority.ravel()[kept])
    )


def test_only_the_ids_of_replaced_items_go_stale():
    buffer = jreplay.extend(reservoir(8, sampler=jreplay.Prioritized(alpha=1)), offers(8, 1))
    batch = jreplay.sample(buffer, KEY, 8)
    assert sorted(batch.data.tolist()) == list(range(8))
    buffer = jreplay.extend(buffer, offers(8, 1, first=8))
    survivors = np.sum(jreplay.contents(buffer) < 8)
    buffer = jreplay.update(buffer, batch.id, jnp.full(8, 3.0))
    assert 0 < jreplay.stats(buffer).stale_ids == 8 - survivors < 8
    after = jax.device_get(jreplay.sample(buffer, KEY, 8))
    expected = np.where(after.data < 8, 3, 1) / (8 + 2 * survivors)
    np.testing.assert_allclose(after.probability, expected, rtol=1e-5)

    refilled = jreplay.extend(jreplay.clear(buffer), offers(8, 1))
    assert jreplay.stats(jreplay.update(refilled, batch.id, jnp.full(8, 3.0))).max_priority == 1


def test_vmap_gives_each_key_its_own_reservoir():
    def fill(key):
        return jreplay.extend(reservoir(10, key=key), offers(40, 1))

    keys = jax.random.split(KEY)
    both = jax.device_get(jax.vmap(fill)(keys))
    kept = [jreplay.contents(jax.tree.map(lambda x, i=i: x[i], both)).tolist() for i in range(2)]
    assert kept[0] != kept[1] == jreplay.contents(fill(keys[1])).tolist()


@pytest.mark.usefixtures("cpu_by_default")  # The bits of an rbg key depend on the platform.
def test_sharding_does_not_change_what_any_kind_of_key_keeps():
    items = np.arange(400).reshape(100, 4)
    rule = jreplay.Reservoir(jax.random.key(0, impl="rbg"))
    sharding = over(2, PREFERRED)
    whole, split = (
        jreplay.contents(
            jreplay.extend(jreplay.init(0, 16, streams=4, when_full=rule, sharding=s), items)
        )
        for s in (None, sharding)
    )
    np.testing.assert_array_equal(whole, split)
