"""The memory's end of one writer's channel: it answers requests, and stores the steps.

A session never waits for the rate limit before it stores. The writer asks for `room` before it
takes steps, so `close` cannot be held up, and a writer's death shows at once.
"""

import contextlib
import logging
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np

from jreplay._base import checks
from jreplay._base.schema import Schema, Shape
from jreplay._memory.actors.channel import MOST_BYTES, PROTOCOL, Channel, Json, refusal
from jreplay._memory.actors.episodes import Episodes, Run, lanes_of
from jreplay._memory.actors.rows import Rows, check_size
from jreplay._memory.joins import over_time
from jreplay._memory.limiter import ClosedError
from jreplay._memory.recording import Streams
from jreplay._memory.writes import Write, ends_of, leaf_numbers
from jreplay._saving import structure

_LONGEST_WAIT, _MOST_ROOM = 0.25, 4096
_RUNS_PER_LAP = 16
"""Shared streams take turns at least so often while they fill."""


class Session:
    """The methods for requests and steps are called with the memory's lock."""

    def __init__(self, hub: Any, channel: Channel) -> None:
        self._hub, self._memory, self._gate, self._channel = hub, hub.memory, hub.gate, channel
        self._stream: int | None = None
        self._rows: Rows | None = None
        self._lanes: list[Episodes] = []
        self._own = range(0)
        self._is_open = np.zeros(0, bool)
        """Which of its own streams have an episode that the writer has not ended."""

    def run(self, greeting: Any) -> None:
        try:
            with self._gate.alone():
                reply = self._greet(**greeting)
            self._channel.send(reply)
            while True:
                if isinstance(message := self._channel.receive(MOST_BYTES), dict):
                    self._channel.send(self._answer(message))
                elif self._rows is None:
                    raise ValueError("A message holds steps before their shapes were agreed.")
                else:
                    write = self._rows.write_in(message)
                    with self._gate.alone():
                        self._store(write, self._rows.width)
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
                self._close()
        except Exception as error:
            logging.getLogger("jreplay").warning("A writer's last episode was lost: %r", error)
        finally:
            with self._gate.lock:
                self._hub.leave(self)

    def _greet(self, protocol: Any, **greeting: Any) -> Json:
        if protocol != PROTOCOL:
            raise ValueError("The writer and the memory need the same release of jreplay.")
        self._stream = self._hub.check_stream(greeting["stream"])
        self._hub.arrive(self, greeting["ticket"])
        return {"is_limited": self._gate.limit is not None}

    def _answer(self, request: Json) -> Json:
        """A request that is refused does not end the session."""
        method, arguments = self._METHODS[request["call"]], request["with"]
        try:
            with self._gate.alone():
                return method(self, **arguments) or {}
        except ClosedError:
            raise
        except (TypeError, ValueError, MemoryError, OSError, RuntimeError) as error:
            return refusal(error)

    # Requests

    def _prepare(self, fields: Json, shape: Any, pad: Any) -> Json:
        """Fits the memory to an environment, as `Memory.record` does."""
        step, shape = _rebuilt(fields), _checked_shape(shape)
        check_size(Schema.of(step), math.prod(shape))
        target = Streams(self._memory, self._stream or 0)
        form = target.prepare(step, () if self._stream is None else shape, pad)
        self._target = target  # While it lives, no other recorder changes the view.
        return form._asdict() | {"fields": structure.describe(form.fields, with_code=False)}

    def _begin(self, shape: Any, example: Json | None = None) -> Json:
        """Starts new episodes of so many environments. Returns what the memory stores, if known."""
        memory, shape = self._memory, _checked_shape(shape)
        self._truncate(True)
        self._rows, self._lanes, self._own = None, [], range(0)
        if memory._state is None and example is None:
            return {"item": None}
        own = self._hub.claim(self, self._stream, math.prod(shape))
        if memory._state is None:
            fields = _rebuilt(example)
            check_size(Schema.of(fields), math.prod(shape))
            outline = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), fields)
            memory._state = memory._options.new_state(outline)
        state, memory._options.has_view = memory._state, True
        schema, stage = state.config.schema, state.stage
        self._rows, self._own = Rows(schema, shape), own or range(0)
        self._is_open = np.zeros(len(self._own), bool)
        if own is None:
            steps = schema if stage.is_episodic else None
            self._lanes = [
                Episodes(steps, checks_joins=stage.checks_joins) for _ in range(self._rows.width)
            ]
        if self._hub.needs_order():
            self._truncate(True)  # Whoever wrote before may have left an episode open.
        return {"item": structure.describe(schema.tree(), with_code=False)}

    def _room(self, seconds: float) -> Json:
        """Returns this writer's share of what the rate limit allows."""
        items = self._gate.room(min(seconds, _LONGEST_WAIT), self._memory._is_empty)
        return {"items": math.ceil(min(items / len(self._hub.sessions), _MOST_ROOM))}

    def _truncate(self, mask: Any) -> None:
        if self._rows is None:
            return
        flags = np.broadcast_to(np.asarray(mask, bool), self._rows.width)
        if self._own:
            self._end_episodes(np.array(self._own)[flags])
            self._is_open = self._is_open & ~flags
        for lane in np.flatnonzero(flags) if self._lanes else ():
            self._hand_over(self._lanes[lane].cut())

    def _close(self) -> None:
        self._truncate(True)
        self._rows = None
        self._hub.leave(self)

    _METHODS: ClassVar[dict[str, Callable[..., Json | None]]] = {
        "prepare": _prepare,
        "begin": _begin,
        "room": _room,
        "truncate": _truncate,
        "close": _close,
    }

    # Steps

    def _store(self, write: Write, width: int) -> None:
        memory = self._memory
        if self._own:
            if getattr(memory._state.view, "stack", None):
                self._follow_stacks(write)
            return self._write(write, self._own)
        stage = memory._state.stage
        length = write.steps if stage.streams == 1 else max(stage.config.slots // _RUNS_PER_LAP, 1)
        for lane, steps in lanes_of(write, width):
            for run in self._lanes[lane].take(steps, length):
                self._hand_over(run)
            self._lanes[lane].check_length(memory.capacity)

    def _follow_stacks(self, write: Write) -> None:
        state = self._memory._state
        if not all(map(state.stage.tally.is_open, np.array(self._own)[self._is_open])):
            raise RuntimeError(
                "The memory has ended this writer's episode, so it could not give back the next "
                "stacks of frames. Start a new episode with a new writer."
            )
        ends = ends_of(write, leaf_numbers(state.config.schema))
        self._is_open = over_time(self._is_open, ~ends, write.taken(len(self._own)))[-1, :, 0]

    def _hand_over(self, run: Run) -> None:
        """Writes whole episodes to a shared stream, joined to none before or after."""
        if not run:
            return
        stream, stage = self._hub.next_stream(sum(x.steps for x in run)), self._memory._state.stage
        if stage.is_episodic and stage.tally.is_open(stream):
            self._end_episodes([stream])
        for write in run:
            self._write(write, range(stream, stream + 1))
        if stage.is_episodic and stage.tally.is_open(stream):
            self._end_episodes([stream])

    def _write(self, write: Write, streams: range) -> None:
        state, grows = self._memory._state, self._memory.capacity is None
        state.stage.has_writers = True
        if len(streams) < state.stage.streams:
            write = write._replace(only=streams)
        # Copying a full message into a longer write would cost more than a call of its own.
        if is_full := self._rows is not None and write.steps == self._rows.most:
            state.stage.run()
        count = state.write(write, None, None, timed=False, grows=grows)
        if is_full:
            state.stage.run()
        self._gate.count(added=count)
        state.review(count)

    def _end_episodes(self, streams: Any) -> None:
        mask = np.zeros(self._memory.streams, bool)
        mask.flat[streams] = True
        self._memory._state.end_episodes(mask)


def _checked_shape(shape: Any) -> Shape:
    """Accepts the shape of a single or a vector environment."""
    if len(shape) > 1:
        raise ValueError(f"A writer's environments lie along one axis, got {shape}.")
    return tuple(checks.whole_number("num_envs", n, most=2**16) for n in shape)


def _rebuilt(described: Any) -> Any:
    for name, node in structure.nodes(described):
        if structure.needs_code(node):
            raise TypeError(
                f"{name} is {structure.show(node)}, and a writer sends no classes. Make the memory "
                "with example=, or use a dict or a Step."
            )
        for length in node.get("shape", ()):
            checks.whole_number(f"Each axis of {name}", length, least=0)
    return structure.rebuild(described)
