"""A memory as the loaders see it, when they are given `into=`."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jreplay._base.pytree import PyTree
from jreplay._base.schema import Shape
from jreplay._core.buffer import check_needs_no_scores
from jreplay._core.config import check_capacity
from jreplay._stores.reservoir import Reservoir
from jreplay._views.base import View


class Filling:
    """Has the methods of `_datasets.loader.Receiver`."""

    def __init__(self, memory: Any) -> None:
        self._memory, self._gate, self._options = memory, memory._gate, memory._options
        check_needs_no_scores("a loader", self._options.rule)
        self.streams: Shape = memory.streams
        self.sharding, self._written = self._options.sharding, 0
        is_open = memory._state is None and not self._options.has_view
        self.view: View | None = None if is_open else memory.view

    @contextlib.contextmanager
    def receiving(
        self, view: View, example: PyTree, slots: np.ndarray
    ) -> Iterator[Callable[[PyTree, np.ndarray], None]]:
        memory, options = self._memory, self._options
        with self._gate.alone():
            self._gate.settle()
            if self._gate.writers:
                self._gate.writers.check_free(None, timed=True)
            self._check_room(slots)
            if memory._state is None:
                if options.capacity is not None:
                    check_capacity(options.capacity, self.streams, view)
                with_view = copy.copy(options)  # The memory's own must outlast a refusal.
                with_view.view = view
                memory._state = with_view.new_state(example)
                options.view, options.has_view = view, True
            if options.capacity is None:
                memory._state.make_room(int(slots.max()))
        # No other write may come between the chunks of an episode.
        with self._gate.lock:
            memory.truncate()
            was_empty = not memory._state.stored()
            try:
                yield self._write
            except BaseException as error:
                if was_empty:
                    memory.clear()
                elif self._written:
                    error.add_note(f"into has already taken {self._written:,} steps of the data.")
                raise
            finally:
                memory.truncate()
                with self._gate.alone():
                    self._gate.restart(memory._state.stored())

    def _check_room(self, slots: np.ndarray) -> None:
        capacity, state = self._options.capacity, self._memory._state
        needed = len(slots) * int((slots + (state.stage.tally.used() if state else 0)).max())
        if capacity is not None and capacity < needed and self._options.rule != Reservoir.__name__:
            raise ValueError(
                f"into has the capacity {capacity:,}, but needs {needed:,} to take the data and "
                "drop nothing. Resize it, or make it with the capacity None."
            )

    def _write(self, items: PyTree, mask: np.ndarray) -> None:
        """A rate limit would wait for draws that cannot come, so this goes past it."""
        state = self._memory._existing("into")
        try:
            self._written += state.write(items, mask, None, timed=True, grows=False)
        except (TypeError, ValueError) as error:
            error.add_note("The dataset's steps must be like those that into already stores.")
            raise
