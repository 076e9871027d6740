"""Steps as the bytes that a writer sends, and back.

A row is one moment of all the writer's environments: each leaf in turn, a byte of mask and a
priority for each environment, and last its kind. A signal is a row of zeros but for the mask.
"""

import itertools
import math
import operator
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jreplay._base.pytree import PyTree
from jreplay._base.schema import Field, Schema, Shape, is_key
from jreplay._core import verbs
from jreplay._core.config import Config
from jreplay._memory.calls import aligned
from jreplay._memory.inputs import read_on_host
from jreplay._memory.writes import Write, unpadded_length

PLAIN, PRIORITIZED = b"step", b"prio"
ROOM, TRUNCATE, CLOSE = SIGNALS = b"room", b"trun", b"clos"
"""The memory answers each of these with a message."""
KIND_BYTES = len(PLAIN)
MOST_BYTES = 2**26

_BATCH_BYTES, _BATCH_ROWS = 2**21, 1024
_INTEGERS = int, np.int32, np.int64
_NUMBERS: dict[Any, tuple[str, tuple[type, ...]]] = {
    np.dtype(bool): ("<?", (bool, np.bool_)),
    np.dtype(np.int32): ("<i", _INTEGERS),
    np.dtype(np.float32): ("<f", (*_INTEGERS, float, np.float32, np.float64)),
}
"""The casts that `struct` makes as NumPy would, but faster. It raises if a number does not fit."""


class Rows:
    """The rows of items `[*shape, ...]`, where the shape is that of a writer's environments.

    Attributes:
        size: The bytes of a row.
        most: The rows that the memory takes at a time. A write of so many needs no padding.
    """

    def __init__(self, schema: Schema, shape: Shape, when_full: str = "") -> None:
        self.schema, self.width = schema, math.prod(shape)
        self.size = self.width * (schema.nbytes + 5) + KIND_BYTES
        if self.size > MOST_BYTES:
            raise ValueError(
                f"One step of this writer has {self.size:,} bytes, and the limit is "
                f"{MOST_BYTES:,}. Make the items smaller, or call Memory.add."
            )
        self.most = unpadded_length(min(_BATCH_BYTES // self.size, _BATCH_ROWS))
        self._as_buffer = Config(schema, shape, slots=0, when_full=when_full)
        self._packers = [_packer(field, shape) for field in schema.fields]
        self._all, self._no_priority = bytes([1]) * self.width, bytes(4 * self.width)
        self._usual_end = self._all + self._no_priority + PLAIN

    def of_item(self, item: PyTree) -> bytes | None:
        """The usual case, quickly. Returns None if the item needs the checks of `of_items`."""
        if self._as_buffer.has_scores:
            return None
        try:
            leaves = self.schema.structure.flatten_up_to(item)
            return b"".join([*map(operator.call, self._packers, leaves), self._usual_end])
        except (ValueError, TypeError, OverflowError, struct.error):
            return None

    def of_leaves(self, leaves: list[np.ndarray], mask: np.ndarray | None) -> bytes:
        """Takes a recorder's leaves, which are just as they are stored."""
        end = self._usual_end if mask is None else mask.tobytes() + self._no_priority + PLAIN
        return b"".join([*map(np.ndarray.tobytes, leaves), end])

    def of_items(self, items: PyTree, mask: Any, priority: Any, *, timed: bool) -> bytes:
        """Checks what the user wrote, and returns its rows."""
        args = verbs.check_write(
            self._as_buffer, items, mask, priority, timed=timed, read=read_on_host
        )
        if not (steps := len(args[0][0]) if timed else 1):
            return b""
        write, kind = Write.of(steps, *args), PLAIN if priority is None else PRIORITIZED
        columns = [*write.leaves, write.taken(self.width).ravel()]
        columns.append(
            np.zeros(steps * self.width, np.float32) if write.priority is None else write.priority
        )
        columns.append(np.frombuffer(kind * steps, np.uint8))
        return np.concatenate(
            [x.view(np.uint8).reshape(steps, -1) for x in columns], axis=1
        ).tobytes()

    def signal(self, kind: bytes, mask: np.ndarray | None = None) -> bytes:
        flags = self._all if mask is None else mask.tobytes()
        return b"".join([bytes(self.width * self.schema.nbytes), flags, self._no_priority, kind])

    def runs_in(self, table: np.ndarray) -> Iterator[tuple[bytes, Write]]:
        """Yields each signal, and each run of steps of one kind, of bytes `[rows, size]`."""
        kinds, start = table[:, -KIND_BYTES:].copy().view(f"S{KIND_BYTES}").ravel(), 0
        for stop in [*np.flatnonzero(kinds[1:] != kinds[:-1]) + 1, len(kinds)]:
            if (kind := bytes(kinds[start])) in (PLAIN, PRIORITIZED):
                yield kind, self._write(table[start:stop], kind)
            elif kind in SIGNALS:
                yield from ((kind, self._write(row[None], kind)) for row in table[start:stop])
            else:
                raise ValueError(
                    "The writer sent something that is no step of the memory's shapes."
                )
            start = stop

    def _write(self, table: np.ndarray, kind: bytes) -> Write:
        fields = [*self.schema.fields, Field((), np.dtype(bool)), Field((), np.dtype(np.float32))]
        sizes = [self.width * math.prod(x.shape) * x.dtype.itemsize for x in fields]
        ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
        *leaves, mask, priority = (
            _column(table[:, a:b], x.dtype) for (a, b), x in zip(ends, fields, strict=True)
        )
        return Write.of(len(table), leaves, mask, priority if kind == PRIORITIZED else None)


def _column(raw: np.ndarray, dtype: Any) -> np.ndarray:
    if dtype == np.bool_:  # XLA takes a bool to be 0 or 1.
        return (raw != 0).ravel()
    column = aligned(raw.shape, raw.dtype)
    column[:] = raw
    return column.ravel().view(np.uint32 if is_key(dtype) else dtype)


def _packer(field: Field, lead: Shape) -> Callable[[Any], Any]:
    shape, dtype = lead + field.shape, field.dtype
    code, numbers = _NUMBERS.get(dtype, ("", ())) if not shape else ("", ())
    pack_number, is_native = struct.Struct(code).pack, getattr(dtype, "isbuiltin", 0) == 1

    def pack(value: Any) -> Any:
        if type(value) in numbers:
            return pack_number(value)
        if type(value) is np.ndarray and value.shape == shape and value.dtype == dtype:
            return value if is_native and value.flags.c_contiguous else value.tobytes()
        raise TypeError

    return pack
