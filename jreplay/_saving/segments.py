"""A segment is one file of blocks: a compressed chunk of a Zarr array `uint8[segments, bytes]`.

TensorStore compresses and syncs in threads of its own, which unlike Python's also work at exit.
"""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

_READ_AHEAD = 4
_MOST_SEGMENTS = 2**30


def _spec(folder: Path) -> dict[str, Any]:
    return {"driver": "zarr", "kvstore": {"driver": "file", "path": f"{folder.as_posix()}/"}}


def file_of(folder: Path, number: int) -> Path:
    """Returns the file in which Zarr keeps a segment."""
    return folder / f"{number}.0"


class SegmentWriter:
    """Packs blocks into segments. It writes nothing until it holds more than `most_held` bytes."""

    def __init__(self, folder: Path, segment_bytes: int, most_held: float) -> None:
        self._folder, self._segment_bytes, self._most_held = folder, segment_bytes, most_held
        self.filled: list[int] = []
        """The bytes in each segment."""
        self._held: collections.deque[np.ndarray] = collections.deque()
        self._writes: collections.deque[Any] = collections.deque()
        self._array: Any = None
        self._open = memoryview(b"")

    def append(self, block: memoryview) -> tuple[int, int]:
        """Copies the bytes, and returns their segment and their offset in it."""
        if not self.filled or self.filled[-1] + len(block) > self._segment_bytes:
            if len(self._held) * self._segment_bytes > self._most_held:
                self._write_oldest()
            self._held.append(np.zeros(self._segment_bytes, np.uint8))
            self._open = self._held[-1].data
            self.filled.append(0)
        offset = self.filled[-1]
        self._open[offset : offset + len(block)] = block
        self.filled[-1] += len(block)
        return len(self.filled) - 1, offset

    def _write_oldest(self) -> None:
        number = len(self.filled) - len(self._held)
        with self._failing_as_os_error():
            if self._array is None:
                layout = {
                    "compressor": {"id": "zstd", "level": 1},
                    "chunks": [1, self._segment_bytes],
                }
                shape = _MOST_SEGMENTS, self._segment_bytes
                spec = _spec(self._folder) | {"metadata": layout}
                self._array = ts.open(spec, create=True, shape=shape, dtype=ts.uint8).result()
            segment = self._held.popleft()
            write = self._array[number].write(segment, can_reference_source_data_indefinitely=True)
            write.commit.force()
            self._writes.append(write)
            if len(self._writes) > 4 * _READ_AHEAD:
                self._writes.popleft().result()

    def finish(self) -> None:
        """Returns once every segment is on the disk."""
        while self._held:
            self._write_oldest()
        with self._failing_as_os_error():
            while self._writes:
                self._writes.popleft().result()

    def abandon(self) -> None:
        """Waits for the writes under way, so that the files can be deleted for good."""
        self._held.clear()
        while self._writes:
            self._writes.popleft().exception()

    @contextlib.contextmanager
    def _failing_as_os_error(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # TensorStore reports a full disk so.
            raise OSError(f"Could not write {self._folder}: {error}") from error


def read_each(segments: Iterable[tuple[Path, int]]) -> Iterator[np.ndarray]:
    """Yields the bytes of the segments with these folders and numbers."""
    arrays: dict[Path, Any] = {}
    reads: collections.deque[Any] = collections.deque()
    for folder, number in segments:
        if folder not in arrays:
            arrays[folder] = ts.open(_spec(folder), read=True)
        # A failure must show only when its own segment is due.
        is_open = arrays[folder].exception() is None
        reads.append(arrays[folder].result()[number].read() if is_open else arrays[folder])
        if len(reads) > _READ_AHEAD:
            yield reads.popleft().result()
    while reads:
        yield reads.popleft().result()
