"""Which layout a buffer gets, and moving a buffer from one to another."""

import types

import flax.serialization
import jax
import numpy as np
import pytest

import jreplay
from jreplay._core.buffer import config_of
from jreplay._kernels import Layout, platforms
from tests.helpers.devices import cpus, over

FRAMES = np.random.default_rng(0).integers(256, size=(6, 2, 10, 13), dtype=np.uint8)
PRIORITY = np.arange(1.0, 13).reshape(6, 2)


def empty(**options):
    sampler = jreplay.Prioritized(alpha=1.0, eps=0.0)
    return jreplay.init(FRAMES[0, 0], 16, streams=2, sampler=sampler, **options)


def filled():
    return jreplay.extend(empty(), FRAMES, priority=PRIORITY)


def layout_of(buffer):
    return config_of(buffer).layout


def assert_whole(buffer):
    np.testing.assert_array_equal(jreplay.contents(buffer), np.concatenate(FRAMES.swapaxes(0, 1)))
    batch = jax.device_get(jreplay.sample(buffer, jax.random.key(0), 32))
    for frame, probability in zip(batch.data, batch.probability, strict=True):
        priority = PRIORITY[(frame == FRAMES).all(axis=(2, 3))]
        np.testing.assert_allclose(probability, priority.item() / PRIORITY.sum(), rtol=1e-6)


@pytest.mark.parametrize(
    ("platform", "expected"),
    [("cpu", Layout.CPU), ("gpu", Layout.GPU), ("tpu", Layout.TPU), ("METAL", Layout.GPU)],
)
def test_the_default_backend_decides_unless_a_device_is_given(platform, expected, monkeypatch):
    assert Layout.of(types.SimpleNamespace(platform=platform)) is expected
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    assert layout_of(jax.eval_shape(lambda: empty())) is expected
    assert layout_of(jax.eval_shape(lambda: empty(sharding=over(2)))) is Layout.CPU
    for device in (cpus()[1], "cpu"):
        with jax.default_device(device):
            assert layout_of(jax.eval_shape(lambda: empty())) is Layout.CPU


def test_load_takes_the_layout_of_the_device_that_it_loads_to(tmp_path, monkeypatch):
    with jax.default_device(cpus()[0]):
        like = jax.device_put(filled(), cpus()[0])
    jreplay.save(tmp_path, like)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert layout_of(jreplay.load(tmp_path)) is Layout.TPU
    assert layout_of(jreplay.load(tmp_path, like=like)) is Layout.CPU
    with platforms.forced("gpu"):
        like = jax.device_put(empty(), cpus()[0])
    assert layout_of(jreplay.load(tmp_path, like=like)) is Layout.CPU
    assert (
        layout_of(jreplay.Memory.load(tmp_path, like=like, device="cpu")._state.stage.buffer())
        is Layout.CPU
    )


@pytest.mark.parametrize(("saved", "target"), [("cpu", "tpu"), ("tpu", "gpu"), ("gpu", "cpu")])
def test_flax_and_memory_move_a_buffer_between_layouts(saved, target):
    with platforms.forced(saved):
        buffer = filled()
        data = flax.serialization.to_bytes(buffer)
    with platforms.forced(target):
        restored = flax.serialization.from_bytes(empty(), data)
        for moved in (restored, jreplay.Memory.from_buffer(buffer).to_buffer()):
            assert jax.tree.structure(moved) == jax.tree.structure(empty())
            assert_whole(moved)


def test_flax_moves_a_stack_between_layouts():
    def stack(buffer):
        return jax.tree.map(lambda leaf: np.stack([leaf] * 3), buffer)

    with platforms.forced("cpu"):
        data = flax.serialization.to_bytes(stack(filled()))
    with platforms.forced("tpu"):
        restored = flax.serialization.from_bytes(stack(empty()), data)
        assert layout_of(restored) is Layout.TPU
        assert_whole(jax.tree.map(lambda leaf: np.asarray(leaf)[2], restored))


def test_a_tpu_stores_large_rows_flat_in_whole_vectors():
    with platforms.forced("tpu"):
        buffer = jax.eval_shape(lambda: jreplay.init((np.zeros((84, 84)), np.zeros((4, 8))), 9))
    assert [leaf.shape for leaf in jax.tree.leaves(buffer) if leaf.ndim > 1] == [
        (10, 56 * 128),
        (10, 4, 8),
    ]


def test_init_allocates_the_rows_of_a_tpu_only_in_their_final_shape():
    init = jax.jit(lambda: jreplay.init(np.zeros((84, 84), np.uint8), 1000, layout="tpu"))
    memory = init.lower().compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.01 * memory.output_size_in_bytes
