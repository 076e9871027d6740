"""Sizes a buffer for a recording, and fills it a chunk at a time."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding
from tqdm import tqdm

from jreplay._base.pytree import PyTree
from jreplay._base.schema import Schema, Shape
from jreplay._core import verbs
from jreplay._core.buffer import check_needs_no_scores, check_view, check_when_full, init
from jreplay._core.config import check_capacity, check_sharding, check_streams
from jreplay._datasets.finite import NonFinite
from jreplay._stores.reservoir import Reservoir
from jreplay._views.base import EpisodeView, View
from jreplay._views.transitions import Transitions

_CHUNK_BYTES = 2**24
_CHUNK_STEPS = 2**15
# With many streams a chunk has only a few rows of each, and files are slow to give a few rows from
# many places. So several chunks are read at once: this much for each stream, up to a total.
_RUN_BYTES = 2**16
_READ_BYTES = 2**28

_extend = jax.jit(verbs.extend, donate_argnums=0)


class Recording(NamedTuple):
    """Items in order, read on demand."""

    fields: PyTree
    """A `Field` for each leaf."""
    length: int
    read: Callable[[np.ndarray], PyTree]
    """Returns the items with these rising indices, cast."""
    non_finite: NonFinite
    """What has been found in them so far."""
    ends: np.ndarray | None = None
    """`bool[length]`: where episodes end, by a flag or a break, if the items are steps."""
    runs: np.ndarray | None = None
    """The bounds of the runs that were recorded side by side, such as the rows of a vault."""


def recording_of(columns: PyTree, rows: np.ndarray | None, non_finite: NonFinite) -> Recording:
    """Returns these rows of a tree of `Column`s, or all of them."""

    def read(items: np.ndarray) -> PyTree:
        chosen = items if rows is None else rows[items]
        return jax.tree.map(lambda column: column.take(chosen), columns)

    length = len(jax.tree.leaves(columns)[0] if rows is None else rows)
    return Recording(jax.tree.map(lambda column: column.field, columns), length, read, non_finite)


class Receiver(Protocol):
    """A memory that takes the data in place of a new buffer."""

    streams: Shape
    sharding: Any
    view: View | None
    """None if it has none yet."""

    def receiving(
        self, view: View, example: PyTree, slots: np.ndarray
    ) -> AbstractContextManager[Callable[[PyTree, np.ndarray], None]]:
        """Makes room for so many slots in each stream, and gives what writes a masked chunk."""


class Fillable(Protocol):
    """A `Memory`, which this layer cannot name."""

    def _as_receiver(self) -> Receiver: ...


Into = TypeVar("Into", bound=Fillable)


class Target:
    """The buffer that a loader's options ask for. A slip in them shows before any file is read."""

    def __init__(self, options: dict[str, Any], into: Any = None, **defaults: Any) -> None:
        self._into, self._receiver = into, None if into is None else _receiver_of(into, options)
        if receiver := self._receiver:
            options = {"streams": receiver.streams, "sharding": receiver.sharding}
            options |= {"view": receiver.view} if receiver.view else {}
        options = defaults | options
        sharding, streams = options.get("sharding"), options.get("streams", ())
        if "streams" not in options and isinstance(sharding, NamedSharding):
            streams = check_sharding(sharding, (sharding.mesh.size,))[1].count
        if "when_full" in options:
            check_needs_no_scores("a loader", check_when_full(options["when_full"])._name)
        self.view = check_view(options.get("view", Transitions()))
        self.streams = check_streams(streams)
        self.shards = check_sharding(sharding, self.streams)[1].count
        self._options: dict[str, Any] = options | {"view": self.view, "streams": self.streams}

    def load(self, recording: Recording) -> Any:
        """Returns the buffer or memory with the recording. Each stream gets one part of it."""
        ends = recording.ends if isinstance(self.view, EpisodeView) else None
        bounds = _divide(recording, ends, math.prod(self.streams))
        steps = slots = np.diff(bounds)
        if ends is not None:
            # Each episode takes one more slot, for its final observation.
            slots = steps + np.diff(np.searchsorted(np.flatnonzero(ends), bounds))
            recording = _closed(recording, bounds)
        self._check_shards(steps)
        example = jax.tree.map(lambda f: jax.ShapeDtypeStruct(f.shape, f.dtype), recording.fields)
        if self._receiver:
            with self._receiver.receiving(self.view, example, slots) as write:
                for chunk, mask in self._chunks(recording, bounds):
                    write(chunk, mask)
            return self._into
        options: dict[str, Any] = self._options | {"capacity": self._capacity(int(slots.max()))}
        buffer = init(example, **options)
        for chunk, mask in self._chunks(recording, bounds):
            # Unless this waits, chunks can pile up in the queue of the device.
            buffer = jax.block_until_ready(_extend(buffer, chunk, mask=mask))
        return buffer

    def _chunks(self, recording: Recording, bounds: np.ndarray) -> Iterator[tuple[PyTree, Any]]:
        with tqdm(total=recording.length, desc="Loading", unit="step", unit_scale=True) as bar:
            for chunk, mask in _chunks(recording, bounds, self.streams):
                yield chunk, mask
                bar.update(int(mask.sum()))
        recording.non_finite.warn()

    def _check_shards(self, steps: np.ndarray) -> None:
        if empty := np.count_nonzero(steps.reshape(self.shards, -1).sum(axis=1) == 0):
            raise ValueError(
                f"The data fills only {np.count_nonzero(steps)} of {len(steps)} streams, which "
                f"leaves {empty} of {self.shards} shards with nothing to draw. Episodes are not "
                "split: use fewer streams or shards."
            )

    def _capacity(self, most: int) -> int | float:
        """`most` is the number of slots that the data takes in its fullest stream."""
        needed = max(most, self.view._least_slots()) * math.prod(self.streams)
        if (capacity := self._options.get("capacity")) is None:
            return needed
        subsamples = isinstance(self._options.get("when_full"), Reservoir)
        if check_capacity(capacity, self.streams, self.view) < most and not subsamples:
            raise ValueError(
                f"capacity={capacity} would drop part of the data, which needs {needed}. Leave it "
                "out, or keep a random subset with view=Items() and when_full=Reservoir(key)."
            )
        return capacity


