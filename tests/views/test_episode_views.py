"""The laws of goals and of full windows, and what a chunk reads."""

import math
import re

import jax
import numpy as np
import pytest

import jreplay
from jreplay import Chunks, Hindsight, Sequences
from tests.helpers.laws import assert_follows, draws
from tests.helpers.setups import KEY, constant_steps


def filled(view, *lengths, capacity=2000):
    """Each observation is its time in its episode, and each action the step's number."""
    time = np.concatenate([np.arange(length) for length in lengths])
    ends = np.append(time[1:] == 0, True)
    steps = jreplay.Step(
        obs=time,
        action=np.arange(len(time)),
        reward=0.0 * time,
        next_obs=time + 1,
        terminated=ends,
        truncated=ends & False,
    )
    example = jax.tree.map(lambda leaf: leaf[0], steps)
    return jreplay.extend(jreplay.init(example, capacity, view=view), steps)


@pytest.mark.parametrize("horizon", [50, 1000])
def test_goals_that_stop_at_the_last_observation_are_drawn_as_in_ogbench(horizon, rng):
    buffer = filled(Hindsight(horizon, future_discount=0.99, beyond="last"), 50, 50)
    goals = draws(buffer, 10, 4000).data.future_obs
    # OGBench adds a geometric offset to the time, and takes the smaller of that and the end.
    offset = np.arange(1, 5000)
    chance = np.tile(0.01 * 0.99 ** (offset - 1) / 50, 50)
    law = np.bincount(np.minimum(np.arange(50)[:, None] + offset, 50).ravel(), chance)[1:]
    assert_follows(goals - 1, law / law.sum())
    assert np.mean(goals == 50) == pytest.approx(0.79, abs=0.01)


@pytest.mark.parametrize("horizon", [6, 40])
@pytest.mark.parametrize("beyond", ["renormalize", "last"])
@pytest.mark.parametrize("discount", [None, 0.9])
def test_the_law_of_the_distance_to_a_goal(horizon, beyond, discount):
    lengths = 45, 3, 12
    view = Hindsight(horizon, future_discount=discount, beyond=beyond, n=3)
    law = np.zeros(horizon)
    for left in np.concatenate([np.arange(length) + 1 for length in lengths]):
        choices = min(left, horizon)
        mass = np.ones(horizon) if discount is None else discount ** np.arange(1000)
        own = mass[:choices].copy()
        own[-1] += mass[choices:].sum() * (beyond == "last")
        law[:choices] += own / own.sum() / sum(lengths)
    data = draws(filled(view, *lengths), 10, 4000).data
    assert_follows(data.future_steps - 1, law)
    assert (data.future_obs == data.obs + data.future_steps).all()


def test_full_windows_are_equally_likely_and_have_no_padding():
    data = draws(filled(Sequences(3, burn_in=1, full=True), 3, 6, 1, 4), 10, 1000).data
    assert data.mask.all()
    starts, counts = np.unique(data.action[..., 0], return_inverse=True)
    assert starts.tolist() == [3, 4, 5, 10]
    assert_follows(counts, [0.25] * 4)


def test_a_full_window_has_the_priority_of_its_own_step():
    buffer = jreplay.init(
        constant_steps(0.0), 20, view=Sequences(3, full=True), sampler=jreplay.Prioritized()
    )
    for priority, ends in zip(range(1, 10), np.arange(9) == 3, strict=True):
        step = constant_steps(0.0).replace(terminated=ends)
        buffer = jreplay.add(buffer, step, priority=float(priority))
    entries = jreplay.entries(buffer)
    assert entries.priority[entries.valid].tolist() == [1, 2, 5, 6, 7]


def test_chunks_are_equally_likely():
    assert_follows(draws(filled(Chunks(4), 3, 6, 1), 10, 1000).data.action[..., 0], [0.1] * 10)


@pytest.mark.parametrize(
    ("view", "images"), [(Chunks(16, history=2), 4), (Sequences(16, stack=2), 34)]
)
def test_a_chunk_reads_only_the_images_at_its_ends(view, images):
    example = constant_steps(0.0, shape=(61, 67))
    buffer = jax.eval_shape(lambda: jreplay.init(example, 100, view=view))
    program = jax.jit(lambda x: jreplay.sample(x, KEY, 5)).lower(buffer).as_text()
    read = re.findall(r"stablehlo\.gather.*-> tensor<([\dx]+)x61x67xf32>", program)
    assert sum(math.prod(map(int, rows.split("x"))) for rows in read) == 5 * images


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (Sequences(2, full=True, cross_episodes=True), "Set one of them"),
        (Hindsight(2, beyond="clip"), "beyond must be one of"),
        (Hindsight(2, n=200), "window"),
        (Chunks(2, history=0), "history must be a whole number from 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(view, message):
    with pytest.raises(ValueError, match=message):
        jreplay.init(constant_steps(0.0), 100, view=view)
