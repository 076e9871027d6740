"""A socket between a writer and a memory. `multiprocessing.connection` frames and authenticates.

A message is a JSON object, or a kind of rows followed by their bytes. Nothing is ever unpickled.
"""

import contextlib
import json
import os
import socket
import struct
import sys
import threading
import weakref
from collections.abc import Iterator
from multiprocessing import connection
from typing import Any

from jreplay._memory.limiter import ClosedError

PROTOCOL = 1
MOST_BYTES, MOST_JSON_BYTES = 2**26, 2**20
STALL_SECONDS = 30
"""For so long a message over TCP may pause. A simulator that holds the GIL can cause that."""

Json = dict[str, Any]
_ERRORS = ClosedError, TypeError, ValueError, MemoryError, OSError, RuntimeError
# A machine that has vanished is given up after half a minute of silence.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPALIVE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
_BUFFER_BYTES = 2**20
_NOT_INHERITED: weakref.WeakSet[Any] = weakref.WeakSet()


class Channel:
    """Any thread may call `hang_up`. Only the one that reads may call `close`."""

    def __init__(self, link: socket.socket) -> None:
        link.setblocking(True)
        if link.family == socket.AF_UNIX:  # A message that fits is read in one piece, and faster.
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        else:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            link.setsockopt(
                socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", STALL_SECONDS, 0)
            )
            for name in _KEEP_ALIVE.keys() & vars(socket).keys():
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEP_ALIVE[name])
        self._socket, self._connection = link, connection.Connection(os.dup(link.fileno()))
        self.close = weakref.finalize(self, _close, link, self._connection)
        self.close.atexit = False
        close_in_forks(self)

    @contextlib.contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """Hangs up if the block takes longer, however slowly the peer's bytes come."""
        timer = threading.Timer(seconds, self.hang_up)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def authenticate(self, key: bytes, *, is_server: bool) -> None:
        """Each side proves that it knows the key. The server answers only a peer that has."""
        steps = connection.deliver_challenge, connection.answer_challenge
        for step in steps if is_server else reversed(steps):
            step(self._connection, key)

    def send(self, message: Json | bytes) -> None:
        raw = message if isinstance(message, bytes) else json.dumps(message).encode()
        self._connection.send_bytes(raw)

    def receive(self, most: int = MOST_JSON_BYTES) -> Json | bytes:
        """Waits for as long as it takes for a message to begin."""
        self._connection.poll(None)
        try:
            message = self._connection.recv_bytes(most)
        except BlockingIOError:
            raise TimeoutError(f"A message stalled for {STALL_SECONDS} s.") from None
        if not message.startswith(b"{"):
            return message
        if len(message) > MOST_JSON_BYTES:
            raise ValueError(f"A request has more than {MOST_JSON_BYTES:,} bytes.")
        return json.loads(message)

    def has_news(self) -> bool:
        """Whether a message has come, or the peer has hung up."""
        return self._connection.poll()

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):  # The peer may have been first.
            self._socket.shutdown(socket.SHUT_RDWR)


def _close(*ends: Any) -> None:
    for end in ends:
        end.close()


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
