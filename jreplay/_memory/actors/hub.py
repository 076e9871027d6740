"""A memory's writers: where they connect, who writes which stream, and whether any is left."""

import atexit
import math
import secrets
import time
import weakref
from multiprocessing.util import Finalize
from typing import Any, Self

import numpy as np

from jreplay._base.schema import LeadingAxes, check_mask
from jreplay._memory import recording
from jreplay._memory.actors import server
from jreplay._memory.actors.channel import Channel, check_key
from jreplay._memory.actors.server import Listener, Server
from jreplay._memory.actors.session import Session
from jreplay._memory.actors.tickets import Ticket
from jreplay._memory.actors.writer import Writer, new_writer
from jreplay._memory.inputs import read_on_host
from jreplay._memory.writes import overlap
from jreplay._views.items import Items
from jreplay._views.windows import Windows

_GRACE = 2.0
"""The seconds in which a new writer may still come, after one was made or has left."""
_TURNS, _TURN_SECONDS = 30, 0.1
"""A dead writer's session needs some turns at the lock to store the rest and free its stream."""
_HUBS: weakref.WeakSet["Hub"] = weakref.WeakSet()


class Hub:
    """But for a greeting, the caller holds the lock. No thread here keeps the memory alive."""

    def __init__(self, memory: Any) -> None:
        self.memory, self.gate = weakref.proxy(memory), memory._gate
        self.sessions: set[Session] = set()
        self._claims: dict[Session, range | None] = {}
        """The streams of each session that writes. None stands for a share in all."""
        self._local: Listener | None = None
        self._servers: list[Listener] = []
        self._tickets: list[Ticket] = []
        self._written, self._last_change = np.zeros(0, np.int64), time.monotonic()
        self.recorder: Any = None
        """That of the last writer to record. While it lives, no other changes the view's pad."""
        # Unlike `atexit`, this also runs in a child process, before that waits for its own.
        Finalize(memory, self.close, exitpriority=0)
        _HUBS.add(self)

    @classmethod
    def of(cls, memory: Any) -> Self:
        if (sharding := memory._options.sharding) and not sharding.is_fully_addressable:
            raise ValueError(
                "A memory that is sharded over several hosts cannot have writers, because all "
                "hosts must make the same calls on it. Give each host a Memory of its own."
            )
        memory._gate.writers = memory._gate.writers or cls(memory)
        return memory._gate.writers

    def writer(self, stream: Any) -> Writer:
        stream = self.check_stream(stream)
        self._local = self._local or server.on_this_machine(
            check_key(secrets.token_bytes()), self._serve
        )
        self._tickets.append(ticket := Ticket(len(self._tickets)))
        self._last_change = time.monotonic()
        return new_writer(self._local.address, self._local.key, stream, ticket)

    def serve(self, host: Any, port: Any, key: Any) -> Server:
        opened = server.on_the_network(host, port, check_key(key), self._serve)
        self._servers.append(opened._listener)
        return opened

    def _serve(self, channel: Channel, greeting: Any) -> None:
        Session(self, channel).run(greeting)

    def _listeners(self) -> list[Listener]:
        return [*self._servers, *filter(None, [self._local])]

    def close(self) -> None:
        for listener in self._listeners():
            listener.close()

    # Who is there

    def arrive(self, session: Session, ticket: Any) -> None:
        self.sessions.add(session)
        if ticket is not None:
            self._tickets[ticket].arrivals += 1

    def leave(self, session: Session) -> None:
        if session in self.sessions:
            self.sessions.remove(session)
            self._claims.pop(session, None)
            self._last_change = time.monotonic()

    def settle(self) -> None:
        """Waits until what the writers have sent so far is stored."""
        now = time.monotonic()
        for session, stored in [(x, x.stored_bytes) for x in self.sessions.copy()]:
            while session in self.sessions and not session.has_caught_up(now, stored):
                self.gate.pause(0.002)

    def describe(self) -> str:
        expected = sum(ticket.may_arrive() is not False for ticket in self._tickets)
        return f"{len(self.sessions)} writer(s) are connected, and {expected} have yet to"

    def may_write(self) -> bool | None:
        """Whether a writer is left or may come, or None if only a thread could have one."""
        if self.sessions or time.monotonic() < self._last_change + _GRACE:
            return True
        if any(not x.is_closed and not x.has_been_used for x in self._servers):
            return True
        fates = {ticket.may_arrive() for ticket in self._tickets}
        return True if True in fates else None if None in fates else False

    # Who writes where

    def check_stream(self, stream: Any, width: int = 1) -> int | None:
        stream, total = recording.check_stream(stream), math.prod(self.memory.streams)
        if stream is None and isinstance(self.memory._options.view, Windows):
            raise ValueError(
                "Windows reads consecutive items and knows no episodes, so writers cannot share a "
                "stream. Make the memory with streams=N, and give each writer its stream=i."
            )
        if stream is not None and stream + width > total:
            raise ValueError(
                f"stream={stream} needs a memory with at least streams={stream + width}, but this "
                f"one has {total}."
            )
        return stream

    def claim(self, session: Session, stream: int | None, width: int) -> range | None:
        """Gives the session so many streams from this one on, or a share in all."""
        self.check_stream(stream, width)
        wanted = None if stream is None else range(stream, stream + width)
        self._claims.pop(session, None)
        for _ in range(_TURNS):
            if not any(_clash(wanted, other) for other in self._claims.values()):
                self._claims[session] = wanted
                for recorder in self.memory._options.recorders if self.needs_order() else ():
                    recorder.give_way(wanted or range(math.prod(self.memory.streams)))
                return wanted
            self.gate.pause(_TURN_SECONDS)
        if wanted is None or None in self._claims.values():
            raise RuntimeError(
                "Writers without a stream share all of the memory's, so they cannot work beside "
                "one that has a stream. Give a stream to every writer, or to none."
            )
        raise RuntimeError(
            f"Another writer has stream={stream}. Close that one first, or give each its own."
        )

    def next_stream(self, steps: int) -> int:
        """Returns the shared stream that has been given least, and counts these steps for it."""
        if len(self._written) != (total := math.prod(self.memory.streams)):
            self._written = np.zeros(total, np.int64)
        self._written[stream := int(self._written.argmin())] += steps
        return stream

    def needs_order(self) -> bool:
        """Whether the view reads a stream's neighbouring steps together."""
        return not isinstance(self.memory._options.view, Items)

    def check_free(self, mask: Any, *, timed: bool = False) -> None:
        """Refuses the memory's own write, if its steps would land among those of a writer."""
        if not self._claims or not self.needs_order():
            return
        streams = self.memory.streams
        mask = check_mask(mask, LeadingAxes(streams, timed), read_on_host)
        taken = np.ones(streams, bool) if mask is None else mask
        taken = taken.reshape(-1, math.prod(streams))
        if any(taken[:, own or slice(None)].any() for own in self._claims.values()):
            raise RuntimeError(
                "A writer is writing to this stream, so these steps would land among its own. Add "
                "them through a memory.writer() too, or close that writer first."
            )

    def check_unclaimed(self) -> None:
        if any(self._claims.values()):
            raise RuntimeError("The streams cannot change while a writer has one. Close it first.")


def _clash(a: range | None, b: range | None) -> bool:
    if a is None or b is None:
        return a is not b
    return overlap(a, b)


@atexit.register
def _close_all() -> None:
    """Python can crash as it exits if a daemon thread is still inside JAX."""
    for hub in list(_HUBS):
        hub.close()
        for listener in hub._listeners():
            listener.join()
