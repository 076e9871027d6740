"""Plans, on the host, how a buffer's items or episodes are dealt to another number of streams."""

import collections
import functools
import heapq
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jreplay._kernels import ceil_div
from jreplay._stores.tape import FIRST, STEP, Extent, TapeCensus

_MOST_WASTE = 0.05
"""Old steps are left out only if the buffer is full but for this share, as they would soon go."""


class Deal(NamedTuple):
    """The steps to write, each array `[T, new streams]`.

    A step is named by its old stream and its `offset` from that stream's oldest slot. An offset of
    -1 stands for a blank step.
    """

    stream: np.ndarray
    offset: np.ndarray
    mask: np.ndarray
    ends: np.ndarray
    """The last steps of episodes, open ones included."""
    entry: np.ndarray
    """The offset of the step's entry from its old stream's oldest entry, or -1."""
    slots: np.ndarray
    """`[new streams]`: the slots that each fills, less the blank steps."""


def deal_items(held: np.ndarray, streams: int, slots: int) -> Deal:
    """Deals the newest items that fit in turn, oldest first."""
    stream = np.repeat(np.arange(len(held)), held)
    offset = np.arange(len(stream)) - np.repeat(np.cumsum(held) - held, held)
    kept = np.lexsort((stream, offset - held[stream]))[-streams * slots :]

    def dealt(values: np.ndarray) -> np.ndarray:
        return np.pad(values[kept], (0, -len(kept) % streams)).reshape(-1, streams)

    mask, offsets = dealt(np.ones(len(stream), bool)), dealt(offset)
    return Deal(dealt(stream), offsets, mask, np.zeros_like(mask), offsets, mask.sum(axis=0))


class _Episode(NamedTuple):
    """The steps `start` to `stop` of a stream, as offsets."""

    stream: int
    start: int
    stop: int
    blanks: int
    """The blank steps that stand in for a lost beginning. They keep the phase of the stride, and
    are forgotten after the write, which leaves the episode as overwriting would."""

    @property
    def slots(self) -> int:
        return self.stop - self.start + 1

    def entry_from(self, offset: int, stride: int) -> int:
        """The first step from this one on at which a window may start."""
        return offset + (self.start - self.blanks - offset) % stride


def deal_episodes(
    census: TapeCensus, extent: Extent, shows_starts: bool, streams: int, slots: int
) -> Deal:
    """Keeps the newest steps that fit, or refuses to leave out any while there is room."""
    episodes, entry = _episodes(census, extent, shows_starts)
    plan = functools.partial(_plan, episodes, extent, streams)
    hands, left_out, is_wasteful = plan(slots)
    if is_wasteful:
        raise ValueError(
            f"resize would leave out about {left_out:,} steps, though the capacity has room for "
            f"more. {_way_on(plan, streams, slots, _slots_of(episodes), extent)}"
        )

    steps = max(sum(x.blanks + x.stop - x.start for x in hand) for hand in hands)
    source, offset = np.zeros((steps, streams), np.int32), np.full((steps, streams), -1, np.int32)
    mask, ends = np.zeros((2, steps, streams), bool)
    for stream, hand in enumerate(hands):
        end = 0
        for episode in reversed(hand):
            start = end + episode.blanks
            end = start + episode.stop - episode.start
            source[start:end, stream] = episode.stream
            offset[start:end, stream] = np.arange(episode.start, episode.stop)
            ends[end - 1, stream] = True
        mask[:end, stream] = True
    entry = np.where(offset < 0, -1, entry[source, offset])
    return Deal(source, offset, mask, ends, entry, np.array([_slots_of(hand) for hand in hands]))


class _Plan(NamedTuple):
    hands: list[list[_Episode]]
    left_out: int
    """The slots of the episodes, and parts of them, that found no place."""
    is_wasteful: bool


