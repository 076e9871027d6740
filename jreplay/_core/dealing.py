"""Plans, on the host, how a buffer's items or episodes are dealt to another number of streams."""

import heapq
from typing import NamedTuple

import numpy as np

from jreplay._stores.tape import FIRST, STEP, TapeCensus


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
    warning: str | None = None
    """Says what is lost although the new streams have room."""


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


def deal_episodes(
    census: TapeCensus, stride: int, shows_starts: bool, streams: int, slots: int
) -> Deal:
    """Gives each episode, newest first, to the emptiest stream."""
    episodes, entry = _episodes(census, stride, shows_starts)
    room = [(-slots, stream) for stream in range(streams)]
    hands: list[list[_Episode]] = [[] for _ in range(streams)]
    for episode in episodes:
        if not room or -room[0][0] < 2:
            break
        negated, stream = heapq.heappop(room)
        if (excess := episode.stop - episode.start + 1 + negated) > 0:
            blanks = (episode.blanks + excess - 1) % stride + 1
            episode = episode._replace(start=episode.start + excess, blanks=blanks)
        hands[stream].append(episode)
        if not episode.blanks:  # Nothing may come before a lost beginning.
            heapq.heappush(room, (negated + episode.stop - episode.start + 1, stream))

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
    used = np.array([_slots_of(hand) for hand in hands])
    has_room, dealt = used.min() + 2 <= slots, sum(map(len, hands))
    warning = _avoidable_loss(episodes, dealt, census, streams, slots) if has_room else None
    return Deal(source, offset, mask, ends, entry, used, warning)


def _slots_of(hand: list[_Episode]) -> int:
    return sum(episode.stop - episode.start + 1 for episode in hand)


def _episodes(
    census: TapeCensus, stride: int, shows_starts: bool
) -> tuple[list[_Episode], np.ndarray]:
    """Returns the episodes, newest first, and the `entry` of each `[stream, offset]`.

    Those whose beginning is lost come last, if the view would show that.
    """
    edges = np.diff(((census.marks & STEP) != 0).astype(np.int8), prepend=0, append=0)
    (streams, starts), stops = (edges > 0).nonzero(), (edges < 0).nonzero()[1]
    stored = census.stored.astype(np.int64)
    oldest_entry = np.where(census.has_entries, stored - 1 - census.oldest_entry_age, stored)
    is_entry, episodes = np.zeros(census.marks.shape, bool), []
    for stream, start, stop in zip(streams.tolist(), starts.tolist(), stops.tolist(), strict=True):
        first_entry, blanks = start, 0
        if shows_starts and not census.marks[stream, start] & FIRST:
            if (first_entry := int(oldest_entry[stream])) >= stop:
                continue  # None of it can be drawn.
            blanks = (start - first_entry - 1) % stride + 1
        is_entry[stream, first_entry:stop:stride] = True
        episodes.append(_Episode(stream, start, stop, blanks))
    is_entry &= np.arange(is_entry.shape[1]) >= oldest_entry[:, None]
    episodes.sort(key=lambda x: (x.blanks > 0, stored[x.stream] - x.stop, -x.stream))
    return episodes, np.where(is_entry, is_entry.cumsum(axis=1, dtype=np.int32) - 1, -1)


def _avoidable_loss(
    episodes: list[_Episode], dealt: int, census: TapeCensus, streams: int, slots: int
) -> str | None:
    """Describes the large losses, which are usual in a task whose episodes are long or endless.

    The first `dealt` episodes found a stream.
    """
    left = episodes[dealt:]
    if lost := sum(x.blanks > 0 and x.stop + 1 == census.stored[x.stream] for x in left):
        return (
            f"resize leaves out all steps of {lost} streams, though there is room. Each holds one "
            "episode whose beginning is overwritten, and this view can keep only one such episode "
            "in a stream. To keep them all, do not lower the number of streams."
        )
    if too_long := [n for x in episodes[:dealt] if (n := _slots_of([x])) > slots]:
        return (
            f"resize leaves out at least {sum(too_long) - len(too_long) * slots:,} steps of "
            "episodes that are longer than a new stream, though other streams have room. An "
            "episode is never split among streams. For the longest to fit, use a capacity of "
            f"{streams * max(too_long):,}."
        )
    return None
