"""Killed processes, full disks, damaged files and foreign folders."""

import functools
import json
import multiprocessing
import os
import shutil
import signal
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jreplay
from jreplay._saving import folder, segments

MANIFEST = "jreplay-checkpoint.json"


def noise(seed):
    """The buffers differ in their last 20 rows, so a save keeps some of the last one's files."""
    rows = (
        np.random.default_rng(x).integers(256, size=(20, 20_000), dtype="u1") for x in (9, seed)
    )
    return np.concatenate(list(rows))


@functools.cache
def buffer_of(seed):
    return jreplay.extend(jreplay.init(noise(0)[0], 40), noise(seed))


def seed_at(path):
    """Which buffer the checkpoint holds. It must be one of them, whole."""
    items = jreplay.contents(jreplay.load(path))
    (seed,) = (seed for seed in range(3) if np.array_equal(items, noise(seed)))
    return seed


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    jreplay.save(path, buffer_of(0))
    return path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


def on_a_cpu(target, *args):
    """A GPU's compiler writes files, which the limits of these tests would stop."""
    jax.config.update("jax_platforms", "cpu")
    target(*args)


def in_child(target, *args):
    """Returns the exit code. The children are forked from a process that has done the imports."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs POSIX signals and limits")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jreplay", "pytest"])
    child = context.Process(target=on_a_cpu, args=(target, *args))
    child.start()
    child.join()
    return child.exitcode


def save_in(way, path, buffer):
    if way == "background":
        jreplay.Memory.from_buffer(buffer).save(path, wait=False).result()
    else:
        jreplay.save(path, buffer)


def save_until(way, path, event, text, skip=0):
    """Dies just before a file operation whose path contains the text."""
    matches = []

    def watch(name, args):
        if name == event and text in str(args[0]):
            matches.append(name)
            if len(matches) > skip:
                os.kill(os.getpid(), signal.SIGKILL)

    buffer = buffer_of(1)
    sys.addaudithook(watch)
    save_in(way, path, buffer)


@pytest.mark.parametrize(
    ("way", "moment", "survivor"),
    [
        pytest.param("background", ("os.mkdir", "jreplay-data"), 0, id="before any data"),
        pytest.param("at once", ("open", "index-0", 1), 0, id="after the segments"),
        pytest.param("background", ("open", MANIFEST + ".new", 1), 0, id="before the manifest"),
        pytest.param("at once", ("os.rename", MANIFEST), 0, id="before the commit"),
        pytest.param("background", ("os.rename", MANIFEST), 0, id="before a later commit"),
        pytest.param("background", ("os.remove", "jreplay-data", 1), 1, id="while deleting"),
    ],
)
def test_a_killed_save_leaves_a_whole_checkpoint(way, moment, survivor, path):
    assert in_child(save_until, way, path, *moment) == -signal.SIGKILL
    assert seed_at(path) == survivor
    jreplay.save(path, buffer_of(2))
    assert seed_at(path) == 2
    assert len(list(path.glob("*/index-0.npz"))) == 1 and len(list(path.iterdir())) == 3


def test_a_killed_first_save_does_not_block_the_next(tmp_path):
    assert in_child(save_until, "at once", tmp_path, "os.rename", MANIFEST) == -signal.SIGKILL
    with pytest.raises(FileNotFoundError, match="first save did not finish"):
        jreplay.load(tmp_path)
    jreplay.save(tmp_path, buffer_of(2))
    assert seed_at(tmp_path) == 2


def save_without_room(way, path):
    import resource

    for room in (0, 10_000):  # The first file fails, or only the segments.
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        with pytest.raises(OSError, match="File too large"):
            save_in(way, path, buffer_of(1))


@pytest.mark.parametrize("way", ["at once", "background"])
def test_a_full_disk_leaves_the_checkpoint_and_no_debris(way, path):
    before = sorted(path.rglob("*"))
    assert in_child(save_without_room, way, path) == 0
    assert sorted(path.rglob("*")) == before
    assert seed_at(path) == 0


def test_saves_and_loads_at_the_same_time_take_turns(path):
    def work(seed):
        for _ in range(3):
            jreplay.save(path, buffer_of(seed))
            assert seed_at(path) in (1, 2)

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, (1, 2)))


def flipped(data, at=None):
    at = len(data) // 2 if at is None else at
    return data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


DAMAGE = {
    "flipped": lambda file: file.write_bytes(flipped(file.read_bytes())),
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 2),
    "lost": lambda file: file.unlink(),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_to_any_file_is_named_and_the_next_save_mends_it(kind, path):
    jreplay.save(path, buffer_of(1))
    memory, pristine = jreplay.Memory.from_buffer(buffer_of(1)), path.with_name("pristine")
    memory.save(path)
    assert len(list(path.glob("*/blocks-0"))) > 1
    shutil.copytree(path, pristine)
    for file in sorted(file for file in path.rglob("*") if file.is_file()):
        shutil.rmtree(path)
        shutil.copytree(pristine, path)
        DAMAGE[kind](file)
        try:
            assert seed_at(path) == 1 and file.name == ".zarray"  # Some of its bits do not matter.
        except (ValueError, OSError) as error:
            assert "damaged" in str(error) or "file was lost" in str(error)
            assert file.name in str(error) or file.parent.parent.name in str(error)
        memory.save(path)
        assert seed_at(path) == 1


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_to_a_checkpoint_of_version_1_is_named_or_harmless(kind, tmp_path):
    path = shutil.copytree(
        Path(__file__).parents[1] / "data/checkpoint_v1/reservoir", tmp_path / "1"
    )
    noticed = []
    for file in sorted(file for file in path.rglob("*") if file.is_file()):
        whole = file.read_bytes()
        DAMAGE[kind](file)
        try:
            held = jreplay.contents(jreplay.load(path))[0]  # Some files are there only for Orbax.
        except (ValueError, OSError) as error:
            noticed.append(str(error))
        else:
            assert held.tolist() == [1, 7, 3, 4]
        file.write_bytes(whole)
    assert all("damaged" in text or "file was lost" in text for text in noticed), noticed
    assert any("slots-0" in text for text in noticed)


def test_once_load_has_found_a_rotten_bit_the_next_save_mends_it(path):
    (file,) = path.glob("*/blocks-0/1.0")
    before = file.stat()
    DAMAGE["flipped"](file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ValueError, match=r"1\.0"):
        jreplay.load(path)
    jreplay.save(path, buffer_of(0))
    assert seed_at(path) == 0


def die_beside_a_forked_worker(path):
    with folder.locked(path, to_write=True), warnings.catch_warnings(action="ignore"):
        if not (worker := os.fork()):
            time.sleep(60)
            os._exit(0)
        (path / "worker").write_text(str(worker))
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_forked_worker_does_not_keep_the_lock_of_a_killed_save(path):
    context = multiprocessing.get_context("forkserver")
    (child := context.Process(target=die_beside_a_forked_worker, args=(path,))).start()
    while child.exitcode is None:  # The worker holds the pipe that `join` would wait for.
        time.sleep(0.05)
    try:
        assert seed_at(path) == 0
    finally:
        os.kill(int((path / "worker").read_text()), signal.SIGKILL)  # It must still be alive.


def test_a_flipped_bit_anywhere_in_the_manifest_is_refused(path):
    whole = (path / MANIFEST).read_bytes()
    for at in range(len(whole)):
        (path / MANIFEST).write_bytes(flipped(whole, at))
        with pytest.raises(ValueError, match=r"damaged|newer"):
            jreplay.load(path)


def test_a_segment_of_another_save_is_refused(path, tmp_path):
    jreplay.save(tmp_path / "other", buffer_of(1))
    (ours,), (theirs,) = path.glob("*/blocks-0/2.0"), tmp_path.glob("other/*/blocks-0/2.0")
    shutil.copy(theirs, ours)
    with pytest.raises(ValueError, match=r"2\.0 (does not match the checksum|has another size)"):
        jreplay.load(path)


def test_a_newer_version_is_refused(path):
    manifest = json.loads((path / MANIFEST).read_text())
    (path / MANIFEST).write_text(json.dumps(manifest | {"version": 3}))
    with pytest.raises(ValueError, match=r"format version 3, which is newer.*Upgrade"):
        jreplay.load(path)
    with pytest.raises(FileExistsError, match="version 3, from a newer jreplay"):
        jreplay.save(path, buffer_of(1))
    (path / MANIFEST).write_text(json.dumps(manifest))
    assert seed_at(path) == 0


def test_a_path_may_have_brackets_but_no_backslash(path, tmp_path):
    jreplay.save(tmp_path / "hidden=[64,64]", buffer_of(1))
    assert seed_at(tmp_path / "hidden=[64,64]") == 1
    moved = path.rename(tmp_path / "a\\b")
    path.symlink_to(moved)
    for spelling in (moved, path, moved / "buffer"):
        with pytest.raises(ValueError, match="must not contain a backslash"):
            jreplay.save(spelling, buffer_of(1))
    assert seed_at(moved.rename(tmp_path / "back")) == 0


def test_a_save_whose_files_are_not_found_keeps_the_earlier_checkpoint(path, monkeypatch):
    monkeypatch.setattr(segments.SegmentWriter, "_write_oldest", lambda self: self._held.pop())
    with pytest.raises(OSError, match="Could not read back"):
        jreplay.save(path, buffer_of(1))
    assert seed_at(path) == 0


def test_the_users_own_files_stay_at_the_first_save_and_at_later_ones(tmp_path):
    own = [tmp_path / name for name in ("thesis.tex", "jreplay-data-20240101.csv", "logs/0.0")]
    (tmp_path / "logs").mkdir()
    for file in own:
        file.write_text("mine")
    with pytest.raises(FileNotFoundError, match="not a jreplay checkpoint"):
        jreplay.load(tmp_path)
    for seed in range(2):
        jreplay.save(tmp_path, buffer_of(seed))
        assert seed_at(tmp_path) == seed
        assert [file.read_text() for file in own] == ["mine"] * 3


def test_a_file_of_the_users_with_the_name_of_the_manifest_is_neither_replaced_nor_read(tmp_path):
    (tmp_path / MANIFEST).write_text("{}")
    for foreign in (tmp_path, tmp_path / MANIFEST):
        with pytest.raises(FileExistsError, match="not a checkpoint"):
            jreplay.save(foreign, buffer_of(0))
        with pytest.raises((OSError, ValueError), match="not a jreplay checkpoint"):
            jreplay.load(foreign)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["{}"]


def test_a_missing_folder_and_a_part_of_a_checkpoint_are_named(path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        jreplay.load(path / "nothing")
    with pytest.raises(FileNotFoundError, match="not a jreplay checkpoint"):
        jreplay.load(next(path.glob("*/blocks-0")))
