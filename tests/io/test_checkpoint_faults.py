"""Killed processes, full disks, damaged files and foreign folders."""

import functools
import json
import multiprocessing
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jreplay
from jreplay._saving import parts

MANIFEST = "jreplay-checkpoint.json"


def noise(seed):
    return np.random.default_rng(seed).integers(256, size=(4, 20_000), dtype=np.uint8)


@functools.cache
def buffer_of(seed):
    return jreplay.extend(jreplay.init(noise(0)[0], 4), noise(seed))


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


def save_until(path, event, text, skip=0):
    """Dies just before a file operation whose path contains the text."""
    matches = []

    def watch(name, args):
        if name == event and text in str(args[0]):
            matches.append(name)
            if len(matches) > skip:
                os.kill(os.getpid(), signal.SIGKILL)

    buffer = buffer_of(1)
    sys.addaudithook(watch)
    jreplay.save(path, buffer)


@pytest.mark.parametrize(
    ("moment", "survivor"),
    [
        pytest.param(("open", "_METADATA"), 0, id="inside the first part"),
        pytest.param(("open", "slots-0/_METADATA"), 0, id="before the last part is whole"),
        pytest.param(("open", MANIFEST + ".new"), 0, id="before the manifest"),
        pytest.param(("os.rename", MANIFEST), 0, id="before the commit"),
        pytest.param(("os.remove", "manifest.ocdbt", 1), 1, id="while deleting the old data"),
    ],
)
def test_a_killed_save_leaves_a_whole_checkpoint(moment, survivor, path):
    assert in_child(save_until, path, *moment) == -signal.SIGKILL
    assert len(list(path.glob("jreplay-data-*"))) == 2
    assert seed_at(path) == survivor
    jreplay.save(path, buffer_of(2))
    assert seed_at(path) == 2
    assert len(list(path.iterdir())) == 2


def test_a_killed_first_save_does_not_block_the_next(tmp_path):
    assert in_child(save_until, tmp_path, "os.rename", MANIFEST) == -signal.SIGKILL
    with pytest.raises(FileNotFoundError, match="first save did not finish"):
        jreplay.load(tmp_path)
    jreplay.save(tmp_path, buffer_of(2))
    assert seed_at(tmp_path) == 2


def save_without_room(path):
    import resource

    for room in (0, 10_000):  # The first file fails, or only the large array.
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        with pytest.raises(OSError, match="File too large"):
            jreplay.save(path, buffer_of(1))


def test_a_full_disk_leaves_the_checkpoint_and_no_debris(path):
    before = sorted(path.iterdir())
    assert in_child(save_without_room, path) == 0
    assert sorted(path.iterdir()) == before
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
def test_damage_to_any_file_is_named_or_harmless(kind, path):
    files, noticed = sorted(file for file in path.rglob("*") if file.is_file()), {}
    for file in files:
        whole = file.read_bytes()
        DAMAGE[kind](file)
        try:
            seed = seed_at(path)  # Some files are there only for Orbax.
        except (ValueError, OSError) as error:
            noticed[file] = str(error)
        else:
            assert seed == 0
        file.write_bytes(whole)
    assert all("damaged" in text or "file was lost" in text for text in noticed.values()), noticed
    assert path / MANIFEST in noticed
    largest = max(files, key=lambda file: file.stat().st_size)
    assert ("item_0 in its part slots-0" if kind == "flipped" else "slots-0") in noticed[largest]


def test_a_flipped_bit_anywhere_in_the_manifest_is_refused(path):
    whole = (path / MANIFEST).read_bytes()
    for at in range(len(whole)):
        (path / MANIFEST).write_bytes(flipped(whole, at))
        with pytest.raises(ValueError, match=r"damaged|newer"):
            jreplay.load(path)


def test_a_part_of_another_save_is_refused(path, tmp_path):
    jreplay.save(tmp_path / "other", buffer_of(1))
    (ours,), (theirs,) = path.glob("*/slots-0"), tmp_path.glob("other/*/slots-0")
    shutil.rmtree(ours)
    shutil.copytree(theirs, ours)
    with pytest.raises(ValueError, match="item_0 in its part slots-0 does not match its checksum"):
        jreplay.load(path)
    shutil.rmtree(ours)
    shutil.copytree(theirs.parent / "streams", ours)
    with pytest.raises(ValueError, match="damaged: its part slots-0"):
        jreplay.load(path)


def test_a_newer_version_is_refused(path):
    manifest = json.loads((path / MANIFEST).read_text())
    (path / MANIFEST).write_text(json.dumps(manifest | {"version": 2}))
    with pytest.raises(ValueError, match=r"format version 2, which is newer.*Upgrade"):
        jreplay.load(path)
    with pytest.raises(FileExistsError, match="version 2, from a newer jreplay"):
        jreplay.save(path, buffer_of(1))
    (path / MANIFEST).write_text(json.dumps(manifest))
    assert seed_at(path) == 0


@pytest.mark.parametrize("name", ["hidden=[64,64]", "a\\b"])
def test_a_path_that_orbax_misreads_is_refused(name, path, tmp_path):
    moved = path.rename(tmp_path / name)
    path.symlink_to(moved)
    for spelling in (moved, path, moved / "buffer"):
        with pytest.raises(ValueError, match="which Orbax misreads"):
            jreplay.save(spelling, buffer_of(1))
    assert seed_at(moved.rename(tmp_path / "back")) == 0


def test_a_save_that_cannot_be_read_back_keeps_the_earlier_checkpoint(path, monkeypatch):
    monkeypatch.setattr(parts, "_write_alone", lambda path, arrays: None)
    with pytest.raises(OSError, match="Could not read back"):
        jreplay.save(path, buffer_of(1))
    assert seed_at(path) == 0


def test_what_the_system_puts_in_a_folder_does_not_block_a_save(tmp_path):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / ".DS_Store").touch()
    jreplay.save(tmp_path, buffer_of(1))
    assert seed_at(tmp_path) == 1
    assert len(list(tmp_path.iterdir())) == 4


def test_a_damaged_checkpoint_can_be_replaced_and_notes_in_it_stay(path):
    (path / MANIFEST).write_text("")
    (path / "notes.txt").write_text("mine")
    jreplay.save(path, buffer_of(1))
    assert seed_at(path) == 1
    assert (path / "notes.txt").read_text() == "mine"
    assert len(list(path.iterdir())) == 3


@pytest.mark.parametrize("name", ["thesis.tex", MANIFEST, "jreplay-data-20240101.csv"])
def test_a_foreign_folder_is_neither_replaced_nor_read(name, tmp_path):
    (tmp_path / name).write_text("{}")
    for foreign in (tmp_path, tmp_path / name):
        with pytest.raises(FileExistsError, match="not a checkpoint"):
            jreplay.save(foreign, buffer_of(0))
        with pytest.raises((OSError, ValueError), match="not a jreplay checkpoint"):
            jreplay.load(foreign)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["{}"]


def test_a_missing_folder_and_a_plain_orbax_checkpoint_are_named(path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        jreplay.load(path / "nothing")
    with pytest.raises(FileNotFoundError, match="not a jreplay checkpoint"):
        jreplay.load(next(path.glob("*/streams")))
