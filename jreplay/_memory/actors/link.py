"""An actor's end of the channel.

A step is in the system's hands once `put` returns, so it arrives however the actor ends.
"""

import copy
import math
import socket
import time
from multiprocessing import AuthenticationError
from typing import Any, NoReturn

import numpy as np

from jreplay._base.signals import Deferred
from jreplay._memory.actors.channel import PROTOCOL, Channel, Json, error_in
from jreplay._memory.actors.rows import CLOSE, ROOM, Rows
from jreplay._memory.gate import is_only_thread
from jreplay._memory.limiter import ClosedError

Address = str | tuple[str, int]
"""A path, or a host and a port."""

GONE = "The memory is closed, or its process or its server has gone."
_CONNECT_SECONDS = 30
_LOOK_SECONDS = 0.25
"""A wait looks so often whether another thread is closing the writer."""
_ANSWER_SECONDS = 0.05
"""Even a call that may not wait gives the memory so long to answer."""
_AT_ONCE = [getattr(socket, "MSG_DONTWAIT", 0)]


class Link:
    """A connection that has been greeted. Its methods raise once it has ended.

    Attributes:
        rows: Set once the shapes are agreed. From then on there is no `ask`.
    """

    def __init__(self, address: Address, key: bytes, greeting: Json) -> None:
        self._channel = Channel(_connected(address), is_server=False)
        self.rows: Rows | None = None
        self.is_closing = self.has_raised = self.is_in_learner = False
        self._fault: Exception | None = None
        self._unsent: tuple[bytes, list[int]] | None = None
        """Bytes that were taken, and how many of them each call into the system has sent."""
        self._unanswered, self._next_look = 0, 0.0
        start = time.monotonic()
        try:
            with self._channel.deadline(_CONNECT_SECONDS):
                self._channel.authenticate(key)
        except (AuthenticationError, AssertionError):
            raise PermissionError(f"{address} refused the key, or is no jreplay server.") from None
        except EOFError:
            if self._channel.is_remote and time.monotonic() >= start + _CONNECT_SECONDS:
                raise TimeoutError(f"{address} did not answer in {_CONNECT_SECONDS} s.") from None
            raise ConnectionError(f"{address} hung up.") from None
        self._credit = (
            0 if self.ask("greet", protocol=PROTOCOL, **greeting)["is_limited"] else math.inf
        )
        """How many more items the rate limit has granted."""

    def ask(self, method: str, **arguments: Any) -> Json:
        """Calls a method of the session."""
        self._check()
        try:
            self._channel.send({"call": method, "with": arguments})
        except OSError:
            self._end()
        if error := error_in(reply := self._reply()):
            raise error
        return reply

    def put(self, rows: bytes, items: int, timeout: float | None) -> None:
        """Sends rows, once the rate limit and the socket have room."""
        now = time.monotonic()
        end = math.inf if timeout is None else now + max(timeout, _ANSWER_SECONDS)
        is_ready = self._credit > 0 and self._unsent is None and now < self._next_look
        is_ready = is_ready or self._get_ready(end)
        # Rows that have begun must go on, so a timeout is for the wait until there is ample room.
        if not is_ready or (timeout is not None and not self._wait(end, to_send=True)):
            raise TimeoutError(f"add waited {timeout:g} s for the learner.")
        sent: list[int] = []
        try:
            self._unsent = rows, sent
            self._flush(math.inf)
        finally:
            if sent:
                self._credit -= items
            else:
                self._unsent = None

    def _get_ready(self, end: float) -> bool:
        self._check()
        if not self._unanswered and self._channel.wait(0):
            self._end()
        if not self._flush(end):
            return False
        while self._credit <= 0:
            if not self._unanswered:
                self._signal(ROOM)
            if not (self._flush(end) and self._hear(end)):
                return False
            if self._credit <= 0 and end == math.inf and self.is_in_learner and is_only_thread():
                raise RuntimeError(
                    "add would wait for ever: the rate limit is reached, and no other thread is "
                    "left to call sample. Run the writer in a thread or a process of its own."
                )
        # On a network, the first rows after the memory has gone would be sent without an error.
        self._next_look = time.monotonic() + (0.01 if self._channel.is_remote else math.inf)
        return True

    def tell(self, kind: bytes, mask: np.ndarray | None = None) -> None:
        """Sends a signal, and returns once the memory has acted on it and on all before."""
        self._check()
        self._flush(math.inf)
        self._signal(kind, mask)
        self._flush(math.inf)
        self._hear(math.inf)

    def close(self) -> None:
        """Returns once all is stored."""
        self.is_closing = False
        try:
            if self.rows and not self.has_raised:
                self.tell(CLOSE)
        finally:
            self._fault = self._fault or ClosedError("The writer is closed.")
            self._channel.hang_up()

    def _signal(self, kind: bytes, mask: np.ndarray | None = None) -> None:
        assert self.rows is not None
        with Deferred():
            self._unsent = self.rows.signal(kind, mask), []
            self._unanswered += 1

    def _flush(self, end: float) -> bool:
        """Returns whether all was sent in time."""
        rows, sent = self._unsent or (b"", [])
        while (done := sum(sent)) < len(rows):
            try:
                # All of this runs in C, so that no Ctrl-C comes between sending and counting.
                sent.extend(map(self._channel.socket.send, [memoryview(rows)[done:]], _AT_ONCE))
            except BlockingIOError:
                if not self._wait(end, to_send=True):
                    return False
            except OSError:
                self._end()
        self._unsent = None
        return True

    def _hear(self, end: float) -> bool:
        """Returns whether every signal was answered in time."""
        while self._unanswered:
            if not self._wait(end):
                return False
            with Deferred():
                self._credit += self._reply().get("items", 0)
                self._unanswered -= 1
        return True

    def _wait(self, end: float, *, to_send: bool = False) -> bool:
        while not self.is_closing:
            left = end - time.monotonic()
            if self._channel.wait(min(left, _LOOK_SECONDS), to_send=to_send):
                return True
            if left <= _LOOK_SECONDS:
                return False
        raise ClosedError("The writer was closed while this call waited.")

    def _reply(self) -> Json:
        try:
            reply = self._channel.receive()
        except (OSError, EOFError, ValueError):
            self._end()
        if "is_last" in reply:
            self._end(error_in(reply))
        return reply

    def _end(self, error: Exception | None = None) -> NoReturn:
        """Raises the reason, which is in the session's last message if it left one."""
        self._channel.hang_up()
        try:
            while error is None:
                error = error_in(self._channel.receive())
        except (OSError, EOFError, ValueError):
            error = ClosedError(f"{GONE} The last steps may be lost.")
        self._fault, self._next_look, self.has_raised = self._fault or error, 0.0, True
        raise copy.copy(self._fault) from None

    def _check(self) -> None:
        if self._fault:
            self._end(self._fault)


def _connected(address: Address) -> socket.socket:
    if isinstance(address, tuple):
        return socket.create_connection(address, _CONNECT_SECONDS)
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        return link.dup()
