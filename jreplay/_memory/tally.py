"""The size of a buffer, kept up on the host, so that `len` need not wait for the device.

Which positions can be drawn follows from the masks, the episode ends and the breaks alone. This
repeats the stores' rules, but a loop that asks for `len` at every step is far slower without it.
"""

import bisect
from array import array
from typing import Any, Self

import numpy as np

from jreplay._kernels import ceil_div
from jreplay._memory.writes import Write
from jreplay._stores.tape import FIRST, ORIGIN, Extent, TapeCensus
from jreplay._stores.trajectories import TrajectoryCensus
from jreplay._views.base import EpisodeView, View
from jreplay._views.windows import Windows


class Tally:
    """The tally of a `Table`, under any rule: a stream gains items until it is full."""

    def __init__(self, slots: int, held: Any) -> None:
        self._slots = slots
        self._streams = len(held)
        self._taken: Any = int(held[0]) if np.ptp(held) == 0 else np.array(held, np.int64)
        """The steps of each stream. While all have as many, one number saves NumPy's overhead."""

    def write(self, write: Write, ends: Any = None, breaks: Any = None) -> None:
        """`ends` flags the last steps of episodes, and `breaks` those that join no open one."""
        if write.only is not None:
            self._taken = self._taken + np.zeros(self._streams, np.int64)
            self._taken[write.only.start : write.only.stop] += write.taken(self._streams).sum(
                axis=0
            )
        elif write.mask is None:
            self._taken += write.steps
        else:
            self._taken += write.taken(self._streams).sum(axis=0)

    def truncate(self, mask: np.ndarray) -> None:
        pass

    def pop(self, count: int) -> None:
        self._taken = np.maximum(self.used() - count, 0)

    def open_streams(self) -> np.ndarray:
        """Flags the streams whose last episode has not ended."""
        return np.array([self.is_open(stream) for stream in range(self._streams)])

    def is_open(self, stream: int) -> bool:
        return False

    def used(self) -> np.ndarray:
        """The slots in use in each stream."""
        return np.minimum(self._taken, np.full(self._streams, self._slots))

    def size(self) -> int:
        if isinstance(self._taken, int):
            return self._streams * min(self._taken, self._slots)
        return int(np.minimum(self._taken, self._slots).sum())

    def is_empty(self) -> bool:
        return self.size() == 0


class TrajectoryTally(Tally):
    """The tally of `Trajectories`."""

    def __init__(self, slots: int, view: Windows, census: TrajectoryCensus) -> None:
        super().__init__(slots, census.stored)
        self._length, self._stride = view.length, view.stride
        self._phase = census.since_entry - census.stored
        """With the steps taken, this gives the rows since the newest entry, modulo the stride."""

    def size(self) -> int:
        since_entry = (self._phase + self._taken) % self._stride
        held = ceil_div(self.used() - since_entry, self._stride)
        waiting = ceil_div(self._length - 1 - since_entry, self._stride)
        return int(np.maximum(held - waiting, 0).sum())


