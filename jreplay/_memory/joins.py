"""Finds the steps that do not join their episode, as the buffer will, so that the tally knows."""

import copy

import jax
import numpy as np

from jreplay._base.joins import differs
from jreplay._base.schema import Schema
from jreplay._memory.writes import Write, ends_of, leaf_numbers


class Joins:
    """Follows each stream's open episode.

    Attributes:
        obs: The numbers of the leaves of `obs`.
        next_obs: Likewise.
        newest: The flat leaves of each stream's last `next_obs`, or None while no episode is open.
        is_open: `bool[streams]`.
    """

    def __init__(
        self, schema: Schema, newest: list[np.ndarray] | None, is_open: np.ndarray
    ) -> None:
        self._numbers = numbers = leaf_numbers(schema)
        self.obs, self.next_obs = jax.tree.leaves(numbers.obs), jax.tree.leaves(numbers.next_obs)
        self.newest, self.is_open = newest, is_open

    def follow(self, write: Write, ends: np.ndarray) -> np.ndarray | None:
        """Moves past the write. Flags its breaks `[T, streams]`, or returns None if it has none."""
        if write.only is not None:
            return self._follow_some(write.only, write._replace(only=None), ends)
        if self._is_plain_step(write, self.newest):
            self.newest = [write.leaves[i] for i in self.next_obs]
            self.is_open = ~ends if write.mask is None else write.mask & ~ends
            return None
        taken = write.taken(len(self.is_open))
        is_open, self.newest, jumps = self._compare(write, self.newest)
        self.is_open = is_open[-1]
        return taken & is_open[:-1] & jumps

    def within(self, streams: range | None) -> "Joins":
        """Returns what is known of some streams, or of all."""
        if streams is None:
            return self
        some, rows = copy.copy(self), slice(streams.start, streams.stop)
        some.newest = self.newest and [self._by_stream(x)[rows].ravel() for x in self.newest]
        some.is_open = self.is_open[rows]
        return some

    def _follow_some(self, streams: range, write: Write, ends: np.ndarray) -> np.ndarray | None:
        some, rows = self.within(streams), slice(streams.start, streams.stop)
        breaks, all_streams = some.follow(write, ends), len(self.is_open)
        assert some.newest is not None
        if self.newest is None:
            self.newest = [
                np.zeros(x.size // len(streams) * all_streams, x.dtype) for x in some.newest
            ]
        # The arrays may be those of a staged write, and so must not change.
        self.newest, self.is_open = [x.copy() for x in self.newest], self.is_open.copy()
        for leaf, part in zip(
            [*self.newest, self.is_open], [*some.newest, some.is_open], strict=True
        ):
            self._by_stream(leaf)[rows] = some._by_stream(part)
        return breaks

    def _by_stream(self, leaf: np.ndarray) -> np.ndarray:
        return leaf.reshape(len(self.is_open), leaf.size // len(self.is_open))

    def truncate(self, mask: np.ndarray) -> None:
        self.is_open = self.is_open & ~mask

    def continuing(self, write: Write, newest: list[np.ndarray] | None) -> np.ndarray:
        """Flags the steps `[T, streams]` that would continue an episode from these observations."""
        if self._is_plain_step(write, newest):
            return self.is_open[None]
        is_open, _, jumps = self._compare(write, newest)
        return write.taken(len(self.is_open)) & is_open[:-1] & ~jumps

    def _is_plain_step(self, write: Write, newest: list[np.ndarray] | None) -> bool:
        """The usual case, quickly: each open episode takes one step from just where it was."""
        if write.steps > 1:
            return False
        if write.mask is not None and np.count_nonzero(self.is_open > write.mask):
            return False
        if newest is None or not np.count_nonzero(self.is_open):
            return True
        return [write.leaves[i].tobytes() for i in self.obs] == [x.tobytes() for x in newest]

    def _compare(
        self, write: Write, newest: list[np.ndarray] | None
    ) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
        """Returns `is_open` over time, the new `newest`, and flags of steps that jump."""
        taken = write.taken(len(self.is_open))
        is_open = over_time(self.is_open, ~ends_of(write, self._numbers), taken)[..., 0]
        jumps, last = np.zeros_like(taken), []
        for i, numbers in enumerate(zip(self.obs, self.next_obs, strict=True)):
            obs, next_obs = (write.leaves[n].reshape(*taken.shape, -1) for n in numbers)
            first = newest[i].reshape(obs[0].shape) if newest else obs[0]
            if write.mask is not None:
                next_obs = over_time(first.ravel(), next_obs.ravel(), taken)[1:]
            jumps[0] |= differs(obs[0], first, leading=1)
            jumps[1:] |= differs(obs[1:], next_obs[:-1], leading=2)
            last.append(next_obs[-1].flatten())
        return is_open, last, jumps


def over_time(first: np.ndarray, values: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """Returns what each stream has before each step, and after the last: `[T + 1, streams, n]`.

    It has `first` at the start, and then the value of the latest step that it has taken.
    """
    steps, streams = taken.shape
    values = np.concatenate([first, values]).reshape(steps + 1, streams, -1)
    if np.count_nonzero(taken) == taken.size:
        return values
    latest = np.zeros((steps + 1, streams), int)
    latest[1:] = np.maximum.accumulate(taken * np.arange(1, steps + 1)[:, None])
    return values[latest, np.arange(streams)]
