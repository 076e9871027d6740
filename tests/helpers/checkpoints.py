"""Reads a checkpoint as docs/formats.md says, with none of jreplay's code."""

import contextlib
import json

import numpy as np
import xxhash
import zstandard


def manifest_of(path):
    return json.loads((path / "jreplay-checkpoint.json").read_text())


def segment(file):
    return zstandard.ZstdDecompressor().stream_reader(file.read_bytes()).read()


def stored_array(path, name, dtype):
    """Returns one array as `[rows, elements]`."""
    manifest, whole = manifest_of(path), None
    for process in range(len(manifest["indexes"])):
        file = path / manifest["data"] / f"index-{process}.npz"
        assert xxhash.xxh3_64_intdigest(file.read_bytes()) == manifest["indexes"][process]
        with np.load(file) as index:
            arrays, blocks, segments = index["arrays"], index["blocks"], index["segments"]
        number = arrays["name"].tolist().index(name.encode())
        _, rows, size = arrays[number]
        if whole is None:
            whole = np.full((rows, size // np.dtype(dtype).itemsize), name == "priority", dtype)
        for block in blocks[blocks["array"] == number]:
            save, writer, chunk = segments[block["segment"]].tolist()[:3]
            data = segment(path / f"jreplay-data-{save:08x}/blocks-{writer}/{chunk}.0")
            data = data[block["offset"] :][: block["rows"] * size]
            assert xxhash.xxh3_64_intdigest(data) == block["digest"]
            whole[block["start"] :][: block["rows"]].flat = np.frombuffer(data, dtype)
    return whole


def stored_bytes(path):
    """All segments in the folder, in use or not."""
    return b"".join(map(segment, path.glob("*/blocks-*/*.0")))


@contextlib.contextmanager
def bytes_written(path):
    """Yields a list that afterwards has the size of the files that are new."""
    before, written = set(path.rglob("*")), []
    yield written
    written.append(sum(x.stat().st_size for x in set(path.rglob("*")) - before if x.is_file()))
