"""Finds the steps that do not join their episode, as the buffer will, so that the tally knows."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jreplay._base.joins import differs
from jreplay._base.schema import Schema, is_key
from jreplay._memory.record import is_plain, to_plain
from jreplay._memory.tally import Flags


class Joins:
    """Keeps each stream's last `next_obs`, as the bytes of each leaf, and whether it is open."""

    def __init__(self, schema: Schema, streams: int) -> None:
        numbers = schema.structure.unflatten(range(len(schema.fields)))
        self._obs, self._next_obs = map(jax.tree.leaves, (numbers.obs, numbers.next_obs))
        self._dtypes = [schema.fields[i].dtype for i in self._obs]
        self._streams = streams
        self.steps = self.breaks = 0
        """Those that were followed, and those of them that did not join."""
        self.clear()

    def clear(self) -> None:
        self._newest: list[bytes] | None = None
        self._is_open = bytes(self._streams)
        self.is_known = True

    def resume(self, newest_obs: Any, is_open: np.ndarray) -> None:
        """Goes on from what the buffer holds."""
        self._newest, self._is_open = _as_bytes(jax.tree.leaves(newest_obs)), is_open.tobytes()
        self.is_known = True

    def truncate(self, mask: np.ndarray) -> None:
        self._is_open = (np.frombuffer(self._is_open, np.bool_) & ~mask.ravel()).tobytes()

    def skip(self, flags: Flags) -> None:
        """Counts a write that stayed on its device, where its breaks were found."""
        self.is_known = False
        self.steps += flags.mask.count(1)
        self.breaks += flags.breaks.count(1)

    def follow(self, leaves: Sequence[bytes], flags: Flags) -> Flags:
        """Takes the bytes of a write `[T, streams]`, and returns its flags with the breaks."""
        obs, next_obs = ([leaves[i] for i in side] for side in (self._obs, self._next_obs))
        self.steps += flags.mask.count(1)
        is_one_step = len(flags.mask) == self._streams and 0 not in flags.mask
        if is_one_step and (obs == self._newest or 1 not in self._is_open):  # The usual, quickly.
            self._newest = next_obs
            self._is_open = (
                (~flags.ends(self._streams)).tobytes() if flags.has_ends() else flags.mask
            )
            return flags
        meets_open, jumps, self._newest, self._is_open = self._compare(obs, next_obs, flags)
        breaks = (meets_open & jumps).tobytes()
        self.breaks += breaks.count(1)
        return flags._replace(breaks=breaks)

    def joined(self, leaves: Sequence[Any], flags: Flags) -> np.ndarray:
        """Flags the steps `[T, streams]` that would continue an episode. Nothing changes."""
        sides = (_as_bytes([leaves[i] for i in side]) for side in (self._obs, self._next_obs))
        meets_open, jumps, _, _ = self._compare(next(sides), next(sides), flags)
        return meets_open & ~jumps

    def _compare(
        self, obs: list[bytes], next_obs: list[bytes], flags: Flags
    ) -> tuple[np.ndarray, np.ndarray, list[bytes], bytes]:
        """Flags the steps that meet an open episode, and those that jump. Then the new state."""
        taken, stream = flags.taken(self._streams), np.arange(self._streams)
        latest = latest_steps(taken)
        is_open = np.vstack([np.frombuffer(self._is_open, np.bool_), ~flags.ends(self._streams)])
        is_open, jumps, newest = is_open[latest, stream], np.zeros_like(taken), []
        earlier = self._newest or [bytes(len(leaf) // len(taken)) for leaf in obs]
        for dtype, before, given, after in zip(self._dtypes, earlier, obs, next_obs, strict=True):
            plain = dtype if is_plain(dtype) else np.dtype("uint32" if is_key(dtype) else "float32")
            width = len(given) // taken.size // plain.itemsize
            known = np.frombuffer(before + after, plain).reshape(*latest.shape, width)[
                latest, stream
            ]
            pair = known[:-1], np.frombuffer(given, plain).reshape(*taken.shape, width)
            if not is_key(dtype):
                pair = pair[0].astype(dtype, copy=False), pair[1].astype(dtype, copy=False)
            jumps |= differs(*pair, leading=2)
            newest.append(known[-1].tobytes())
        return taken & is_open[:-1], jumps, newest, is_open[-1].tobytes()


def _as_bytes(leaves: list[Any]) -> list[bytes]:
    return [(leaf if is_plain(leaf.dtype) else to_plain(leaf)).tobytes() for leaf in leaves]


def latest_steps(taken: np.ndarray) -> np.ndarray:
    """Returns each stream's last step up to each time, `[1 + T, streams]`.

    Steps count from 1, and 0 is the one before this write.
    """
    latest = np.zeros((len(taken) + 1, taken.shape[1]), int)
    latest[1:] = np.maximum.accumulate(taken * np.arange(1, len(latest))[:, None])
    return latest
