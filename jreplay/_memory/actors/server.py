"""Accepts the connections of writers, and gives each a thread."""

import contextlib
import os
import shutil
import socket
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing import connection
from typing import Any, Self

from jreplay._base import checks
from jreplay._memory.actors.channel import Channel, close_in_forks
from jreplay._memory.gate import Helper

_MOST_STRANGERS, _GREETING_SECONDS = 64, 3
"""So many peers at a time get so long to prove the key. Any more wait in the system's queue."""
_BACKLOG, _JOIN_SECONDS = 1024, 5
_LONGEST_FOLDER = 75
"""The whole path of a socket may have only about 100 bytes."""


class Server:
    """What `Memory.serve` returns. Leaving a `with server:` block closes it.

    Attributes:
        address: The `(host, port)` to give to `connect`.

    Examples:
        >>> with jreplay.Memory(10) as memory:
        ...     print(memory.serve("127.0.0.1", 0, key="a long secret").address[0])
        127.0.0.1
    """

    address: tuple[str, int]

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("To get a Server, call memory.serve(host, port, key=).")

    def close(self) -> None:
        """Stops listening, and stores what has arrived. Its writers then raise `ClosedError`."""
        self._listener.close()
        self._listener.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Server({'closed' if self._listener.is_closed else self.address})"

    def __reduce_ex__(self, _: Any) -> Any:
        raise TypeError("A Server cannot be pickled. Send its address, and call connect there.")

    _listener: "Listener"


class Listener:
    """Calls `serve(channel, greeting)` in a new thread, for each peer that knows the key."""

    def __init__(
        self, door: socket.socket, key: bytes, serve: Callable[[Channel, Any], None]
    ) -> None:
        self.address, self.key, self._serve = door.getsockname(), key, serve
        self.is_closed = self.has_been_used = False
        self.tidy: Callable[[], None] = lambda: None
        self._door = close_in_forks(door)
        self._bell, self._ringer = map(close_in_forks, socket.socketpair())
        self._strangers = threading.Semaphore(_MOST_STRANGERS)
        self._guests: dict[Channel, threading.Thread] = {}
        self._thread = Helper(target=self._accept_all, name="jreplay server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Waits for nothing, so the caller may hold the memory's lock."""
        self.is_closed = True
        self._ringer.close()
        self.tidy()
        for channel in list(self._guests):
            channel.hang_up()

    def join(self) -> None:
        for thread in [self._thread, *self._guests.values()]:
            thread.join(_JOIN_SECONDS)

    def _accept_all(self) -> None:
        with self._door, self._bell:
            self._door.setblocking(False)
            while self._bell not in connection.wait([self._door, self._bell]):
                self._strangers.acquire()
                try:
                    channel = Channel(self._door.accept()[0], is_server=True)
                except OSError:  # The peer has gone again, or the process has too many files.
                    self._strangers.release()
                    time.sleep(0.1)
                    continue
                guest = Helper(target=self._host, args=[channel], name="jreplay session")
                guest.start()

    def _host(self, channel: Channel) -> None:
        self._guests[channel] = threading.current_thread()
        try:
            if (greeting := self._greeting(channel)) and not self.is_closed:
                self.has_been_used = True
                self._serve(channel, greeting)
        finally:
            del self._guests[channel]
            channel.close()

    def _greeting(self, channel: Channel) -> Any:
        try:
            # Whatever a stranger makes this raise, it only loses its connection.
            with contextlib.suppress(Exception), channel.deadline(_GREETING_SECONDS):
                channel.authenticate(self.key)
                return channel.receive()
        finally:
            self._strangers.release()


def on_this_machine(key: bytes, serve: Callable[[Channel, Any], None]) -> Listener:
    """Listens in a folder that only this user may open."""
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
    folder = tempfile.mkdtemp(prefix="jreplay-", dir=None if is_short else "/tmp")
    path: Any = f"{folder}/socket"
    listener = Listener(
        socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG), key, serve
    )
    listener.tidy = weakref.finalize(listener, _remove, folder, os.getpid())
    return listener


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def on_the_network(
    host: Any, port: Any, key: bytes, serve: Callable[[Channel, Any], None]
) -> Server:
    """Listens on the first address of the host, and on no other."""
    if not isinstance(host, str) or not host:
        raise ValueError(
            f'host must be a name or an address of this machine, got {host!r}. "127.0.0.1" '
            'serves only this machine, and "0.0.0.0" every network that it is on.'
        )
    port = checks.whole_number("port", port, least=0, most=2**16 - 1)
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    server = object.__new__(Server)
    door = socket.create_server(address, family=family, backlog=_BACKLOG)
    server._listener = Listener(door, key, serve)
    server.address = server._listener.address[:2]
    return server
