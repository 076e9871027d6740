"""Keeps threads that add and threads that sample in step, as Reverb's rate limiter does."""

import dataclasses
import logging
import math
import numbers
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from jreplay._base import checks

_LONG_WAIT = 10.0
_POLL = 0.25
"""A thread that ends wakes no one."""
_OTHER = {"add": "sample", "sample": "add"}


@dataclasses.dataclass(frozen=True)
class RateLimit:
    """A `samples_per_insert` for `Memory`, with its warm-up and its tolerance.

    The learner's *debt* is `ratio * (items added - min_size) - rows drawn`. `add` waits while the
    debt is above `tolerance`. `sample` waits while it is below `-tolerance`, and during the
    warm-up. So the debt stays within the tolerance, give or take one call.

    Args:
        ratio: The rows to draw for each item that is added.
        min_size: The items to add before the first draw.
        tolerance: In drawn rows. More of it lets the threads wait for each other less often.

    Examples:
        >>> limit = jreplay.RateLimit(4, min_size=2, tolerance=0)
        >>> memory = jreplay.Memory(100, samples_per_insert=limit)
        >>> memory.extend(np.arange(3))
        >>> memory.add(3, timeout=0)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        TimeoutError: add waited 0 s for sample: ...
        >>> batch = memory.sample(4)
        >>> memory.add(3, timeout=0)
    """

    ratio: float
    _: dataclasses.KW_ONLY
    min_size: int = 1
    tolerance: float = 1000


class ClosedError(ValueError):
    """A `Memory` was used after `close`, or was closed while the call waited.

    Examples:
        >>> memory = jreplay.Memory(10)
        >>> memory.close()
        >>> memory.add(1)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        jreplay...ClosedError: The memory is closed...
    """


def _check_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, got {value!r}.")
    return float(value)


def check_limit(limit: Any) -> RateLimit | None:
    """Accepts None, a ratio or a `RateLimit`."""
    if limit is None:
        return None
    limit = limit if isinstance(limit, RateLimit) else RateLimit(limit)
    if not (ratio := _check_number("samples_per_insert", limit.ratio)):
        raise ValueError("samples_per_insert must be above 0. Use None for no limit.")
    return RateLimit(
        ratio,
        min_size=checks.whole_number("min_size", limit.min_size),
        tolerance=_check_number("tolerance", limit.tolerance),
    )


def check_timeout(timeout: Any, limiter: "Limiter | None") -> None:
    """Accepts seconds, if there is a limit to wait for."""
    if not (isinstance(timeout, float) and timeout == math.inf):
        _check_number("timeout", timeout)
    if limiter is None:
        raise ValueError(
            "timeout limits the waits of samples_per_insert, which this memory has not. "
            "Leave it out."
        )


class Limiter:
    """The caller holds `lock`, which a wait lets go of. One of add and sample may always go on."""

    def __init__(self, limit: RateLimit, lock: Any) -> None:
        self.limit, self._changed = limit, threading.Condition(lock)
        self._blocked: dict[str, set[threading.Thread]] = {"add": set(), "sample": set()}
        """The threads that wait without a timeout."""
        self._has_logged: set[str] = set()
        self._added = self._drawn = 0

    def restart(self, stored: int) -> None:
        """What is stored already counts toward the warm-up, and is no debt."""
        self._added, self._drawn = min(stored, self.limit.min_size), 0
        self.wake()

    def count(self, *, added: int = 0, drawn: int = 0) -> None:
        self._added += added
        self._drawn += drawn
        self.wake()

    def wake(self) -> None:
        self._changed.notify_all()

    def _may(self, method: str, is_empty: bool) -> bool:
        limit = self.limit
        if is_empty or self._added < limit.min_size:
            return method == "add"
        debt = limit.ratio * (self._added - limit.min_size) - self._drawn
        return (debt if method == "add" else -debt) <= limit.tolerance

    def wait(self, method: str, timeout: float | None, is_empty: Callable[[], bool]) -> None:
        """Returns when "add" or "sample" may go on. `is_empty` raises if the memory is closed."""
        thread, start, other = threading.current_thread(), time.monotonic(), _OTHER[method]
        try:
            while not self._may(method, is_empty()):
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
                        "Memory.%s has waited %d s for another thread to call %s: %s.",
                        *(method, waited, other, self._counts()),
                    )
                self._changed.wait(_POLL if timeout is None else min(_POLL, timeout - waited))
        finally:
            self._blocked[method].discard(thread)

    def _check_hope(self, method: str) -> None:
        """Any thread that does not wait here too may yet end the wait."""
        # `threading` lists only the threads that it made, and a main one that has run to its end.
        idle = self._blocked[method] | {x for x in threading.enumerate() if not x.is_alive()}
        if sys._current_frames().keys() <= {x.ident for x in idle}:
            raise RuntimeError(
                f"{method} would wait for ever: {self._counts()}, and no other thread is left to "
                f"call {_OTHER[method]}. In one thread, leave out samples_per_insert and set the "
                "ratio in your loop. With several, call close when the work is done."
            )

    def _counts(self) -> str:
        return (
            f"{self._added:,} items were added and {self._drawn:,} rows drawn, under {self.limit}"
        )
