"""The memory's end of one writer's channel: it agrees on the shapes, and then takes rows.

A session never waits for the rate limit before it stores. The writer asks for room before it takes
steps, so `close` cannot be held up, and a writer's death shows at once.
"""

import contextlib
import logging
import math
import time
from typing import Any

import jax
import numpy as np

from jreplay._base import checks
from jreplay._base.schema import Schema, Shape
from jreplay._memory.actors import channel as wire
from jreplay._memory.actors.channel import Channel, Json, refusal
from jreplay._memory.actors.inflow import Direct, Inflow, Shared
from jreplay._memory.actors.rows import CLOSE, KIND_BYTES, ROOM, SIGNALS, TRUNCATE, Rows
from jreplay._memory.limiter import ClosedError
from jreplay._memory.recording import Streams
from jreplay._saving import structure

_LONGEST_WAIT, _MOST_ROOM = 0.25, 4096
_LONGEST_PAUSE, _MOST_ON_THE_WAY = 0.5, 2**24
"""The latter is more bytes than the buffers at both ends of a socket hold by default."""
_LINGER, _NAP, _FEW_BYTES = 0.01, 0.0005, 2**16
"""Rows are gathered for so long, and after a short read for a moment without the GIL."""


class Session:
    """One connection, from its greeting to its end."""

    def __init__(self, hub: Any, channel: Channel) -> None:
        self._hub, self._memory, self._gate, self._channel = hub, hub.memory, hub.gate, channel
        self._stream: int | None = None
        self._inflow: Inflow | None = None
        self._is_waiting, self.stored_bytes = True, 0
        self._last_full = self._read_until = self._stored_until = -math.inf
        """When a batch last filled, and up to when all that had arrived is read and stored."""

    def has_caught_up(self, moment: float, stored_bytes: int) -> bool:
        """Whether all is stored that had been sent at a moment, when so many bytes were."""
        if self.stored_bytes > stored_bytes + _MOST_ON_THE_WAY:
            return True
        if self._channel.is_remote:  # TCP pauses now and then, while the sender still has more.
            moment = max(moment, self._last_full) + _LONGEST_PAUSE
        is_idle = not self._channel.wait(0) and self._is_waiting  # It stops waiting, then reads.
        return (time.monotonic() if is_idle else self._stored_until) >= moment

    def run(self, greeting: Json) -> None:
        try:
            self._channel.send(self._greet(**greeting["with"]))
            while self._inflow is None:
                self._channel.send(self._answer(self._channel.receive()))
            self._take_rows(self._inflow)
        except (EOFError, ConnectionError, ClosedError, ReferenceError):
            pass
        except Exception as error:
            logging.getLogger("jreplay").warning("A writer was disconnected: %r", error)
            with contextlib.suppress(OSError):
                self._channel.send(refusal(error) | {"is_last": True})
        finally:
            self._leave()

    def _leave(self) -> None:
        try:
            with contextlib.suppress(ClosedError, ReferenceError), self._gate.alone():
                if inflow := self._inflow:
                    inflow.truncate(np.ones(inflow.rows.width, bool))
        except Exception as error:
            logging.getLogger("jreplay").warning("A writer's last episode was lost: %r", error)
        finally:
            with self._gate.lock:
                self._hub.leave(self)

    # Messages

    def _greet(self, protocol: Any, **greeting: Any) -> Json:
        """It needs no lock, so a writer can connect while the memory saves."""
        if protocol != wire.PROTOCOL:
            raise ValueError("The writer and the memory need the same release of jreplay.")
        self._stream = self._hub.check_stream(greeting["stream"])
        self._hub.arrive(self, greeting["ticket"])
        return {"is_limited": self._gate.limit is not None}

    def _answer(self, request: Json) -> Json:
        """A request that is refused does not end the session."""
        method: Any = {"prepare": self._prepare, "begin": self._begin}[request["call"]]
        try:
            with self._gate.alone():
                return method(**request["with"])
        except ClosedError:
            raise
        except (TypeError, ValueError, MemoryError, OSError, RuntimeError) as error:
            return refusal(error)

    def _prepare(self, fields: Json, shape: Any, pad: Any) -> Json:
        """Fits the memory to an environment, as `Memory.record` does."""
        shape, target = _checked_shape(shape), Streams(self._memory, self._stream or 0)
        form = target.prepare(_rebuilt(fields, shape), () if self._stream is None else shape, pad)
        self._hub.recorder = target
        return form._asdict() | {"fields": structure.describe(form.fields, with_code=False)}

    def _begin(self, shape: Any, example: Json | None = None) -> Json:
        """Returns what the memory stores, if that is known. Rows of so many environments follow."""
        memory, shape = self._memory, _checked_shape(shape)
        if memory._state is None and example is None:
            return {"item": None, "when_full": memory._options.rule}
        own = self._hub.claim(self, self._stream, math.prod(shape))
        if memory._state is None:
            fields = _rebuilt(example, shape)
            outline = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), fields)
            memory._state = memory._options.new_state(outline)
        rows, memory._options.has_view = Rows(memory._state.config.schema, shape), True
        self._inflow = Shared(self._hub, rows) if own is None else Direct(self._hub, rows, own)
        item = structure.describe(rows.schema.tree(), with_code=False)
        return {"item": item, "when_full": memory._options.rule}

    # Rows

    def _take_rows(self, inflow: Inflow) -> None:
        rows = inflow.rows
        table, held = np.empty((rows.most, rows.size), np.uint8), 0
        space = table.data.cast("B")
        while True:
            filled = self._read(space, held, rows.size)
            count, held = divmod(filled, rows.size)
            for kind, write in rows.runs_in(table[:count]) if count else ():
                self._is_waiting = False
                with self._gate.alone():
                    if kind not in SIGNALS:
                        inflow.store(write)
                        continue
                    reply = self._obey(kind, write.taken(rows.width)[0], inflow)
                self._channel.send(reply)
                if kind == CLOSE:
                    return
            space[:held] = space[filled - held : filled]
            self._stored_until = self._read_until
            self.stored_bytes += filled - held

    def _read(self, space: memoryview, filled: int, size: int) -> int:
        """Reads on until the space is full, a signal has come, or some time has passed."""
        self._is_waiting = True
        if not self._channel.wait(
            wire.STALL_SECONDS if filled and self._channel.is_remote else math.inf
        ):
            raise wire.stalled()
        self._is_waiting, end = False, time.monotonic() + _LINGER
        while True:
            count, start = 0, time.monotonic()
            with contextlib.suppress(ConnectionError):
                count = self._channel.socket.recv_into(space[filled:])
            if not count and filled < size:
                raise EOFError
            filled += count
            if filled < len(space):  # So the socket had no more.
                self._read_until = start
            else:
                self._last_full = start
            has_signal = not filled % size and bytes(space[filled - KIND_BYTES : filled]) in SIGNALS
            if not count or has_signal or filled == len(space):
                return filled
            if count < _FEW_BYTES:
                time.sleep(_NAP)
            if (left := end - time.monotonic()) <= 0 or not self._channel.wait(left):
                return filled

    def _obey(self, signal: bytes, mask: np.ndarray, inflow: Inflow) -> Json:
        if signal == ROOM:  # Each writer gets a share of what the rate limit allows.
            self._is_waiting = True
            items = self._gate.room(_LONGEST_WAIT, self._memory._is_empty)
            return {"items": math.ceil(min(items / len(self._hub.sessions), _MOST_ROOM))}
        inflow.truncate(mask)
        if signal != TRUNCATE:
            self._inflow = None
            self._hub.leave(self)
        return {}


def _checked_shape(shape: Any) -> Shape:
    """Accepts the shape of a single or a vector environment."""
    if len(shape) > 1:
        raise ValueError(f"A writer's environments lie along one axis, got {shape}.")
    return tuple(checks.whole_number("num_envs", n, most=2**16) for n in shape)


def _rebuilt(described: Any, shape: Shape) -> Any:
    for name, node in structure.nodes(described):
        if structure.needs_code(node):
            raise TypeError(
                f"{name} is {structure.show(node)}, and a writer sends no classes. Make the memory "
                "with example=, or use a dict or a Step."
            )
        for length in node.get("shape", ()):
            checks.whole_number(f"Each axis of {name}", length, least=0)
    Rows(Schema.of(fields := structure.rebuild(described)), shape)  # It refuses what is too large.
    return fields
