"""A memory's saves: what has changed since each, and how those in the background end."""

import atexit
import contextlib
import logging
import math
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import jax

from jreplay._memory.gate import Helper
from jreplay._saving.delta import Since

_MOST_MARKS = 8
_MOST_HELD = 2**28
_UNREPORTED: list["Saving"] = []


def most_bytes_held(*, may_exceed_ram: bool) -> float:
    """Returns how much a save in the background copies, before it makes its caller wait."""
    return _MOST_HELD if may_exceed_ram else math.inf


class History:
    """The changes to a buffer's data. One that it is not told of needs a new history."""

    def __init__(self) -> None:
        self._since: dict[str, Since] = {}

    def note(self, rows: int = 0, arrays: Collection[str] = ()) -> None:
        """Counts so many new rows in any stream, and the arrays that were rewritten."""
        for save, since in self._since.items():
            self._since[save] = Since(since.newest_rows + rows, {*since.arrays, *arrays})

    def mark(self, save: str) -> None:
        # A write may also change the row that was the newest.
        self._since = dict(list(self._since.items())[-_MOST_MARKS:]) | {save: Since(1, ())}

    def since(self, save: str) -> Since | None:
        return self._since.get(save)


class Saving(Future[None]):
    """A save in the background. It notes whether anyone has learnt how it ended."""

    def __init__(self, path: Any, finish: Callable[[], None]) -> None:
        super().__init__()
        self._path, self._is_reported = path, False
        self.set_running_or_notify_cancel()
        # A program that is ending waits for no new thread, and hosts must call each other in order.
        if threading.main_thread().is_alive() and jax.process_count() == 1:
            Helper(target=self._run, args=(finish,), name="jreplay save", daemon=False).start()
        else:
            self._run(finish)

    def _run(self, finish: Callable[[], None]) -> None:
        try:
            finish()
        except BaseException as error:
            error.add_note(f"This failed in the background, in Memory.save({self._path!r}).")
            # Not every process runs the handlers at exit.
            logging.getLogger("jreplay").error("Could not save to %s: %s", self._path, error)
            _UNREPORTED.append(self)
            self.set_exception(error)
        else:
            self.set_result(None)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._is_reported = True
        if self in _UNREPORTED:
            _UNREPORTED.remove(self)
        return error

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def report(self) -> None:
        """Raises a failure that nobody has seen."""
        if not self._is_reported:
            self.result()


class Saves:
    """Runs one memory's saves in the background, one at a time. The caller holds its lock."""

    def __init__(self) -> None:
        self._started: list[Saving] = []

    def start(self, path: Any, finish: Callable[[], None], stack: contextlib.ExitStack) -> Saving:
        """Finishes a save that has begun, and then closes its stack."""

        def run() -> None:
            with stack:
                finish()

        self._started.append(Saving(path, run))
        return self._started[-1]

    @contextlib.contextmanager
    def after_the_last(self) -> Iterator[None]:
        """Surrounds a save. An earlier failure must not keep it from being tried."""
        earlier = list(self._started)
        futures.wait(earlier)
        yield
        self.report(earlier)

    def report(self, saves: list[Saving] | None = None) -> None:
        """Waits for these saves or for all, and raises the first failure that nobody has seen."""
        for saving in list(self._started) if saves is None else saves:
            futures.wait([saving])
            self._started = [other for other in self._started if other is not saving]
            saving.report()


@atexit.register
def _report_failures() -> None:
    """Python has waited for the threads by now."""
    if errors := [saving.exception() for saving in list(_UNREPORTED)]:
        raise BaseExceptionGroup("Checkpoints were not saved", [x for x in errors if x])
