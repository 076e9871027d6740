"""Pickles that name nothing private, so that the code can be rearranged without stranding them.

A buffer is pickled in its saved form, or as a train state if its leaves are NumPy's. Any other
public object is pickled as Python would do it, but under the public name of its class.
"""

import copyreg
import dataclasses
import functools
import importlib
import os
import pkgutil
from multiprocessing.reduction import ForkingPickler
from typing import Any

import jax
import numpy as np

from jreplay._base.pytree import from_state_dict, to_state_dict
from jreplay._core.buffer import Buffer, config_of, from_state, state_of
from jreplay._core.shard import Shard
from jreplay._core.verbs import with_layout
from jreplay._kernels import Layout
from jreplay._saving import description
from jreplay._saving.form import Outline, Source, parts_in, undisturbed
from jreplay._saving.placement import Placement
from jreplay._saving.structure import Json, check_known
from jreplay._saving.verbs import converted
from jreplay._stores.columns import Columns

_VERSION = 1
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
    own = description.own_classes(buffer)
    with jax.core.eval_context(), undisturbed():
        try:
            source = (
                Source(Placement.of(buffer), state_of(buffer)) if on_host else Source.of(buffer)
            )
            content = source.describe(config_of(buffer), with_code=True)
            source.check_loadable(content, own)
        except (TypeError, ValueError):  # Nor has one whose arrays were cast, sliced or dropped.
            return _reduce_as_it_is(buffer)
        content |= {"version": _VERSION, "classes": own}
        if on_host:
            return _unpickle, (name, content | _train_state(buffer))
        parts = {part.name: jax.device_get(source.read(part)) for part in parts_in(content)}
    return _unpickle, (name, content | {"parts": parts})


def _train_state(buffer: Buffer) -> Json:
    """Returns NumPy leaves by their paths. JAX hangs in a forked child, and these open without."""
    config = config_of(buffer)
    if os.getpid() == _FIRST_PROCESS:
        shard = jax.tree.map(np.array, state_of(converted(buffer, config, lambda arrays: arrays)))
    else:
        shard = _blanked(state_of(buffer))
    return {"layout": config.layout.value, "state": to_state_dict(shard)}


def _blanked(shard: Shard) -> Shard:
    """Zeroes what was cleared or popped, as the saved form does, but with NumPy alone."""
    store, ring = shard.store, shard.store.ring
    oldest, count = store.rows_in_use()
    in_use = (np.arange(ring.slots) - oldest[..., None]) % ring.slots < count[..., None]
    *stacked, stream, slot = np.nonzero(~in_use)

    def blanked(array: np.ndarray) -> np.ndarray:
        array = array.copy()
        array[*stacked, stream * ring.slots + slot] = 0
        return array

    columns = {name: x for name, x in vars(store).items() if isinstance(x, Columns)}
    return shard.replace(store=store.replace(**jax.tree.map(blanked, columns)))


def _reduce_as_it_is(buffer: Buffer) -> Any:
    return buffer.__reduce_ex__(_PROTOCOL)


# What `multiprocessing` sends is not stored, and a forked child could not take it apart with JAX.
ForkingPickler.register(Buffer, _reduce_as_it_is)


def _rebuild_buffer(content: Json) -> Buffer:
    saved = content["buffer"]
    check_known("format version", [content["version"]], [_VERSION])
    description.check_names(saved)
    description.check_precision(saved)
    with jax.core.eval_context(), undisturbed():
        placement = Placement(description.rebuild_config(saved), tuple(saved["stacked"]))
        if parts := content.get("parts"):
            outline = Outline.of(
                content, placement, "priority" in parts["slots-0"], content["classes"]
            )
            return outline.filled(parts_in(content), lambda part: parts[part.name])
        state, here = content["state"], placement.config.layout
        config = dataclasses.replace(placement.config, layout=Layout(content["layout"]))
        outline = Outline.of(content, placement, state["priority"] is not None, content["classes"])
        buffer = from_state(config, from_state_dict(outline.with_config(config).shapes(), state))
        return (
            buffer if here is config.layout else jax.tree.map(np.array, with_layout(buffer, here))
        )
