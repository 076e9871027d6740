"""Batches of many sizes need few programs, and are as good as any other."""

import copy

import jax
import numpy as np
import pytest
from scipy import stats

import jreplay
from jreplay import Memory
from jreplay._memory import drawing, staging
from tests.helpers.compilations import compilations
from tests.helpers.pytrees import assert_same


@pytest.fixture
def always_cuts(monkeypatch):
    monkeypatch.setattr(drawing, "_FIRST_SIZES", 0)
    monkeypatch.setattr(drawing, "_USES", 10**6)


def test_a_batch_that_grows_with_the_memory_needs_few_programs():
    memory = Memory(100, example=np.int32(0), sampler=jreplay.Uniform(replace=False))
    with compilations() as compiled:
        for n in range(70):
            memory.add(np.int32(n))
            batch = jax.device_get(memory.sample(min(len(memory), 64)))
            assert batch.valid.all() and len(set(batch.data.tolist())) == min(n + 1, 64)
    assert len(compiled) <= 1 + 4 + 2  # A write, the first sizes, and 32 and 64.


@pytest.mark.parametrize("normalize", ["batch", "buffer"])
def test_a_cut_batch_follows_the_law_and_has_its_own_weights(always_cuts, normalize):
    memory = Memory(16, seed=0, sampler=jreplay.Prioritized(alpha=1, beta=1, normalize=normalize))
    memory.extend(numbers := np.arange(1, 17), priority=numbers)
    batches = jax.device_get([memory.sample(5) for _ in range(400)])
    for batch in batches:
        rarest = batch.data.min() if normalize == "batch" else 1
        np.testing.assert_allclose(batch.weight, rarest / batch.data, rtol=1e-4)
    counts = np.bincount(np.concatenate([batch.data for batch in batches]))[1:]
    assert stats.chisquare(counts, 2000 * numbers / numbers.sum()).pvalue > 1e-3


def test_time_major_windows_outside_the_device_are_cut_by_row(always_cuts, storage):
    memory = Memory(16, view=jreplay.Windows(2, time_major=True), **storage())
    memory.extend(np.arange(9, dtype=np.uint8).repeat(512).reshape(9, 512))
    batch = memory.sample(3)
    assert isinstance(batch.id, jax.Array) and batch.data.shape == (2, 3, 512)
    assert_same(memory.read(batch.id).data, batch.data)


def test_a_copy_or_a_checkpoint_cuts_the_batches_that_the_original_does(tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "_FIRST_SIZES", 1)
    memory = Memory(64, sampler=jreplay.Prioritized())
    memory.extend(np.arange(64))
    memory.sample(3)
    memory.save(tmp_path)
    others, batch = (copy.copy(memory), Memory.load(tmp_path)), memory.sample(7)
    for other in others:
        assert_same(other.sample(7), batch)


def test_a_memory_lets_go_of_old_programs(monkeypatch):
    monkeypatch.setattr(staging, "MOST_PROGRAMS", 2)
    memory = Memory(4)
    memory.add(7)
    for size in (1, 2, 4, 1):
        assert memory.sample(size).data.tolist() == [7] * size
        assert len(memory._state.stage._programs) <= 2
