"""Draw frequencies against laws worked out in NumPy, and priorities at their extremes."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jreplay
from jreplay import Prioritized, Ranked, Uniform
from tests.helpers.laws import SAMPLERS, assert_follows, draws, law_of, with_leaves
from tests.helpers.setups import KEY, constant_steps

pytestmark = pytest.mark.usefixtures("layout")

MOST = 2**31 - 1
LARGEST = float(np.finfo(np.float32).max)
SIZE = 37
PRIORITY = np.random.default_rng(0).lognormal(size=SIZE) * (-1) ** np.arange(SIZE)


@functools.cache
def drawn_by(name, layout):
    """Items 0 to SIZE - 1 lie in three uneven streams, of which one has wrapped."""
    mask = np.arange(25)[:, None] < np.array([25, 4, 13])
    item = np.zeros(mask.shape, int)
    kept = mask.copy()
    kept[:5, 0] = False
    item[kept] = np.arange(SIZE)
    buffer = jreplay.init(0, 60, streams=3, sampler=SAMPLERS[name])
    buffer = jreplay.extend(buffer, item, mask=mask, priority=np.where(kept, PRIORITY[item], 99))
    return draws(buffer, 20_000, 12), law_of(SAMPLERS[name], PRIORITY)


@pytest.mark.parametrize("name", SAMPLERS)
def test_frequencies_and_probabilities_follow_the_law(name, layout):
    batch, law = drawn_by(name, layout)
    assert_follows(batch.data, law)
    np.testing.assert_allclose(batch.probability, law[batch.data], rtol=1e-5)


@pytest.mark.parametrize("name", SAMPLERS)
def test_any_slice_of_a_batch_is_fair(name, layout):
    batch, law = drawn_by(name, layout)
    for rows in (0, 5, 11, np.s_[:4], np.s_[1::3]):
        assert_follows(batch.data[:, rows], law)


@pytest.mark.parametrize("name", SAMPLERS)
def test_full_weights_make_a_mean_unbiased(name, layout):
    batch, _ = drawn_by(name, layout)
    values = np.abs(PRIORITY)
    estimates = (batch.weight * values[batch.data]).mean(axis=1)
    assert abs(estimates.mean() - values.mean()) < 4 * stats.sem(estimates) + 1e-6


@pytest.mark.parametrize("name", ["uniform", "prioritized, independent", "ranked, independent"])
def test_unstratified_rows_are_independent(name, layout):
    batch, law = drawn_by(name, layout)
    coarse = np.bincount(np.arange(SIZE) % 4, law)
    assert_follows(
        batch.data[:, 0] % 4 * 4 + batch.data[:, 1] % 4, np.outer(coarse, coarse).ravel()
    )


@pytest.mark.parametrize("name", ["prioritized", "ranked"])
def test_a_stratified_batch_holds_each_item_about_as_often_as_expected(name, layout):
    batch, law = drawn_by(name, layout)
    counts = (batch.data[:, :, None] == np.arange(SIZE)).sum(axis=1)
    assert np.abs(counts - 12 * law).max() < 2


@pytest.mark.parametrize("stratified", [True, False])
@pytest.mark.long_in_other_layouts
def test_a_deep_tree_follows_the_law(stratified):
    size, sampler = 20_011, Prioritized(alpha=1, stratified=stratified)
    priority = np.random.default_rng(1).uniform(0.5, 2, size) * (1 + np.arange(size) % 4)
    buffer = jreplay.extend(
        jreplay.init(0, size, sampler=sampler), np.arange(size), priority=priority
    )
    assert_follows(draws(buffer, 16_000, 32).data, law_of(sampler, priority))


@pytest.mark.parametrize("size", [3, 5])
def test_every_order_of_every_subset_is_equally_likely(size):
    buffer = jreplay.extend(jreplay.init(0, 7, sampler=Uniform(replace=False)), np.arange(5))
    orders = {order: i for i, order in enumerate(itertools.permutations(range(5), size))}
    outcomes = [orders[tuple(row)] for row in draws(buffer, 12_000, size).data.tolist()]
    assert_follows(outcomes, np.full(len(orders), 1 / len(orders)))


def test_a_big_batch_without_replacement_is_a_permutation_and_a_surplus():
    buffer = jreplay.extend(jreplay.init(0, 2000, sampler=Uniform(replace=False)), np.arange(1500))
    batch = jax.device_get(jreplay.sample(buffer, KEY, 1600))
    assert sorted(batch.data[batch.valid]) == list(range(1500))
    assert not batch.weight[~batch.valid].any() and not batch.probability[~batch.valid].any()


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized()])
@pytest.mark.long_in_other_layouts
def test_hindsight_draws_the_future_uniformly_and_apart_from_the_position(sampler):
    # An episode of observations 0 to 5, then an open one of 10 to 12.
    obs = np.array([0, 1, 2, 3, 4, 10, 11])
    steps = constant_steps(0.0, 7).replace(obs=obs, next_obs=obs + 1, terminated=obs == 4)
    example = jax.tree.map(lambda leaf: leaf[0], steps)
    buffer = jreplay.init(example, 16, view=jreplay.Hindsight(3), sampler=sampler)
    data = draws(jreplay.extend(buffer, steps), 4000, 8).data
    futures = {now: range(now + 1, min(now + 3, 5 if now < 10 else 12) + 1) for now in obs.tolist()}
    pairs = [(now, later) for now in futures for later in futures[now]]
    seen = zip(data.obs.ravel().tolist(), data.future_obs.ravel().tolist(), strict=True)
    assert_follows([*map(pairs.index, seen)], [1 / 7 / len(futures[now]) for now, _ in pairs])
    np.testing.assert_array_equal(data.future_steps, data.future_obs - data.obs)


def four(sampler, priority):
    return jreplay.extend(jreplay.init(0, 4, sampler=sampler), np.arange(4), priority=priority)


def chances(buffer):
    batch = jax.device_get(jreplay.sample(buffer, KEY, 256))
    assert batch.valid.all() and np.isfinite(batch.weight).all()
    result = np.zeros(4)
    result[batch.data] = batch.probability
    return result


def ids_of(buffer):
    batch = jax.device_get(jreplay.sample(jreplay.with_sampler(buffer, Uniform()), KEY, 256))
    return batch.id[np.unique(batch.data, return_index=True)[1]]


@pytest.mark.parametrize("normalize", ["batch", "buffer", "none"])
@pytest.mark.parametrize("alpha", [0.6, 1.0, 3.0])
@pytest.mark.long_in_other_layouts
def test_huge_priorities_overflow_no_sum(alpha, normalize):
    sampler = Prioritized(alpha=alpha, normalize=normalize)
    buffer = four(sampler, np.array([LARGEST, 1e300, -LARGEST, 0]))
    np.testing.assert_allclose(chances(buffer), [1 / 3, 1 / 3, 1 / 3, 0], rtol=1e-5)
    assert jreplay.stats(buffer).nonfinite_priorities == 0
    buffer = jreplay.update(buffer, ids_of(buffer), np.ones(4))
    np.testing.assert_allclose(chances(buffer), 1 / 4, rtol=1e-5)


@pytest.mark.parametrize("alpha", [0.0, 1.0])
def test_zero_mass_is_never_drawn_but_counts_in_size(alpha):
    sampler = Prioritized(alpha=alpha, beta=1, eps=0, normalize="buffer")
    buffer = four(sampler, np.array([0, 1e-20, 0, 1e-20]))
    np.testing.assert_allclose(chances(buffer), [0, 0.5, 0, 0.5], rtol=1e-6)
    assert jreplay.size(buffer) == 4
    np.testing.assert_allclose(jreplay.sample(buffer, KEY, 256).weight, 1, rtol=1e-6)
    batch = jreplay.sample(jreplay.update(buffer, ids_of(buffer), np.zeros(4)), KEY, 256)
    assert not np.any([batch.valid, batch.weight, batch.probability])


@pytest.mark.parametrize("sampler", [Prioritized(alpha=1), Ranked()])
def test_the_largest_finite_error_of_a_repeated_id_wins(sampler):
    buffer = four(sampler, np.array([50.0, 60, 3, 4]))
    ids = ids_of(buffer)[[0, 0, 0, 0, 1, 1, 2]]
    errors = np.array([1, -5, np.inf, 2, np.nan, 2, np.nan])
    for order in (np.s_[:], np.s_[::-1]):
        after = jreplay.update(buffer, ids[order], errors[order])
        np.testing.assert_allclose(chances(after), law_of(sampler, [5, 2, 3, 4]), rtol=1e-5)
        assert jreplay.stats(after).nonfinite_priorities == 3


def test_counts_stop_at_their_largest_value():
    queue = jreplay.init(np.int8(0), 2, sampler=Prioritized(), when_full=jreplay.Reject())

    @jax.jit
    def misbehave(queue, too_big):
        queue = jreplay.extend(queue, too_big, priority=jnp.full(6, jnp.nan))
        ids = jreplay.sample(queue, KEY, 2).id
        return jreplay.update(jreplay.clear(queue), ids, jnp.ones(2))

    queue = with_leaves(queue, ignored=MOST - 1)
    for _ in range(2):
        queue = misbehave(queue, np.array([1000, 1000, 1, 1, 1, 1]))
        counts = jreplay.stats(queue)
        assert counts.stale_ids == counts.nonfinite_priorities == MOST
        assert counts.misfits == counts.rejected == MOST


@pytest.mark.parametrize("view", [jreplay.Items(), jreplay.Transitions(n=2, stack=2)])
def test_counters_that_wrap_change_nothing(view):
    def turn(carry, t):
        buffer, old_ids = carry
        step = constant_steps(0.0).replace(action=t, obs=jnp.full(2, t), truncated=t % 5 == 4)
        buffer = jreplay.add(buffer, step)
        batch = jreplay.sample(buffer, jax.random.fold_in(KEY, t), 4)
        buffer = jreplay.update(buffer, old_ids, t + jnp.arange(4))
        return (buffer, batch.id), (batch.replace(id=None), jreplay.stats(buffer))

    play = jax.jit(lambda b: jax.lax.scan(turn, (b, np.zeros((4, 2), "u4")), np.arange(40))[1])
    young = jreplay.init(constant_steps(0.0), 7, view=view, sampler=Prioritized())
    expected = play(young)
    assert expected[1].stale_ids[-1] > 0
    names = ["serial"] if isinstance(view, jreplay.Items) else ["serial", "clock"]
    for start in (2**31 - 10, 2**32 - 10):
        old = with_leaves(young, **dict.fromkeys(names, start))
        jax.tree.map(np.testing.assert_array_equal, play(old), expected)


def test_tied_ranks_favour_no_stream_much():
    buffer = jreplay.init(0, 4000, streams=4, sampler=jreplay.Ranked())
    buffer = jreplay.extend(buffer, np.zeros((1000, 4), int))
    mass = np.arange(1, 4001).reshape(1000, 4) ** -0.7
    shares = np.bincount(jreplay.sample(buffer, jax.random.key(0), 4000).stream) / 4000
    np.testing.assert_allclose(shares, mass.sum(axis=0) / mass.sum(), atol=0.03)


def test_a_masked_row_of_an_update_changes_nothing():
    buffer = jreplay.init(0, 2, sampler=jreplay.Prioritized(alpha=1.0, eps=0.0))
    buffer = jreplay.extend(buffer, np.arange(2))
    batch = jax.device_get(jreplay.sample(buffer, jax.random.key(0), 2))
    for mask, chance in [(np.array([True, False]), 0.75), (False, 0.5)]:
        updated = jreplay.update(buffer, batch.id, np.array([3.0, np.nan]), mask=mask)
        after = jax.device_get(jreplay.sample(updated, jax.random.key(0), 2))
        assert after.probability[after.data == batch.data[0]][0] == pytest.approx(chance)
        assert jreplay.stats(updated).stale_ids == jreplay.stats(updated).nonfinite_priorities == 0
    with pytest.raises(ValueError, match=r"mask must be one flag or have shape \(2,\)"):
        jreplay.update(buffer, batch.id, np.ones(2), mask=np.ones(3, bool))


@pytest.mark.parametrize(
    "sampler", [Prioritized(normalize="buffer", initial="max_stored"), Ranked(normalize="buffer")]
)
@pytest.mark.long_in_other_layouts
def test_no_verb_returns_what_jax_s_debug_checks_stop_at(sampler):
    with jax.debug_infs(True), jax.debug_nans(True):
        buffer = jreplay.init(0, 4, sampler=sampler)
        assert not jreplay.sample(buffer, KEY, 256).valid.any()
        buffer = jreplay.extend(buffer, np.arange(4), priority=np.array([0.0, 1, 2, 3]))
        batch = jreplay.sample(buffer, KEY, 256)
        buffer = jreplay.clear(jreplay.update(buffer, batch.id, batch.weight))
        assert batch.valid.all() and jreplay.stats(buffer).max_priority == 1
