"""Arrays whose rows are read only when they are needed."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jreplay._base.schema import Field, Shape, field_of

_GAP_BYTES = 2**15
"""Reading through a gap up to this size is quicker than starting a new read."""
_SLICE_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class Column:
    """An array `[N, ...]` that may still be on disk."""

    name: str
    shape: Shape
    dtype: np.dtype
    take: Callable[[np.ndarray], np.ndarray]
    """Returns rows as a new array. They are always asked for in order."""

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def field(self) -> Field:
        """How a buffer would store a row."""
        return field_of(self.name, np.zeros(self.shape[1:], self.dtype))

    def whole(self) -> np.ndarray:
        return self.take(np.arange(len(self)))

    def cast(self, field: Field | None = None) -> "Column":
        """Returns the column with its rows checked against a field, by default its own."""
        field = field or self.field

        def take(rows: np.ndarray) -> np.ndarray:
            values = self.take(rows).reshape(len(rows), *field.shape)
            return values if values.dtype == field.dtype else field.check(self.name, values)

        return Column(self.name, (len(self), *field.shape), field.dtype, take)


def as_column(name: str, array: Any) -> Column:
    """Accepts a column, or anything with a shape and a dtype that can be sliced."""
    if isinstance(array, Column):
        return array
    return Column(name, array.shape, array.dtype, functools.partial(_take, array))


def _take(array: Any, rows: np.ndarray) -> np.ndarray:
    """A file is read in slices, which is what it is quick at."""
    if isinstance(array, np.ndarray):
        return np.asarray(array[rows])
    size = max(math.prod(array.shape[1:]) * array.dtype.itemsize, 1)
    is_apart = (np.diff(rows) - 1) * size > _GAP_BYTES
    result = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for start, stop in _spans(is_apart | (np.diff(rows * size // _SLICE_BYTES) > 0)):
        first, last = int(rows[start]), int(rows[stop - 1])
        result[start:stop] = np.asarray(array[first : last + 1])[rows[start:stop] - first]
    return result


def _spans(splits: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yields the start and stop of each part of a sequence that is split after the flagged items.

    `splits` has no flag for the last item.
    """
    return itertools.pairwise([0, *(np.flatnonzero(splits) + 1).tolist(), len(splits) + 1])


def by_part(starts: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each part that has some of the rows, and their indices within it."""
    parts = np.searchsorted(starts, rows, side="right") - 1
    for start, stop in _spans(np.diff(parts) > 0):
        yield int(parts[start]), rows[start:stop] - starts[parts[start]]


def join(name: str, fetch: Callable[[int], Column], count: int) -> tuple[Column, list[int]]:
    """Returns so many parts end to end, and their lengths.

    Each is fetched when it is read, because an open one holds a cache.
    """
    first, lengths, dtypes = fetch(0), [], set()
    for part in map(fetch, range(count)):
        if part.shape[1:] != first.shape[1:]:
            raise ValueError(
                f"{part.name} has rows of shape {part.shape[1:]}, but {first.name} has "
                f"{first.shape[1:]}. Pad them to one shape."
            )
        lengths.append(len(part))
        dtypes.add(part.dtype)
    starts, dtype = np.cumsum([0, *lengths]), np.result_type(*dtypes)

    def take(rows: np.ndarray) -> np.ndarray:
        parts = [fetch(part).take(within) for part, within in by_part(starts, rows)]
        return np.concatenate(parts, dtype=dtype)

    return Column(name, (sum(lengths), *first.shape[1:]), dtype, take), lengths
