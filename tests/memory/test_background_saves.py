"""`Memory.save(wait=False)`."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import jreplay
from jreplay import Memory
from jreplay._memory import saving
from jreplay._saving import folder


@pytest.fixture
def commits(monkeypatch):
    """Holds each commit until it is released, and then raises the next of its `errors`, if any."""
    gate, commit = threading.Semaphore(0), folder.commit
    gate.errors = []

    def held(*args):
        assert gate.acquire(timeout=60)
        if gate.errors:
            raise gate.errors.pop()
        commit(*args)

    monkeypatch.setattr(folder, "commit", held)
    return gate


def rows(*numbers):
    return np.array(numbers)[:, None] * np.ones(200, np.int32)


def numbers_at(path):
    return Memory.load(path).contents()[:, 0].tolist()


@pytest.mark.parametrize("storage", ["device", "compress", "directory"])
def test_the_checkpoint_is_the_memory_as_it_was_at_the_call(storage, commits, tmp_path):
    options = {"compress": {"compress": True}, "directory": {"directory": tmp_path / "work"}}
    memory = Memory(4, sampler=jreplay.Prioritized(), **options.get(storage, {}))
    memory.extend(rows(1, 2, 3, 4))
    future = memory.save(tmp_path / "saved", wait=False)
    batch = memory.sample(32)
    memory.update(batch.id, np.full(32, 9.0))
    memory.clear()
    memory.extend(rows(5, 6, 7, 8))
    assert memory.sample(32).data.min() == 5 and not future.done()
    commits.release()
    memory.close()
    assert future.done() and future.result() is None
    resumed = Memory.load(tmp_path / "saved")
    assert resumed.stats().max_priority == 1 and (resumed.sample(32).data == batch.data).all()


def test_a_memory_on_disk_copies_only_so_much(commits, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_MOST_HELD", 2**19)
    memory = Memory(4000, directory=tmp_path / "work")
    memory.extend(rows(*range(4000)))
    memory.save(tmp_path / "saved", wait=False)
    assert list(tmp_path.glob("saved/*/blocks-0"))
    commits.release()
    assert numbers_at(tmp_path / "saved") == list(range(4000))


@pytest.mark.parametrize("way", ["result", "exception", "save", "close"])
def test_a_failure_is_raised_once_and_the_earlier_checkpoint_stays(way, commits, tmp_path):
    memory = Memory(4)
    memory.extend(rows(1))
    commits.release(4)
    memory.save(tmp_path)
    memory.extend(rows(2))
    commits.errors.append(error := OSError("No space left"))
    future = memory.save(tmp_path, wait=False)
    assert numbers_at(tmp_path) == [1]
    if way == "exception":
        assert future.exception() is error
    else:
        calls = {"result": future.result, "save": lambda: memory.save(tmp_path)}
        with pytest.raises(OSError, match="No space left"):
            calls.get(way, memory.close)()
    if way in ("result", "exception"):
        memory.save(tmp_path)
    assert numbers_at(tmp_path) == ([1] if way == "close" else [1, 2])
    memory.close()
    assert not saving._UNREPORTED


def test_a_bad_path_is_refused_at_the_call(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError, match="is a file"):
        Memory(4, example=0).save(tmp_path / "file", wait=False)


def test_a_program_that_ends_finishes_its_saves_and_tells_of_a_failure(tmp_path):
    program = """
import atexit, sys, time, jreplay
from jreplay._saving import folder

def late(data, *args, commit=folder.commit):
    time.sleep(0.5)
    if data.parent.name == "failed":
        raise OSError("No space left")
    commit(data, *args)

folder.commit = late
for name in ("failed", "saved"):
    memory = jreplay.Memory(4)
    memory.add([7])
    memory.save(f"{sys.argv[1]}/{name}", wait=False)
atexit.register(memory.save, f"{sys.argv[1]}/at exit", wait=False)
"""
    root = Path(jreplay.__file__).parents[1]
    ended = subprocess.run([sys.executable, "-c", program, tmp_path], cwd=root, capture_output=True)
    assert "Checkpoints were not saved" in ended.stderr.decode(), ended.stderr.decode()
    assert "No space left" in ended.stderr.decode()
    for name in ("saved", "at exit"):
        assert Memory.load(tmp_path / name).contents() == [[7]]
