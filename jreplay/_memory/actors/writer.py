"""`Writer` and `connect`: what an actor holds. Nothing here opens a device."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

import jax
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.pytree import PyTree
from jreplay._base.schema import FLAG, Field, Schema, Shape, check_nesting, fields_of
from jreplay._memory import recording
from jreplay._memory.actors.channel import Json, check_key
from jreplay._memory.actors.lanes import Lanes
from jreplay._memory.actors.link import GONE, Address, Link
from jreplay._memory.actors.rows import TRUNCATE, Rows
from jreplay._memory.actors.tickets import Ticket
from jreplay._memory.gate import check_timeout
from jreplay._memory.inputs import check_untraced, example_from
from jreplay._memory.limiter import ClosedError
from jreplay._saving import structure

_WRITERS: weakref.WeakSet["Writer"] = weakref.WeakSet()


class Writer:
    """Adds one actor's steps to a `Memory`. `Memory.writer` and `connect` make one.

    Pass it to one thread, or to a process by a fork or a pickle. A step is checked and sent before
    its call returns, and stored moments later. `close`, or leaving a `with writer:` block, waits
    for that. Once the memory has closed or died, calls raise `ClosedError`.

    Examples:
        >>> import threading
        >>> def act(writer):
        ...     with writer:
        ...         writer.extend(np.arange(5), priority=np.ones(5))
        >>> memory = jreplay.Memory(100, sampler=jreplay.Prioritized())
        >>> actor = threading.Thread(target=act, args=[memory.writer()])
        >>> actor.start(), actor.join(), len(memory)
        (None, None, 5)
    """

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("To get a Writer, call memory.writer() or jreplay.connect(address, key=).")

    def __getstate__(self) -> dict[str, Any]:
        if self._ticket:
            self._ticket.note_copy()
        return dict(self._state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start(state)
        # From now on the memory sees it if this process dies. The first call tells of any fault.
        with contextlib.suppress(OSError, ValueError):
            self._linked()

    def _start(self, state: dict[str, Any], *, is_closed: bool = False) -> None:
        self._state, self._is_closed, self._lock = state, is_closed, threading.RLock()
        self._ticket: Ticket | None = None
        """Only the original has one."""
        self._link: Link | None = None
        self._owner: Any = None
        """Whose rows the link takes: those of the writer itself, or of a recorder's `Lanes`."""
        self._has_connected = False
        _WRITERS.add(self)

    def add(
        self, item: PyTree, *, priority: ArrayLike | None = None, timeout: float | None = None
    ) -> None:
        """Takes one item, without a stream axis. It waits while the learner is behind.

        If it cannot begin to send within `timeout` seconds, it raises `TimeoutError`, and has taken
        nothing. A writer's first step also waits, however long, to agree on the shapes.
        """
        with self._lock:
            if self._owner is self and priority is None and timeout is None:
                link: Any = self._link
                if row := link.rows.of_item(item):
                    return link.put(row, 1, None)
            self._write(self, (), item, None, priority, timeout, timed=False)

    def extend(
        self, items: PyTree, *, priority: ArrayLike | None = None, timeout: float | None = None
    ) -> None:
        """Takes leaves `[T, ...]`, as T calls of `add` would, but waits for the rate limit once."""
        with self._lock:
            self._write(self, (), items, None, priority, timeout, timed=True)

    def truncate(self) -> None:
        """Ends the open episode, and returns once it is stored."""
        with self._lock:
            if (link := self._linked()).rows:
                if isinstance(self._owner, Lanes):
                    self._owner.is_cut = True
                link.tell(TRUNCATE)

    def record(
        self,
        env: Any,
        *,
        extras: Callable[[dict[str, Any]], PyTree] | None = None,
        terminal_on_life_loss: bool = False,
    ) -> Any:
        """Wraps a Gymnasium environment, as `Memory.record` does.

        If the writer has a stream, a vector environment takes that one and those after it.
        """
        check_untraced()
        return recording.record(Lanes(self), env, extras, terminal_on_life_loss)

    def close(self) -> None:
        """Returns once all that the writer took is stored, with an open episode truncated."""
        if link := self._link:
            link.is_closing = True  # This ends another thread's wait.
        with self._lock:
            if not self._is_closed and not self._ticket:
                with contextlib.suppress(ClosedError):  # The memory waits to hear of a forked copy.
                    self._linked()
            self._is_closed = True
            self._hang_up()

    def __enter__(self) -> Self:
        self._check_open()
        if not self._ticket:
            with self._lock, contextlib.suppress(ClosedError):
                self._linked()
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        try:
            self.close()
        except ClosedError:
            if kind is None:  # It must not hide the actor's own error.
                raise

    def __repr__(self) -> str:
        return "Writer(closed)" if self._is_closed else f"Writer(stream={self._state['stream']})"

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError("The writer is closed. Give each thread or task a memory.writer().")

    def _linked(self) -> Link:
        self._check_open()
        if self._link is None:
            self._link = self._dial(None if self._has_connected else self._state["ticket"])
            self._link.is_in_learner, self._has_connected = self._ticket is not None, True
        return self._link

    def _dial(self, ticket: int | None) -> Link:
        address, key, stream = (self._state[name] for name in ("address", "key", "stream"))
        try:
            return Link(address, key, {"stream": stream, "ticket": ticket})
        except (FileNotFoundError, ConnectionError) as error:
            raise ClosedError(f"{GONE} On another machine, get a writer from connect.") from error

    def _hang_up(self) -> None:
        link, self._link, self._owner = self._link, None, None
        if link:
            link.close()

    def _write(
        self,
        owner: Any,
        shape: Shape,
        items: PyTree,
        mask: Any,
        priority: Any,
        timeout: float | None,
        *,
        timed: bool,
    ) -> None:
        check_untraced(items, priority)
        if timeout is not None:
            check_timeout(timeout, has_limit=True)
        if self._owner is not owner:
            self._begin(shape, items, priority, timed)
            self._owner = owner
        link: Any = self._link
        if rows := link.rows.of_items(items, mask, priority, timed=timed):
            link.put(rows, len(rows) // link.rows.size * link.rows.width, timeout)

    def _begin(self, shape: Shape, items: PyTree, priority: Any, timed: bool) -> None:
        """Agrees on the rows. A memory that has no example takes it from these items."""
        if (link := self._linked()).rows:
            self._hang_up()
            link = self._linked()
        check_nesting("item", items)
        try:
            if (stored := link.ask("begin", shape=shape))["item"] is None:
                example = example_from(items, shape, timed)
                # What is refused must not become the example.
                Rows(Schema.of(fields_of(example)), shape, stored["when_full"]).of_items(
                    items, None, priority, timed=timed
                )
                fields = jax.tree.map(lambda leaf: Field(leaf.shape, leaf.dtype), example)
                described = structure.describe(fields, with_code=False)
                stored = link.ask("begin", shape=shape, example=described)
            fields = structure.rebuild(_with_own_classes(stored["item"], items))
            link.rows = Rows(Schema.of(fields), shape, stored["when_full"])
        except BaseException:  # The session may expect rows by now, so a new one takes its place.
            self._hang_up()
            with contextlib.suppress(ClosedError):
                self._linked()
            raise


def new_writer(address: Address, key: bytes, stream: int | None, ticket: Ticket | None) -> Writer:
    writer, number = object.__new__(Writer), ticket and ticket.number
    writer._start({"address": address, "key": key, "stream": stream, "ticket": number})
    writer._ticket = ticket
    return writer


def connect(
    address: tuple[str, int] | str, *, key: str | bytes, stream: int | None = None
) -> Writer:
    """Returns a `Writer` to a memory that called `Memory.serve`, on this machine or another.

    Args:
        address: The server's `address`, as `(host, port)` or `"host:port"`.
        key: The server's key.
        stream: As in `Memory.writer`.

    Raises:
        PermissionError: The key is wrong.
        OSError: Nothing listens there, or it cannot be reached.

    Examples:
        >>> memory = jreplay.Memory(100)
        >>> server = memory.serve("127.0.0.1", 0, key="a long secret")
        >>> with jreplay.connect(server.address, key="a long secret") as writer:
        ...     writer.add(7)
        >>> len(memory)
        1
    """
    address, key, stream = _check_address(address), check_key(key), recording.check_stream(stream)
    writer = new_writer(address, key, stream, None)
    writer._link = Link(address, key, {"stream": stream, "ticket": None})
    return writer


def _check_address(address: Any) -> tuple[str, int]:
    if isinstance(address, str):
        host, _, port = address.rpartition(":")
        address = (host.strip("[]"), int(port)) if port.isdecimal() else address
    match address:
        case (str(host), port) if host:
            return host, checks.whole_number("port", port, most=2**16 - 1)
    raise ValueError(f'address must be (host, port) or "host:port", got {address!r}.')


def _with_own_classes(stored: Json, items: PyTree) -> Json:
    """No code comes over the channel, so the user's own classes are those of the first item."""
    own = dict(structure.nodes(structure.describe(jax.tree.map(lambda _: FLAG, items), True)))
    for name, node in structure.nodes(stored):
        if structure.needs_code(node):
            if not structure.are_alike(node, own.get(name, {})):
                raise ValueError(f"{name} must be {structure.show(node)}, as in the example.")
            node["code"] = own[name]["code"]
    return stored


def _start_all_anew() -> None:
    for writer in list(_WRITERS):
        writer._start(writer._state, is_closed=writer._is_closed)


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_start_all_anew)