class Episodes:
    """One stream of a tape. Its rows are numbered for ever, and row 0 is the very first.

    Episodes of 2 and 3 steps with `stride=2`, and one that has just begun:

        row      0  1  2  3  4  5  6  7  8
        entry    x  .  .  x  .  x  .  x  .
        starts   0        3           7
        before   0        1           3
    """

    def __init__(self, extent: Extent, start: int = 0) -> None:
        self._extent = extent
        self._starts = array("q", [start])
        """The first row of each episode. The last one is open, or has not begun."""
        self._before = array("q", [0])
        """The entries in earlier episodes."""
        self.closed = 0
        """The steps in earlier episodes."""
        self.oldest_row = self.oldest_entry = 0
        """Lower bounds, from the census."""

    @classmethod
    def of(cls, extent: Extent, stream: TapeCensus) -> tuple[Self, int]:
        """Takes one stream's census. Also returns the number of steps to go on from."""
        if not (stored := int(stream.stored)):
            return cls(extent), 0
        oldest = 0 if stream.marks[0] & ORIGIN else extent.stride + 1
        newest = oldest + stored - 1
        starts = (oldest + np.flatnonzero(stream.marks & FIRST)).tolist()
        entry = newest - int(stream.oldest_entry_age if stream.has_entries else stream.elapsed)
        if starts[:1] != [oldest]:  # The first episode's start is gone. Only its phase matters.
            starts.insert(0, oldest - 1 - (oldest - 1 - entry) % extent.stride)
        episodes, steps = cls(extent, starts[0]), 0
        episodes.oldest_row, episodes.oldest_entry = oldest, entry if stream.has_entries else newest
        for start, after in zip(starts, [*starts[1:], newest + 1], strict=True):
            steps += after - start - 1
            if after <= newest or not stream.elapsed:
                episodes.close(steps, stored)
        return episodes, steps

    def close(self, steps: int, slots: int) -> None:
        """Ends the open episode, if there is one, once the stream has taken so many steps."""
        starts, length = self._starts, steps - self.closed
        if length:
            starts.append(starts[-1] + length + 1)
            self._before.append(self._before[-1] + self._extent.entries_of(length))
            self.closed = steps
            if starts[half := len(starts) // 2] <= starts[-1] - slots:
                del starts[:half], self._before[:half]

    def rows(self, steps: int, slots: int) -> tuple[int, int]:
        """Returns the oldest row that is stored, and the next one to be written."""
        length = steps - self.closed
        end = self._starts[-1] + (length and length + 1)
        return max(self.oldest_row, end - slots), end

    def size(self, steps: int, slots: int) -> int:
        """Counts the entries whose window reads neither a lost row nor one that is yet to come."""
        extent, starts = self._extent, self._starts
        first, end = self.rows(steps, slots)
        is_origin, later = first == 0, bisect.bisect_left(starts, first)
        next_start = starts[later] if later < len(starts) else end
        if extent.crosses:
            first = 0 if is_origin else min(first + extent.frames - 1, next_start) + extent.behind
            last = end - extent.ahead
        else:
            first, last = min(first + extent.back, next_start), max(starts[-1], end - extent.ahead)
        first = max(first, self.oldest_entry)
        return self._entries_before(last) - self._entries_before(first) if first < last else 0

    def _entries_before(self, row: int) -> int:
        starts = self._starts
        episode = bisect.bisect_right(starts, row) - 1
        entries = self._before[episode] + self._extent.entries_before(row - starts[episode])
        return min(entries, self._before[episode + 1]) if episode + 1 < len(starts) else entries


class TapeTally(Tally):
    """The tally of a `Tape`."""

    def __init__(self, slots: int, streams: list[tuple[Episodes, int]]) -> None:
        super().__init__(slots, [steps for _, steps in streams])
        self._episodes = [episodes for episodes, _ in streams]

    def _each(self) -> Any:
        is_even = isinstance(self._taken, int)
        taken = [self._taken] * self._streams if is_even else self._taken.tolist()
        return zip(self._episodes, taken, strict=True)

    def write(self, write: Write, ends: Any = None, breaks: Any = None) -> None:
        if breaks is not None or np.count_nonzero(ends):
            taken, only = write.taken(self._streams), write.only or range(self._streams)
            is_even = isinstance(self._taken, int)
            before = self._taken if is_even else self._taken[only.start : only.stop]
            steps = before + taken.cumsum(axis=0)
            ends = ends.reshape(taken.shape) & taken
            breaks = np.zeros_like(ends) if breaks is None else breaks
            # A break closes an episode before its step, and an end after it.
            time, is_end, stream = np.stack([breaks, ends], axis=1).nonzero()
            closed = steps[time, stream] - 1 + is_end
            for own, length in zip(stream.tolist(), closed.tolist(), strict=True):
                self._episodes[only[own]].close(length, self._slots)
        super().write(write)

    def truncate(self, mask: np.ndarray) -> None:
        for (episodes, steps), is_cut in zip(self._each(), mask, strict=True):
            if is_cut:
                episodes.close(steps, self._slots)

    def is_open(self, stream: int) -> bool:
        steps = self._taken if isinstance(self._taken, int) else self._taken[stream]
        return bool(steps > self._episodes[stream].closed)

    def used(self) -> np.ndarray:
        rows = np.array([episodes.rows(steps, self._slots) for episodes, steps in self._each()])
        return rows[:, 1] - rows[:, 0]

    def size(self) -> int:
        return sum(episodes.size(steps, self._slots) for episodes, steps in self._each())

    def is_empty(self) -> bool:
        return not any(episodes.size(steps, self._slots) for episodes, steps in self._each())


def of_nothing(view: View, slots: int, streams: int) -> Tally:
    """Returns the tally of this view's store when it is empty."""
    if isinstance(view, EpisodeView):
        return TapeTally(slots, [(Episodes(view._extent()), 0) for _ in range(streams)])
    if isinstance(view, Windows):
        zeros = np.zeros(streams, np.int64)
        return TrajectoryTally(slots, view, TrajectoryCensus(zeros, zeros + view.stride - 1))
    return Tally(slots, [0] * streams)


def of_census(view: View, slots: int, census: Any) -> Tally:
    """Returns the tally of the store that gave this census."""
    if isinstance(view, Windows):
        return TrajectoryTally(slots, view, census)
    if not isinstance(view, EpisodeView):
        return Tally(slots, slots - census)
    columns = census._replace(newest_obs=[None] * len(census.stored))
    rows = map(TapeCensus, *columns)
    return TapeTally(slots, [Episodes.of(view._extent(), row) for row in rows])
