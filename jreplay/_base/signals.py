"""Makes signal handlers wait, so that they never meet work that is half done.

Python runs a handler between any two bytecodes of the main thread. One that raises, as Ctrl-C does,
could lose a buffer between donating it and keeping the result. One that saves could wait for a lock
that its own thread holds. Blocking the signal does not help, since another thread would receive it.
"""

# `signal` wraps these functions in conversions to enums, which take a tenth of a `Memory` cycle.
import _signal as signal
import threading
from typing import Any

# Ctrl-C, timeouts, and the warnings that schedulers send before they end a job.
_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGHUP")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Deferred:
    """A context at whose end the handlers run for the signals that arrived in it.

    With `interruptible`, a plain Ctrl-C still raises at once.
    """

    def __init__(self, *, interruptible: bool = False) -> None:
        self._interruptible, self._active = interruptible, False
        self._handlers: dict[int, Any] = {}
        self._arrived: dict[int, Any] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        self._active = True
        try:
            for number in _SIGNALS:
                handler = signal.getsignal(number)
                is_exempt = self._interruptible and handler is signal.default_int_handler
                if callable(handler) and not is_exempt:
                    self._handlers[number] = handler
                    signal.signal(number, self._relay)
        except BaseException:  # From a handler that had no relay yet.
            self.__exit__()
            raise

    def _relay(self, number: int, frame: Any) -> None:
        if self._active:
            self._arrived[number] = frame
        else:  # So a relay is harmless if an exception leaves it installed.
            self._handlers[number](number, frame)

    def __exit__(self, *_: Any) -> None:
        try:
            for number, handler in reversed(self._handlers.items()):
                signal.signal(number, handler)
        finally:
            self._active = False
            self._deliver()

    def _deliver(self) -> None:
        """Runs every waiting handler, even if an earlier one raises."""
        if self._arrived:
            number = next(iter(self._arrived))
            try:
                self._handlers[number](number, self._arrived.pop(number))
            finally:
                self._deliver()
