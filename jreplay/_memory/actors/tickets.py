"""Follows a writer from `Memory.writer` until it connects, which can take an actor minutes."""

import multiprocessing
from multiprocessing.context import get_spawning_popen

from jreplay._memory.keys import forks


class Ticket:
    """One call of `Memory.writer`, with all the copies that were made of its result."""

    def __init__(self, number: int) -> None:
        self.number, self.arrivals = number, 0
        self._copies, self._forks, self._may_be_anywhere = 0, forks(), False

    def note_copy(self) -> None:
        self._copies += 1
        self._may_be_anywhere |= get_spawning_popen() is None

    def may_arrive(self) -> bool | None:
        """Whether a copy may yet connect, or None if only one of our threads could have it."""
        if self.arrivals >= max(self._copies, 1):
            return False
        if self._may_be_anywhere:
            return True
        if self._copies or forks() != self._forks:
            return bool(multiprocessing.active_children())
        return None
