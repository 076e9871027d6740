"""Sizes a buffer for a recording, and fills it a chunk at a time."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from tqdm import tqdm

from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.schema import Shape
from jreplay._core import verbs
from jreplay._core.buffer import Buffer, check_view, init
from jreplay._core.config import check_capacity, check_sharding, check_streams
from jreplay._stores.reservoir import Reservoir
from jreplay._views.base import EpisodeView, View
from jreplay._views.transitions import Transitions

_CHUNK_BYTES = 2**24
_CHUNK_STEPS = 2**15

_extend = jax.jit(verbs.extend, donate_argnums=0)


@dataclasses.dataclass(frozen=True)
class Recording:
    """Steps in order, read on demand."""

    fields: Step
    """A `Field` for each leaf."""
    ends: np.ndarray
    """`bool[steps]`: where episodes end."""
    read: Callable[[int, int, int], Iterator[Step]]
    """Yields the steps from a start to a stop, cast, in pieces of a suggested length."""


def view_of(options: dict[str, Any]) -> View:
    """Returns the view that the options ask for."""
    return check_view(options.get("view", Transitions()))


def rows_at_once(fields: PyTree) -> int:
    """Returns how many rows of these fields make a chunk."""
    size = sum(math.prod(field.shape) * field.dtype.itemsize for field in jax.tree.leaves(fields))
    return min(max(_CHUNK_BYTES // max(size, 1), 1), _CHUNK_STEPS)


def load(recording: Recording, options: dict[str, Any]) -> Buffer:
    """Returns a buffer that holds the recording. Each stream gets one consecutive part of it."""
    view, streams = view_of(options), _streams_of(options)
    bounds, slots = _divide(recording.ends, math.prod(streams), isinstance(view, EpisodeView))
    _check_shards(np.diff(bounds), streams, options.get("sharding"))
    options = options | {"view": view, "streams": streams}
    options["capacity"] = _capacity(options, slots)
    example = jax.tree.map(lambda f: jax.ShapeDtypeStruct(f.shape, f.dtype), recording.fields)
    buffer = init(example, **options)

    longest = int(np.diff(bounds).max())
    length = min(max(rows_at_once(example) // math.prod(streams), 1), longest)
    parts = [_Part(recording.read(*span, length)) for span in itertools.pairwise(bounds)]
    with tqdm(total=len(recording.ends), desc="Loading", unit="step", unit_scale=True) as bar:
        for _ in range(0, longest, length):
            # Every chunk has the same shape, so this compiles once.
            mask = np.zeros((length, *streams), bool)
            chunk = jax.tree.map(lambda x: np.zeros((length, *streams, *x.shape), x.dtype), example)
            for part, stream in zip(parts, np.ndindex(streams), strict=True):
                mask[: part.fill(chunk, stream, length), *stream] = True
            # Unless this waits, chunks can pile up in the queue of the device.
            buffer = jax.block_until_ready(_extend(buffer, chunk, mask=mask))
            bar.update(int(mask.sum()))
    return buffer


class _Part:
    """The steps that one stream has yet to get."""

    def __init__(self, pieces: Iterator[Step]) -> None:
        self._pieces = pieces
        self._rest: list[np.ndarray] = []

    def fill(self, chunk: Step, stream: Shape, most: int) -> int:
        """Moves steps into this stream's column of the chunk, and returns how many."""
        filled = 0
        while filled < most:
            if not self._rest or not len(self._rest[0]):
                self._rest = jax.tree.leaves(next(self._pieces, None))
                if not self._rest:
                    break
            number = min(len(self._rest[0]), most - filled)
            for target, leaf in zip(jax.tree.leaves(chunk), self._rest, strict=True):
                target[filled : filled + number, *stream] = leaf[:number]
            self._rest = [leaf[number:] for leaf in self._rest]
            filled += number
        return filled


def _streams_of(options: dict[str, Any]) -> Shape:
    sharding = options.get("sharding")
    if "streams" in options or not isinstance(sharding, NamedSharding):
        return check_streams(options.get("streams", ()))
    return (check_sharding(sharding, (sharding.mesh.size,))[1].count,)


def _divide(ends: np.ndarray, parts: int, episodic: bool) -> tuple[np.ndarray, int]:
    """Returns the bounds of parts of about equal size, and the slots that the largest takes."""
    if not episodic:
        return np.arange(parts + 1) * len(ends) // parts, -(-len(ends) // parts)
    # A cut inside an episode would shorten its windows and blank its stacks of frames.
    cuts = np.append(0, np.flatnonzero(ends) + 1)
    slots, episodes = cuts + np.arange(len(cuts)), len(cuts) - 1
    chosen = [0]
    for left in range(parts, 0, -1):
        done = chosen[-1]
        share = slots[done] + (slots[-1] - slots[done]) / left
        nearest = round(float(np.interp(share, slots, np.arange(len(slots)))))
        # While episodes last, each part gets one.
        chosen.append(min(max(min(nearest, episodes - left + 1), done + 1), episodes))
    return cuts[chosen], int(np.diff(slots[chosen]).max())


def _check_shards(steps: np.ndarray, streams: Shape, sharding: Any) -> None:
    shards = check_sharding(sharding, streams)[1].count
    if empty := np.count_nonzero(steps.reshape(shards, -1).sum(axis=1) == 0):
        raise ValueError(
            f"The data fills only {np.count_nonzero(steps)} of {len(steps)} streams, which leaves "
            f"{empty} of {shards} shards with nothing to draw. Episodes are not split: use fewer "
            "streams or shards."
        )


def _capacity(options: dict[str, Any], slots: int) -> int | float:
    capacity, streams, view = options.get("capacity"), options["streams"], options["view"]
    needed = max(slots, view._least_slots()) * math.prod(streams)
    if capacity is None:
        return needed
    subsamples = isinstance(options.get("when_full"), Reservoir)
    if check_capacity(capacity, streams, view) < slots and not subsamples:
        raise ValueError(
            f"capacity={capacity} would drop part of the data, which needs {needed}. Leave it "
            "out, or keep a random subset with view=Items() and when_full=Reservoir(key)."
        )
    return capacity
