"""The geometric laws, of `Recent` and of hindsight goals, against their formulas."""

import jax
import numpy as np
import pytest
from scipy import stats

import jreplay
from jreplay import Hindsight, Recent
from jreplay._base import random_bits
from tests.helpers.laws import assert_follows, draws
from tests.helpers.setups import KEY, constant_steps


def numbered_steps(*lead):
    number = np.arange(np.prod(lead), dtype=np.int32).reshape(lead)
    return constant_steps(0.0, *lead).replace(action=number)


@pytest.mark.parametrize("half_life", [3.0, 40.0, 1e12])
def test_recent_follows_its_law_over_uneven_streams(half_life):
    """Stream 0 has wrapped, stream 1 is short and its episode has ended, and stream 2 is empty."""
    steps, time = numbered_steps(30, 3), np.arange(30)[:, None]
    steps = steps.replace(terminated=time == [-1, 6, -1])
    view, sampler = jreplay.Transitions(n=3), Recent(half_life, beta=0.5)
    buffer = jreplay.init(constant_steps(0.0), 60, streams=3, view=view, sampler=sampler)
    batch = draws(jreplay.extend(buffer, steps, mask=time < [30, 7, 0]), 2000, 50)
    ages = {3 * t: 29 - t for t in range(11, 28)} | {3 * t + 1: 6 - t for t in range(7)}
    numbers = np.array(sorted(ages))
    law = 0.5 ** (np.array([ages[x] for x in numbers]) / half_life)
    law /= law.sum()
    assert np.isin(batch.data.action, numbers).all()
    drawn = np.searchsorted(numbers, batch.data.action)
    assert_follows(drawn, law)
    np.testing.assert_allclose(batch.probability, law[drawn], rtol=1e-4)
    np.testing.assert_allclose(
        batch.weight, (law[drawn].min(1, keepdims=True) / law[drawn]) ** 0.5, rtol=1e-4
    )


@pytest.mark.parametrize("half_life", [700.0, 2.0**26, 2.0**40])
def test_far_neighbours_are_equally_reachable(half_life):
    """One float32 could not reach every age of 2**30."""
    bound, rate = 2**30 - 12345, np.float32(np.log(2) / half_life)
    bounds = np.full(200_000, bound, np.int32)
    ages = np.asarray(jax.jit(random_bits.geometric, static_argnums=3)(KEY, rate, bounds, 2**30))
    law = stats.truncexpon(float(rate) * bound, scale=1 / float(rate))
    assert stats.kstest(ages + np.random.default_rng(0).random(len(ages)), law.cdf).pvalue > 1e-4
    remainders = np.exp(-float(rate) * np.arange(128))
    assert_follows(ages % 128, remainders / remainders.sum())


def test_a_half_life_may_be_swept_and_be_tiny():
    def newest_drawn(half_life):
        view = jreplay.Windows(20)  # The newest window that can be drawn is 19 entries old.
        buffer = jreplay.extend(
            jreplay.init(0, 50, view=view, sampler=Recent(half_life)), np.arange(22)
        )
        batch = jreplay.sample(buffer, KEY, 3000)
        return (batch.data[:, 0] == 2).mean(), batch.weight.min()

    share, weight = jax.jit(jax.vmap(newest_drawn))(np.float32([0, 1e-30, 1, np.inf]))
    np.testing.assert_allclose(share, [1, 1, 4 / 7, 1 / 3], atol=0.03)
    assert weight.tolist() == [1] * 4


def test_goals_follow_the_geometric_law_among_those_stored():
    def goals(discount):
        view = Hindsight(6, future_discount=discount)
        steps = numbered_steps(12).replace(terminated=np.arange(12) == 8)
        buffer = jreplay.extend(jreplay.init(constant_steps(0.0), 20, view=view), steps)
        data = jreplay.sample(buffer, KEY, 60_000).data
        return data.action, data.future_steps

    discounts = np.float32([0.0, 0.5, 0.9, 1.0])
    for discount, start, ahead in zip(
        discounts, *jax.device_get(jax.jit(jax.vmap(goals))(discounts)), strict=True
    ):
        assert discount > 0 or (ahead == 1).all()
        # The horizon, the episode's end and the newest step bound these.
        for step, most in [(0, 6), (5, 4), (9, 3)] if discount else []:
            law = float(discount) ** np.arange(1, most + 1)
            assert_follows(ahead[start == step] - 1, law / law.sum())
