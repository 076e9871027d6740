"""`save` and `load`, which keep the saved form in a folder."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils

from jreplay._base import checks
from jreplay._base.schema import Field
from jreplay._base.signals import Deferred
from jreplay._core.buffer import Buffer
from jreplay._core.config import Config, layout_on
from jreplay._saving import claims, description, folder
from jreplay._saving.assembly import Blocks
from jreplay._saving.blocks import Fetch
from jreplay._saving.delta import Delta, Since
from jreplay._saving.form import Outline, Part, Source, parts_in, undisturbed
from jreplay._saving.format_1 import Parts
from jreplay._saving.index import Index, data_folder
from jreplay._saving.placement import Placement
from jreplay._saving.structure import Json
from jreplay._stores.saved import Arrays
from jreplay._views.base import View


class Offload(Protocol):
    """Keeps a buffer's large leaves elsewhere. The checkpoint holds them like any other."""

    def outer(self, config: Config) -> Config: ...
    def inner(self, config: Config) -> Config: ...
    def pooled(self) -> dict[str, tuple[Field, Fetch]]: ...
    def stowed(self, part: Arrays) -> Arrays: ...


class Changes(Protocol):
    """Knows what has become of a buffer since its earlier saves, which it knows by their names."""

    def since(self, save: str) -> Since | None: ...
    def mark(self, save: str) -> None: ...


def save(path: str | os.PathLike[str], buffer: Buffer) -> None:
    """Writes the buffer to a folder, in place of the checkpoint that is there.

    It writes only what the buffer holds and that checkpoint lacks. If the process is killed or the
    disk fills up, the earlier checkpoint stays loadable. In a job of several processes, all of them
    call this with the same path.

    Args:
        path: The folder. It is created if need be, and your own files in it are left alone.
        buffer: A buffer, sharded or not, or a stack of them from `vmap` or `pmap`. One that `load`
            could not rebuild is refused.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as path:
        ...     jreplay.save(path, jreplay.extend(jreplay.init(0, 10), jnp.arange(3)))
        ...     print(jreplay.contents(jreplay.load(path)))
        [0 1 2]
    """
    # A signal handler that saved or loaded meanwhile would wait for this thread's own lock.
    with Deferred(interruptible=True), contextlib.ExitStack() as stack:
        finish = begin(stack, path, buffer, memory=None)
        finish()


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


def begin(
    stack: contextlib.ExitStack,
    path: Any,
    buffer: Buffer,
    memory: Json | None,
    offload: Offload | None = None,
    changes: Changes | None = None,
    most_held: float = 0,
) -> Callable[[], None]:
    """Takes what a save needs of a buffer, with what a `Memory` knows besides.

    It holds back up to `most_held` bytes. The function that it returns writes those and commits,
    in any thread. Closing the stack unlocks the folder, and deletes what was not committed.
    """
    root = folder.check_path(path, to_write=True)
    _check_on_hand(buffer)
    with undisturbed():
        source = Source.of(buffer)
        content = _content(buffer, source, memory, offload)
        token = _in_first_process(root, lambda: stack.enter_context(folder.saving(root)))
        delta = Delta(root, token, source.shard, offload.pooled() if offload else {}, most_held)
        stack.callback(delta.writer.abandon)
        with _together(root):
            name, old = _last_save(root, content)
            delta.take(old, changes.since(name) if changes else None)
        if changes:
            changes.mark(data_folder(root, token).name)

    def finish() -> None:
        with _together(root):
            delta.finish()
        data, processes = data_folder(root, token), jax.process_count()
        _in_first_process(root, lambda: folder.commit(data, content, processes))

    return finish


def _content(buffer: Buffer, source: Source, memory: Json | None, offload: Offload | None) -> Json:
    """Returns what the manifest says of the buffer, or refuses one that could not be loaded."""
    placement = source.placement
    if placement.processes != jax.process_count():
        raise ValueError(
            f"buffer lives in {placement.processes} of this job's {jax.process_count()} processes, "
            "but they all save together. Give init a sharding over every process."
        )
    content = source.describe(offload.outer(placement.config) if offload else placement.config)
    content["buffer"] = description.for_checkpoint(buffer, content["buffer"])
    content = json.loads(json.dumps(content | {"memory": memory}, default=np.ndarray.tolist))
    as_loaded = content | {"buffer": description.with_sampler_of(buffer, content["buffer"])}
    source.check_loadable(as_loaded, description.own_classes(buffer))
    return content


def _last_save(root: Path, content: Json) -> tuple[str, Index]:
    """Returns the name and this process's index of the save to build on, if one is sound."""
    with contextlib.suppress(OSError, ValueError, LookupError):
        manifest = folder.read_manifest(root)
        is_alike = manifest["buffer"] | {"sampler": None} == content["buffer"] | {"sampler": None}
        if is_alike and len(manifest["indexes"]) == jax.process_count():
            return manifest["data"], folder.read_indexes(root, manifest, jax.process_index())[0]
    return "", Index.empty()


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
        memory, offload = manifest["memory"], None
        placement = _target(root, saved, like, may_have_grown and memory and memory["grows"])
        files = (Parts if manifest["version"] == 1 else Blocks)(root, manifest)
        outline = Outline.of(manifest | {"buffer": saved}, placement, files.has_priorities, own)
        files.check(outline)
        if offload_for is not None and not placement.stacked:
            offload = offload_for(placement.config, outline.scalars["view"])
            outline = outline.with_config(offload.inner(placement.config))

        def fetch(part: Part) -> Arrays | None:
            arrays = files.read(part)
            return offload.stowed(arrays) if offload and arrays else arrays

        return outline.filled(parts_in(manifest), fetch), memory, offload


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


@contextlib.contextmanager
def _together(root: Path) -> Iterator[None]:
    """Surrounds what every process does. None goes on before all are done, or if one has failed."""
    is_done = np.zeros(1, bool)
    try:
        yield
        is_done[0] = True
    finally:
        if jax.process_count() > 1:
            is_done = multihost_utils.process_allgather(is_done)
    if not is_done.all():
        raise OSError(
            f"Process {is_done.argmin()} could not save to {root}. Its own error says why."
        )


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
