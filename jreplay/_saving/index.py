"""The index of one process's share of a checkpoint: where each block of each array is."""

import io
import zipfile
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import xxhash

from jreplay._saving import segments

ARRAY = np.dtype([("name", "S32"), ("rows", "<i8"), ("row_bytes", "<i8")])
BLOCK = np.dtype(
    [
        ("array", "<i4"),
        ("start", "<i8"),
        ("rows", "<i4"),
        ("segment", "<i4"),
        ("offset", "<i8"),
        ("digest", "<u8"),
    ]
)
SEGMENT = np.dtype(
    [
        ("save", "<u4"),
        ("process", "<i4"),
        ("number", "<i4"),
        ("filled", "<i8"),
        ("size", "<i8"),
        ("modified", "<i8"),
    ]
)
STREAM = np.dtype([("oldest_serial", "<u4"), ("entries", "<i4"), ("is_full", "?")])

digest_of = xxhash.xxh3_64_intdigest


def data_folder(root: Path, token: int) -> Path:
    """Returns the folder of all that one save wrote."""
    return root / f"jreplay-data-{token:08x}"


def blocks_folder(root: Path, token: int, process: int) -> Path:
    """Returns the Zarr array of the segments that one process wrote in one save."""
    return data_folder(root, token) / f"blocks-{process}"


def index_file(data: Path, process: int) -> Path:
    """Returns where a process writes its index."""
    return data / f"index-{process}.npz"


class Index(NamedTuple):
    """Tables of the dtypes above. A block names its array and its segment by their rows here."""

    arrays: np.ndarray
    blocks: np.ndarray
    segments: np.ndarray
    streams: np.ndarray
    """From these, the next save tells whether anything was taken out."""

    @classmethod
    def empty(cls) -> Self:
        return cls(*(np.zeros(0, dtype) for dtype in (ARRAY, BLOCK, SEGMENT, STREAM)))

    @classmethod
    def read(cls, path: Path, digest: int) -> Self:
        """Raises a `ValueError` that goes on from the file's name."""
        if not path.exists():
            raise ValueError("was lost")
        if digest_of(content := path.read_bytes()) != digest:
            raise ValueError("does not match its checksum")
        try:
            with np.load(io.BytesIO(content)) as tables:
                index = cls(*(tables[name] for name in cls._fields))
        except (KeyError, zipfile.BadZipFile) as error:
            raise ValueError(f"is not an index ({error})") from error
        if [table.dtype for table in index] != [table.dtype for table in cls.empty()]:
            raise ValueError("is not an index")
        return index

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, **self._asdict())

    def places(self, root: Path) -> list[tuple[Path, int]]:
        """Returns the folder and the number of each segment."""
        keys = self.segments[["save", "process", "number"]].tolist()
        folders = {key: blocks_folder(root, *key) for key in {key[:2] for key in keys}}
        return [(folders[key[:2]], key[2]) for key in keys]

    def stamps(self, root: Path) -> np.ndarray:
        """Returns the size and the time of change that each segment's file has now, or -1."""
        return np.array([stamp_of(*place) for place in self.places(root)], np.int64).reshape(-1, 2)


def stamp_of(folder: Path, number: int) -> tuple[int, int]:
    """Returns what tells a segment that is as it was written, short of reading it."""
    try:
        own, header = segments.file_of(folder, number).stat(), (folder / ".zarray").stat()
    except FileNotFoundError:
        return -1, -1
    return own.st_size, max(own.st_mtime_ns, header.st_mtime_ns)
