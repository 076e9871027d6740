"""Large leaves on disk or compressed. A plain memory with the same seed is the oracle."""

import copy
import errno
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from jreplay import Memory
from jreplay._base import versions
from jreplay._memory import pools

SIDE, STREAMS = 32, 2
OPTIONS = {"streams": STREAMS, "view": jreplay.Transitions(n=2, stack=2)}


def episodes(rng, length):
    """Steps `[length, STREAMS]` whose frames join up within an episode."""
    frames = rng.integers(1, 256, (length + 1, STREAMS, SIDE, SIDE), np.uint8)
    ends = rng.random((length, STREAMS)) < 0.1
    return jreplay.Step(
        obs=frames[:-1],
        action=np.zeros(ends.shape, np.int32),
        reward=rng.random(ends.shape, np.float32),
        next_obs=np.where(ends[..., None, None], ~frames[1:], frames[1:]),
        terminated=ends,
        truncated=np.zeros_like(ends),
        extras={"latent": rng.normal(size=(*ends.shape, 256)).astype(jnp.bfloat16)},
    )


def part(steps, index):
    return jax.tree.map(lambda leaf: leaf[index], steps)


def assert_same(got, expected):
    def as_bytes(tree):
        return jax.tree.map(lambda x: (x.dtype, x.shape, np.asarray(x).tobytes()), tree)

    assert as_bytes(got) == as_bytes(expected)


def frame_pool(memory):
    return memory._state.codec.pools[0]


def test_it_draws_what_a_plain_memory_does_and_moves_between_kinds(
    storage, rng, tmp_path, monkeypatch
):
    monkeypatch.setattr(pools, "_THREADS", 3)
    monkeypatch.setattr(pools, "_BYTES_PER_THREAD", 1000)
    steps, plain, other = (
        episodes(rng, 48),
        Memory(40, seed=0, **OPTIONS),
        Memory(40, seed=0, **OPTIONS, **storage()),
    )
    for memory in (plain, other):
        memory.extend(part(steps, slice(32)))
    batch = other.sample(8)
    assert_same(batch, plain.sample(8))
    assert isinstance(batch.data.obs, jax.Array)
    for memory in (plain, other):
        memory.rewrite(batch.id, {"extras": {"latent": -batch.data.extras["latent"]}})
    assert_same(other.read(batch.id), plain.read(batch.id))

    plain.save(tmp_path / "plain")
    other.save(tmp_path / "other")
    crossed = (
        Memory.load(tmp_path / "other"),
        Memory.load(tmp_path / "plain", like=other, **storage()),
    )
    for memory in (plain, *crossed):
        memory.extend(part(steps, slice(32, None)))
    batch = plain.sample(8)
    for memory in crossed:
        assert_same(memory.sample(8), batch)
        assert_same(memory.contents(), plain.contents())
        assert memory.stats().misfits == 0


def test_each_frame_is_stored_once_and_old_ones_are_freed(storage, rng):
    steps, memory = episodes(rng, 1000), Memory(40, **OPTIONS, **storage())
    for t in range(16):
        memory.add(part(steps, t))
    memory.extend(part(steps, slice(16, 32)))
    assert frame_pool(memory).added == 32 * STREAMS + STREAMS + steps.terminated[:31].sum()
    for t in range(32, 1000):
        memory.add(part(steps, t))
    assert frame_pool(memory).nbytes < (40 + 256 + 20) * SIDE**2
    stored = memory.contents().obs
    np.testing.assert_array_equal(stored[-5:], steps.obs[-5:, -1])


def test_a_frame_that_does_not_follow_the_last_one_is_noticed(storage, rng):
    steps, memory = episodes(rng, 3), Memory(40, **OPTIONS, **storage())
    steps.terminated[:] = False
    memory.add(part(steps, 0))
    memory.add(part(steps, 2))
    assert memory.stats().misfits == STREAMS and len(memory) == memory.stats().size
    np.testing.assert_array_equal(memory.contents().next_obs[:2], steps.next_obs[::2, 0])


@pytest.mark.long
def test_a_reservoir_and_new_streams(storage, rng):
    items = rng.normal(size=(64, 2, 128)).astype(np.float32)
    options = {"streams": 2, "when_full": jreplay.Reservoir(jax.random.key(0))}
    plain, other = Memory(16, **options), Memory(16, **options, **storage())
    for memory in (plain, other):
        for _ in range(5):
            memory.extend(items * len(memory))
    assert_same(other.contents(), plain.contents())

    plain, other = Memory(40, **OPTIONS), Memory(40, **OPTIONS, **storage())
    steps = episodes(rng, 8)
    for memory in (plain, other):
        memory.extend(steps)
        memory.resize(80, streams=1)
        memory.add(part(steps, (0, slice(1))))
    assert_same(other.contents(), plain.contents())


