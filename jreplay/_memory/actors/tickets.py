"""Follows a writer from `Memory.writer` until it connects, which can take an actor minutes."""

import multiprocessing
from multiprocessing.context import get_spawning_popen
from typing import Any

from jreplay._memory.keys import forks


class Ticket:
    """One call of `Memory.writer`. A copy connects as it is unpickled, and any other when used."""

    def __init__(self, number: int) -> None:
        self.number, self.arrivals, self._forks = number, 0, forks()
        self._copies: list[Any] = []
        """The start of the process that each pickle was for, or None if it may go anywhere."""

    def note_copy(self) -> None:
        self._copies.append(get_spawning_popen())

    def may_arrive(self) -> bool | None:
        """Whether a copy may yet connect, or None if only one of our threads could have it."""
        if self.arrivals >= max(len(self._copies), 1):
            return False
        children = {child.pid for child in multiprocessing.active_children()}
        if self._copies:
            # A process that is still being started has no number yet.
            return any(not hasattr(x, "pid") or x.pid in children for x in self._copies)
        return bool(children) if forks() != self._forks else None
