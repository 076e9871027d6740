"""Reads chosen rows of arrays that may still be on disk. Rows are always asked for in order."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jreplay._base.schema import Field, Shape

_GAP_BYTES = 2**15
"""Reading through a gap up to this size is quicker than starting a new read."""
_SLICE_BYTES = 2**24


class LazyArray(abc.ABC):
    """An array `[N, ...]` that has its own way to read rows."""

    shape: Shape
    dtype: np.dtype

    @abc.abstractmethod
    def take(self, rows: np.ndarray) -> np.ndarray: ...

    def __len__(self) -> int:
        return self.shape[0]


def take(array: Any, rows: np.ndarray) -> np.ndarray:
    """Returns these rows as a new array. A file is read in slices, which is what it is quick at."""
    if isinstance(array, LazyArray):
        return array.take(rows)
    if isinstance(array, np.ndarray):
        return np.asarray(array[rows])
    size = max(math.prod(array.shape[1:]) * array.dtype.itemsize, 1)
    is_apart = (np.diff(rows) - 1) * size > _GAP_BYTES
    result = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for start, stop in spans(is_apart | (np.diff(rows * size // _SLICE_BYTES) > 0)):
        first, last = int(rows[start]), int(rows[stop - 1])
        result[start:stop] = np.asarray(array[first : last + 1])[rows[start:stop] - first]
    return result


def spans(splits: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yields the start and stop of each part of a sequence that is split after the flagged items.

    `splits` has no flag for the last item.
    """
    return itertools.pairwise([0, *(np.flatnonzero(splits) + 1).tolist(), len(splits) + 1])


def by_part(starts: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each part that has some of the rows, and their indices within it."""
    parts = np.searchsorted(starts, rows, side="right") - 1
    for start, stop in spans(np.diff(parts) > 0):
        yield int(parts[start]), rows[start:stop] - starts[parts[start]]


class Joined(LazyArray):
    """Arrays end to end. Each is fetched when it is read, because an open one holds a cache."""

    def __init__(self, names: list[str], fetch: Callable[[int], Any]) -> None:
        shapes, dtypes = zip(
            *((x.shape, x.dtype) for x in map(fetch, range(len(names)))), strict=True
        )
        for name, shape in zip(names, shapes, strict=True):
            if shape[1:] != shapes[0][1:]:
                raise ValueError(
                    f"{name} has rows of shape {shape[1:]}, but {names[0]} has {shapes[0][1:]}. "
                    "Pad them to one shape."
                )
        self._fetch, self.starts = fetch, np.cumsum([0, *(shape[0] for shape in shapes)])
        self.shape = (int(self.starts[-1]), *shapes[0][1:])
        self.dtype = np.result_type(*set(dtypes))

    def take(self, rows: np.ndarray) -> np.ndarray:
        parts = [take(self._fetch(part), within) for part, within in by_part(self.starts, rows)]
        return np.concatenate(parts, dtype=self.dtype)


@dataclasses.dataclass(frozen=True)
class Column:
    """An array `[N, ...]`, and how its rows are stored."""

    name: str
    array: Any
    field: Field

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Returns these rows as a new array, checked and cast."""
        values = take(self.array, rows).reshape(len(rows), *self.field.shape)
        return values if values.dtype == self.field.dtype else self.field.check(self.name, values)

    def whole(self) -> np.ndarray:
        return self.take(np.arange(len(self.array)))
