"""`save` and `load`. Both move a few slots of every stream at a time, to spare memory."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils

from jreplay._base import checks, versions
from jreplay._base.signals import Deferred
from jreplay._core.buffer import Buffer, from_state, state_of
from jreplay._core.config import Config, layout_on
from jreplay._core.shard import Shard
from jreplay._saving import arrays, claims, description, folder, parts, scalars
from jreplay._saving.placement import Placement
from jreplay._saving.structure import Json, check_known
from jreplay._stores.saved import Arrays
from jreplay._views.base import View

# A part is a 32nd of the buffer, but worth Orbax's fixed cost, and small for each process.
_PARTS, _LEAST_BYTES, _MOST_BYTES = 32, 2**25, 2**28


class Offload(Protocol):
    """Keeps a buffer's large leaves elsewhere. The checkpoint holds them like any other."""

    def outer(self, config: Config) -> Config: ...
    def inner(self, config: Config) -> Config: ...
    def fetched(self, part: Arrays) -> Arrays: ...
    def stowed(self, part: Arrays) -> Arrays: ...


def save(path: str | os.PathLike[str], buffer: Buffer) -> None:
    """Writes the buffer to a folder, in place of the checkpoint that is there.

    If the process is killed or the disk fills up, the earlier checkpoint stays loadable. A folder
    that holds anything but a checkpoint is refused. In a job of several processes, all of them
    call this with the same path.

    Args:
        path: The folder. It is created if need be. Its full path may hold no `[` or backslash.
        buffer: A buffer, sharded or not, or a stack of them from `vmap` or `pmap`. One that `load`
            could not rebuild, such as one with your own subclass of a sampler, is refused.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as path:
        ...     jreplay.save(path, jreplay.extend(jreplay.init(0, 10), jnp.arange(3)))
        ...     print(jreplay.contents(jreplay.load(path)))
        [0 1 2]
    """
    write(path, buffer, memory=None)


def load(path: str | os.PathLike[str], *, like: Buffer | None = None) -> Buffer:
    """Returns the buffer that `save` or `Memory.save` wrote.

    Args:
        path: The folder.
        like: A buffer made with the same arguments to `init`, but for `sharding`, which decides
            where the result goes. Its values are not read, so one from `jax.eval_shape` will do.
            Without it the result is not sharded, and items may be made only of dicts, lists,
            tuples and this package's records.

    Raises:
        OSError: There is no checkpoint, or it cannot be opened.
        ValueError: It is damaged, is beyond the limits, comes from a newer release, or does not
            match `like`.

    Examples:
        >>> import tempfile
        >>> like = jax.eval_shape(lambda: jreplay.init(0, 10))
        >>> with tempfile.TemporaryDirectory() as path:
        ...     jreplay.save(path, jreplay.extend(jreplay.init(0, 10), jnp.arange(3)))
        ...     print(jreplay.size(jreplay.load(path, like=like)))
        3
    """
    return read(path, like, may_have_grown=False)[0]


def write(path: Any, buffer: Buffer, memory: Json | None, offload: Offload | None = None) -> None:
    """Saves a buffer, and what a `Memory` knows besides."""
    root = folder.check_path(path, to_write=True)
    _check_on_hand(buffer)
    description.check_own_types(buffer)
    placement = Placement.of(buffer)
    if placement.processes != jax.process_count():
        raise ValueError(
            f"buffer lives in {placement.processes} of this job's {jax.process_count()} processes, "
            "but Orbax saves only what spans them all. Give init a sharding over every process."
        )
    # A signal handler that saved or loaded meanwhile would wait for this thread's own lock.
    with Deferred(interruptible=True), versions.without_mesh(), contextlib.ExitStack() as stack:
        config = offload.outer(placement.config) if offload else placement.config
        shard, width = placement.put(state_of(buffer)), _slots_per_part(buffer, placement, config)
        content = {
            "buffer": description.describe(from_state(config, state_of(buffer))),
            "scalars": scalars.describe(shard, placement),
            "memory": memory,
            "slots_per_part": width,
        }
        _check_loadable(shard, content, placement)
        token = _in_first_process(root, lambda: stack.enter_context(folder.saving(root)))
        data = folder.data_folder(root, token)
        checksums = {}
        for name, start, number in _plan(placement.config.slots, width):
            put = parts.write if number else parts.write_and_verify  # That part is tiny.
            part = _extract(placement, number, shard, start)
            checksums[name] = put(
                data / name, offload.fetched(part) if offload else part, placement
            )
            del part
        _in_first_process(root, lambda: folder.commit(data, content | {"parts": checksums}))


