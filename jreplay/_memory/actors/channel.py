"""A socket between a writer and a memory. Nothing that comes over it is ever unpickled.

It begins with messages of JSON, which `multiprocessing.connection` frames and authenticates. Once
the shapes are agreed, the writer sends only rows, which have one size and so need no frames.
"""

import contextlib
import json
import math
import os
import select
import socket
import struct
import sys
import threading
import weakref
from collections.abc import Iterator
from multiprocessing import connection
from typing import Any

from jreplay._memory.limiter import ClosedError

PROTOCOL = 2
MOST_MESSAGE_BYTES = 2**20
STALL_SECONDS = 10
"""For so long a message or a row may pause on the network."""

Json = dict[str, Any]
_ERRORS = ClosedError, TypeError, ValueError, MemoryError, OSError, RuntimeError
_BUFFER_BYTES = 2**20
# A machine that has vanished is given up after half a minute of silence.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPALIVE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
# A writer must not set this, since it would then give up on a learner that is only slow.
_UNACKNOWLEDGED = {"TCP_USER_TIMEOUT": 30_000}
_NOT_INHERITED: weakref.WeakSet[Any] = weakref.WeakSet()


class Channel:
    """Any thread may call `hang_up` and `wait`. Only the one that reads may call `close`."""

    def __init__(self, link: socket.socket, *, is_server: bool) -> None:
        link.setblocking(True)
        self.socket, self._is_server = link, is_server
        self.is_remote = link.family != socket.AF_UNIX
        self._connection = connection.Connection(os.dup(link.fileno()))
        self.close = weakref.finalize(self, _close, link, self._connection)
        self.close.atexit = False
        close_in_forks(self)
        if not self.is_remote:
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            return
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        options = {"TCP_NODELAY": 1} | _KEEP_ALIVE | (_UNACKNOWLEDGED if is_server else {})
        for name in options.keys() & vars(socket).keys():
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), options[name])
        if is_server:
            link.setsockopt(
                socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", STALL_SECONDS, 0)
            )

    @contextlib.contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """Hangs up on a remote peer if the block takes longer, however slowly its bytes come."""
        timer = threading.Timer(seconds, self.hang_up)
        if self.is_remote:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def authenticate(self, key: bytes) -> None:
        """Each side proves that it knows the key. The server answers only a peer that has."""
        steps = connection.deliver_challenge, connection.answer_challenge
        for step in steps if self._is_server else reversed(steps):
            step(self._connection, key)

    def send(self, message: Json) -> None:
        self._connection.send_bytes(json.dumps(message).encode())

    def receive(self) -> Json:
        """Waits for as long as it takes for a message to begin."""
        self.wait(math.inf)
        try:
            message = json.loads(self._connection.recv_bytes(MOST_MESSAGE_BYTES))
        except BlockingIOError:
            raise stalled() from None
        if not isinstance(message, dict):
            raise ValueError("A message is no JSON object.")
        return message

    def wait(self, seconds: float, *, to_send: bool = False) -> bool:
        """Returns whether something has come, or can be sent, or the peer has hung up."""
        poll = select.poll()
        poll.register(self.socket, select.POLLOUT if to_send else select.POLLIN)
        return bool(poll.poll(None if seconds == math.inf else 1000 * max(seconds, 0)))

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):  # The peer may have been first.
            self.socket.shutdown(socket.SHUT_RDWR)


def _close(*ends: Any) -> None:
    for end in ends:
        end.close()


def stalled() -> TimeoutError:
    return TimeoutError(f"The writer stalled for {STALL_SECONDS} s in the middle of sending.")


def refusal(error: Exception) -> Json:
    """Returns the message that tells a writer of an error."""
    kind = next((kind for kind in _ERRORS if isinstance(error, kind)), RuntimeError)
    return {"error": kind.__name__, "message": str(error)}


def error_in(message: Json) -> Exception | None:
    """The inverse of `refusal`."""
    kinds = (kind for kind in _ERRORS if kind.__name__ == message.get("error"))
    return next((kind(message["message"]) for kind in kinds), None)


def check_key(key: Any) -> bytes:
    """Accepts a secret. Also refuses Windows, whose sockets lack what a channel needs."""
    if sys.platform == "win32":
        raise ValueError("Writers need Linux or macOS. On Windows, call add from threads.")
    if not isinstance(key, str | bytes):
        raise TypeError(f"key must be a secret str or bytes, got a {type(key).__name__}.")
    if not key:
        raise ValueError("key is empty. Make one with secrets.token_hex().")
    return key.encode() if isinstance(key, str) else key


def close_in_forks(end: Any) -> Any:
    """A child that kept a socket open would hide its parent's death from the peer."""
    _NOT_INHERITED.add(end)
    return end


def _close_inherited() -> None:
    for end in list(_NOT_INHERITED):
        end.close()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_close_inherited)
