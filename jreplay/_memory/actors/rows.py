"""Steps as the bytes that a writer sends, and back.

A row is one moment of all the writer's environments: each leaf in turn, a byte of mask for each
environment, and their priorities if the kind of the rows says so.
"""

import itertools
import math
import operator
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from jreplay._base.pytree import PyTree
from jreplay._base.schema import Field, Schema, Shape, is_key
from jreplay._core import verbs
from jreplay._core.config import Config
from jreplay._memory.actors.channel import MOST_BYTES
from jreplay._memory.calls import aligned
from jreplay._memory.inputs import read_on_host
from jreplay._memory.writes import Write, flat

PLAIN, PRIORITIZED = b"S", b"P"
_MESSAGE_BYTES, _MOST_ROWS = 2**21, 1024
_INTEGERS = int, np.int32, np.int64
_NUMBERS: dict[Any, tuple[str, tuple[type, ...]]] = {
    np.dtype(bool): ("<?", (bool, np.bool_)),
    np.dtype(np.int32): ("<i", _INTEGERS),
    np.dtype(np.float32): ("<f", (*_INTEGERS, float, np.float32, np.float64)),
}
"""The casts that `struct` makes as NumPy would, but faster. It raises if a number does not fit."""


class Rows:
    """The rows of items `[*shape, ...]`, where the shape is that of a writer's environments."""

    def __init__(self, schema: Schema, shape: Shape) -> None:
        self.schema, self.width = schema, math.prod(shape)
        self._as_buffer = Config(schema, shape, slots=0, when_full="")
        self._packers = [_packer(field, shape) for field in schema.fields]
        self._all = bytes([1]) * self.width
        check_size(schema, self.width)
        fitting = max(min(_MESSAGE_BYTES // (self.width * (schema.nbytes + 5)), _MOST_ROWS), 1)
        self.most = 4 ** ((fitting.bit_length() - 1) // 2)
        """The rows of a full message. A write of so many needs no padding."""

    def of_item(self, item: PyTree) -> bytes | None:
        """The usual case, quickly. Returns None if the item needs the checks of `of_items`."""
        try:
            leaves = self.schema.structure.flatten_up_to(item)
            return b"".join([*map(operator.call, self._packers, leaves), self._all])
        except (ValueError, TypeError, OverflowError, struct.error):
            return None

    def of_leaves(self, leaves: list[np.ndarray], mask: np.ndarray | None) -> bytes:
        """Takes a recorder's leaves, which are just as they are stored."""
        return b"".join(
            [*map(np.ndarray.tobytes, leaves), self._all if mask is None else mask.tobytes()]
        )

    def of_items(self, items: PyTree, mask: Any, priority: Any, *, timed: bool) -> list[Any]:
        """Checks what the user wrote, and returns the rows."""
        args = verbs.check_write(
            self._as_buffer, items, mask, priority, timed=timed, read=read_on_host
        )
        if not (steps := len(args[0][0]) if timed else 1):
            return []
        write = Write.of(steps, *args)
        columns = [*write.leaves, write.taken(self.width).ravel()]
        columns += [] if priority is None else [flat(write.priority)]
        return list(np.concatenate([x.view(np.uint8).reshape(steps, -1) for x in columns], axis=1))

    def write_in(self, message: bytes) -> Write:
        """Returns the steps of a message, which may hold anything."""
        kind, fields = message[:1], [*self.schema.fields, Field((), np.dtype(bool))]
        fields += [Field((), np.dtype(np.float32))] * (kind == PRIORITIZED)
        sizes = [self.width * math.prod(x.shape) * x.dtype.itemsize for x in fields]
        steps, rest = divmod(len(message) - 1, sum(sizes))
        if kind not in (PLAIN, PRIORITIZED) or rest or steps < 1:
            raise ValueError("A message does not hold whole steps of the memory's shapes.")
        table = np.frombuffer(message, np.uint8, offset=1).reshape(steps, -1)
        ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
        columns = [_column(table[:, a:b], x.dtype) for (a, b), x in zip(ends, fields, strict=True)]
        priority = columns.pop() if kind == PRIORITIZED else None
        return Write.of(steps, columns[:-1], columns[-1], priority)


def check_size(schema: Schema, width: int) -> None:
    """Refuses a step that no message could hold."""
    if (size := width * (schema.nbytes + 5)) >= MOST_BYTES:
        raise ValueError(
            f"One step of this writer has {size:,} bytes, and a message holds only "
            f"{MOST_BYTES:,}. Make the items smaller, or call Memory.add."
        )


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