def read(
    path: Any,
    like: Buffer | None,
    may_have_grown: bool,
    offload_for: Callable[[Config, View], Offload] | None = None,
) -> tuple[Buffer, Json | None, Any]:
    """Returns a buffer, what its `Memory` knew besides, and what `offload_for` made."""
    root = folder.check_path(path, to_write=False)
    if like is not None:
        checks.instance("like", like, Buffer, "a Buffer from jreplay.init")
    if checks.is_traced(jax.device_put(0)):
        raise TypeError("load reads files, so it cannot run under jit or scan. Call it outside.")
    with Deferred(interruptible=True), versions.without_mesh(), folder.locked(root, to_write=False):
        manifest = folder.read_manifest(root)
        claims.check(root, manifest)
        saved, data = description.complete(manifest["buffer"]), root / manifest["data"]
        claims.check_window(root, saved)
        saved = saved if like is None else description.with_joins_of(like, saved)
        memory, checksums = manifest["memory"], manifest["parts"]
        placement = _target(root, saved, like, may_have_grown and memory and memory["grows"])
        known = placement.put(scalars.rebuild(manifest["scalars"], saved, placement))
        has_priorities, whole, offload = "priority" in checksums["slots-0"], placement, None
        outline = _blank.eval_shape(whole, has_priorities, known)
        plan = _plan(saved["slots"], manifest["slots_per_part"])
        expected = {
            n: _extract.eval_shape(whole, n, outline, np.int32(0)) for n in {n for *_, n in plan}
        }
        for name, _, number in reversed(plan):  # A false count of slots shows in the last part.
            check_known("array", checksums[name], expected[number])
            parts.check(data / name, expected[number])
        if offload_for is not None and not whole.stacked:
            offload = offload_for(whole.config, known["view"])
            placement = dataclasses.replace(whole, config=offload.inner(whole.config))
        shard = _blank(placement, has_priorities, known)
        for name, start, number in plan:
            part = parts.read(data / name, expected[number], checksums[name], placement)
            part = offload.stowed(part) if offload else part
            # Waiting keeps the next part from being read while this one is still held.
            shard = jax.block_until_ready(_insert(placement, number, shard, part, start))
            del part
        return from_state(placement.config, _reindex(placement, shard)), memory, offload


def converted(buffer: Buffer, config: Config, convert: Callable[[Arrays], Arrays]) -> Buffer:
    """Returns what saving and loading would, if `convert` made each part fit another schema."""
    source, shard = Placement.of(buffer), state_of(buffer)
    target = dataclasses.replace(source, config=config)
    known = {name: getattr(shard, name) for name in ("view", "sampler", "max_priority", "ignored")}
    result = _blank(target, shard.priority is not None, known)
    for _, start, number in _plan(config.slots, _slots_per_part(buffer, source, config)):
        part = convert(_extract(source, number, shard, start))
        result = jax.block_until_ready(_insert(target, number, result, part, start))
    return from_state(config, _reindex(target, result))


def _check_on_hand(buffer: Any) -> None:
    checks.instance("buffer", buffer, Buffer, "a Buffer (a Memory has its own save method)")
    for leaf in jax.tree.leaves(buffer):
        if checks.is_traced(leaf):
            raise TypeError(
                "save writes files, so it cannot run under jit, vmap or scan. Call it outside "
                "them: it takes a whole stack of buffers."
            )
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            raise TypeError(f"buffer must hold arrays, got a {type(leaf).__name__}.")
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise ValueError("buffer was donated. Save the one that the jitted function returned.")


