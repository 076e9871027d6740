"""The verbs of a memory that knows its shapes: checks, growth, and where arguments wait.

The caller holds the memory's lock. `write` and `update` may be interrupted anywhere. The others
need signal handlers to be `Deferred`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jreplay._base import versions
from jreplay._base.pytree import PyTree
from jreplay._base.records import Batch, Step
from jreplay._base.schema import Field, as_array, check_priority
from jreplay._base.signals import Deferred
from jreplay._base.warn import warn
from jreplay._core import access, resizing, verbs
from jreplay._core.buffer import Buffer, from_state, state_of
from jreplay._core.config import Config, check_capacity
from jreplay._core.contents import contents
from jreplay._memory import drawing, ending, placement
from jreplay._memory.calls import change, padded, read, usual_rows
from jreplay._memory.codec import Codec, saved_leaves
from jreplay._memory.drawing import Request
from jreplay._memory.inputs import FewShapes, host_copy, to_host
from jreplay._memory.keys import typed
from jreplay._memory.learning import LearnStep, detached_state, learn
from jreplay._memory.staging import Stage
from jreplay._memory.writes import MOST_BYTES, Intake, Write, flat
from jreplay._saving import verbs as checkpoint
from jreplay._views.items import Items

_LARGE_LEAF = 2**18
"""The bytes from which a leaf is worth leaving on its device."""
_FIRST_REVIEW = 8
_ROW_BYTES = 25
"""What a row of a batch has besides its data."""

_copied = jax.jit(lambda arrays: jax.tree.map(jnp.copy, arrays))


class State:
    """`buffer` must be the only owner of its arrays. With a codec, it holds what that keeps."""

    def __init__(
        self, buffer: Buffer, device: Any, codec: Codec | None, *, is_empty: bool = False
    ) -> None:
        self._device, self.codec = device, codec
        self.stage = Stage(placement.moved(buffer, device))
        self.view = host_copy(buffer.view)
        self._intake = Intake(self.config)
        self._writes_on_device, self._updates_on_device = FewShapes(), FewShapes()
        self._written, self._next_review = 0, float(_FIRST_REVIEW)
        self.writes = self._rewrites = 0
        self._returned: list[Any] = []
        self._recount(is_empty=is_empty)

    @property
    def config(self) -> Config:
        """The buffer's config, with the schema of what the user writes."""
        return self.codec.outer(self.stage.config) if self.codec else self.stage.config

    @property
    def version(self) -> Any:
        """Differs after anything that has changed or moved the data."""
        return self.writes, self._rewrites, self.stage.history

    def stored(self) -> int:
        """Returns the slots in use."""
        return int(self.stage.tally.used().sum())

    def _recount(self, *, is_empty: bool = False) -> None:
        self.stage.recount(is_empty=is_empty)
        self._room = 0
        """Every stream has at least this much space, known without asking the tally."""

    # Writing

    def write(self, items: PyTree, mask: Any, priority: Any, timed: bool, grows: bool) -> int:
        """Returns the number of items that the mask let in."""
        stage, is_bare = self.stage, not timed and mask is None and priority is None
        write, on_device = self._intake.exact(items) if is_bare else None, None
        if write is None:
            write, on_device = self._checked(items, mask, priority, timed)
        self.writes += 1
        if grows:
            self._reserve(write.steps * self.view._slots_per_step)
        if on_device:
            with Deferred():
                stage.write_now(write, self._here(on_device), timed=timed)
        elif self.codec and write.steps:
            with Deferred():  # A sweep by a signal handler would free the new rows.
                self._sweep(if_due=True)
                joins = stage.joins.within(write.only) if stage.checks_joins else None
                self._append(self.codec.encode(write, stage.streams, joins))
        elif write.steps == 1:
            stage.append(write)
        elif write.steps:
            self._append(write)
        if write.mask is None:
            return write.steps * (len(write.only) if write.only else stage.streams)
        return int(np.count_nonzero(write.mask))

    def _checked(self, items: PyTree, mask: Any, priority: Any, timed: bool) -> tuple[Write, Any]:
        """Returns the write. If a leaf stays on its device, it also returns the arguments."""
        staying = []

        def fetch(name: str, value: Any) -> Any:
            array = as_array(name, value)
            if isinstance(array, np.ndarray):
                return array
            is_large = array.size * array.dtype.itemsize >= _LARGE_LEAF
            if is_large and not self.codec and self._writes_on_device.admit(array.shape[:timed]):
                staying.append(name)
                return array
            return to_host(array)

        args = verbs.check_write(self.config, items, mask, priority, timed=timed, read=fetch)
        leaves, mask, _ = args
        steps = len(leaves[0]) if timed else 1
        if staying:
            return Write(steps, leaves, None if mask is None else flat(mask) != 0), args
        return Write.of(steps, *args), None

    def _append(self, write: Write) -> None:
        stage, most = self.stage, self.stage.most_steps(write)
        if write.steps <= most:
            return stage.append(write)
        with Deferred():
            stage.run()
            self._check_room(8 * MOST_BYTES)
            for start in range(0, write.steps, most):
                stage.append(write.part(start, most))
                stage.run()

    def make_room(self, slots: int) -> None:
        """Grows the buffer for so many more slots in each stream: if it is empty, just enough."""
        config, needed = self.stage.config, int(self.stage.tally.used().max()) + slots
        if needed > config.slots:
            needed = max(needed, config.slots * 5 // 4) if needed > slots else needed
            self._check_storage(capacity := needed * self.stage.streams)
            self._reslot(check_capacity(capacity, config.streams, self.view), keep_ids=True)
        self._room = 0

    def _reserve(self, needed: int) -> None:
        """Grows the buffer if a write of so many slots could drop anything."""
        if self._room < needed:
            with Deferred():
                config, used = self.stage.config, int(self.stage.tally.used().max())
                if config.slots - used < needed:
                    wanted = max(2 * config.slots, config.slots + needed) * self.stage.streams
                    # The user asked for no resize, so ids drawn before it must still work.
                    self._reslot(check_capacity(wanted, config.streams, self.view), keep_ids=True)
                self._room = self.stage.config.slots - used
        self._room -= needed

    def review(self, written: int) -> None:
        """Says once if most steps break. Looking counts the staged writes, so it does so seldom."""
        self._written += written
        if self._written >= self._next_review:
            with Deferred():
                breaks = self.stage.breaks()
            is_usual = 2 * breaks > self._written
            self._next_review = math.inf if is_usual else 2 * self._written
            if is_usual:
                warn(
                    f"In {breaks:,} of {self._written:,} steps, obs is not the next_obs of the "
                    "step before, so each began a new episode and takes two slots. If they are "
                    "shuffled, use view=Items(). If you normalize, store the raw observations. If "
                    "obs is to replace next_obs, give the view check_joins=False. If they come "
                    "from several environments, give each a stream or a writer of its own."
                )

    def update(self, id: Any, priority: Any, mask: Any) -> None:
        id, priority, mask = verbs.check_update(id, priority, mask)
        if not priority.size or not self.stage.uses_priorities:
            return
        in_jax = [x for x in (priority, mask) if x is not None and type(x) is not np.ndarray]
        if not self.stage.is_on_host and self._may_wait_on_device(id, priority, mask):
            return self.stage.append(change(verbs.reprioritize, *_copied((id, priority, mask))))
        if in_jax:
            priority = check_priority(to_host(priority))
            mask = None if mask is None else to_host(mask) != 0
        # An id of zeros names nothing, so it serves for masked rows and for padding.
        id = to_host(id) if mask is None else to_host(id) * mask[..., None]
        rows = usual_rows(priority.size)
        id, priority = id.reshape(-1, 2).copy(), priority.ravel()
        if rows > priority.size:
            id, priority = padded(id, rows), padded(priority, rows)
        self.stage.append(change(verbs.reprioritize, id, priority, None))

    def _may_wait_on_device(self, id: Any, priority: Any, mask: Any) -> bool:
        """Whether the arguments can be copied where they are, with no wait for their values."""
        places = [x.sharding for x in (id, priority, mask) if isinstance(x, jax.Array)]
        # A staged call must be sure to be accepted. On a mesh it might be refused too late.
        is_here = bool(places) and not any(
            isinstance(place, NamedSharding) or place.device_set != self.stage.devices
            for place in places
        )
        return is_here and not versions.has_mesh() and self._updates_on_device.admit(priority.shape)

    def rewrite(self, id: Any, values: PyTree, mask: Any) -> None:
        id, leaves, mask = access.check_rewrite(self.config, self.view, id, values, mask)
        self._rewrites += 1
        names = saved_leaves(self.config.schema, self.view)
        self.stage.history.note(arrays=[name for name in names if leaves[names[name]] is not None])
        if self.codec:
            self._sweep(if_due=True)
            leaves = self.codec.encode_values(leaves)
        # It runs at once, because the user may donate these arrays next.
        self.stage.run(change(access.overwrite, *self._here((id, leaves, mask))))

    def clear(self) -> None:
        self.stage.run(change(verbs.clear))
        self._recount(is_empty=True)
        self._sweep()

    def remove(self, id: Any) -> np.ndarray:
        """Flags the streams that lose an open episode. Like a resize, it donates nothing."""
        stage, id = self.stage, to_host(id).reshape(-1, 2)
        state_of(stage.buffer()).store.check_remove()
        was_open = stage.tally.open_streams()
        if len(id):
            stage.adopt(stage.run(read(resizing.without, padded(id, usual_rows(len(id))))))
            self._recount()
            self._sweep()
        return was_open & ~stage.tally.open_streams()

    def truncate(self, mask: np.ndarray) -> None:
        if self.stage.is_episodic:
            self.stage.truncate(mask)

    def end_episodes(self, mask: np.ndarray) -> None:
        """`truncate`, but where `Step`s are plain items, it sets the flag of the newest."""
        step = self.config.schema.tree()
        flags = (step.terminated, step.truncated) if isinstance(step, Step) else (None,)
        if self.stage.is_episodic:
            self.stage.truncate(mask)
        elif all(isinstance(flag, Field) and not flag.shape for flag in flags):
            self.stage.run(change(ending.flag_newest, mask))

    def _sweep(self, *, if_due: bool = False) -> None:
        if self.codec and (not if_due or self.codec.needs_sweep(self.stage.config.capacity)):
            with self.stage.own_settings():
                self.codec.sweep(self.stage.buffer())

    # Reading

    def ask(self, function: Callable[..., Any], *args: Any, **static: Any) -> Any:
        """Returns `function(buffer, *args, **static)`."""
        return self._delivered(self.stage.run(read(function, *self._here(args), **static)))

    def draw(self, request: Request) -> Batch:
        key, shape, drawn, beta, overrides = request
        self._check_batch(math.prod(drawn))
        if drawn != shape:  # Such sizes pass, so they are not worth a shared program.
            self.stage.run()
        batch = self.stage.run(read(drawing.draw, key, beta, overrides, shape=drawn))
        if drawn != shape:
            normalize = state_of(self.stage.buffer()).sampler._normalizes_batch
            with self.stage.shielded():
                batch = drawing.cut(batch, shape[0], self.view._batch_axis, normalize=normalize)
        return self._delivered(batch)

    def learn(self, step: LearnStep, state: PyTree, request: Request) -> Any:
        """Draws, steps and updates in one program. Returns None if they must go one by one."""
        key, shape, drawn, beta, overrides = request
        if self.codec or self._device or drawn != shape:
            return None
        # In a loop, the state is what the last turn returned, and so needs no checks.
        leaves, last = jax.tree_util.tree_leaves(state), self._returned
        sure = len(last) if len(leaves) == len(last) and all(map(operator.is_, leaves, last)) else 0
        state = state if sure else detached_state(state)
        call = change(learn, state, key, beta, overrides, step=step, shape=shape)
        del call.unsure[:sure]
        if call.unsure and not self._is_beside_buffer(call.unsure):
            return None
        result = self.stage.run_step(call, math.prod(shape) * self.stage.config.schema.nbytes)
        self._returned = jax.tree_util.tree_leaves(result[0]) if result else []
        return result

    def _is_beside_buffer(self, leaves: list[Any]) -> bool:
        """Arrays that are bound to another device would draw the whole buffer there."""
        places = {leaf.sharding for leaf in leaves if hasattr(leaf, "sharding")}
        return all(place.addressable_devices == self.stage.devices for place in places)

    def read(self, id: Any, key: np.ndarray) -> Batch:
        self._check_batch(id.size // 2)
        return self.ask(_fetch, id, key)

    def pop(self, count: int) -> Batch:
        count = verbs.check_pop(self.stage.config, count)
        if isinstance(self.view, Items):  # Otherwise the verb refuses, and says why.
            self._check_batch(count * self.stage.streams)
        batch = self.stage.run(change(verbs.pop, count=count))
        self.stage.tally.pop(count)
        return self._delivered(batch)

    def _delivered(self, result: PyTree) -> PyTree:
        """Returns the result with its large leaves, on the default device."""
        if self.codec:
            with self.stage.shielded():  # Or 64-bit leaves could be cut to 32 bits.
                result = self.codec.decode(result, jax.device_put)
        return result if self._device is None else jax.device_put(result, placement.default())

    def contents(self) -> PyTree:
        items = contents(self.stage.buffer())
        return self.codec.decode(items) if self.codec else items

    def copy_of_buffer(self, device: Any) -> Buffer:
        """Returns a buffer with all the data, in arrays of its own."""
        buffer = self.stage.buffer()
        if self.codec:
            self._check_room(buffer.capacity * self.codec.row_bytes)
            with self.stage.shielded():
                buffer = checkpoint.converted(buffer, self.config, self.codec.fetched)
        return placement.copied(buffer, device)

    def outline(self) -> Buffer:
        """Returns the user's buffer with only the shapes of its arrays, to load a checkpoint."""

        def outline(leaf: jax.Array) -> jax.ShapeDtypeStruct:
            sharding = None if self.config.mesh is None else leaf.sharding
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return from_state(self.config, state_of(jax.tree.map(outline, self.stage.buffer())))

    def describe(self) -> str:
        facts = repr(self.stage.buffer()).removeprefix("Buffer(").removesuffix(")")
        if self.codec:
            facts += f" and {self.codec.storage.describe(self.codec.nbytes)}"
        return facts

    # Changing the capacity

    def resize(self, capacity: int) -> None:
        self._check_storage(capacity)
        self._reslot(resizing.check_resize(self.stage.buffer(), capacity), keep_ids=False)
        self._sweep()

    def _reslot(self, slots: int, *, keep_ids: bool) -> None:
        """Donates nothing, so the old buffer outlives a failure."""
        self.stage.adopt(self.stage.run(read(resizing.reslot, slots=slots, keep_ids=keep_ids)))
        self._recount()

    def restreamed(self, capacity: int | None, streams: Any) -> "State":
        """Returns the state of a memory with these streams. With no capacity, it keeps all."""
        self._check_storage(capacity or 0)
        buffer = self.stage.buffer()
        shape = resizing.check_new_streams(buffer, streams)
        slots = buffer.capacity if capacity is None else check_capacity(capacity, shape, self.view)
        deal = resizing.plan_deal(buffer, shape, slots)
        if capacity is None:  # Planned with room for all in any one stream, it needs less.
            needed = self.stage.config.slots if deal is None else int(deal.slots.max())
            slots = max(needed, buffer.capacity // math.prod(shape), self.view._least_slots())
        nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(buffer))
        self._check_room(nbytes * slots * math.prod(shape) // buffer.capacity + 8 * MOST_BYTES)
        dealt = jax.block_until_ready(resizing.restream(buffer, shape, slots, deal))
        return State(dealt, self._device, self.codec)

    # Room

    def _here(self, arrays: PyTree) -> PyTree:
        return arrays if self._device is None else jax.device_put(arrays, self._device)

    def _check_batch(self, rows: int) -> None:
        """Tracing a huge batch is slow and takes memory too, so this refuses it before."""
        schema = self.codec.schema if self.codec else self.stage.config.schema
        if (nbytes := rows * (schema.nbytes + _ROW_BYTES)) > MOST_BYTES:
            self._check_room(nbytes)

    def _check_room(self, nbytes: int) -> None:
        placement.check_room(nbytes // self.stage.config.peers.count, self.stage.devices)

    def _check_storage(self, capacity: int) -> None:
        if self.codec and capacity > self.stage.config.capacity:
            self.codec.storage.check_room(self.codec.row_bytes, capacity, self.codec.nbytes)


def _fetch(buffer: Buffer, id: jax.Array, key: jax.Array) -> Batch:
    return access.fetch(buffer, id, typed(key))