def _receiver_of(into: Any, options: dict[str, Any]) -> Receiver:
    if isinstance(into, type) or not hasattr(into, "_as_receiver"):
        raise TypeError(f"into must be a Memory, got a {type(into).__name__}.")
    if options:
        raise ValueError(
            f"{min(options)} is not an option of this loader with into. The options of init "
            "belong to that Memory."
        )
    return into._as_receiver()


def rows_at_once(fields: PyTree) -> int:
    """Returns how many rows of these fields make a chunk."""
    size = max(Schema.of(fields).nbytes, 1)
    return min(max(_CHUNK_BYTES // size, 1), _CHUNK_STEPS)


def sweep(bounds: np.ndarray, length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the indices of the next `length` rows of every part, and how many each part has."""
    sizes = np.diff(bounds)
    for done in range(0, int(sizes.max()), length):
        counts = np.clip(sizes - done, 0, length)
        shift = bounds[:-1] + done - (np.cumsum(counts) - counts)
        yield np.arange(counts.sum()) + np.repeat(shift, counts), counts


def _closed(recording: Recording, bounds: np.ndarray) -> Recording:
    """Ends the episode of each part's last step: no step follows in its stream to show a break."""
    is_last = np.zeros(recording.length, bool)
    is_last[bounds[1:] - 1] = True

    def read(rows: np.ndarray) -> PyTree:
        steps = recording.read(rows)
        return steps.replace(truncated=steps.truncated | (is_last[rows] & ~steps.terminated))

    return recording._replace(read=read)


def _chunks(
    recording: Recording, bounds: np.ndarray, streams: Shape
) -> Iterator[tuple[PyTree, np.ndarray]]:
    """Yields the arguments of `extend`. They all have one shape, so that it compiles once."""
    parts, size = len(bounds) - 1, max(Schema.of(recording.fields).nbytes, 1)
    length = min(max(rows_at_once(recording.fields) // parts, 1), int(np.diff(bounds).max()))
    filled = int(np.count_nonzero(np.diff(bounds)))  # There may be fewer episodes than streams.
    ahead = min(_RUN_BYTES * (parts - 1), _READ_BYTES) // (filled * size * length)
    for rows, counts in sweep(bounds, length * max(ahead, 1)):
        items, starts = recording.read(rows), np.cumsum(counts) - counts
        for done in range(0, int(counts.max()), length):
            time = done + np.arange(length)[:, None]
            mask = (time < counts).reshape(length, *streams)
            index = np.where(mask, (starts + time).reshape(mask.shape), 0)
            yield jax.tree.map(functools.partial(np.take, indices=index, axis=0), items), mask
        del items  # Or it would stay while the next are read.


def _divide(recording: Recording, ends: np.ndarray | None, parts: int) -> np.ndarray:
    """Returns the bounds of parts of about equal size."""
    if recording.runs is not None and len(recording.runs) == parts + 1:
        return recording.runs
    if ends is None:
        return np.arange(parts + 1) * recording.length // parts
    # A cut inside an episode would shorten its windows and blank its stacks of frames.
    cuts = np.append(0, np.flatnonzero(ends) + 1)
    episodes, numbers = len(cuts) - 1, np.arange(len(cuts), dtype=float)
    if episodes <= parts:
        return cuts[np.minimum(np.arange(parts + 1), episodes)]
    slots, chosen = cuts + numbers, [0]
    for left in range(parts, 0, -1):
        done = chosen[-1]
        share = slots[done] + (slots[-1] - slots[done]) / left
        nearest = round(float(np.interp(share, slots, numbers)))
        # Each part gets at least one episode.
        chosen.append(max(min(nearest, episodes - left + 1), done + 1))
    return cuts[chosen]