def _check_loadable(shard: Shard, content: Json, placement: Placement) -> None:
    """Rehearses `load` on shapes alone, so that a bad checkpoint never replaces a good one."""
    manifest = json.loads(json.dumps(content))
    description.check_precision(manifest["buffer"])
    known = placement.put(scalars.rebuild(manifest["scalars"], manifest["buffer"], placement))
    blank = _blank.eval_shape(placement, shard.priority is not None, known)
    # As text, because JAX finds two structures equal even if their dataclasses differ.
    if str(jax.tree.structure(shard.store)) != str(jax.tree.structure(blank.store)):
        raise description.foreign_class("when_full", placement.config.when_full)
    found, wanted = (jax.tree.leaves((x.store, x.priority)) for x in (shard, blank))
    for got, want in zip(found, wanted, strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise ValueError(
                f"buffer has an array {got.dtype}{list(got.shape)} where init made "
                f"{want.dtype}{list(want.shape)}, so it could not be loaded. Leave the buffer out "
                "of any jax.tree.map that casts or slices your state."
            )


def _target(root: Path, saved: Json, like: Buffer | None, any_capacity: Any) -> Placement:
    """Decides where the buffer goes, or refuses."""
    description.check_precision(saved)
    if like is None:
        return _laid_out(Placement(description.rebuild_config(saved), tuple(saved["stacked"])))
    placement = Placement.of(like)
    slots = saved["slots"] if any_capacity else placement.config.slots
    if fault := description.difference(saved, description.describe(like) | {"slots": slots}):
        raise ValueError(
            f"like does not match the checkpoint at {root}: {fault}. Make like with the arguments "
            "of the saved buffer, and use resize or with_sampler after loading."
        )
    if placement.processes not in (1, jax.process_count()):
        raise ValueError(
            f"like must live in one process or in all {jax.process_count()}, "
            f"got {placement.processes}."
        )
    return _laid_out(placement, slots=slots)


def _laid_out(placement: Placement, **changes: Any) -> Placement:
    """Gives the buffer the layout of the devices that it goes to."""
    config = dataclasses.replace(placement.config, layout=layout_on(placement.sharding), **changes)
    return dataclasses.replace(placement, config=config)


def _slots_per_part(buffer: Buffer, placement: Placement, config: Config) -> int:
    """`config` is that of the parts, whose leaves may be larger than the buffer's."""
    total, slots = sum(leaf.nbytes for leaf in jax.tree.leaves(buffer)), config.slots
    total += config.capacity * max(config.schema.nbytes - placement.config.schema.nbytes, 0)
    wanted = min(max(total // _PARTS, _LEAST_BYTES), _MOST_BYTES * placement.processes)
    return -(-slots // min(-(-total // wanted), claims.MAX_PARTS))


def _plan(slots: int, width: int) -> list[tuple[str, np.int32, int]]:
    """Each part's name, first slot and number of slots. The streams' counters have none."""
    starts = range(0, slots, width)
    runs = [(f"slots-{i}", np.int32(at), min(width, slots - at)) for i, at in enumerate(starts)]
    return [("streams", np.int32(0), 0), *runs]


def _in_first_process(root: Path, step: Callable[[], int | None]) -> int:
    """Runs a step once in the job. Every process gets its result, or raises if it failed."""
    outcome = np.zeros(2, np.uint32)
    try:
        if jax.process_index() == 0:
            outcome[:] = 1, step() or 0
    finally:
        if jax.process_count() > 1:
            outcome = multihost_utils.broadcast_one_to_all(outcome)
    if not outcome[0]:
        raise OSError(f"Process 0 could not save to {root}. Its own error says why.")
    return int(outcome[1])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _extract(placement: Placement, number: int, shard: Shard, start: Any) -> Arrays:
    def local(shard: Shard, _: None) -> Arrays:
        return arrays.read_slots(shard, start, number) if number else shard.stream_arrays()

    return placement.each(local, shard)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _insert(placement: Placement, number: int, shard: Shard, part: Arrays, start: Any) -> Shard:
    def local(shard: Shard, part: Arrays) -> Shard:
        if number:
            return arrays.write_slots(shard, part, start)
        return shard.with_stream_arrays(part)

    return placement.each(local, shard, part)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _blank(placement: Placement, has_priorities: bool, known: Arrays) -> Shard:
    return placement.each(lambda x, _: arrays.blank(placement.config, x, has_priorities), known)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _reindex(placement: Placement, shard: Shard) -> Shard:
    return placement.each(lambda shard, _: shard.reindexed(placement.config.layout), shard)
