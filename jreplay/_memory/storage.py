"""Where a memory's large leaves go: the options `directory` and `compress`."""

import contextlib
import errno
import importlib.util
import os
import re
import shutil
import sys
import weakref
from pathlib import Path
from typing import Any

from jreplay._base import checks
from jreplay._core.buffer import format_bytes
from jreplay._memory.pools import CompressedPool, FilePool, Pool

_LOCK = "jreplay.lock"
_ROWS = re.compile(r"jreplay-\d+\.rows")


class Storage:
    """Makes the pools of one memory."""

    option: str
    least_bytes: int
    """A smaller leaf stays on the device, since it would save less than its own upkeep."""

    def pools(self, row_bytes: list[int], capacity: int) -> list[Pool]:
        raise NotImplementedError

    def check_room(self, row_bytes: int, capacity: int, held: int = 0) -> None:
        """Refuses a capacity that is sure not to fit. The pools have `held` bytes already."""

    def describe(self, nbytes: int) -> str:
        raise NotImplementedError

    def close(self) -> None:
        pass


class Compression(Storage):
    """`compress=True`."""

    option, least_bytes = "compress", 512

    def __init__(self) -> None:
        if importlib.util.find_spec("zstandard") is None:
            raise ImportError('compress=True needs Zstandard: pip install "jreplay[compress]".')

    def pools(self, row_bytes: list[int], capacity: int) -> list[Pool]:
        return [CompressedPool(size) for size in row_bytes]

    def describe(self, nbytes: int) -> str:
        return f"{format_bytes(nbytes)} compressed"


class Directory(Storage):
    """A folder that this memory alone uses, until it is closed or collected."""

    option, least_bytes = "directory", 64

    def __init__(self, path: Any) -> None:
        if sys.platform == "win32":
            raise ValueError("directory needs Linux or macOS. On Windows, use compress=True.")
        import fcntl

        self._root = root = checks.local_path("directory", path)
        if root.exists() and not root.is_dir():
            raise NotADirectoryError(f"directory must be a folder, but {root} is a file.")
        root.mkdir(parents=True, exist_ok=True)
        names = sorted(os.listdir(root))
        if others := [name for name in names if name != _LOCK and not _ROWS.fullmatch(name)]:
            raise FileExistsError(
                f"directory must be empty, but {root} holds {others[0]!r}. It is only working "
                "space: give the memory a folder of its own, and use Memory.load for a checkpoint."
            )
        lock = os.open(root / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise FileExistsError(
                f"directory {root} is in use by another memory. Call close on that one, or choose "
                "another folder."
            ) from None
        self._release = weakref.finalize(self, _release, root, lock, os.getpid())

    def pools(self, row_bytes: list[int], capacity: int) -> list[Pool]:
        _remove_rows(self._root)  # A killed process leaves its own behind.
        self.check_room(sum(row_bytes), capacity)
        return [FilePool(n, self._root / f"jreplay-{i}.rows") for i, n in enumerate(row_bytes)]

    def check_room(self, row_bytes: int, capacity: int, held: int = 0) -> None:
        needed, free = row_bytes * capacity, shutil.disk_usage(self._root).free + held
        if needed > free:
            raise OSError(
                errno.ENOSPC,
                f"A capacity of {capacity:,} needs {format_bytes(needed)} in directory "
                f"{self._root}, which has {format_bytes(free)} free. Lower the capacity, free some "
                "space, or use compress=True instead.",
            )

    def describe(self, nbytes: int) -> str:
        return f"{format_bytes(nbytes)} in {self._root}"

    def close(self) -> None:
        self._release()


def _remove_rows(root: Path) -> None:
    for name in filter(_ROWS.fullmatch, os.listdir(root)):
        (root / name).unlink()


def _release(root: Path, lock: int, owner: int) -> None:
    # The user may have removed the folder, and another memory may have made it anew.
    with contextlib.suppress(FileNotFoundError):
        if os.getpid() == owner and os.path.samestat(os.fstat(lock), os.stat(root / _LOCK)):
            _remove_rows(root)
            (root / _LOCK).unlink()
    os.close(lock)


def check_storage(directory: Any, compress: Any, *, is_sharded: bool) -> Storage | None:
    """Accepts one of the two options or neither, and claims the directory."""
    compress = checks.switch("compress", compress)
    if directory is None and not compress:
        return None
    if directory is not None and compress:
        raise ValueError("directory and compress both say where large leaves go. Pass one.")
    if is_sharded:
        raise ValueError(
            "directory and compress keep large leaves on one host, so the memory cannot also be "
            "sharded. Leave out one of them."
        )
    return Compression() if compress else Directory(directory)
