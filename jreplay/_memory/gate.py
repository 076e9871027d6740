"""Who may use a memory: one thread of its process at a time, within the rate limit, while open."""

import contextlib
import logging
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import jax

from jreplay._base import versions
from jreplay._base.signals import Deferred
from jreplay._memory.limiter import ClosedError, RateLimit, check_number

_LONG_WAIT = 10.0
_POLL = 0.25
"""A thread that ends wakes no one."""
_OTHER = {"add": "sample", "sample": "add"}
_GATES: weakref.WeakSet["Gate"] = weakref.WeakSet()
_USE_A_WRITER = (
    "To add from there, give it a memory.writer(). For a copy of its own, let the other process "
    "use Memory.load or pickle.loads."
)


class Helper(threading.Thread):
    """A thread of jreplay's own, which never ends a wait by itself."""


class Gate:
    """Keeps threads that add and threads that sample in step, as Reverb's rate limiter does.

    One of the two may always go on. But for `alone`, the caller of a method holds `lock`.
    """

    def __init__(self, limit: RateLimit | None, stored: int = 0) -> None:
        self.lock: Any = threading.RLock()  # A signal handler may call while its thread holds this.
        self.limit, self.is_closed = limit, False
        self._changed = threading.Condition(self.lock)
        self._blocked: dict[str, set[threading.Thread]] = {"add": set(), "sample": set()}
        """The threads that wait without a timeout."""
        self._has_logged: set[str] = set()
        self._adders: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.writers: Any = None
        """The `Hub`, once the memory has had a writer or a server."""
        self._added = self._drawn = 0
        _GATES.add(self)
        with self.lock:
            self.restart(stored)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Keeps out other threads, signal handlers, and any `jit` that is tracing the caller."""
        is_traced = versions.is_transforming()
        untraced = jax.core.eval_context() if is_traced else contextlib.nullcontext()
        with self.lock, Deferred(), untraced:
            self.check_open()
            yield

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedError("The memory is closed, and its data is gone. Make or load another.")

    def close(self) -> None:
        self.is_closed = True
        self._changed.notify_all()

    def restart(self, stored: int) -> None:
        """What is stored already counts toward the warm-up, and is no debt."""
        if self.limit:
            self._added, self._drawn = min(stored, self.limit.min_size), 0
            self._changed.notify_all()

    def count(self, *, added: int = 0, drawn: int = 0) -> None:
        self._added += added
        self._drawn += drawn
        self._changed.notify_all()

    def wait(self, method: str, timeout: float | None, is_empty: Callable[[], bool]) -> None:
        """Returns when "add" or "sample" may go on. It lets go of the lock meanwhile."""
        self.check_open()
        if timeout is not None:
            check_timeout(timeout, has_limit=self.limit is not None)
        if self.limit is None:
            if self.writers and method == "sample" and is_empty():
                self.settle()
            return
        thread, start, other = threading.current_thread(), time.monotonic(), _OTHER[method]
        if method == "add":
            self._adders.add(thread)
        try:
            while not self._may(method, self.limit, is_empty()):
                waited = time.monotonic() - start
                if timeout is None:
                    self._blocked[method].add(thread)
                    self._check_hope(method)
                elif waited >= timeout:
                    raise TimeoutError(
                        f"{method} waited {timeout:g} s for {other}: {self._counts()}."
                    )
                if waited >= _LONG_WAIT and method not in self._has_logged:
                    self._has_logged.add(method)
                    logging.getLogger("jreplay").warning(
                        "Memory.%s has waited %d s for a call of %s: %s.",
                        *(method, waited, other, self._counts()),
                    )
                self._changed.wait(_POLL if timeout is None else min(_POLL, timeout - waited))
        finally:
            self._blocked[method].discard(thread)

    def settle(self) -> None:
        """Lets the writers' sessions store what has been sent to them."""
        if self.writers:
            self.writers.settle()

    def pause(self, seconds: float) -> None:
        """Lets go of the lock for so long."""
        self._changed.wait_for(lambda: self.is_closed, seconds)
        self.check_open()

    def room(self, timeout: float, is_empty: Callable[[], bool]) -> float:
        """Waits until "add" may go on, and returns for about how many items. 0 if time ran out."""
        limit = self.limit
        assert limit is not None
        if not self._changed.wait_for(lambda: self._may("add", limit, is_empty()), timeout):
            return 0
        return 1 + max(limit.tolerance - self._debt(limit), 0) / limit.ratio

    def _may(self, method: str, limit: RateLimit, is_empty: bool) -> bool:
        self.check_open()
        if is_empty or self._added < limit.min_size:
            return method == "add"
        return (1 if method == "add" else -1) * self._debt(limit) <= limit.tolerance

    def _debt(self, limit: RateLimit) -> float:
        return limit.ratio * (self._added - limit.min_size) - self._drawn

    def _check_hope(self, method: str) -> None:
        """Any writer, and any thread that does not wait here too, may yet end the wait."""
        may_write = self.writers.may_write() if self.writers and method == "sample" else None
        if may_write:
            return
        if may_write is False and not any(
            x.is_alive() for x in self._adders - self._blocked[method]
        ):
            raise RuntimeError(
                f"sample would wait for ever: {self._counts()}, and every writer has closed or "
                "died. If you start new ones in their place, pass a timeout."
            )
        if is_only_thread(self._blocked[method]):
            raise RuntimeError(
                f"{method} would wait for ever: {self._counts()}, and no other thread is left to "
                f"call {_OTHER[method]}. In one thread, leave out samples_per_insert and set the "
                "ratio in your loop. With several, call close when the work is done."
            )

    def _counts(self) -> str:
        counts = f"{self._added:,} items were added and {self._drawn:,} rows drawn"
        writers = f" ({self.writers.describe()})" if self.writers else ""
        return f"{counts}, under {self.limit}{writers}"


def is_only_thread(blocked: Collection[threading.Thread] = ()) -> bool:
    """Whether all other threads of the process are blocked, or are jreplay's own."""
    # `threading` lists only the threads that it made, and a main one that has run to its end.
    idle = [x for x in threading.enumerate() if not x.is_alive() or isinstance(x, Helper)]
    return sys._current_frames().keys() <= {
        threading.get_ident(),
        *(x.ident for x in [*idle, *blocked]),
    }


def check_timeout(timeout: Any, *, has_limit: bool) -> None:
    """Accepts seconds, if there is a limit to wait for."""
    if not (isinstance(timeout, float) and timeout == math.inf):
        check_number("timeout", timeout)
    if not has_limit:
        raise ValueError(
            "timeout limits the waits of samples_per_insert, which this memory has not. "
            "Leave it out."
        )


def refuse_sending(kind: type) -> None:
    """Makes `multiprocessing` refuse to send memories of this class."""

    def refuse(_: Any) -> NoReturn:
        fault = "A Memory cannot be passed to another process, which would change only a copy."
        raise TypeError(f"{fault} {_USE_A_WRITER}")

    ForkingPickler.register(kind, refuse)


class _Inherited:
    """In a forked child, this takes the place of the lock, which every method needs."""

    def __enter__(self) -> NoReturn:
        raise RuntimeError(
            f"This Memory belongs to the process that this one was forked from. {_USE_A_WRITER}"
        )

    def __exit__(self, *_: object) -> None:
        pass


def _disown() -> None:
    for gate in _GATES:
        gate.lock = _Inherited()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_disown)
