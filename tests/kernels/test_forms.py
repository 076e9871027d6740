"""Every platform's form of each kernel without state, against NumPy or plain Python."""

import jax
import numpy as np
import pytest

from jreplay._base import versions
from jreplay._kernels import (
    NOWHERE,
    fetch,
    fetch_windows,
    find_bin,
    platforms,
    put_all,
    shuffle_prefix,
)
from jreplay._kernels.search import count_up_to_each
from tests.helpers.setups import strict

pytestmark = pytest.mark.parametrize("layout", ["cpu", "gpu", "tpu"], indirect=True)


@pytest.mark.parametrize("bins", [1, 2, 32, 33, 128, 129, 16_385])
def test_find_bin(layout, bins):
    rng = np.random.default_rng(bins)
    sizes = rng.integers(3, size=bins, dtype=np.int32)
    sizes[-1] = 2
    n = np.arange(sizes.sum(), dtype=np.int32)
    found, index = jax.jit(lambda *args: find_bin(*args))(sizes, n)
    np.testing.assert_array_equal(found, np.repeat(np.arange(bins), sizes))
    np.testing.assert_array_equal(index, np.concatenate([np.arange(size) for size in sizes]))


@pytest.mark.parametrize("length", [100, 3000])
def test_count_up_to_each(layout, length, rng):
    count = jax.jit(lambda marks: count_up_to_each(marks, length))
    for _ in range(20):  # Marks repeat, crowd into one row, and lie at both ends and beyond.
        places = [0, 1, 127, 128, length - 1, NOWHERE, *rng.integers(length, size=6)]
        marks = np.sort(rng.choice(places, 10)).astype(np.int32)
        np.testing.assert_array_equal(count(marks), marks.searchsorted(np.arange(length), "right"))


@pytest.mark.parametrize("size", [1, 33])
def test_shuffle_prefix_is_a_fisher_yates_shuffle(layout, size):
    rng, shuffle = np.random.default_rng(size), jax.jit(lambda *args: shuffle_prefix(*args))
    for bound in [size, size + 1, 2 * size, 2**30] * 20:
        words = rng.integers(2**32, size=(2, size), dtype=np.uint32)
        if bound == size + 1:  # Each turn aims at the next entry, which makes the longest chain.
            words[0] = [1.5 * 2**32 // (bound - turn) for turn in range(size)]
        moved, expected = {}, []
        for turn, (high, low) in enumerate(words.T.tolist()):
            target = turn + ((high << 32 | low) * (bound - turn) >> 64)
            expected.append(moved.get(target, target))
            moved[target] = moved.get(turn, turn)
        assert shuffle(list(words), np.int32(bound)).tolist() == expected


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, bool])
def test_fetch(layout, dtype, rng, monkeypatch):
    monkeypatch.setattr(versions, "CPU_FUSES_LOOPS", True)
    array = rng.choice([0, 1, 2.5, np.nan], (50, 32)).astype(dtype)
    index = np.append(np.arange(50), [NOWHERE, 0, 0]).astype(np.int32)
    with strict(x64=False):
        rows = jax.jit(lambda *args: fetch(*args))(array, index)
    np.testing.assert_array_equal(rows, array.take(index, axis=0, mode="clip"))


@pytest.mark.parametrize("row_shape", [(), (3,)])
def test_fetch_windows(layout, row_shape, rng, monkeypatch):
    monkeypatch.setattr(versions, "CPU_FUSES_LOOPS", True)
    array = rng.integers(1, 999, (2 * 50 + 1, *row_shape), dtype=np.int32)
    array[-1] = 0
    read = jax.jit(jax.vmap(lambda index: fetch_windows(array, index)))
    for _ in range(200):  # Two streams of 50 rows. Few windows, so that often none wraps around.
        stream, first = rng.integers(2, size=(2, 1, 1)), rng.integers(50, size=(2, 1, 1))
        begin, end = np.sort(rng.integers(-5, 25, (2, 2, 1, 1)), axis=0)
        step = np.arange(20)
        index = np.where((begin <= step) & (step < end), 50 * stream + (first + step) % 50, NOWHERE)
        np.testing.assert_array_equal(read(index.astype(np.int32)), array[np.minimum(index, 100)])


def test_put_all(layout):
    writes = [
        (np.array([3, NOWHERE], np.int32), np.array([1, 2], np.int32)),
        (np.array([NOWHERE, 0], np.int32), np.array([3, 4], np.int32)),
    ]
    assert jax.jit(lambda x: put_all(x, writes))(np.full(4, 9, np.int32)).tolist() == [4, 9, 9, 1]


def test_lowering_picks_the_form_that_forcing_does(layout, monkeypatch):
    def function(x):
        return platforms.by_platform(x, cpu=jax.lax.sin, gpu=jax.lax.cos, plain=jax.lax.tanh)

    wanted = {"cpu": "sine", "gpu": "cosine", "tpu": "tanh"}[layout]
    for forced in (layout, None):
        monkeypatch.setattr(platforms, "_forced", forced)
        traced = jax.jit(lambda x: function(x)).trace(1.0)
        text = traced.lower(lowering_platforms=(layout.replace("gpu", "cuda"),)).as_text()
        assert f"stablehlo.{wanted}" in text
