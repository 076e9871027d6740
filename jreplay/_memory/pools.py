"""Numbered rows of bytes outside the device: in a file, or compressed.

Row 0 is zeros, so the zeros that a view pads with stay zeros. The caller holds the memory's lock.
"""

import mmap
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

_THREADS = min(os.cpu_count() or 1, 8)
_BYTES_PER_THREAD = 2**19
"""Less than this takes no longer to read than a thread takes to wake."""
_executor = ThreadPoolExecutor(_THREADS, "jreplay")


def _aligned(nbytes: int) -> np.ndarray:
    """Returns bytes that start at a multiple of 64, which JAX on a CPU takes without a copy."""
    block = np.empty(nbytes + 64, np.uint8)
    return block[-block.ctypes.data % 64 :][:nbytes]


class Pool:
    """Hands out the numbers. A row stays until `keep_only` finds that nothing names it."""

    def __init__(self, row_bytes: int) -> None:
        self.row_bytes = row_bytes
        self.added = 0
        """The rows that it has taken since `keep_only`."""
        self._end, self._free = 1, np.zeros(0, np.int32)

    def add(self, rows: np.ndarray, where: np.ndarray) -> np.ndarray:
        """Stores some rows of `uint8[..., row_bytes]`, and returns their numbers or 0."""
        numbers, where = np.zeros(where.shape, np.int32), where & rows.any(axis=-1)
        if count := int(np.count_nonzero(where)):
            reused, self._free = self._free[:count], self._free[count:]
            start, self._end = self._end, self._end + count - len(reused)
            self.added += count
            numbers[where] = taken = np.append(reused, np.arange(start, self._end))
            self._write(taken, rows[where])
        return numbers

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """Returns `uint8[K, row_bytes]`."""
        rows = _aligned(len(numbers) * self.row_bytes).reshape(len(numbers), self.row_bytes)
        threads = max(min(_THREADS, rows.nbytes // _BYTES_PER_THREAD), 1)
        cuts = [len(rows) * thread // threads for thread in range(threads + 1)]
        own, *others = [(i, numbers[a:b], rows[a:b]) for i, (a, b) in enumerate(pairwise(cuts))]
        futures = []
        try:
            for part in others:
                try:
                    futures.append(_executor.submit(self._read, *part))
                except RuntimeError:  # Once the main thread has ended, it takes no more work.
                    self._read(*part)
            self._read(*own)
        finally:
            for future in futures:
                future.result()
        return rows

    def keep_only(self, numbers: np.ndarray) -> None:
        """Frees all other rows."""
        is_free = np.ones(self._end, bool)
        is_free[0] = is_free[numbers] = False
        self._free, self.added = np.flatnonzero(is_free).astype(np.int32), 0

    @property
    def nbytes(self) -> int:
        """The space that the rows take."""
        raise NotImplementedError

    def _write(self, numbers: np.ndarray, rows: np.ndarray) -> None:
        """The numbers rise."""
        raise NotImplementedError

    def _read(self, thread: int, numbers: np.ndarray, out: np.ndarray) -> None:
        raise NotImplementedError


class FilePool(Pool):
    """Reads through a memory map, but writes with system calls.

    On a full disk those fail with an error, where a write to the map would kill the process.
    """

    def __init__(self, row_bytes: int, path: Path) -> None:
        super().__init__(row_bytes)
        self._path, self._rows = path, np.zeros((0, row_bytes), np.uint8)
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        weakref.finalize(self, os.close, self._file).atexit = False
        self._write(np.zeros(1, np.int32), np.zeros((1, row_bytes), np.uint8))

    @property
    def nbytes(self) -> int:
        return self._end * self.row_bytes

    def _write(self, numbers: np.ndarray, rows: np.ndarray) -> None:
        cuts = [0, *(np.flatnonzero(np.diff(numbers) != 1) + 1).tolist(), len(numbers)]
        try:
            if numbers[-1] >= len(self._rows):
                self._map(int(numbers[-1]) * 5 // 4 + 1)
            for first, end in pairwise(cuts):
                data, offset = (
                    rows[first:end].reshape(-1).data,
                    int(numbers[first]) * self.row_bytes,
                )
                while data:
                    written = os.pwrite(self._file, data, offset)
                    data, offset = data[written:], offset + written
        except OSError as error:
            raise OSError(
                error.errno,
                f"Could not write to {self._path}: {error.strerror}. The memory still holds all "
                "its data. Free some space there, and repeat the call.",
            ) from error

    def _map(self, rows: int) -> None:
        os.ftruncate(self._file, rows * self.row_bytes)
        pages = mmap.mmap(self._file, 0, access=mmap.ACCESS_READ)
        pages.madvise(mmap.MADV_RANDOM)  # Reading ahead would fetch rows that were not drawn.
        self._rows = np.frombuffer(pages, np.uint8).reshape(rows, self.row_bytes)

    def _read(self, thread: int, numbers: np.ndarray, out: np.ndarray) -> None:
        self._rows.take(numbers, axis=0, out=out, mode="clip")  # Any other mode copies twice.


class CompressedPool(Pool):
    """Compresses each row with Zstandard, with the first row as its dictionary.

    Frames of one game share most of their pixels, so a row costs little more than its differences.
    """

    def __init__(self, row_bytes: int) -> None:
        super().__init__(row_bytes)
        self._rows = [b""]
        self._encoder: Any = None
        self._decoders: list[Any] = []

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._rows))

    def _encoded(self, row: Any) -> bytes:
        # The result comes in a block as long as the row, so only a copy of it saves memory.
        return memoryview(self._encoder.compress(row)).tobytes()

    def _write(self, numbers: np.ndarray, rows: np.ndarray) -> None:
        if self._encoder is None:
            import zstandard

            first = zstandard.ZstdCompressionDict(rows[0].tobytes(), zstandard.DICT_TYPE_RAWCONTENT)
            self._decoders = [zstandard.ZstdDecompressor(first) for _ in range(_THREADS)]
            self._encoder = zstandard.ZstdCompressor(1, first)
            self._rows[0] = self._encoded(bytes(self.row_bytes))
        self._rows += [b""] * (self._end - len(self._rows))
        for number, row in zip(numbers.tolist(), rows, strict=True):
            self._rows[number] = self._encoded(row)

    def _read(self, thread: int, numbers: np.ndarray, out: np.ndarray) -> None:
        if self._encoder is None or not len(numbers):
            out.fill(0)
            return
        import zstandard

        rows, decoder = [self._rows[number] for number in numbers.tolist()], self._decoders[thread]
        # One call for all rows keeps threads from fighting over the interpreter's lock. Builds
        # against a system's own Zstandard lack it.
        if "multi_decompress_to_buffer" in zstandard.backend_features:
            decoded = decoder.multi_decompress_to_buffer(rows)
        else:
            decoded = list(map(decoder.decompress, rows))
        target, size = out.reshape(-1).data, self.row_bytes
        for i in range(len(rows)):
            target[i * size : (i + 1) * size] = decoded[i]

    def keep_only(self, numbers: np.ndarray) -> None:
        super().keep_only(numbers)
        for number in self._free[self._free < len(self._rows)].tolist():
            self._rows[number] = b""
