"""Where one writer's steps go in the memory. The caller holds the memory's lock."""

from typing import Any

import numpy as np

from jreplay._memory.actors.episodes import Episodes, Run, lanes_of
from jreplay._memory.actors.rows import Rows
from jreplay._memory.joins import over_time
from jreplay._memory.writes import Write, ends_of, leaf_numbers

_RUNS_PER_LAP = 16
"""Shared streams take turns at least so often while they fill."""


class Inflow:
    """The steps of so many environments as the rows have."""

    def __init__(self, hub: Any, rows: Rows) -> None:
        self._hub, self._memory, self.rows = hub, hub.memory, rows

    def store(self, write: Write) -> None:
        raise NotImplementedError

    def truncate(self, mask: np.ndarray) -> None:
        """Ends the open episodes of these environments."""
        raise NotImplementedError

    def _write(self, write: Write, streams: range) -> None:
        state, grows = self._memory._state, self._memory.capacity is None
        state.stage.has_writers = True
        if len(streams) < state.stage.streams:
            write = write._replace(only=streams)
        # Copying a full batch into a longer write would cost more than a call of its own.
        if is_full := write.steps == self.rows.most:
            state.stage.run()
        count = state.write(write, None, None, timed=False, grows=grows)
        self._hub.gate.count(added=count)
        if is_full:
            state.stage.run()
        state.review(count)

    def _end_episodes(self, streams: Any) -> None:
        mask = np.zeros(self._memory.streams, bool)
        mask.flat[list(streams)] = True
        if mask.any():
            self._memory._state.end_episodes(mask)


class Direct(Inflow):
    """Each environment has a stream of its own."""

    def __init__(self, hub: Any, rows: Rows, streams: range) -> None:
        super().__init__(hub, rows)
        self._streams, self._is_open = streams, np.zeros(len(streams), bool)
        self._has_written = np.zeros(len(streams), bool)
        if hub.needs_order():  # Whoever wrote before may have left an episode open.
            self._end_episodes(streams)

    def store(self, write: Write) -> None:
        state, taken = self._memory._state, write.taken(len(self._streams))
        if getattr(state.view, "stack", None):
            if not all(map(state.stage.tally.is_open, np.array(self._streams)[self._is_open])):
                raise RuntimeError(
                    "The memory has ended this writer's episode, so it could not give back the "
                    "next stacks of frames. Start a new episode with a new writer."
                )
            ends = ends_of(write, leaf_numbers(self.rows.schema))
            self._is_open = over_time(self._is_open, ~ends, taken)[-1, :, 0]
        self._has_written |= taken.any(axis=0)
        self._write(write, self._streams)

    def truncate(self, mask: np.ndarray) -> None:
        self._end_episodes(np.array(self._streams)[mask & self._has_written])
        self._is_open = self._is_open & ~mask


class Shared(Inflow):
    """Whole episodes go to whichever stream has had least."""

    def __init__(self, hub: Any, rows: Rows) -> None:
        super().__init__(hub, rows)
        stage = self._memory._state.stage
        schema = rows.schema if stage.is_episodic else None
        self._lanes = [Episodes(schema, checks_joins=stage.checks_joins) for _ in range(rows.width)]

    def store(self, write: Write) -> None:
        stage = self._memory._state.stage
        length = write.steps if stage.streams == 1 else max(stage.config.slots // _RUNS_PER_LAP, 1)
        for lane, steps in lanes_of(write, len(self._lanes)):
            for run in self._lanes[lane].take(steps, length):
                self._hand_over(run)
            self._lanes[lane].check_length(self._memory.capacity)

    def truncate(self, mask: np.ndarray) -> None:
        for lane in np.flatnonzero(mask):
            if run := self._lanes[lane].cut():
                self._hand_over(run)

    def _hand_over(self, run: Run) -> None:
        """Writes whole episodes, joined to none before or after."""
        stream = self._hub.next_stream(sum(write.steps for write in run))
        self._end_if_open(stream)
        for write in run:
            self._write(write, range(stream, stream + 1))
        self._end_if_open(stream)

    def _end_if_open(self, stream: int) -> None:
        stage = self._memory._state.stage
        if stage.is_episodic and stage.tally.is_open(stream):
            self._end_episodes([stream])