def _way_on(
    plan: Callable[[int], _Plan], streams: int, slots: int, held: int, extent: Extent
) -> str:
    """Names a capacity that keeps everything or, if there is none, one that is filled."""
    if not plan(held).left_out:
        while plan(slots).left_out:
            slots += ceil_div(slots, 8)
        return f"Each split of an episode takes slots. With capacity={slots * streams}, all fit."
    while (tried := plan(slots)).is_wasteful:
        longest = max(map(_slots_of, tried.hands))
        slots = longest if longest < slots else slots - max(slots // 32, 1)
    return (
        "They belong to episodes whose beginning is overwritten, and under this view a stream can "
        "hold only one of those. Use more streams or, to go on without them, first resize to "
        f"these streams with capacity={max(slots, extent.back + extent.ahead + 1) * streams}."
    )


def _plan(episodes: list[_Episode], extent: Extent, streams: int, slots: int) -> _Plan:
    """Gives each episode, newest first, to the emptiest stream, and splits one that is too long."""
    room = [(-slots, stream) for stream in range(streams)]
    hands: list[list[_Episode]] = [[] for _ in range(streams)]
    waiting, left_out = collections.deque(episodes), 0
    while waiting and room:
        episode, (negated, stream) = waiting.popleft(), room[0]
        if episode.slots > -negated:
            parts = _split(episode, -negated, extent)
            if not parts:
                left_out += episode.slots
                continue
            episode = parts[0]
            waiting.extendleft(parts[1:])
        hands[stream].append(episode)
        if episode.blanks:  # Nothing may come before a lost beginning.
            heapq.heappop(room)
        else:
            heapq.heapreplace(room, (negated + episode.slots, stream))
    left_out += _slots_of(list(waiting))
    capacity, held = streams * slots, _slots_of(episodes)
    if capacity >= held:
        waste = capacity - (held - left_out)
    else:  # The user means to drop steps, so only room that could take a window counts.
        window = extent.back + max(extent.ahead, extent.stride)
        waste = sum(max(slots - _slots_of(hand) - window, 0) for hand in hands)
    return _Plan(hands, left_out, left_out > 0 and waste > _MOST_WASTE * capacity)


def _split(episode: _Episode, slots: int, extent: Extent) -> list[_Episode]:
    """Returns the newest part that fits so many slots and has a window, and then the rest.

    The steps that this window reads back into are in both parts, so that it stays as it was. So
    are those that the rest needs to keep its last windows full.
    """
    overlap = extent.ahead - 1 if extent.full else 0
    entry = episode.entry_from(episode.stop + 1 - slots + extent.back, extent.stride)
    if entry + overlap >= episode.stop:
        return []
    start = entry - extent.back
    newer = episode._replace(start=start, blanks=(start - entry - 1) % extent.stride + 1)
    first_entry = episode.start + (extent.back if episode.blanks else 0)
    has_rest = episode.entry_from(first_entry, extent.stride) < entry
    return [newer, episode._replace(stop=entry + overlap)] if has_rest else [newer]


def _slots_of(hand: list[_Episode]) -> int:
    return sum(episode.slots for episode in hand)


def _episodes(
    census: TapeCensus, extent: Extent, shows_starts: bool
) -> tuple[list[_Episode], np.ndarray]:
    """Returns the episodes, newest first, and the `entry` of each `[stream, offset]`.

    Those whose beginning is lost come last, if the view would show that.
    """
    edges = np.diff(((census.marks & STEP) != 0).astype(np.int8), prepend=0, append=0)
    (streams, starts), stops = (edges > 0).nonzero(), (edges < 0).nonzero()[1]
    stored, stride = census.stored.astype(np.int64), extent.stride
    oldest_entry = np.where(census.has_entries, stored - 1 - census.oldest_entry_age, stored)
    is_entry, episodes = np.zeros(census.marks.shape, bool), []
    for stream, start, stop in zip(streams.tolist(), starts.tolist(), stops.tolist(), strict=True):
        first_entry, blanks = start, 0
        if shows_starts and not census.marks[stream, start] & FIRST:
            if (first_entry := int(oldest_entry[stream])) >= stop:
                continue  # None of it can be drawn.
            blanks = (start - first_entry - 1) % stride + 1
        end = max(stop - extent.ahead + 1, 0) if extent.full else stop
        is_entry[stream, first_entry:end:stride] = True
        is_entry[stream, start : start + extent.earliest] = False
        episodes.append(_Episode(stream, start, stop, blanks))
    is_entry &= np.arange(is_entry.shape[1]) >= oldest_entry[:, None]
    episodes.sort(key=lambda x: (x.blanks > 0, stored[x.stream] - x.stop, -x.stream))
    return episodes, np.where(is_entry, is_entry.cumsum(axis=1, dtype=np.int32) - 1, -1)
