"""Pickles that name nothing private, so that the code can be rearranged without stranding them.

A buffer is pickled in its saved form. Any other public object is pickled as Python would do it, but
under the public name of its class.
"""

import copyreg
import functools
import importlib
import os
import pkgutil
from multiprocessing.reduction import ForkingPickler
from typing import Any

import jax
import numpy as np

from jreplay._core.buffer import Buffer, config_of
from jreplay._saving import description
from jreplay._saving.folder import VERSION
from jreplay._saving.form import Outline, Source, parts_in, undisturbed
from jreplay._saving.placement import Placement
from jreplay._saving.structure import Json, check_known

_FIRST_PROCESS = os.getpid()
_PROTOCOL = 2
"""From this protocol on, Python reduces an object to the arguments of `__new__` and a state."""


def register(module_name: str, *private: str) -> None:
    """Makes `pickle` refer to the classes that a public module exports by their names there.

    `private` names other classes that their objects hold. The module must keep those names too.
    """
    module = importlib.import_module(module_name)
    for name in (*module.__all__, *private):
        kind = getattr(module, name)
        if isinstance(kind, type) and not issubclass(kind, Exception):
            reduce = _reduce_buffer if kind is Buffer else _reduce
            copyreg.pickle(kind, functools.partial(reduce, f"{module_name}:{name}"))


def _unpickle(name: str, *arguments: Any) -> Any:
    """Every pickle calls this as `jreplay._unpickle`, so its name and arguments never change."""
    kind = pkgutil.resolve_name(name)
    return _rebuild_buffer(*arguments) if kind is Buffer else kind.__new__(kind, *arguments)


_unpickle.__module__ = "jreplay"


def _reduce(name: str, value: Any) -> Any:
    _, (_, *arguments), *state = value.__reduce_ex__(_PROTOCOL)
    return _unpickle, (name, *arguments), *state


def _reduce_buffer(name: str, buffer: Buffer) -> Any:
    leaves = jax.tree.leaves(buffer)
    if not all(isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in leaves):
        return _reduce_as_it_is(buffer)  # It has no data, and so no saved form.
    if config_of(buffer).mesh is not None or (leaves and Placement.of(buffer).processes > 1):
        raise TypeError("A sharded buffer cannot be pickled, as its devices cannot. Use save.")
    on_host = not any(isinstance(leaf, jax.Array) for leaf in leaves)
    if on_host and os.getpid() != _FIRST_PROCESS:  # JAX would hang in a forked child.
        return _reduce_as_it_is(buffer)
    own = description.own_classes(buffer)
    with jax.core.eval_context(), undisturbed():
        try:
            source = Source.of(buffer)
            content = source.describe(config_of(buffer), with_code=True)
            source.check_loadable(content, own)
        except (TypeError, ValueError):  # Nor has one whose arrays were cast, sliced or dropped.
            return _reduce_as_it_is(buffer)
        parts = {part.name: jax.device_get(source.read(part)) for part in parts_in(content)}
    content |= {"version": VERSION, "parts": parts, "classes": own, "on_host": on_host}
    return _unpickle, (name, content)


def _reduce_as_it_is(buffer: Buffer) -> Any:
    return buffer.__reduce_ex__(_PROTOCOL)


# What `multiprocessing` sends is not stored, and a forked child that gets it could not run JAX.
ForkingPickler.register(Buffer, _reduce_as_it_is)


def _rebuild_buffer(content: Json) -> Buffer:
    saved, parts = content["buffer"], content["parts"]
    check_known("format version", [content["version"]], [VERSION])
    description.check_names(saved)
    description.check_precision(saved)
    with jax.core.eval_context(), undisturbed():
        placement = Placement(description.rebuild_config(saved), tuple(saved["stacked"]))
        outline = Outline.of(content, placement, "priority" in parts["slots-0"], content["classes"])
        buffer = outline.filled(parts_in(content), lambda part: parts[part.name])
        return jax.tree.map(np.array, buffer) if content["on_host"] else buffer
