"""`Memory`'s public methods: options, locking and devices. `State` does the work."""

import contextlib
import copy
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jreplay._base import checks, versions
from jreplay._base.pytree import PyTree
from jreplay._base.records import Batch, Entries, Stats
from jreplay._base.schema import LeadingAxes, Shape, check_mask
from jreplay._base.signals import Deferred
from jreplay._core import mixing, verbs
from jreplay._core.buffer import (
    Buffer,
    check_buffer,
    check_sampler,
    check_view,
    check_when_full,
    config_of,
    from_state,
    init,
    state_of,
)
from jreplay._core.config import check_capacity, check_streams
from jreplay._debug.plot import plot
from jreplay._memory import placement, processes
from jreplay._memory.inputs import check_untraced, example_from, read_on_host, to_host
from jreplay._memory.limiter import ClosedError, Limiter, RateLimit, check_limit, check_timeout
from jreplay._memory.offload import Offload
from jreplay._memory.offloaded_state import OffloadedState, state_from
from jreplay._memory.state import State
from jreplay._memory.storage import Directory, Storage, check_storage
from jreplay._samplers.base import Sampler
from jreplay._samplers.uniform import Uniform
from jreplay._saving import verbs as checkpoint
from jreplay._stores.eviction import Overwrite, WhenFull
from jreplay._stores.reservoir import Reservoir
from jreplay._views.base import View
from jreplay._views.items import Items

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FIRST_CAPACITY = 1024
_NOTHING = contextlib.nullcontext()


