"""An actor's end of the channel.

A thread does all the sending. So steps go in batches, which spares the learner, and no Ctrl-C can
cut a message in two. It is no daemon, and lives only while there is work: an actor that exits
without `close` loses nothing.
"""

import contextlib
import copy
import itertools
import math
import operator
import socket
import threading
import time
from multiprocessing import AuthenticationError
from typing import Any

from jreplay._memory.actors.channel import PROTOCOL, Channel, Json, error_in
from jreplay._memory.gate import Helper
from jreplay._memory.limiter import ClosedError

Address = str | tuple[str, int]
"""A path, or a host and a port."""

_LINGER, _IDLE, _GREETING_SECONDS = 0.01, 0.2, 30
_GONE = "The memory is closed, or its process or its server has gone. The last steps may be lost."
_REQUEST = None
"""The kind of a queued entry that is no row."""


class Link:
    """A connection that has been greeted. Its methods raise once it has ended."""

    def __init__(self, address: Address, key: bytes, greeting: Json) -> None:
        self._channel = Channel(_connected(address))
        try:
            with self._channel.deadline(_GREETING_SECONDS):
                self._channel.authenticate(key, is_server=False)
                self._channel.send({"protocol": PROTOCOL} | greeting)
                reply = self._reply()
        except (AuthenticationError, AssertionError):
            raise PermissionError(f"{address} refused the key, or is no jreplay server.") from None
        except EOFError:
            raise ConnectionError(f"{address} hung up, or did not answer in time.") from None
        if error := error_in(reply):
            raise error
        self._credit = 0 if reply["is_limited"] else math.inf
        """How many more items the rate limit has granted."""
        self._changed, self._turn = threading.Condition(), threading.Lock()
        self._queue: list[tuple[bytes | None, Any]] = []
        self._unanswered, self.most = 0, 1
        """So many rows fill the queue, and a message."""
        self._has_sender = False
        self._fault: Exception | None = None
        self.has_raised = False

    def put(self, kind: bytes, rows: list[Any], items: int, timeout: float | None) -> None:
        """Takes rows, once the queue and the rate limit have room."""
        if self._credit <= 0 or len(self._queue) >= self.most:
            self._wait_for_room(math.inf if timeout is None else timeout)
        with self._changed:
            if self._fault or not self._queue:
                self._wake()
            self._queue += [(kind, row) for row in rows]
            self._credit -= items

    def _wait_for_room(self, timeout: float) -> None:
        end = time.monotonic() + timeout
        with self._changed:
            self._changed.notify_all()
            seconds = None if timeout > threading.TIMEOUT_MAX else timeout
            has_room = self._changed.wait_for(lambda: len(self._queue) < self.most, seconds)
        while has_room and self._credit <= 0:
            self._credit = self.ask("room", seconds=min(max(end - time.monotonic(), 0), 1))["items"]
            has_room = self._credit > 0 or time.monotonic() < end
        if not has_room:
            raise TimeoutError(f"add waited {timeout:g} s for the learner.")

    def ask(self, method: str, **arguments: Any) -> Json:
        """Calls a method of the session, after all that was put before."""
        replies: list[Json] = []
        with self._changed:
            self._wake()
            self._unanswered += 1
            self._queue.append((_REQUEST, ({"call": method, "with": arguments}, replies)))
            self._changed.wait_for(lambda: replies or self._fault)
            if not replies:
                self._wake()
        if error := error_in(replies[0]):
            raise error
        return replies[0]

    def close(self) -> None:
        """Returns once all is stored."""
        try:
            self.ask("close")
        finally:
            self._channel.hang_up()

    def _wake(self) -> None:
        """Raises what has ended the link, or else makes sure of a sender."""
        if not self._fault and not self._unanswered and self._channel.has_news():
            self._end()
        if self._fault:
            self.has_raised = True
            raise copy.copy(self._fault)
        if not self._has_sender:
            Helper(target=self._send_all, name="jreplay writer", daemon=False).start()
            self._has_sender = True
        self._changed.notify_all()

    def _send_all(self) -> None:
        with self._turn:  # After a Ctrl-C in `_wake`, there may be two senders.
            try:
                while entries := self._take():
                    self._send(entries)
            except (OSError, EOFError, ValueError):
                with self._changed:
                    self._end()

    def _take(self) -> list[tuple[bytes | None, Any]]:
        def is_urgent() -> bool:
            return self._unanswered > 0 or len(self._queue) >= self.most

        with self._changed:
            if self._changed.wait_for(lambda: self._queue, _IDLE):
                self._changed.wait_for(is_urgent, _LINGER)
            entries, self._queue = self._queue, []
            self._has_sender = bool(entries)
            self._changed.notify_all()
            return entries

    def _send(self, entries: list[tuple[bytes | None, Any]]) -> None:
        for kind, group in itertools.groupby(entries, operator.itemgetter(0)):
            if kind is _REQUEST:
                for _, (request, replies) in group:
                    self._channel.send(request)
                    reply = self._reply()
                    with self._changed:
                        if "is_last" in reply:
                            return self._end(error_in(reply))
                        replies.append(reply)
                        self._unanswered -= 1
                        self._changed.notify_all()
                continue
            while rows := [row for _, row in itertools.islice(group, self.most)]:
                self._channel.send(b"".join([kind, *rows]))

    def _reply(self) -> Json:
        reply = self._channel.receive()
        if not isinstance(reply, dict):
            raise ConnectionError("The server sent something that is no reply.")
        return reply

    def _end(self, error: Exception | None = None) -> None:
        """The reason is in the session's last message, if it left one."""
        self._channel.hang_up()
        with contextlib.suppress(OSError, EOFError, ValueError):
            error = error or error_in(self._reply())
        self._fault = self._fault or error or ClosedError(_GONE)
        self._queue = []
        self._changed.notify_all()


def _connected(address: Address) -> socket.socket:
    if isinstance(address, tuple):
        return socket.create_connection(address, _GREETING_SECONDS)
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        return link.dup()
