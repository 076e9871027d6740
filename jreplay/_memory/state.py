"""The verbs of a memory that knows its shapes. Each keeps the tally in step with the buffer.

The caller holds the memory's lock. `write` and `update` may be interrupted anywhere. The others
need signal handlers to be `Deferred`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jreplay._base import versions
from jreplay._base.pytree import PyTree
from jreplay._base.records import Batch, Entries
from jreplay._base.schema import Shape, as_array
from jreplay._base.signals import Deferred
from jreplay._base.warn import warn
from jreplay._core import access, resizing, verbs
from jreplay._core.buffer import Buffer
from jreplay._core.config import Config, check_capacity
from jreplay._core.contents import contents
from jreplay._memory import calls, tally
from jreplay._memory.calls import Call
from jreplay._memory.continuity import Joins
from jreplay._memory.inputs import FewShapes, read_on_host, to_host
from jreplay._memory.packing import MOST_BYTES
from jreplay._memory.placement import check_room, moved
from jreplay._memory.staging import Stage
from jreplay._samplers.base import Sampler
from jreplay._views.base import EpisodeView
from jreplay._views.items import Items

_LARGE_LEAF = 2**18
"""The bytes from which a leaf is worth leaving on its device."""
_FIRST_REVIEW = 8
_ROW_BYTES = 25
"""What a row of a batch has besides its data."""

_copied = jax.jit(lambda arrays: jax.tree.map(jnp.copy, arrays))


class State:
    """`buffer` must be the only owner of its arrays, and on `device` if that is given."""

    offload: Any = None

    def __init__(self, buffer: Buffer, device: Any, *, is_new: bool = False) -> None:
        self._device, self._streams = device, math.prod(buffer.streams)
        self.view = jax.tree.map(lambda setting: to_host(setting).copy(), buffer.view)
        self._is_episodic = isinstance(self.view, EpisodeView)
        self.stage = Stage(buffer, is_episodic=self._is_episodic)
        self._writes_on_device, self._updates_on_device = FewShapes(), FewShapes()
        self._written, self._next_review = 0, float(_FIRST_REVIEW)
        self._start_counting()
        if not is_new:
            self._take_census()

    @property
    def config(self) -> Config:
        """The buffer's config, with the schema of what the user writes."""
        return self.stage.config

    def _with_buffer(self, buffer: Buffer) -> "State":
        return State(buffer, self._device)

    def _start_counting(self) -> None:
        self.stage.tally = tally.of_nothing(self.view, self.stage.config.slots, self._streams)
        if self.stage.joins:
            self.stage.joins.clear()
        self._room = 0
        """Every stream has at least this much space, known without asking the tally."""

    def _take_census(self) -> None:
        census = jax.tree.map(to_host, verbs.census(self.stage.buffer()))
        self._start_counting()
        self.stage.tally = tally.of_census(self.view, self.stage.config.slots, census)
        if self.stage.joins:
            self.stage.joins.resume(census.newest_obs, census.elapsed > 0)

    def write(self, items: PyTree, mask: Any, priority: Any, *, timed: bool, grows: bool) -> int:
        """Returns the number of items that the mask let in."""
        stage, is_bare = self.stage, not timed and mask is None and priority is None
        if is_bare and (call := stage.packer.exact(items)):
            steps, writes = 1, [call]
        else:
            args, is_on_device = self._checked(items, mask, priority, timed)
            if not (steps := len(args[0][0]) if timed else 1):
                return 0
            writes = [] if is_on_device else stage.packer.writes(*args, steps)
        flags = None if writes else stage.packer.flags(steps, args[0], args[1])
        count = sum([x.mask.count(1) for x in [flags, *(call.flags for call in writes)] if x])
        if writes and stage.joins and not stage.joins.is_known:
            with Deferred():
                self._resume_joins(stage.joins)
        if grows:
            self._reserve(steps * self.view._slots_per_step)
        if flags:
            self._write_from_device(args, flags, timed)
        elif len(writes) == 1:
            stage.append(writes[0], steps)
        else:
            self._write_in_parts(writes)
        return count

    def _checked(
        self, items: PyTree, mask: Any, priority: Any, timed: bool
    ) -> tuple[tuple[list[Any], Any, Any], bool]:
        """Returns the arguments of a write, and whether any was left on its device."""
        on_device = []

        def read(name: str, value: Any) -> Any:
            array = as_array(name, value)
            if isinstance(array, np.ndarray):
                return array
            is_large = array.size * array.dtype.itemsize >= _LARGE_LEAF
            if is_large and self._writes_on_device.admit(array.shape[:timed]):
                on_device.append(name)
                return array
            return to_host(array)

        args = verbs.check_write(self.stage.config, items, mask, priority, timed=timed, read=read)
        return args, bool(on_device)

    def _resume_joins(self, joins: Joins) -> None:
        joins.resume(
            *jax.tree.map(to_host, self.stage.run(calls.other(calls.READ, _open_episodes)))
        )

    def review(self, written: int) -> None:
        """Says once if most steps break. Looking counts the staged writes, so it does so seldom."""
        self._written += written
        if self._written >= self._next_review and (joins := self.stage.joins):
            with Deferred():
                self.stage.count()
            is_usual = 2 * joins.breaks > joins.steps
            self._next_review = math.inf if is_usual else 2 * self._written
            if is_usual:
                warn(
                    f"In {joins.breaks:,} of {joins.steps:,} steps, obs is not the next_obs of the "
                    "step before, so each began a new episode and takes two slots. If they are "
                    "shuffled, use view=Items(). If you normalize, store the raw observations. If "
                    "obs is to replace next_obs, give the view check_joins=False."
                )

    def _reserve(self, needed: int) -> None:
        """Grows the buffer if a write of so many slots could drop anything."""
        if self._room < needed:
            with Deferred():
                config, used = self.stage.config, int(self.stage.tally.used().max())
                if config.slots - used < needed:
                    wanted = max(2 * config.slots, config.slots + needed) * self._streams
                    # The user asked for no resize, so ids drawn before it must still work.
                    self._reslot(check_capacity(wanted, config.streams, self.view), keep_ids=True)
                    self.stage.tally.grow(self.stage.config.slots)
                self._room = self.stage.config.slots - used
        self._room -= needed

    def _write_in_parts(self, writes: list[Call]) -> None:
        with Deferred():
            self.stage.run()
            self._check_room(8 * MOST_BYTES)
            while writes:
                self.stage.append(writes.pop(0))
                self.stage.run()

    def _write_from_device(self, arrays: tuple[Any, ...], flags: tally.Flags, timed: bool) -> None:
        """Runs at once, because the user may donate these arrays next."""
        with Deferred():
            stage, arrays = self.stage, self._here(arrays)
            if stage.joins:
                breaks = stage.run(calls.other(calls.READ, verbs.breaks, *arrays[:2], timed=timed))
                flags = flags._replace(breaks=to_host(breaks).tobytes())
            stage.run(calls.other(calls.CHANGE, verbs.write, *arrays, timed=timed))
            stage.tally.write(flags)
            if stage.joins:
                stage.joins.skip(flags)

    def update(self, id: Any, priority: Any, mask: Any) -> None:
        id, priority, mask = verbs.check_update(id, priority, mask)
        if not priority.size or not self.stage.uses_priorities:
            return
        is_on_host = isinstance(priority, np.ndarray) and (
            mask is None or isinstance(mask, np.ndarray)
        )
        is_at_hand = is_on_host and self.stage.config.layout.is_for_host
        call = None if is_at_hand else self._update_on_device(id, priority, mask)
        if call is None:
            if not is_on_host:
                id, priority, mask = verbs.check_update(id, priority, mask, read_on_host)
            id = to_host(id) if mask is None else to_host(id) * mask[..., None]
            call = calls.update(id, priority)
        self.stage.append(call)

    def _update_on_device(self, id: Any, priority: Any, mask: Any) -> Call | None:
        """Copies the arguments where they are, without waiting for them, if the buffer is there."""
        places = [x.sharding for x in (id, priority, mask) if isinstance(x, jax.Array)]
        # Only then is the staged call sure to be accepted. On a mesh it might be refused too late.
        if not places or any(
            isinstance(place, NamedSharding) or place.device_set != self.stage.devices
            for place in places
        ):
            return None
        if versions.has_mesh() or not self._updates_on_device.admit(priority.shape):
            return None
        if isinstance(priority, np.ndarray) and mask is None:
            return calls.update_by_ids(_copied(id), priority)
        return calls.other(calls.CHANGE, verbs.reprioritize, *_copied((id, priority, mask)))

    def draw(self, shape: Shape, key: int, beta: Any, overrides: dict[str, Any]) -> Batch:
        self._check_batch(math.prod(shape))
        return self.stage.run(calls.draw(shape, key, beta, overrides))

    def entries(self, id: Any) -> Entries:
        id = None if id is None else self._here(verbs.check_id(id))
        return self.stage.run(calls.other(calls.READ, access.entries, id))

    def read(self, id: Any, key: int) -> Batch:
        id = verbs.check_id(id)
        self._check_batch(id.size // 2)
        words = np.array(divmod(key, 2**32), np.uint32)
        return self.stage.run(calls.other(calls.READ, _read, self._here(id), words))

    def rewrite(self, id: Any, values: PyTree, mask: Any) -> None:
        self._overwrite(*access.check_rewrite(self.config, self.view, id, values, mask))

    def _overwrite(self, *args: Any) -> None:
        """Runs at once, because the user may donate these arrays next."""
        self.stage.run(calls.other(calls.CHANGE, access.overwrite, *self._here(args)))

    def _here(self, arrays: PyTree) -> PyTree:
        return arrays if self._device is None else jax.device_put(arrays, self._device)

    def pop(self, count: int) -> Batch:
        count = verbs.check_pop(self.stage.config, count)
        if isinstance(self.view, Items):  # Otherwise the verb refuses, and says why.
            self._check_batch(count * self._streams)
        batch = self.stage.run(calls.other(calls.POP, verbs.pop, count=count))
        self.stage.tally.pop(count)
        return batch

    def _check_batch(self, rows: int) -> None:
        """Tracing a huge batch is slow and takes memory too, so this refuses it before."""
        if (nbytes := rows * (self.config.schema.nbytes + _ROW_BYTES)) > MOST_BYTES:
            self._check_room(nbytes)

    def _check_room(self, nbytes: int) -> None:
        check_room(nbytes // self.stage.config.peers.count, self.stage.devices)

    def clear(self) -> None:
        self.stage.run(calls.other(calls.CHANGE, verbs.clear))
        self._start_counting()

    def truncate(self, mask: np.ndarray) -> None:
        if self._is_episodic:
            self.stage.run(calls.other(calls.CHANGE, _truncate, mask))
            self.stage.tally.truncate(mask)
            if self.stage.joins:
                self.stage.joins.truncate(mask)

    def resize(self, capacity: int) -> None:
        self._reslot(resizing.check_resize(self.stage.buffer(), capacity), keep_ids=False)
        self._take_census()

    def restreamed(self, capacity: int | None, streams: Any) -> "State":
        """Returns the state of a memory with these streams. With no capacity, it keeps all."""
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
        return self._with_buffer(moved(dealt, self._device))

    def _reslot(self, slots: int, *, keep_ids: bool) -> None:
        self.stage.run(calls.other(calls.RESIZE, resizing.reslot, slots=slots, keep_ids=keep_ids))

    def set_sampler(self, sampler: Sampler) -> None:
        self.stage.run(calls.other(calls.REINDEX, verbs.with_sampler, sampler))

    def contents(self) -> PyTree:
        return contents(self.stage.buffer())

    def whole_buffer(self) -> Buffer:
        """Returns a buffer with all the data. The next change may delete its arrays."""
        return self.stage.buffer()

    def describe(self) -> str:
        return repr(self.stage.buffer()).removeprefix("Buffer(")[:-1]


def _truncate(buffer: Buffer, mask: jax.Array) -> Buffer:
    return verbs.truncate(buffer, mask=mask)


def _open_episodes(buffer: Buffer) -> tuple[PyTree, jax.Array]:
    census = verbs.census(buffer)
    return census.newest_obs, census.elapsed > 0


def _read(buffer: Buffer, id: jax.Array, key: jax.Array) -> Batch:
    return access.fetch(buffer, id, jax.random.wrap_key_data(key, impl="threefry2x32"))
