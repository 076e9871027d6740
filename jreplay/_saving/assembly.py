"""Puts the parts of a buffer together from the blocks of a checkpoint."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jreplay._saving import folder, segments
from jreplay._saving.arrays import blank_of
from jreplay._saving.blocks import rows_in
from jreplay._saving.form import Outline, Part, parts_in
from jreplay._saving.index import digest_of
from jreplay._saving.structure import Json, check_known
from jreplay._stores.saved import Arrays


class Blocks:
    """Reads a checkpoint of the present format."""

    def __init__(self, root: Path, manifest: Json) -> None:
        self._root, self._manifest = root, manifest
        indexes = [x for x in folder.read_indexes(root, manifest) if len(x.arrays)]
        if not indexes:
            raise folder.damaged(root, f"{folder.MANIFEST} names no index")
        self._arrays, blocks = indexes[0].arrays, []
        self._places: list[tuple[Path, int]] = []
        self._names = [name.decode() for name in self._arrays["name"]]
        for index in indexes:
            places, sizes = index.places(root), index.stamps(root)[:, 0]
            for wrong in np.flatnonzero(sizes != index.segments["size"]):
                fault = (
                    "was lost" if sizes[wrong] < 0 else "has another size than it was saved with"
                )
                raise self._damaged(places[wrong], fault)
            blocks.append(index.blocks.copy())
            blocks[-1]["segment"] += len(self._places)
            self._places += places
        self._blocks = np.concatenate(blocks)

    @property
    def has_priorities(self) -> bool:
        return "priority" in self._names

    def _damaged(self, place: tuple[Path, int], fault: str) -> ValueError:
        with contextlib.suppress(OSError):  # By this, the next save knows not to build on it.
            os.utime(segments.file_of(*place))
        name = segments.file_of(*place).relative_to(self._root).as_posix()
        return folder.damaged(self._root, f"its segment {name} {fault}")

    def check(self, outline: Outline) -> None:
        """Raises unless the arrays are those that the manifest describes. It reads no data."""
        self._placement, self._slots = outline.placement, outline.placement.config.slots
        self._expected = outline.shapes_of(parts_in(self._manifest))
        lead, wanted = len(self._placement.stacked) + 1, {}
        for part, rows in (("streams", 1), ("slots-0", self._slots)):
            for name, x in self._expected[part].items():
                row_bytes = math.prod(x.shape[lead + (part != "streams") :]) * x.dtype.itemsize
                wanted[name] = math.prod(x.shape[:lead]) * rows, row_bytes
        check_known("array", self._names, wanted)
        found = dict(zip(self._names, self._arrays[["rows", "row_bytes"]].tolist(), strict=True))
        for name, sizes in wanted.items():
            if found.get(name) != sizes:
                raise folder.damaged(
                    self._root,
                    f"its index gives {name} the rows and bytes {found.get(name)}, but the "
                    f"manifest claims {sizes}",
                )

    def read(self, part: Part) -> Arrays | None:
        """Returns None if the part holds nothing."""
        expected, placement = self._expected[part.name], self._placement
        lead = next(iter(expected.values())).shape[: len(placement.stacked) + 1]
        slots, start, width = (self._slots, part.start, part.slots) if part.slots else (1, 0, 1)
        numbers = [self._names.index(name) for name in expected]
        blocks = self._blocks[np.isin(self._blocks["array"], numbers)]
        # A block may run on from one stream into the next ones.
        blocks = blocks[
            ((start - blocks["start"]) % slots < blocks["rows"])
            | ((blocks["start"] - start) % slots < width)
        ]
        if not len(blocks):
            return None
        if placement.processes > 1:
            own = np.append(0, np.cumsum(self._is_own(lead)))
            first, last = blocks["start"] // slots, (blocks["start"] + blocks["rows"] - 1) // slots
            blocks = blocks[own[last + 1] > own[first]]
        arrays = {name: np.zeros(x.shape, x.dtype) for name, x in expected.items()}
        for name in filter(blank_of, arrays):
            arrays[name].fill(blank_of(name))
        for array, row, data in self._rows(blocks):
            stream, slot = np.divmod(row, slots)
            target = (
                arrays[self._names[array]].reshape(-1).view(np.uint8).reshape(-1, data.shape[1])
            )
            if not (inside := (slot >= start) & (slot < start + width)).all():
                stream, slot, data = stream[inside], slot[inside], data[inside]
            target[stream * width + slot - start] = data
        return arrays if placement.mesh is None else placement.put(arrays)

    def _is_own(self, lead: tuple[int, ...]) -> np.ndarray:
        """Flags the streams that this process holds."""
        flags, sharding = np.zeros(lead, bool), self._placement.sharding
        assert isinstance(sharding, jax.sharding.Sharding)
        for index in sharding.addressable_devices_indices_map(lead).values():
            flags[index] = True
        return flags.ravel()

    def _rows(self, blocks: np.ndarray) -> Any:
        """Yields the number of an array, some of its rows' numbers, and their verified bytes."""
        blocks = blocks[np.argsort(blocks["segment"], kind="stable")]
        numbers, starts = np.unique(blocks["segment"], return_index=True)
        places = [self._places[number] for number in numbers]
        contents = segments.read_each(places)
        for place, own in zip(places, np.split(blocks, starts[1:]), strict=False):
            try:
                content = next(contents).data
            except ValueError as error:  # TensorStore reports every failure so.
                if str(error).startswith("PERMISSION_DENIED"):
                    raise PermissionError(f"Could not read {self._root}: {error}") from error
                raise self._damaged(place, f"cannot be read ({error})") from error
            for array in np.unique(own["array"]).tolist():
                some, size = own[own["array"] == array], self._arrays["row_bytes"].item(array)
                spans = some[["offset", "rows"]].tolist()
                data = [content[offset : offset + rows * size] for offset, rows in spans]
                if list(map(digest_of, data)) != some["digest"].tolist():
                    raise self._damaged(
                        place, f"does not match the checksum of {self._names[array]}"
                    )
                rows = rows_in(some["start"], some["rows"].astype(int))
                yield array, rows, np.frombuffer(b"".join(data), np.uint8).reshape(-1, size)
