"""Holds back the steps of a writer without a stream, until their episodes are whole."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jreplay._base.schema import Schema
from jreplay._memory.joins import Joins
from jreplay._memory.writes import Write, ends_of, leaf_numbers

Run = list[Write]
"""Steps of one stream, from the start of an episode to the end of the same or a later one."""

_MOST_BYTES, _MOST_STEPS = 2**32, 100_000


class Episodes:
    """One environment's steps. Without a schema they are plain items, and each is whole."""

    def __init__(self, schema: Schema | None, *, checks_joins: bool) -> None:
        self._schema, self._open, self._steps = schema, Run(), 0
        self._numbers: Any = schema and leaf_numbers(schema)
        self._joins = Joins(schema, None, np.zeros(1, bool)) if schema and checks_joins else None

    def take(self, write: Write, length: int) -> Iterator[Run]:
        """Yields what has become whole, in runs of little more than this length."""
        start, cuts = 0, self._cuts(write)
        if len(cuts) > 1:
            wanted = np.arange(length, write.steps + length, length)
            cuts = np.unique(cuts[np.searchsorted(cuts[:-1], wanted)])
        for stop in cuts.tolist():
            steps = [write.part(start, stop - start)] if stop > start else []
            run, self._open, self._steps, start = [*self._open, *steps], [], 0, stop
            yield run
        if start < write.steps:
            self._open.append(write.part(start, write.steps))
            self._steps += write.steps - start

    def _cuts(self, write: Write) -> np.ndarray:
        """Returns how many of the steps come before each end of an episode."""
        if self._schema is None:
            return np.arange(1, write.steps + 1)
        is_cut = np.zeros(write.steps + 1, bool)
        is_cut[1:] = ends = ends_of(write, self._numbers)
        if self._joins and (breaks := self._joins.follow(write, ends)) is not None:
            is_cut[:-1] |= breaks.ravel()
        return np.flatnonzero(is_cut)

    def cut(self) -> Run:
        """Gives up the open episode."""
        run, self._open, self._steps = self._open, [], 0
        if self._joins:
            self._joins.truncate(np.ones(1, bool))
        return run

    def check_length(self, capacity: int | None) -> None:
        """Refuses an episode that seems to have no end."""
        is_large = self._schema is not None and self._steps * self._schema.nbytes > _MOST_BYTES
        if is_large or self._steps > max(capacity or 0, _MOST_STEPS):
            raise ValueError(
                f"An episode has gone on for {self._steps:,} steps, and a writer without a stream "
                "hands over only whole ones. For a task without an end, make the memory with "
                "streams=N, and use memory.writer(stream=i)."
            )


def lanes_of(write: Write, width: int) -> Iterator[tuple[int, Write]]:
    """Yields each environment that took a step, and its steps."""
    if width == 1 and write.mask is None:
        yield 0, write
        return
    taken = write.taken(width)
    for lane in np.flatnonzero(taken.any(axis=0)).tolist():
        rows = np.flatnonzero(taken[:, lane])
        columns = [*write.leaves, *([] if write.priority is None else [write.priority])]
        own = [x.reshape(*taken.shape, x.size // taken.size)[rows, lane].ravel() for x in columns]
        priority = None if write.priority is None else own.pop()
        yield lane, Write(len(rows), own, None, priority)