def test_compression_keeps_little_more_than_what_differs(rng, monkeypatch):
    monkeypatch.setattr("zstandard.backend_features", set())  # As in a distribution's build.
    frames = np.repeat(rng.integers(256, size=(1, 4096), dtype=np.uint8), 64, axis=0)
    frames[:, 0] = np.arange(64)
    memory = Memory(64, compress=True)
    memory.extend(frames)
    assert frame_pool(memory).nbytes < frames.nbytes / 50 and "compressed" in repr(memory)
    np.testing.assert_array_equal(memory.contents(), frames)
    memory.clear()
    assert frame_pool(memory).nbytes < 100


def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path, monkeypatch):
    rows, memory = np.arange(1, 129, dtype=np.float32).reshape(8, 16), Memory(4, directory=tmp_path)
    memory.extend(rows[:4])
    write, calls = os.pwrite, []

    def until_full(file, data, offset):
        calls.append(offset)
        if len(calls) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, data[:50], offset)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="still holds all") as caught:
        patch.setattr(os, "pwrite", until_full)
        memory.extend(rows[4:])
    assert caught.value.errno == errno.ENOSPC
    np.testing.assert_array_equal(memory.contents(), rows[:4])
    memory.extend(rows[4:])
    np.testing.assert_array_equal(memory.contents(), rows[4:])


def test_a_capacity_that_the_disk_cannot_hold_is_refused_at_once(tmp_path):
    example = jax.ShapeDtypeStruct((shutil.disk_usage(tmp_path).total // 2**20 + 64,), np.uint8)
    with pytest.raises(OSError, match=r"capacity of 1,048,576 needs .* free"):
        Memory(2**20, example=example, directory=tmp_path)
    assert not os.listdir(tmp_path)


def test_so_is_a_resize_to_such_a_capacity(tmp_path, monkeypatch):
    memory = Memory(4, example=np.ones(16, np.float32), directory=tmp_path)
    usage = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    for streams in (None, 2):
        with pytest.raises(OSError, match="capacity of 8 needs"):
            memory.resize(8, streams=streams)
    assert memory.space() == 4


def test_64_bit_leaves_stay_whole_outside_the_context_that_made_them(tmp_path):
    row = np.arange(16) / 3
    with versions.enable_x64():
        memory = Memory(4, directory=tmp_path)
        memory.add(row)
    assert_same(memory.sample(1).data, row[None])


def test_a_folder_serves_one_memory_at_a_time(tmp_path):
    row = np.ones(16, np.float32)
    (tmp_path / "jreplay-0.rows").write_text("what a killed process left")
    (tmp_path / "jreplay.lock").touch()
    with Memory(4, directory=tmp_path) as memory:
        memory.add(row)
        with pytest.raises(FileExistsError, match="in use by another memory"):
            Memory(4, directory=str(tmp_path))
        with pytest.raises(TypeError, match="Use save"):
            copy.copy(memory)
        assert memory.contents().tolist() == [row.tolist()]
    assert not os.listdir(tmp_path)
    Memory(4, directory=tmp_path).add(row)  # It ends when nothing refers to it.
    assert not os.listdir(tmp_path)
    with pytest.raises(OSError, match="checkpoint"):
        Memory.load(tmp_path / "missing", directory=tmp_path)
    assert not os.listdir(tmp_path)


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"holds 'notes\.txt'"):
        Memory(4, directory=tmp_path)
    with pytest.raises(NotADirectoryError):
        Memory(4, directory=notes)
    assert os.listdir(tmp_path) == ["notes.txt"] and notes.read_text() == "mine"


def test_options_that_cannot_work_are_refused(tmp_path):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ["x"])
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    for options, error, message in [
        ({"directory": tmp_path, "compress": True}, ValueError, "Pass one"),
        ({"directory": "s3://bucket/replay"}, ValueError, "directory must name a folder"),
        ({"directory": True}, TypeError, "directory must be a str or a Path"),
        ({"compress": "zstd"}, TypeError, "compress must be True or False"),
        ({"compress": True, "streams": 2, "sharding": sharding}, ValueError, "sharded"),
    ]:
        with pytest.raises(error, match=message):
            Memory(4, **options)
    with pytest.warns(UserWarning, match="compress has no effect") as caught:
        memory = Memory(4, example=0, compress=True)
    assert caught[0].filename == __file__
    memory.add(7)
    assert memory.contents().tolist() == [7]


def test_a_directory_on_windows_is_refused_with_the_alternative(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="use compress=True"):
        patch.setattr("sys.platform", "win32")
        Memory(10, directory=tmp_path)
