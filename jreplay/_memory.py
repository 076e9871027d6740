"""A stateful shell around the pure functions, for Python loops and notebooks."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.pytree import PyTree
from jreplay._base.records import Batch, Stats, Step
from jreplay._base.schema import LeadingAxes, Shape, as_array, check_mask
from jreplay._core import verbs
from jreplay._core.buffer import (
    Buffer,
    check_buffer,
    check_sampler,
    check_view,
    check_when_full,
    config_of,
    init,
)
from jreplay._core.config import check_capacity, check_streams
from jreplay._io.checkpoint import verbs as checkpoint
from jreplay._kernels import Layout
from jreplay._samplers.base import Sampler
from jreplay._samplers.uniform import Uniform
from jreplay._stores.eviction import Overwrite, WhenFull
from jreplay._stores.reservoir import Reservoir
from jreplay._views.base import View
from jreplay._views.items import Items

_FIRST_CAPACITY = 1024

_write = jax.jit(verbs.write, donate_argnums=0, static_argnames="timed")
_update = jax.jit(verbs.reprioritize, donate_argnums=0)
_clear = jax.jit(verbs.clear, donate_argnums=0)
_truncate = jax.jit(verbs.truncate, donate_argnums=0)
_with_sampler = jax.jit(verbs.with_sampler, donate_argnums=0)
_pop = jax.jit(verbs.pop, donate_argnums=0, static_argnums=1)


@functools.partial(jax.jit, static_argnums=2)
def _sample(buffer: Buffer, key: jax.Array, size: int, beta: Any) -> tuple[Batch, Any, Any]:
    key, draw_key = jax.random.split(jax.random.wrap_key_data(key, impl="threefry2x32"))
    return verbs.draw(buffer, draw_key, size, beta), jax.random.key_data(key), verbs.size(buffer)


class Memory:
    """A buffer that changes in place, for Python loops and notebooks.

    Its methods are the pure functions, less the buffer and the key: it owns both, and compiles and
    donates for you. One thread may add while another samples. A refused call changes nothing.

    Args:
        capacity: As in `init`. With None, the memory grows and never drops anything.
        example: As in `init`. By default the first item sets the shapes and dtypes.
        seed: Seeds the draws.
        device: Where to keep the storage: a `jax.Device`, or a platform such as `"cpu"`. Batches
            still arrive on the default device.
        streams: As in `init`.
        view: As in `init`.
        sampler: As in `init`.
        when_full: As in `init`.
        sharding: As in `init`.

    Examples:
        >>> memory = jreplay.Memory(1000, sampler=jreplay.Prioritized())
        >>> for i in range(10):
        ...     memory.add({"obs": np.full(4, i, np.float32), "action": i})
        >>> batch = memory.sample(32)
        >>> memory.update(batch.id, np.ones(32))
        >>> len(memory), batch.data["obs"].shape
        (10, (32, 4))
    """

    def __init__(
        self,
        capacity: int | float | None,
        *,
        example: PyTree = None,
        seed: int = 0,
        device: Any = None,
        streams: int | tuple[int, ...] = (),
        view: View = Items(),
        sampler: Sampler = Uniform(),
        when_full: WhenFull = Overwrite(),
        sharding: NamedSharding | None = None,
    ) -> None:
        if device is not None and sharding is not None:
            raise ValueError("device and sharding both say where the storage goes. Pass one.")
        self._options: dict[str, Any] = {
            "streams": check_streams(streams),
            "view": check_view(view),
            "sampler": check_sampler(sampler),
            "when_full": check_when_full(when_full),
            "sharding": sharding,
        }
        self._device = _check_device(device)
        seed = checks.whole_number("seed", seed, least=0, most=2**32 - 1)
        self._key: Any = np.array([0, seed], np.uint32)
        self._lock = threading.Lock()
        self._buffer: Buffer | None = None
        self._room = 0  # Every stream has at least this much space, known without asking it.
        self._capacity = self._check_capacity(capacity)
        self.load = _refuse_load  # type: ignore[method-assign]
        if example is not None:
            self._keep(self._new_buffer(example))

    @classmethod
    def from_buffer(cls, buffer: Buffer, *, seed: int = 0, device: Any = None) -> Self:
        """Returns a memory that holds a copy of the buffer."""
        memory = cls._fit_for(buffer, seed, device)
        memory._keep(jax.tree.map(jnp.copy, _laid_out(memory._here(buffer), memory._device)))
        return memory

    @classmethod
    def _fit_for(cls, buffer: Buffer, seed: int, device: Any) -> Self:
        config = check_buffer(buffer)
        if device is not None and config.mesh is not None:
            raise ValueError("device cannot be used with a sharded buffer. Leave it out.")
        memory = cls(None, seed=seed, device=device, streams=config.streams)
        memory._capacity = config.capacity
        return memory

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint, as `jreplay.save` does, with the key and whether the memory grows.

        Other threads wait meanwhile.
        """
        with self._lock:
            facts = {"key": np.asarray(self._key).tolist(), "grows": self._capacity is None}
            checkpoint.write(path, self._existing("save"), facts)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        like: "Memory | Buffer | None" = None,
        device: Any = None,
    ) -> Self:
        """Returns a new memory that goes on exactly as the saved one would have.

        Args:
            path: A folder from `Memory.save`, or from `jreplay.save`: then the seed is 0.
            like: As in `jreplay.load`, or a memory that has its example. The capacity of a memory
                that grows need not match.
            device: As in `Memory`. By default that of `like`.

        Examples:
            >>> import tempfile
            >>> memory = jreplay.Memory(None)
            >>> memory.extend(np.arange(100))
            >>> with tempfile.TemporaryDirectory() as path:
            ...     memory.save(path)
            ...     resumed = jreplay.Memory.load(path)
            >>> print(resumed.sample(1).data == memory.sample(1).data)
            [ True]
        """
        device = _check_device(device)
        if isinstance(like, Memory):
            with like._lock:  # Another thread's next write would delete the arrays themselves.
                device, like = device or like._device, _outline(like._existing("like"))
        with _default_device(device):
            buffer, facts = checkpoint.read(path, like, may_have_grown=True)
        memory = cls._fit_for(buffer, 0, device)
        memory._keep(_laid_out(memory._here(buffer), device) if device else buffer)
        if facts is not None:
            memory._key = np.array(facts["key"], np.uint32)
            memory._capacity = None if facts["grows"] else memory._capacity
        return memory

    def to_buffer(self) -> Buffer:
        """Returns a copy of the buffer, on the default device, for use with the pure functions."""
        with self._lock:
            buffer = self._deliver(self._existing("to_buffer"))
            return jax.tree.map(jnp.copy, _laid_out(buffer, None))

    def add(
        self, item: PyTree, *, mask: ArrayLike | None = None, priority: ArrayLike | None = None
    ) -> None:
        """Stores leaves `[*streams, ...]`, as `jreplay.add` does."""
        self._write(item, mask, priority, timed=False)

    def extend(
        self, items: PyTree, *, mask: ArrayLike | None = None, priority: ArrayLike | None = None
    ) -> None:
        """Stores leaves `[T, *streams, ...]`, as `jreplay.extend` does. Each new T compiles."""
        self._write(items, mask, priority, timed=True)

    def sample(self, batch_size: int, *, beta: ArrayLike | None = None) -> Batch:
        """Draws leaves `[B, ...]`, as `jreplay.sample` does, but raises if `len(self)` is 0."""
        with self._lock:
            if self._buffer is not None:
                size, beta = verbs.check_sample(self._buffer, batch_size, beta)
                batch, key, stored = _sample(self._buffer, self._key, size, self._here(beta))
                if _untraced(stored):
                    self._key = key
                    return self._deliver(batch)
        raise ValueError(
            "The memory is empty: it has nothing to draw. Wait until len(memory) > 0. A step "
            "counts once its window is complete or its episode has ended."
        )

    def update(self, id: ArrayLike, priority: ArrayLike, *, mask: ArrayLike | None = None) -> None:
        """Sets the priorities `[B]` of drawn rows, as `jreplay.update` does."""
        with self._lock:
            buffer = self._existing("update")
            args = verbs.check_update(buffer, id, priority, mask)
            self._keep(_update(buffer, *self._here(args)))

    def pop(self, count: int) -> Batch:
        """Removes and returns each stream's oldest items, as `jreplay.pop` does."""
        with self._lock:
            buffer, batch = _pop(self._existing("pop"), checks.whole_number("count", count))
            self._keep(buffer)
            return self._deliver(batch)

    def clear(self) -> None:
        """Empties the memory, as `jreplay.clear` does."""
        with self._lock:
            if self._buffer is not None:
                self._keep(_clear(self._buffer))

    def truncate(self, *, mask: ArrayLike | None = None) -> None:
        """Ends open episodes, as `jreplay.truncate` does."""
        mask = check_mask(mask, LeadingAxes(self._options["streams"], timed=False))
        with self._lock:
            if self._buffer is not None:
                self._keep(_truncate(self._buffer, mask=self._here(mask)))

    def resize(self, capacity: int | float | None) -> None:
        """Changes the capacity, as `jreplay.resize` does. None lets it grow from now on."""
        with self._lock:
            capacity = self._check_capacity(capacity)
            if self._buffer is not None and capacity is not None:
                self._keep(verbs.resize(self._buffer, capacity))
            self._capacity, self._room = capacity, 0

    def set_sampler(self, sampler: Sampler) -> None:
        """Draws by another law from now on, as after `jreplay.with_sampler`."""
        sampler = check_sampler(sampler)
        with self._lock:
            if self._buffer is not None:
                self._keep(_with_sampler(self._buffer, self._here(sampler)))
            self._options["sampler"] = sampler

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle gets arrays of its own, since every write donates them."""
        with self._lock:
            state = {name: value for name, value in vars(self).items() if name != "_lock"}
            return state | {"_buffer": jax.tree.map(jnp.copy, self._buffer)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def __len__(self) -> int:
        with self._lock:
            return 0 if self._buffer is None else int(verbs.size(self._buffer))

    def is_full(self) -> bool:
        """Whether every stream has filled its share. A memory that grows never has."""
        with self._lock:
            if self._buffer is None or self._capacity is None:
                return False
            return bool(verbs.is_full(self._buffer))

    def space(self) -> jax.Array:
        """Returns what `jreplay.space` does. In a memory that grows: the slots before it must."""
        return self._ask(verbs.space)

    def stats(self) -> Stats:
        """Returns what `jreplay.stats` does."""
        return self._ask(verbs.stats)

    def contents(self) -> PyTree:
        """Returns what `jreplay.contents` does."""
        with self._lock:
            return verbs.contents(self._existing("contents"))

    def __repr__(self) -> str:
        with self._lock:
            if self._buffer is None:
                return f"Memory(size=0, capacity={self._capacity}, no example yet)"
            growing = ", growing" if self._capacity is None else ""
            return f"Memory({repr(self._buffer).removeprefix('Buffer(')[:-1]}{growing})"

    def _ask(self, verb: Callable[[Buffer], Any]) -> Any:
        with self._lock:
            return self._deliver(verb(self._existing(verb.__name__)))

    def _write(self, items: PyTree, mask: Any, priority: Any, *, timed: bool) -> None:
        with self._lock:
            buffer = self._buffer
            if buffer is None:
                buffer = self._new_buffer(_example_from(items, self._options["streams"], timed))
            args = verbs.check_write(buffer, items, mask, priority, timed=timed)
            room = self._room
            if self._capacity is None:
                steps = len(args[0][0]) if timed else 1
                buffer, room = _with_room(buffer, room, steps * buffer.view._slots_per_step)
            self._keep(_write(buffer, *self._here(args), timed=timed))
            self._room = room

    def _check_capacity(self, capacity: int | float | None) -> int | None:
        """Also refuses to let a reservoir grow."""
        buffer, streams = self._buffer, self._options["streams"]
        if capacity is not None:
            view = self._options["view"] if buffer is None else buffer.view
            return check_capacity(capacity, streams, view) * math.prod(streams)
        rule = (
            type(self._options["when_full"]).__name__
            if buffer is None
            else config_of(buffer).when_full
        )
        if rule == Reservoir.__name__:
            raise ValueError("A Reservoir needs a capacity: with None it would never be full.")
        return None

    def _new_buffer(self, example: PyTree) -> Buffer:
        least = self._options["view"]._least_slots() * math.prod(self._options["streams"])
        capacity = self._capacity or max(_FIRST_CAPACITY, least)
        with _default_device(self._device):
            return self._here(init(example, capacity, **self._options))

    def _existing(self, method: str) -> Buffer:
        if self._buffer is None:
            raise ValueError(
                f"{method} needs to know what the memory stores. "
                "Add an item first, or pass example."
            )
        return self._buffer

    def _keep(self, buffer: Buffer) -> None:
        _untraced(jax.tree.leaves(buffer)[-1])
        self._buffer = buffer

    def _here(self, tree: PyTree) -> PyTree:
        """Every argument passes here first: under `vmap`, the call would really donate."""
        for leaf in jax.tree.leaves(tree):
            _untraced(leaf)
        return tree if self._device is None else jax.device_put(tree, self._device)

    def _deliver(self, tree: PyTree) -> PyTree:
        if self._device is None:
            return tree
        default = jax.default_device.value or jax.default_backend()
        return jax.device_put(tree, _check_device(default))


def _untraced(result: jax.Array) -> jax.Array:
    if checks.is_traced(result):
        raise TypeError(
            "A Memory changes in place, so it cannot be used under jit, vmap or scan. "
            "Use memory.to_buffer() and the pure functions there."
        )
    return result


def _refuse_load(*_: Any, **__: Any) -> Any:
    """Hides the class method on an instance, where it would seem to load in place."""
    raise TypeError("load returns a new memory. Write memory = jreplay.Memory.load(path).")


def _laid_out(buffer: Buffer, device: Any) -> Buffer:
    """Converts to the layout of a device or the default one. A sharded buffer has not moved."""
    return (
        verbs.with_layout(buffer, Layout.of(device)) if config_of(buffer).mesh is None else buffer
    )


def _outline(buffer: Buffer) -> Buffer:
    def outline(leaf: jax.Array) -> jax.ShapeDtypeStruct:
        sharding = None if config_of(buffer).mesh is None else leaf.sharding
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(outline, buffer)


def _default_device(device: Any) -> Any:
    return contextlib.nullcontext() if device is None else jax.default_device(device)


def _check_device(device: Any) -> Any:
    if isinstance(device, str):
        return jax.local_devices(backend=device)[0]
    if device is not None:
        checks.instance("device", device, jax.Device, 'a jax.Device or a platform such as "cpu"')
    return device


def _with_room(buffer: Buffer, room: int, needed: int) -> tuple[Buffer, int]:
    """Grows the buffer if a write could drop anything. Also returns the room left after it."""
    if room < needed:
        room = int(jnp.min(verbs.space(buffer)))
    if room < needed:
        config = config_of(buffer)
        wanted = max(2 * config.slots, config.slots + needed) * math.prod(config.streams)
        slots = check_capacity(wanted, config.streams, buffer.view)
        # The user asked for no resize, so ids drawn before it must still work.
        buffer, room = verbs.reslot(buffer, slots, keep_ids=True), room + slots - config.slots
    return buffer, room - needed


def _example_from(items: PyTree, streams: Shape, timed: bool) -> PyTree:
    """Strips the time and stream axes from the first write."""
    if timed and isinstance(items, list):
        raise TypeError(
            "items must be one pytree of arrays [T, ...], got a list. Stack a list of items with "
            "jax.tree.map(lambda *x: np.stack(x), *items); if one item is a list, pass example."
        )
    lead = LeadingAxes(streams, timed)

    def strip(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        name = "item" + jax.tree_util.keystr(path)
        array = as_array(name, leaf)
        own = array.shape[timed + len(streams) :]
        lead.check(name, array.shape, own)
        return jax.ShapeDtypeStruct(own, array.dtype)

    def as_float(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        is_float = jnp.issubdtype(leaf.dtype, jnp.inexact)
        return leaf if is_float else jax.ShapeDtypeStruct(leaf.shape, jnp.float32)

    example = jax.tree.map_with_path(strip, items)
    if isinstance(example, Step):
        return example.replace(reward=jax.tree.map(as_float, example.reward))
    return example
