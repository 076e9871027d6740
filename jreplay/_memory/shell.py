"""`Memory`'s public methods. Each passes the `Gate`, and then lets `State` do the work."""

import contextlib
import copy
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jreplay._base import checks, versions
from jreplay._base.pytree import PyTree
from jreplay._base.records import Batch, Entries, Stats, Step
from jreplay._base.schema import LeadingAxes, Shape, check_mask
from jreplay._base.signals import Deferred
from jreplay._core import access, neighbours, verbs
from jreplay._core.buffer import Buffer, check_buffer, check_sampler
from jreplay._core.config import check_streams
from jreplay._core.contents import episodes_through
from jreplay._core.mixing import check_several
from jreplay._debug.plot import plot
from jreplay._memory import copying, mixing, placement, recording
from jreplay._memory.actors.hub import Hub
from jreplay._memory.actors.server import Server
from jreplay._memory.actors.writer import Writer
from jreplay._memory.calls import change
from jreplay._memory.codec import Codec
from jreplay._memory.drawing import Request, Sizes
from jreplay._memory.filling import Filling
from jreplay._memory.gate import Gate, refuse_sending
from jreplay._memory.inputs import check_untraced, example_from, host_copy, read_on_host
from jreplay._memory.keys import Keys
from jreplay._memory.learning import LearnStep, compiled, detached_state, with_burn_in
from jreplay._memory.limiter import RateLimit, check_limit
from jreplay._memory.options import NO_VIEW, Options
from jreplay._memory.saving import Saves, most_bytes_held
from jreplay._memory.state import State
from jreplay._samplers.base import Sampler
from jreplay._samplers.uniform import Uniform
from jreplay._saving import verbs as checkpoint
from jreplay._stores.eviction import Overwrite, WhenFull
from jreplay._views.base import View
from jreplay._views.sequences import Sequences

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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

    def __init__(
        self,
        capacity: int | float | None,
        *,
        example: PyTree = None,
        seed: int | None = None,
        device: Any = None,
        streams: int | tuple[int, ...] = (),
        view: View = NO_VIEW,
        sampler: Sampler = Uniform(),
        when_full: WhenFull = Overwrite(),
        sharding: NamedSharding | None = None,
        directory: str | os.PathLike[str] | None = None,
        compress: bool = False,
        samples_per_insert: float | RateLimit | None = None,
    ) -> None:
        self._gate = Gate(check_limit(samples_per_insert))
        self._keys, self._sizes = Keys(seed, is_sharded=sharding is not None), Sizes()
        self._options = Options(
            capacity, streams, view, sampler, when_full, sharding, device, directory, compress
        )
        self._state: State | None = None
        self._saves = Saves()
        self._guard()
        if example is not None:
            with self._filling():
                self._state = self._options.new_state(example)

    def _guard(self) -> None:
        """Refuses two calls that would seem to work on this memory, and work on another."""
        refuse_sending(type(self))
        self.load = _refuse_load  # type: ignore[method-assign]

    @contextlib.contextmanager
    def _filling(self) -> Iterator[None]:
        """Surrounds the making of a new memory's state. If that fails, its directory is freed."""
        try:
            yield
        except BaseException:
            self.close()
            raise
        with self._gate.lock:
            self._gate.restart(self._existing("A new memory").stored())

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
        check_buffer(buffer)
        memory = cls(
            None,
            seed=seed,
            device=device,
            sharding=placement.sharding_of(buffer),
            directory=directory,
            compress=compress,
            samples_per_insert=samples_per_insert,
        )
        with memory._filling():
            memory._state = memory._options.state_holding(buffer)
        return memory

    @property
    def capacity(self) -> int | None:
        return self._options.capacity

    @property
    def streams(self) -> Shape:
        return self._options.streams

    @property
    def view(self) -> View:
        return host_copy(self._options.view)

    @property
    def sampler(self) -> Sampler:
        return host_copy(self._options.sampler)

    def save(self, path: str | os.PathLike[str], *, wait: bool = True) -> Future[None] | None:
        """Writes a checkpoint, as `jreplay.save` does, with the key and whether the memory grows.

        Other threads wait meanwhile. It may be called from a signal handler, or at exit.

        Args:
            path: As in `jreplay.save`.
            wait: With False, it copies what has changed and returns a `Future`, and the files are
                written in the background. The checkpoint is the memory as it was at this call. A
                failure that you do not take from the future is raised by the next `save`, once
                that has done its own work, or by `close`, or at exit.

        Examples:
            >>> import tempfile
            >>> memory = jreplay.Memory(100)
            >>> memory.add(1)
            >>> with tempfile.TemporaryDirectory() as path:
            ...     saving = memory.save(path, wait=False)
            ...     memory.add(2)
            ...     saving.result()
            ...     print(jreplay.Memory.load(path).contents())
            [1]
        """
        wait = checks.switch("wait", wait)
        with self._gate.lock:
            self._gate.settle()
        if versions.is_transforming():
            # A signal handler has interrupted JAX's tracing, of which a new thread knows nothing.
            with self._gate.lock, Deferred(), ThreadPoolExecutor(1) as pool:
                return pool.submit(self._save, path, wait).result()
        with self._gate.lock, Deferred(interruptible=True):
            return self._save(path, wait)

    def _save(self, path: str | os.PathLike[str], wait: bool) -> Future[None] | None:
        stage = (state := self._existing("save")).stage
        with versions.without_mesh(), stage.own_settings(), self._saves.after_the_last():
            with Deferred():
                buffer = stage.buffer()
            facts: dict[str, Any] = {"key": self._keys.words, "grows": self.capacity is None}
            if self._sizes.uses:
                facts["sizes"] = list(self._sizes.uses.items())
            most_held = 0 if wait else most_bytes_held(may_exceed_ram=state.codec is not None)
            with contextlib.ExitStack() as stack:
                finish = checkpoint.begin(
                    stack, path, buffer, facts, state.codec, stage.history, most_held
                )
                if wait:
                    return finish()
                with Deferred():  # The stack must not be left without an owner.
                    return self._saves.start(path, finish, stack.pop_all())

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
        if isinstance(like, Memory):
            with like._gate.alone():  # Another thread's next write would delete the arrays.
                device, like = device or like._options.device, like._existing("like").outline()
        memory = cls(
            None,
            device=device,
            sharding=placement.sharding_of(like),
            directory=directory,
            compress=compress,
            samples_per_insert=samples_per_insert,
        )
        options = memory._options
        codec_for = functools.partial(Codec, storage=options.storage) if options.storage else None
        with memory._filling():
            with placement.default_device(options.device):
                buffer, facts, codec = checkpoint.read(path, like, True, codec_for)
            check_buffer(buffer)
            memory._state = options.state_owning(buffer, codec)
        if facts is not None:
            memory._keys.words, memory._sizes = facts["key"], Sizes(facts.get("sizes", ()))
            options.capacity = None if facts["grows"] else options.capacity
        return memory

    def to_buffer(self) -> Buffer:
        """Returns a copy of the buffer, on the default device, for use with the pure functions."""
        with self._gate.alone():
            self._gate.settle()
            device = self._options.device and placement.default()
            return self._existing("to_buffer").copy_of_buffer(device)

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

    def record(
        self,
        env: Any,
        *,
        extras: Callable[[dict[str, Any]], PyTree] | None = None,
        terminal_on_life_loss: bool = False,
        stream: int | None = None,
    ) -> Any:
        """Wraps a Gymnasium environment, single or vector, so that each of its steps is stored.

        An unused memory takes its streams and shapes from the environment. If it was made without
        a `view`, it gets `Transitions()`. Under a view with `stack`, the environment must give
        stacks of that size: each frame is stored once, and the view gets their padding.
        Steps inside `with env.paused():` are not stored. It needs the extra `gymnasium`.

        Args:
            env: A `gymnasium.Env` or `VectorEnv`, with all the wrappers that change what the agent
                sees, does or earns.
            extras: Called with the `info` of each step, before `step` returns. Its result is stored
                as the step's `extras`. For a vector environment, its leaves are `[num_envs, ...]`.
            terminal_on_life_loss: Store a step at which `info["lives"]` falls as terminated, while
                the game goes on. Under a view with `stack`, the agent's stack starts anew there.
            stream: The first of the streams to write, if several recorders share the memory.

        Examples:
            >>> import gymnasium as gym
            >>> memory = jreplay.Memory(1000)
            >>> env = memory.record(gym.make("CartPole-v1"))
            >>> obs, info = env.reset(seed=0)
            >>> obs, reward, terminated, truncated, info = env.step(1)
            >>> print(len(memory), (memory.sample(1).data.next_obs == obs).all())
            1 True
        """
        check_untraced()
        return recording.record(
            recording.Streams(self, recording.check_stream(stream)),
            env,
            extras,
            terminal_on_life_loss,
        )

    def writer(self, stream: int | None = None) -> Writer:
        """Returns a `Writer`, with which an actor adds to this memory from any thread or process.

        Args:
            stream: By default the writer hands over whole episodes, or under `Items` each item, so
                any number of writers share the streams. With the flat index of a stream, it writes
                that one step by step, as a task without an end needs.

        Examples:
            >>> memory = jreplay.Memory(100)
            >>> with memory.writer() as writer:
            ...     writer.add(7)
            >>> print(memory.contents())
            [7]
        """
        with self._gate.alone():
            return Hub.of(self).writer(stream)

    def serve(self, host: str, port: int, *, key: str | bytes) -> Server:
        """Lets writers on other machines `connect`, until the server or the memory is closed.

        The traffic is not encrypted.

        Args:
            host: The only name or address to listen on.
            port: With 0, the system picks one, which the server's `address` tells.
            key: The secret that each writer must know.

        Examples:
            >>> memory = jreplay.Memory(100)
            >>> with memory.serve("127.0.0.1", 0, key="a long secret") as server:
            ...     with jreplay.connect(server.address, key="a long secret") as writer:
            ...         writer.add(7)
            >>> len(memory)
            1
        """
        with self._gate.alone():
            return Hub.of(self).serve(host, port, key)

    def _write(
        self, items: PyTree, mask: Any, priority: Any, timeout: float | None, *, timed: bool
    ) -> None:
        check_untraced(items, mask, priority)
        gate, options = self._gate, self._options
        with gate.lock:
            if gate.limit or gate.is_closed or timeout is not None:
                gate.wait("add", timeout, self._is_empty)
            if gate.writers:
                gate.writers.check_free(mask, timed=timed)
            state = self._state or options.new_state(example_from(items, options.streams, timed))
            args = items, mask, priority, timed, options.capacity is None
            if gate.limit is None:
                count = state.write(*args)
            else:
                with Deferred():  # No interruption may come between a write and its count.
                    gate.count(added=(count := state.write(*args)))
                    self._state = state
            self._state = None if gate.is_closed else state  # A signal handler may have closed it.
            state.review(count)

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
        with self._gate.lock:
            self._gate.wait("sample", timeout, self._is_empty)
            with Deferred():
                own, request = self._request(batch_size, beta, n, gamma)
                batch = own.draw(request)
                self._drew(request)
                return batch

    def _drew(self, request: Request) -> None:
        self._keys.advance()
        if self._gate.limit:
            self._gate.count(drawn=math.prod(request.shape))

    def _request(
        self, batch_size: Any, beta: Any, n: Any = None, gamma: Any = None, *, place: int = 0
    ) -> tuple[State, Request]:
        if (state := self._state) is not None:
            config = state.stage.config
            shape, *rest = verbs.check_sample(config, state.view, batch_size, beta, n, gamma)
            if not state.stage.tally.is_empty():
                # The first rows of a sharded batch are those of the first shard, and those of a
                # user's sampler may be no fair sample either.
                may_cut = config.mesh is None and not self._options.sampler._is_user_written()
                drawn = self._sizes.to_draw(shape) if may_cut else shape
                return state, Request(self._keys.next(place), shape, drawn, *rest)
        self._gate.check_open()  # A signal handler may have closed it.
        raise ValueError(
            "The memory is empty: it has nothing to draw. Wait until len(memory) > 0. A step "
            "counts once its window is complete or its episode has ended."
        )

    def learn(
        self,
        step: LearnStep,
        state: PyTree,
        batch_size: int | tuple[int, int],
        *,
        beta: ArrayLike | None = None,
        n: ArrayLike | None = None,
        gamma: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> tuple[PyTree, PyTree]:
        """Draws a batch, learns from it, and writes the errors back as priorities.

        In a loop, this soon becomes one call into JAX together with the `add` before it. If `step`
        raises, the memory is whole, and no priority has changed.

        Args:
            step: `step(state, batch, key)` returns the new state, the errors `[B]` or None, and
                anything else, as `dqn.learn` does. It is compiled as by `jax.jit`. So define it
                once, outside your loop, and put all that changes into `state`. Under `Sequences`,
                a step with an argument `burn_in` gets the view's. Under `KeepBest(by="score")`,
                the errors must be None.
            state: Any pytree of arrays. It is not donated.
            batch_size: As in `sample`.
            beta: As in `sample`.
            n: As in `sample`.
            gamma: As in `sample`.
            timeout: As in `sample`.

        Returns:
            The new state, and the third result of `step`.

        Examples:
            >>> def step(mean, batch, key):
            ...     errors = batch.data - mean
            ...     return mean + 0.5 * errors.mean(), errors, None
            >>> memory = jreplay.Memory(100, sampler=jreplay.Prioritized())
            >>> memory.add(8.0)
            >>> mean, _ = memory.learn(step, 0.0, 32)
            >>> print(mean, memory.stats().max_priority)
            4.0 8.0
        """
        check_untraced(state, beta, n, gamma)
        if not callable(step):
            raise TypeError(f"step must be a function (state, batch, key), got {step!r}.")
        if isinstance(view := self._options.view, Sequences):
            step = with_burn_in(step, view.burn_in)
        with self._gate.lock:
            self._gate.wait("sample", timeout, self._is_empty)
            with Deferred():
                own, request = self._request(batch_size, beta, n, gamma)
                if result := own.learn(step, state, request):
                    self._drew(request)
                    return result
                batch = own.draw(request)
                self._drew(request)
        # Other threads may add meanwhile, and Ctrl-C may stop the step.
        run = compiled(step, own.config.has_scores)
        state, errors, aux, risk = run(detached_state(state), batch, request.key)
        if errors is not None:
            self.update(batch.id, errors if risk is None else jax.block_until_ready(errors))
        return state, aux

    def update(self, id: ArrayLike, priority: ArrayLike, *, mask: ArrayLike | None = None) -> None:
        """Sets the priorities `[B]` of drawn rows, as `jreplay.update` does."""
        check_untraced(id, priority, mask)
        state = self._state
        if state and state.stage.is_on_host and hasattr(priority, "block_until_ready"):
            priority.block_until_ready()  # Here, other threads need not wait for the learner too.
        with self._gate.lock:
            self._existing("update").update(id, priority, mask)

    @staticmethod
    def sample_mixed(
        memories: Sequence["Memory"],
        sizes: Sequence[int],
        *,
        beta: ArrayLike | None = None,
        batches: int | None = None,
        total: int | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Draws from several memories, as `jreplay.sample_mixed` does.

        It raises if a memory is empty, unless its size in `sizes` is 0. It waits for each memory
        that has `samples_per_insert`, for up to `timeout` seconds. Give `total` if the sizes change
        from call to call, and nothing is compiled again.

        Examples:
            >>> offline, online = jreplay.Memory(10), jreplay.Memory(10)
            >>> offline.add(1)
            >>> online.add(2)
            >>> print(jreplay.Memory.sample_mixed((offline, online), (2, 2)).data)
            [1 2 1 2]
        """
        check_untraced(beta, sizes)
        return mixing.sample(_check_memories(memories), sizes, beta, batches, total, timeout)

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
        mixing.update(_check_memories(memories), id, priority, mask)

    def entries(self, id: ArrayLike | None = None) -> Entries:
        """Returns what `jreplay.entries` does."""
        check_untraced(id)
        return self._ask(access.entries, None if id is None else verbs.check_id(id))

    def read(self, id: ArrayLike) -> Batch:
        """Returns the rows with these ids, as `jreplay.read` does."""
        check_untraced(id)
        with self._gate.alone():
            batch = self._existing("read").read(verbs.check_id(id), self._keys.next())
            if self._options.view._reads_at_random:
                self._keys.advance()
            return batch

    def newest(self, count: int = 1) -> jax.Array:
        """Returns the ids of each stream's newest entries, as `jreplay.newest` does."""
        check_untraced()
        with self._gate.alone():
            state = self._existing("newest")
            count = neighbours.check_newest(state.config, count)
            return state.ask(neighbours.newest_ids, count=count)

    def shift(self, id: ArrayLike, steps: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """Returns the ids of neighbouring entries and their distances, as `jreplay.shift` does."""
        check_untraced(id, steps)
        with self._gate.alone():
            state = self._existing("shift")
            id, steps, reach = neighbours.check_shift(state.config, id, steps)
            return state.ask(neighbours.shifted_ids, id, steps, reach=reach)

    def remove(self, id: ArrayLike) -> None:
        """Takes out these items, or their whole episodes, as `jreplay.remove` does."""
        check_untraced(id)
        with self._gate.alone():
            self._gate.settle()
            self._options.note_cut(self._existing("remove").remove(verbs.check_id(id)))

    def rewrite(self, id: ArrayLike, values: PyTree, *, mask: ArrayLike | None = None) -> None:
        """Replaces stored fields, as `jreplay.rewrite` does."""
        check_untraced(id, values, mask)
        with self._gate.alone():
            self._existing("rewrite").rewrite(id, values, mask)

    def plot(self) -> "Figure":
        """Returns what `jreplay.plot` does."""
        with self._gate.alone():
            return plot(self._existing("plot").stage.buffer())

    def pop(self, count: int) -> Batch:
        """Removes and returns each stream's oldest items, as `jreplay.pop` does."""
        check_untraced()
        with self._gate.alone():
            return self._existing("pop").pop(count)

    def clear(self) -> None:
        """Empties the memory, as `jreplay.clear` does."""
        check_untraced()
        with self._gate.alone():
            self._gate.settle()
            if self._state is not None:
                self._state.clear()
            self._gate.restart(0)
            self._options.note_cut(np.ones(self.streams, bool))

    def close(self) -> None:
        """Frees the data and empties `directory`. Waits, and all later calls, raise `ClosedError`.

        Leaving a `with memory:` block does the same. To keep the data, call `save` first. This
        waits for a save in the background.
        """
        with self._gate.lock, Deferred():
            self._gate.close()
            self._state = None
            if self._gate.writers:
                self._gate.writers.close()
            if self._options.storage:
                self._options.storage.close()
        self._saves.report()

    def __enter__(self) -> Self:
        self._gate.check_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def truncate(self, *, mask: ArrayLike | None = None) -> None:
        """Ends open episodes, as `jreplay.truncate` does."""
        check_untraced(mask)
        with self._gate.alone():
            self._gate.settle()
            flags = check_mask(mask, LeadingAxes(self.streams, timed=False), read_on_host)
            flags = np.ones(self.streams, bool) if flags is None else flags
            if self._state is not None:
                self._state.truncate(flags)
                self._options.note_cut(flags)

    def resize(
        self, capacity: int | float | None, *, streams: int | tuple[int, ...] | None = None
    ) -> None:
        """Does what `jreplay.resize` does. A capacity of None lets the memory grow from now on."""
        check_untraced()
        with self._gate.alone():
            shape = self.streams if streams is None else check_streams(streams)
            capacity = self._options.check_capacity(capacity, shape)
            if self._gate.writers and streams is not None:
                self._gate.writers.check_unclaimed()
            if self._state is not None and streams is not None:
                self._state = self._state.restreamed(capacity, shape)
                self._options.note_cut(np.ones(self.streams, bool))
            elif self._state is not None and capacity is not None:
                self._state.resize(capacity)
            self._options.capacity, self._options.streams = capacity, shape

    def set_sampler(self, sampler: Sampler) -> None:
        """Draws by another law from now on, as after `jreplay.with_sampler`."""
        check_untraced(sampler)
        with self._gate.alone():
            sampler = check_sampler(sampler, self._options.rule)
            if self._state is not None:
                self._state.stage.run(change(verbs.with_sampler, sampler))
            self._options.sampler = sampler

    def __len__(self) -> int:
        with self._gate.lock, Deferred():
            self._gate.check_open()
            return 0 if self._state is None else self._state.stage.tally.size()

    def is_full(self) -> bool:
        """Whether every stream has filled its share. A memory that grows never has."""
        with self._gate.alone():
            if self._state is None or self.capacity is None:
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
        with self._gate.alone():
            self._gate.settle()
            return self._existing("contents").contents()

    def episodes(self) -> Iterator[Step]:
        """Yields what `jreplay.episodes` does. It raises if the memory is written to meanwhile."""
        with self._gate.alone():
            self._gate.settle()
            state = self._existing("episodes")
            version = state.version

        def unchanged(function: Callable[..., Any]) -> Any:
            with self._gate.alone():
                if self._state is not state or state.version != version:
                    raise RuntimeError(
                        "The memory has changed while its episodes were being read. Make a list of "
                        "them first, or read those of to_buffer()."
                    )
                return function(state.stage.buffer())

        episodes, codec = episodes_through(unchanged), state.codec
        return (
            episodes
            if codec is None
            else (unchanged(lambda _, x=x: codec.decode(x)) for x in episodes)
        )

    def _as_receiver(self) -> Filling:
        check_untraced()
        with self._gate.alone():
            return Filling(self)

    def __repr__(self) -> str:
        if self._gate.is_closed:
            return "Memory(closed)"
        with self._gate.alone():
            if self._state is None:
                return f"Memory(size=0, capacity={self.capacity}, no example yet)"
            growing = ", growing" if self.capacity is None else ""
            return f"Memory({self._state.describe()}{growing})"

    def __copy__(self) -> Self:
        return self._revived(copying.snapshot(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The buffer is a copy already, and it and the options may name devices."""
        snapshot = copying.snapshot(self)
        own = {name: snapshot.pop(name) for name in ("_buffer", "_options")}
        return self._revived(copy.deepcopy(snapshot, memo) | own)

    def _revived(self, snapshot: dict[str, Any]) -> Self:
        memory = type(self).__new__(type(self))
        memory.__setstate__(snapshot)
        return memory

    def __getstate__(self) -> dict[str, Any]:
        if self._options.sharding is not None:
            raise TypeError("A sharded Memory cannot be pickled, as its devices cannot. Use save.")
        return copying.snapshot(self)

    def __setstate__(self, snapshot: dict[str, Any]) -> None:
        vars(self).update(copying.revived(snapshot))
        self._guard()

    def _is_empty(self) -> bool:
        with Deferred():
            return self._state is None or self._state.stage.tally.is_empty()

    def _ask(self, verb: Callable[..., Any], *args: Any) -> Any:
        with self._gate.alone():
            return self._existing(verb.__name__).ask(verb, *args)

    def _existing(self, method: str) -> State:
        self._gate.check_open()
        if self._state is None:
            raise ValueError(
                f"{method} needs to know what the memory stores. "
                "Add an item first, or pass example."
            )
        return self._state


def _check_memories(memories: Any) -> Sequence[Memory]:
    for memory in check_several("memories", memories):
        checks.instance("Each of memories", memory, Memory, "a Memory")
    return memories


def _refuse_load(*_: Any, **__: Any) -> Any:
    """Hides the class method on an instance, where it would seem to load in place."""
    raise TypeError("load returns a new memory. Write memory = jreplay.Memory.load(path).")
