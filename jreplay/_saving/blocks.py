"""Cuts the arrays that this process holds into blocks of rows, and brings those to the host.

An array's rows are numbered over the whole buffer: member by member of a stack, then stream by
stream. The blocks lie on a fixed grid, so that one save can compare them with those of the last.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jreplay._base.schema import Field
from jreplay._core.shard import Shard
from jreplay._kernels import Layout
from jreplay._saving.arrays import stored_dtype
from jreplay._stores.columns import encoded

_FETCHED_BYTES = 2**25
"""So much comes at a time from an accelerator, or from a memory's pools."""

Fetch = Callable[[np.ndarray], np.ndarray]


class Runs(NamedTuple):
    """Ranges of rows, in rising order."""

    start: np.ndarray
    stop: np.ndarray

    @classmethod
    def in_rings(cls, oldest: np.ndarray, count: np.ndarray, slots: int) -> "Runs":
        """Takes so many rows of each stream's ring, from its row `oldest` on."""
        first, end = np.arange(oldest.size) * slots, oldest.ravel() + count.ravel()
        start = np.stack([first, first + oldest.ravel()], axis=1).ravel()
        stop = np.stack([first + end - slots, first + np.minimum(end, slots)], axis=1).ravel()
        start, stop = start[start < stop], stop[start < stop]
        is_joined = start[1:] == stop[:-1]
        return cls(
            np.delete(start, 1 + np.flatnonzero(is_joined)),
            np.delete(stop, np.flatnonzero(is_joined)),
        )

    def cut(self, width: int) -> "Runs":
        """Cuts the runs at every multiple of the width."""
        pieces = (self.stop - 1) // width - self.start // width + 1
        cell = rows_in(self.start // width, pieces) * width
        start, stop = np.repeat(self.start, pieces), np.repeat(self.stop, pieces)
        return Runs(np.maximum(cell, start), np.minimum(cell + width, stop))

    def meet(self, others: "Runs") -> np.ndarray:
        """Flags the runs that share a row with any of the others."""
        passed = np.searchsorted(others.stop, self.start, side="right")
        return passed < np.searchsorted(others.start, self.stop)


def rows_in(start: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Returns `range(start, start + count)` for each pair, end to end."""
    return np.arange(count.sum()) + np.repeat(start - (np.cumsum(count) - count), count)


@dataclasses.dataclass(frozen=True)
class Piece:
    """The share of one array that one device holds: some members, each with so many `rows`."""

    name: str
    array: jax.Array
    members: np.ndarray
    """Their numbers among all shards of all buffers in the stack."""
    lead: int
    """The axes of `array` that count the members."""
    rows: int
    field: Field | None = None
    """What the user stores in it, if it is a column of data."""
    fetch: Fetch | None = None
    """Turns its rows into those of the field, if it holds only their numbers in a pool."""

    @property
    def row_bytes(self) -> int:
        if self.field is None:
            return math.prod(self.array.shape[self.lead + 1 :]) * self.array.dtype.itemsize
        raw = encoded(self.field)
        return raw.size * np.dtype(stored_dtype(raw.dtype)).itemsize

    def cut(self, runs: Runs, width: int) -> Runs:
        """Returns the blocks of these runs of its own rows. None has rows of two members."""
        start, stop = runs.cut(self.rows)
        first = start - start % self.rows
        blocks = Runs(start - first, stop - first).cut(width)
        first = np.repeat(first, (stop - first - 1) // width - (start - first) // width + 1)
        return Runs(first + blocks.start, first + blocks.stop)

    def numbered(self, row: np.ndarray) -> np.ndarray:
        """Turns its own rows into those of the whole buffer."""
        return self.members[row // self.rows] * self.rows + row % self.rows

    def read(self, blocks: Runs) -> Iterator[memoryview]:
        """Yields the bytes of each block. On a CPU they are the array's own, and not a copy."""
        size, length = self.row_bytes, self.array.shape[self.lead]
        count, stored = blocks.stop - blocks.start, self.array.dtype.itemsize
        member, row = np.divmod(blocks.start, self.rows)
        is_as_stored = size == stored * math.prod(self.array.shape[self.lead + 1 :])
        if not len(count):
            return
        if is_as_stored and not self.fetch and Layout.of(*self.array.devices()).is_for_host:
            yield from _slices(np.asarray(self.array), (member * length + row) * size, count * size)
            return
        at_once = max(_FETCHED_BYTES // (size * int(count.max())), 1)
        for first in range(0, len(count), at_once):
            some = slice(first, first + at_once)
            rows = self._gathered(
                np.repeat(member[some], count[some]), rows_in(row[some], count[some])
            )
            sizes = count[some] * size
            yield from _slices(rows, np.cumsum(sizes) - sizes, sizes)

    def _gathered(self, member: np.ndarray, row: np.ndarray) -> np.ndarray:
        if Layout.of(*self.array.devices()).is_for_host:
            rows = _taken(np.asarray(self.array), member, row, self.lead)
        else:  # Few lengths need a program.
            index = (
                np.resize(x, 1 << len(row).bit_length()).astype(np.int32) for x in (member, row)
            )
            rows = np.asarray(_gather(self.array, *index, self.lead))[: len(row)]
        if self.fetch:
            return self.fetch(rows)
        if self.field is None:
            return rows
        rows = rows.reshape(len(rows), -1)[:, : encoded(self.field).size]  # Less a TPU's padding.
        return rows.astype(stored_dtype(rows.dtype), copy=False)


def _taken(array: Any, member: Any, row: Any, lead: int) -> Any:
    return array.reshape(-1, *array.shape[lead:])[member, row]


_gather: Any = jax.jit(_taken, static_argnums=3)


def _slices(array: np.ndarray, start: np.ndarray, size: np.ndarray) -> Iterator[memoryview]:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return (data[a:b] for a, b in zip(start.tolist(), (start + size).tolist(), strict=True))


def local_shards(shard: Shard) -> Iterator[tuple[Shard, np.ndarray]]:
    """Yields what each device of this process holds, but for replicas, and its members' numbers."""
    numbers = np.arange(shard.max_priority.size).reshape(shard.max_priority.shape)
    for part in shard.max_priority.addressable_shards:
        if part.replica_id == 0:

            def own(leaf: jax.Array, device: Any = part.device) -> jax.Array:
                return next(x.data for x in leaf.addressable_shards if x.device == device)

            is_whole = len(shard.max_priority.devices()) == 1
            yield shard if is_whole else jax.tree.map(own, shard), numbers[part.index].ravel()
