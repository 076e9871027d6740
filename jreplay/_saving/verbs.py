"""`save` and `load`, which keep the saved form in a folder."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils

from jreplay._base import checks
from jreplay._base.signals import Deferred
from jreplay._core.buffer import Buffer
from jreplay._core.config import Config, layout_on
from jreplay._saving import claims, description, folder, parts
from jreplay._saving.form import Outline, Part, Source, parts_in, undisturbed
from jreplay._saving.placement import Placement
from jreplay._saving.structure import Json, check_known
from jreplay._stores.saved import Arrays
from jreplay._views.base import View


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
            could not rebuild is refused.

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
            tuples and this package's records. A `Sampler` of your own also comes from `like`.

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
    placement = Placement.of(buffer)
    if placement.processes != jax.process_count():
        raise ValueError(
            f"buffer lives in {placement.processes} of this job's {jax.process_count()} processes, "
            "but Orbax saves only what spans them all. Give init a sharding over every process."
        )
    # A signal handler that saved or loaded meanwhile would wait for this thread's own lock.
    with Deferred(interruptible=True), undisturbed(), contextlib.ExitStack() as stack:
        source = Source.of(buffer)
        content = source.describe(offload.outer(placement.config) if offload else placement.config)
        content["buffer"] = description.for_checkpoint(buffer, content["buffer"])
        content = json.loads(json.dumps(content | {"memory": memory}, default=np.ndarray.tolist))
        as_loaded = content | {"buffer": description.with_sampler_of(buffer, content["buffer"])}
        source.check_loadable(as_loaded, description.own_classes(buffer))
        token = _in_first_process(root, lambda: stack.enter_context(folder.saving(root)))
        data = folder.data_folder(root, token)

        def store(part: Part) -> parts.Checksums:
            arrays = offload.fetched(source.read(part)) if offload else source.read(part)
            put = parts.write if part.slots else parts.write_and_verify  # That part is tiny.
            return put(data / part.name, arrays, placement)

        checksums = {part.name: store(part) for part in parts_in(content)}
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
    with Deferred(interruptible=True), undisturbed(), folder.locked(root, to_write=False):
        manifest = folder.read_manifest(root)
        claims.check(root, manifest)
        description.check_names(manifest["buffer"])
        own = () if like is None else description.own_sampler(like)
        saved = description.complete(description.with_sampler_of(like, manifest["buffer"]), own)
        claims.check_window(root, saved)
        saved = saved if like is None else description.with_joins_of(like, saved)
        memory, checksums, data = manifest["memory"], manifest["parts"], root / manifest["data"]
        placement = _target(root, saved, like, may_have_grown and memory and memory["grows"])
        has_priorities, plan = "priority" in checksums["slots-0"], parts_in(manifest)
        outline = Outline.of(manifest | {"buffer": saved}, placement, has_priorities, own)
        expected, offload = outline.shapes_of(plan), None
        for name in reversed(expected):  # A false count of slots shows in the last part.
            check_known("array", checksums[name], expected[name])
            parts.check(data / name, expected[name])
        if offload_for is not None and not placement.stacked:
            offload = offload_for(placement.config, outline.scalars["view"])
            outline = outline.with_config(offload.inner(placement.config))

        def fetch(part: Part) -> Arrays:
            arrays = parts.read(
                data / part.name, expected[part.name], checksums[part.name], placement
            )
            return offload.stowed(arrays) if offload else arrays

        return outline.filled(plan, fetch), memory, offload


def converted(buffer: Buffer, config: Config, convert: Callable[[Arrays], Arrays]) -> Buffer:
    """Returns what saving and loading would, if `convert` made each part fit another schema."""
    source = Source.of(buffer)
    content = source.describe(config)
    outline = source.outline(content, description.own_classes(buffer)).with_config(config)
    return outline.filled(parts_in(content), lambda part: convert(source.read(part)))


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


def _target(root: Path, saved: Json, like: Buffer | None, any_capacity: Any) -> Placement:
    """Decides where the buffer goes, or refuses."""
    description.check_precision(saved)
    if like is None:
        return Placement(description.rebuild_config(saved), tuple(saved["stacked"]))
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
    config = dataclasses.replace(
        placement.config, slots=slots, layout=layout_on(placement.sharding)
    )
    return dataclasses.replace(placement, config=config)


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