class Memory:
    """A buffer that changes in place, for Python loops and notebooks.

    Its methods are the pure functions, less the buffer and the key: it owns both, and compiles and
    donates for you. One thread may add while another samples. A call that is refused, or that
    raises `MemoryError`, changes nothing. One that Ctrl-C interrupts has happened whole or not at
    all. Any argument may be overwritten or donated once the call has returned.

    Args:
        capacity: As in `init`. With None, the memory grows and never drops anything.
        example: As in `init`. By default the first item sets the shapes and dtypes.
        seed: Seeds the draws. By default they are independent of every other memory's, and the
            same in each run of a script that makes its memories in the same order.
        device: Where to keep the storage: a `jax.Device`, or a platform such as `"cpu"`. Batches
            still arrive on the default device.
        streams: As in `init`.
        view: As in `init`.
        sampler: As in `init`.
        when_full: As in `init`.
        sharding: As in `init`.
        directory: An empty folder, in whose files to keep the leaves of 64 bytes or more. It is
            working space, and is emptied when the memory ends: `save` is what lasts.
        compress: Keep the leaves of 512 bytes or more compressed, without loss, in host memory.
            It needs the extra `compress`.
        samples_per_insert: Makes threads that add and threads that sample wait for each other, so
            that so many rows are drawn for each item. A number, or a `RateLimit`.

    Attributes:
        capacity: As in `Buffer`, or None if the memory grows.
        streams: As in `Buffer`.
        view: As in `Buffer`.
        sampler: As in `Buffer`. To change it, call `set_sampler`.

    Examples:
        >>> memory = jreplay.Memory(1000, sampler=jreplay.Prioritized())
        >>> for i in range(10):
        ...     memory.add({"obs": np.full(4, i, np.float32), "action": i})
        >>> batch = memory.sample(32)
        >>> memory.update(batch.id, np.ones(32))
        >>> len(memory), batch.data["obs"].shape
        (10, (32, 4))
    """

    # A pickle has these only if they were set.
    _storage: Storage | None = None
    _limiter: Limiter | None = None
    _is_closed = False
    _is_seeded = True

    def __init__(
        self,
        capacity: int | float | None,
        *,
        example: PyTree = None,
        seed: int | None = None,
        device: Any = None,
        streams: int | tuple[int, ...] = (),
        view: View = Items(),
        sampler: Sampler = Uniform(),
        when_full: WhenFull = Overwrite(),
        sharding: NamedSharding | None = None,
        directory: str | os.PathLike[str] | None = None,
        compress: bool = False,
        samples_per_insert: float | RateLimit | None = None,
    ) -> None:
        if device is not None and sharding is not None:
            raise ValueError("device and sharding both say where the storage goes. Pass one.")
        when_full = check_when_full(when_full)
        self._options: dict[str, Any] = {
            "streams": check_streams(streams),
            "view": check_view(view),
            "sampler": check_sampler(sampler, type(when_full).__name__),
            "when_full": jax.tree.map(jnp.copy, when_full),
            "sharding": sharding,
        }
        self._device = placement.check_device(device)
        self._seed(seed, is_sharded=sharding is not None)
        self._lock = threading.RLock()  # A signal handler may call while its thread holds this.
        processes.keep_here(self)
        self._state: State | None = None
        self._capacity = self._check_capacity(capacity, self._options["streams"])
        self.load = _refuse_load  # type: ignore[method-assign]
        self._set_limit(check_limit(samples_per_insert))
        with _claimed(directory, compress, is_sharded=sharding is not None) as self._storage:
            if example is not None:
                self._state = self._new_state(example)

    @classmethod
    def from_buffer(
        cls,
        buffer: Buffer,
        *,
        seed: int | None = None,
        device: Any = None,
        directory: str | os.PathLike[str] | None = None,
        compress: bool = False,
        samples_per_insert: float | RateLimit | None = None,
    ) -> Self:
        """Returns a memory that holds a copy of the buffer. The options are those of `Memory`."""
        check_untraced(buffer)
        memory, limit = cls._fit_for(buffer, seed, device), check_limit(samples_per_insert)
        with _claimed(directory, compress, is_sharded=_is_sharded(buffer)) as memory._storage:
            memory._state = state_from(buffer, memory._device, memory._storage)
        memory._set_limit(limit)
        return memory

    @property
    def capacity(self) -> int | None:
        return self._capacity

    @property
    def streams(self) -> Shape:
        return self._options["streams"]

    @property
    def view(self) -> View:
        return self._setting("view")

    @property
    def sampler(self) -> Sampler:
        return self._setting("sampler")

    def _setting(self, name: str) -> Any:
        """Returns a copy, because the next write donates the buffer's own arrays."""
        with self._alone():
            state = self._state
            setting = getattr(state.stage.buffer(), name) if state else self._options[name]
            return jax.tree.map(lambda x: to_host(x).copy(), setting)

    def _seed(self, seed: Any, *, is_sharded: bool) -> None:
        self._is_seeded = seed is not None
        if self._is_seeded:
            self._key = checks.whole_number("seed", seed, least=0, most=2**32 - 1)
        else:
            self._key = processes.next_key(is_sharded=is_sharded)

    def _set_limit(self, limit: RateLimit | None) -> None:
        if limit is not None:
            self._limiter = Limiter(limit, self._lock)
            with self._lock:
                self._limiter.restart(
                    int(self._state.stage.tally.used().sum()) if self._state else 0
                )

    @classmethod
    def _fit_for(cls, buffer: Buffer, seed: int | None, device: Any) -> Self:
        config = check_buffer(buffer)
        if device is not None and config.mesh is not None:
            raise ValueError("device cannot be used with a sharded buffer. Leave it out.")
        memory = cls(None, seed=0, device=device, streams=config.streams)
        memory._seed(seed, is_sharded=config.mesh is not None)
        memory._capacity = config.capacity
        return memory

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint, as `jreplay.save` does, with the key and whether the memory grows.

        Other threads wait meanwhile. It may be called from a signal handler, or at exit.
        """
        if versions.is_transforming():
            # A signal handler has interrupted JAX's tracing, of which a new thread knows nothing.
            with self._lock, Deferred(), ThreadPoolExecutor(1) as pool:
                pool.submit(self._save, path).result()
        else:
            with self._lock, Deferred(interruptible=True):
                self._save(path)

    def _save(self, path: str | os.PathLike[str]) -> None:
        stage = (state := self._existing("save")).stage
        with versions.without_mesh(), stage.own_settings():
            with Deferred():
                buffer = stage.buffer()
            facts = {"key": list(divmod(self._key, 2**32)), "grows": self._capacity is None}
            checkpoint.write(path, buffer, facts, state.offload)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        like: "Memory | Buffer | None" = None,
        device: Any = None,
        directory: str | os.PathLike[str] | None = None,
        compress: bool = False,
        samples_per_insert: float | RateLimit | None = None,
    ) -> Self:
        """Returns a new memory that goes on exactly as the saved one would have.

        Args:
            path: A folder from `Memory.save`, or from `jreplay.save`: then the memory is unseeded.
            like: As in `jreplay.load`, or a memory that has its example. The capacity of a memory
                that grows need not match.
            device: As in `Memory`. By default that of `like`.
            directory: As in `Memory`. A checkpoint is the same for every kind of storage.
            compress: As in `Memory`.
            samples_per_insert: As in `Memory`. What was saved counts only toward the warm-up.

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
        device, limit = placement.check_device(device), check_limit(samples_per_insert)
        if isinstance(like, Memory):
            with like._alone():  # Another thread's next write would delete the arrays themselves.
                device, state = device or like._device, like._existing("like")
                like = from_state(state.config, state_of(placement.outline(state.stage.buffer())))
        with _claimed(directory, compress, is_sharded=_is_sharded(like)) as storage:
            offload_for = functools.partial(Offload, storage=storage) if storage else None
            with placement.default_device(device):
                buffer, facts, offload = checkpoint.read(path, like, True, offload_for)
            memory = cls._fit_for(buffer, None, device)
            memory._state, memory._storage = memory._state_for(buffer, offload), storage
        memory._set_limit(limit)
        if facts is not None:
            memory._key = _as_number(facts["key"])
            memory._capacity = None if facts["grows"] else memory._capacity
        return memory

    def to_buffer(self) -> Buffer:
        """Returns a copy of the buffer, on the default device, for use with the pure functions."""
        with self._alone():
            return placement.copied(self._deliver(self._existing("to_buffer").whole_buffer()), None)

    def add(
        self,
        item: PyTree,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """Stores leaves `[*streams, ...]`, as `jreplay.add` does.

        Under `samples_per_insert`, this and `extend` and `sample` may wait. After `timeout` seconds
        they raise `TimeoutError`, and have changed nothing.
        """
        self._write(item, mask, priority, timeout, timed=False)

    def extend(
        self,
        items: PyTree,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """Stores leaves `[T, *streams, ...]`, as `jreplay.extend` does."""
        self._write(items, mask, priority, timeout, timed=True)

    def sample(
        self,
        batch_size: int | tuple[int, int],
        *,
        beta: ArrayLike | None = None,
        n: ArrayLike | None = None,
        gamma: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Draws leaves `[B, ...]` or `[K, B, ...]`, as `jreplay.sample` does.

        If `len(self)` is 0 it raises, or under `samples_per_insert` it waits.
        """
        check_untraced(beta, n, gamma)
        with self._lock:
            self._wait("sample", timeout)
            with Deferred():
                batch = self._draw(batch_size, beta, n, gamma)
                if self._limiter:
                    self._limiter.count(drawn=batch.valid.size)
                return batch

    def _draw(
        self, batch_size: Any, beta: Any, n: Any = None, gamma: Any = None, *, place: int = 0
    ) -> Batch:
        """Memories with one key draw apart in different `place`s of a mixed batch."""
        if (state := self._state) is not None:
            shape, beta, overrides = verbs.check_sample(
                state.stage.config, state.view, batch_size, beta, n, gamma
            )
            if not state.stage.tally.is_empty():
                key = _next(self._key)
                batch, self._key = state.draw(shape, key ^ place << 16, beta, overrides), key
                return self._deliver(batch)
        self._check_open()  # A signal handler may have closed it.
        raise ValueError(
            "The memory is empty: it has nothing to draw. Wait until len(memory) > 0. A step "
            "counts once its window is complete or its episode has ended."
        )

    def update(self, id: ArrayLike, priority: ArrayLike, *, mask: ArrayLike | None = None) -> None:
        """Sets the priorities `[B]` of drawn rows, as `jreplay.update` does."""
        check_untraced(id, priority, mask)
        with self._lock:
            self._existing("update").update(id, priority, mask)

    @staticmethod
    def sample_mixed(
        memories: Sequence["Memory"],
        sizes: Sequence[int],
        *,
        beta: ArrayLike | None = None,
        batches: int | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Draws from several memories, as `jreplay.sample_mixed` does.

        It raises if a memory is empty, unless its size in `sizes` is 0. It waits for each memory
        that has `samples_per_insert`, for up to `timeout` seconds.

        Examples:
            >>> offline, online = jreplay.Memory(10), jreplay.Memory(10)
            >>> offline.add(1)
            >>> online.add(2)
            >>> print(jreplay.Memory.sample_mixed((offline, online), (2, 2)).data)
            [1 2 1 2]
        """
        check_untraced(beta)
        limiters = [memory._limiter for memory in _check_memories(memories)]
        if timeout is not None:
            check_timeout(timeout, next(filter(None, limiters), None))
        # A wait must hold no other memory's lock. Sizes that are wrong are refused below.
        for memory, size in zip(memories, np.ravel(sizes), strict=False):
            if memory._limiter and size:
                with memory._lock:
                    memory._wait("sample", timeout)
        with _all_alone(memories):
            # A memory without an example gives no rows, so any other can stand in for it.
            known = next((x for x in memories if x._state), memories[0])._existing("sample_mixed")
            states = [memory._state or known for memory in memories]
            configs, views = [x.stage.config for x in states], [x.view for x in states]
            sizes, keys = mixing.check_sizes(sizes, configs, views), [x._key for x in memories]
            try:
                drawn = {
                    i: memories[i]._draw(n, beta, place=i)
                    for i, n in mixing.batch_sizes(sizes, batches)
                }
                batch = mixing.interleaved(drawn, configs[0], views[0]._batch_axis)
            except Exception:
                for memory, key in zip(memories, keys, strict=True):
                    memory._key = key
                raise
            for i, part in drawn.items():
                if limiter := limiters[i]:
                    limiter.count(drawn=part.valid.size)
            return batch

    @staticmethod
    def update_mixed(
        memories: Sequence["Memory"],
        id: ArrayLike,
        priority: ArrayLike,
        *,
        mask: ArrayLike | None = None,
    ) -> None:
        """Gives each memory its own rows of a mixed batch, as `jreplay.update_mixed` does."""
        check_untraced(id, priority, mask)
        with _all_alone(memories):
            ids = mixing.split_ids(to_host(verbs.check_id(id, is_mixed=True)), len(memories))
            updates = [
                (memory._existing("update_mixed"), own)
                for memory, own in zip(memories, ids, strict=True)
                if memory._state or own.any()
            ]
            for state, own in updates:
                state.update(own, priority, mask)

    def entries(self, id: ArrayLike | None = None) -> Entries:
        """Returns what `jreplay.entries` does."""
        check_untraced(id)
        with self._alone():
            return self._deliver(self._existing("entries").entries(id))

    def read(self, id: ArrayLike) -> Batch:
        """Returns the rows with these ids, as `jreplay.read` does."""
        check_untraced(id)
        with self._alone():
            state = self._existing("read")
            key = _next(self._key) if state.view._reads_at_random else self._key
            batch, self._key = state.read(id, key), key
            return self._deliver(batch)

    def rewrite(self, id: ArrayLike, values: PyTree, *, mask: ArrayLike | None = None) -> None:
        """Replaces stored fields, as `jreplay.rewrite` does."""
        check_untraced(id, values, mask)
        with self._alone():
            self._existing("rewrite").rewrite(id, values, mask)

    def plot(self) -> "Figure":
        """Returns what `jreplay.plot` does."""
        with self._alone():
            return plot(self._existing("plot").stage.buffer())

    def pop(self, count: int) -> Batch:
        """Removes and returns each stream's oldest items, as `jreplay.pop` does."""
        check_untraced()
        with self._alone():
            return self._deliver(self._existing("pop").pop(count))

    def clear(self) -> None:
        """Empties the memory, as `jreplay.clear` does."""
        check_untraced()
        with self._alone():
            if self._state is not None:
                self._state.clear()
            if self._limiter:
                self._limiter.restart(0)

    def close(self) -> None:
        """Frees the data and empties `directory`. Waits, and all later calls, raise `ClosedError`.

        Leaving a `with memory:` block does the same. To keep the data, call `save` first.
        """
        with self._lock, Deferred():
            self._is_closed, self._state = True, None
            if self._limiter:
                self._limiter.wake()
            if self._storage:
                self._storage.close()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def truncate(self, *, mask: ArrayLike | None = None) -> None:
        """Ends open episodes, as `jreplay.truncate` does."""
        check_untraced(mask)
        streams = self._options["streams"]
        flags = check_mask(mask, LeadingAxes(streams, timed=False), read_on_host)
        with self._alone():
            if self._state is not None:
                self._state.truncate(np.ones(streams, bool) if flags is None else flags)

    def resize(
        self, capacity: int | float | None, *, streams: int | tuple[int, ...] | None = None
    ) -> None:
        """Does what `jreplay.resize` does. A capacity of None lets the memory grow from now on."""
        check_untraced()
        with self._alone():
            shape = self._options["streams"] if streams is None else check_streams(streams)
            capacity = self._check_capacity(capacity, shape)
            if self._state is not None and streams is not None:
                self._state = self._state.restreamed(capacity, shape)
            elif self._state is not None and capacity is not None:
                self._state.resize(capacity)
            self._capacity, self._options["streams"] = capacity, shape

    def set_sampler(self, sampler: Sampler) -> None:
        """Draws by another law from now on, as after `jreplay.with_sampler`."""
        check_untraced(sampler)
        with self._alone():
            sampler = check_sampler(sampler, self._when_full())
            if self._state is not None:
                self._state.set_sampler(sampler)
            self._options["sampler"] = sampler

    def __copy__(self) -> Self:
        return self._revived(self._snapshot())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The buffer is a copy already, and it and the options may name devices."""
        state = self._snapshot()
        own = {name: state.pop(name) for name in ("_buffer", "_options")}
        return self._revived(copy.deepcopy(state, memo) | own)

    def _revived(self, state: dict[str, Any]) -> Self:
        memory = type(self).__new__(type(self))
        memory.__setstate__(state)
        return memory

    def __getstate__(self) -> dict[str, Any]:
        mesh = self._state.stage.config.mesh if self._state else self._options["sharding"]
        if mesh is not None:
            raise TypeError("A sharded Memory cannot be pickled, as its devices cannot. Use save.")
        return self._snapshot()

    def _snapshot(self) -> dict[str, Any]:
        """Release 0.1 pickled these names. The arrays are copies, since every write donates."""
        if isinstance(self._storage, Directory):
            raise TypeError(
                "A Memory with a directory cannot be copied or pickled, as two cannot share the "
                "folder. Use save, and load with another directory."
            )
        with self._alone():
            buffer = self._state and placement.copied(self._state.whole_buffer(), self._device)
            live = ("_lock", "_state", "_storage", "_limiter")
            state = {name: x for name, x in vars(self).items() if name not in live}
            if self._storage:
                state["_compress"] = True
            if self._limiter:
                state["_limit"] = self._limiter.limit
            return state | {
                "_options": dict(self._options),
                "_device": placement.name_of(self._device),
                "_key": divmod(self._key, 2**32),
                "_buffer": buffer,
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        buffer, device = state.pop("_buffer"), placement.device_named(state["_device"])
        compress, limit = state.pop("_compress", False), state.pop("_limit", None)
        vars(self).update(state, _device=device, _key=_as_number(state["_key"]))
        self._lock = threading.RLock()
        processes.keep_here(self)
        self._storage = check_storage(None, compress, is_sharded=False)
        if self._storage:
            self._state = buffer and state_from(buffer, device, self._storage)
        else:
            self._state = buffer and self._state_for(buffer, None)
        if not self._is_seeded and not (self._state and self._state.stage.tally.used().any()):
            # It is a template, as for one memory for each agent.
            self._seed(None, is_sharded=self._options["sharding"] is not None)
        self._set_limit(limit)

    def __len__(self) -> int:
        with self._lock, Deferred():
            self._check_open()
            return 0 if self._state is None else self._state.stage.tally.size()

    def is_full(self) -> bool:
        """Whether every stream has filled its share. A memory that grows never has."""
        with self._alone():
            if self._state is None or self._capacity is None:
                return False
            return bool(self._state.stage.tally.used().min() == self._state.stage.config.slots)

    def space(self) -> jax.Array:
        """Returns what `jreplay.space` does. In a memory that grows: the slots before it must."""
        return self._ask(verbs.space)

    def stats(self) -> Stats:
        """Returns what `jreplay.stats` does."""
        return self._ask(verbs.stats)

    def contents(self) -> PyTree:
        """Returns what `jreplay.contents` does."""
        with self._alone():
            return self._existing("contents").contents()

    def __repr__(self) -> str:
        if self._is_closed:
            return "Memory(closed)"
        with self._alone():
            if self._state is None:
                return f"Memory(size=0, capacity={self._capacity}, no example yet)"
            growing = ", growing" if self._capacity is None else ""
            return f"Memory({self._state.describe()}{growing})"

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Keeps out other threads, signal handlers, and any `jit` that is tracing the caller."""
        is_traced = versions.is_transforming()
        untraced = jax.core.eval_context() if is_traced else contextlib.nullcontext()
        with self._lock, Deferred(), untraced:
            self._check_open()
            yield

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError("The memory is closed, and its data is gone. Make or load another.")

    def _wait(self, method: str, timeout: float | None) -> None:
        """Returns when the rate limit, if there is one, lets this call go on."""
        self._check_open()
        if timeout is not None:
            check_timeout(timeout, self._limiter)
        if self._limiter:
            self._limiter.wait(method, timeout, self._is_empty)

    def _is_empty(self) -> bool:
        with Deferred():
            self._check_open()
            return self._state is None or self._state.stage.tally.is_empty()

    def _ask(self, verb: Callable[[Buffer], Any]) -> Any:
        with self._alone():
            return self._deliver(verb(self._existing(verb.__name__).stage.buffer()))

    def _write(
        self, items: PyTree, mask: Any, priority: Any, timeout: float | None, *, timed: bool
    ) -> None:
        check_untraced(items, mask, priority)
        with self._lock:
            self._wait("add", timeout)
            state = self._state
            if state is None:
                state = self._new_state(example_from(items, self._options["streams"], timed))
            grows = self._capacity is None
            # No interruption may come between a write and its count.
            with Deferred() if self._limiter else _NOTHING:
                count = state.write(items, mask, priority, timed=timed, grows=grows)
                self._state = None if self._is_closed else state  # A signal handler may close it.
                if self._limiter:
                    self._limiter.count(added=count)
            state.review(count)

    def _check_capacity(self, capacity: int | float | None, streams: Shape) -> int | None:
        """Also refuses to let a reservoir grow."""
        state = self._state
        if capacity is not None:
            view = self._options["view"] if state is None else state.view
            return check_capacity(capacity, streams, view) * math.prod(streams)
        if self._when_full() == Reservoir.__name__:
            raise ValueError("A Reservoir needs a capacity: with None it would never be full.")
        return None

    def _when_full(self) -> str:
        if self._state is None:
            return type(self._options["when_full"]).__name__
        return self._state.stage.config.when_full

    def _new_state(self, example: PyTree) -> State:
        check_untraced()
        least = self._options["view"]._least_slots() * math.prod(self._options["streams"])
        capacity = self._capacity or max(_FIRST_CAPACITY, least)
        make, offload = functools.partial(init, example, capacity, **self._options), None
        with placement.default_device(self._device):
            if self._storage:
                config = config_of(jax.eval_shape(make))
                offload = Offload(config, self._options["view"], self._storage)
                make = functools.partial(init, offload.example(), capacity, **self._options)
            placement.check_room_for(jax.eval_shape(make), self._options["sharding"])
            buffer = jax.block_until_ready(make())
        return self._state_for(buffer, offload, is_new=True)

    def _state_for(self, buffer: Buffer, offload: Offload | None, *, is_new: bool = False) -> State:
        buffer = placement.moved(buffer, self._device)
        if offload is None:
            return State(buffer, self._device, is_new=is_new)
        return OffloadedState(buffer, self._device, offload, is_new=is_new)

    def _existing(self, method: str) -> State:
        self._check_open()
        if self._state is None:
            raise ValueError(
                f"{method} needs to know what the memory stores. "
                "Add an item first, or pass example."
            )
        return self._state

    def _deliver(self, tree: PyTree) -> PyTree:
        return tree if self._device is None else jax.device_put(tree, placement.default())


@contextlib.contextmanager
def _all_alone(memories: Any) -> Iterator[None]:
    """`_alone` for several. All threads take the locks in one order, so that none deadlocks."""
    with contextlib.ExitStack() as stack:
        for memory in sorted(_check_memories(memories), key=id):
            stack.enter_context(memory._alone())
        yield


def _check_memories(memories: Any) -> Sequence[Memory]:
    for memory in mixing.check_several("memories", memories):
        checks.instance("Each of memories", memory, Memory, "a Memory")
    return memories


@contextlib.contextmanager
def _claimed(directory: Any, compress: Any, *, is_sharded: bool) -> Iterator[Storage | None]:
    """Yields the storage for a new memory, and gives it up again if that cannot be made."""
    storage = check_storage(directory, compress, is_sharded=is_sharded)
    try:
        yield storage
    except BaseException:
        if storage is not None:
            storage.close()
        raise


def _is_sharded(buffer: Any) -> bool:
    return isinstance(buffer, Buffer) and config_of(buffer).mesh is not None


def _refuse_load(*_: Any, **__: Any) -> Any:
    """Hides the class method on an instance, where it would seem to load in place."""
    raise TypeError("load returns a new memory. Write memory = jreplay.Memory.load(path).")


def _next(key: int) -> int:
    """Threefry gives unrelated bits for any two keys, so counting replaces a split."""
    return (key + 2**32) % 2**64


def _as_number(key: Any) -> int:
    return int(key[0]) << 32 | int(key[1])
