"""What is static about a buffer, as JSON and back."""

import math
from typing import Any

import jax
import numpy as np

from jreplay._base.pytree import Setting
from jreplay._base.schema import Schema
from jreplay._core.buffer import Buffer, config_of, stack_shape, state_of
from jreplay._core.config import Config, layout_on
from jreplay._samplers.base import Sampler
from jreplay._samplers.prioritized import Prioritized
from jreplay._samplers.ranked import Ranked
from jreplay._samplers.recent import Recent
from jreplay._samplers.uniform import Uniform
from jreplay._saving import earlier, structure
from jreplay._saving.arrays import WHEN_FULL
from jreplay._saving.structure import Json, check_known
from jreplay._views.chunks import Chunks
from jreplay._views.hindsight import Hindsight
from jreplay._views.items import Items
from jreplay._views.sequences import Sequences
from jreplay._views.transitions import Transitions
from jreplay._views.windows import Windows

Classes = tuple[type[Setting], ...]

# A setting is saved under the name of its class, and under the names of its arguments.
_SETTINGS = (
    Items,
    Transitions,
    Sequences,
    Chunks,
    Hindsight,
    Windows,
    Uniform,
    Prioritized,
    Ranked,
    Recent,
)
_OWN = "your own "
"""Begins the name of a user's class in a checkpoint, so that none is mistaken for one of ours."""


def describe(buffer: Buffer, *, with_code: bool = False) -> Json:
    """Returns all that `like` must share with a checkpoint. Sharding and layout are not in it."""
    config, state = config_of(buffer), state_of(buffer)
    return {
        "item": structure.describe(config.schema.tree(), with_code),
        "stacked": list(stack_shape(buffer)),
        "streams": list(config.streams),
        "slots": config.slots,
        "view": _describe_setting(state.view, with_code),
        "sampler": _describe_setting(state.sampler, with_code),
        "when_full": config.when_full,
    }


def _describe_setting(setting: Setting, with_code: bool = False) -> Json:
    arguments = setting._arguments(static=True)
    if not with_code:
        arguments = {name: _plain(value) for name, value in arguments.items()}
    return {"type": type(setting).__name__} | arguments


def _plain(value: Any) -> Any:
    """Returns what JSON can hold of a static argument. A user's may be a tuple or a function."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return getattr(value, "__name__", type(value).__name__)


def own_classes(buffer: Buffer) -> Classes:
    """Returns the classes of its view and sampler, if they are the user's own."""
    state = state_of(buffer)
    return tuple(kind for kind in map(type, (state.view, state.sampler)) if kind not in _SETTINGS)


def own_sampler(buffer: Buffer) -> Classes:
    """Returns the class of its sampler, if that is the user's own."""
    return tuple(kind for kind in own_classes(buffer) if issubclass(kind, Sampler))


def for_checkpoint(buffer: Buffer, described: Json) -> Json:
    """Marks a user's sampler in the description. Refuses a view that `load` could not rebuild."""
    state = state_of(buffer)
    if type(state.view) not in _SETTINGS:
        raise foreign_class("view", type(state.view).__name__)
    return described | {"sampler": _sampler_in_checkpoint(buffer)}


def _sampler_in_checkpoint(buffer: Buffer) -> Json:
    described = _describe_setting(sampler := state_of(buffer).sampler)
    return (
        described | {"type": _OWN + described["type"]} if sampler._is_user_written() else described
    )


def with_sampler_of(like: Buffer | None, saved: Json) -> Json:
    """The inverse of `for_checkpoint`. A checkpoint holds no code, so that comes from `like`."""
    sampler = None if like is None else state_of(like).sampler
    if not saved["sampler"]["type"].startswith(_OWN) and not (
        sampler and sampler._is_user_written()
    ):
        return saved
    found = _as_call(saved["sampler"])
    if like is None or sampler is None:
        raise ValueError(
            f"The sampler was saved as {found}, and a checkpoint holds no code. Pass like=, a "
            "buffer that is made with that sampler."
        )
    if (wanted := _sampler_in_checkpoint(like))["type"] != saved["sampler"]["type"]:
        raise ValueError(
            f"like does not match the checkpoint: sampler was saved as {found}, but like has "
            f"{_as_call(wanted)}. Use with_sampler after loading."
        )
    # The sampler's state is built anew, so its static fields may have changed since.
    return saved | {"sampler": _describe_setting(sampler, with_code=True)}


def foreign_class(role: str, name: str) -> TypeError:
    """Returns the error for saving a view or rule of a user's own class."""
    return TypeError(
        f"The buffer's {role} is your own class {name}, which load could not rebuild because a "
        "checkpoint holds no code. Make the buffer with one of jreplay's own classes, or save the "
        "buffer inside your train state with Orbax."
    )


def check_names(saved: Json) -> None:
    """Refuses an item or a rule that a later release has added."""
    structure.check_nodes(saved["item"])
    check_known("when_full", [saved["when_full"]], WHEN_FULL)


def complete(saved: Json, own: Classes = ()) -> Json:
    """Returns the description with every argument of its view and sampler."""
    settings = {}
    for role in ("view", "sampler"):
        kind, given = _class_and_arguments(saved[role], own)
        check_known(f"{kind.__name__} argument", given, kind._defaults(static=True))
        settings[role] = {"type": kind.__name__} | earlier.with_all_arguments(kind, given)
    return saved | settings


def with_joins_of(like: Buffer, saved: Json) -> Json:
    """Lets `like` set `check_joins`, which bears only on later writes."""
    wanted = _describe_setting(state_of(like).view)
    if "check_joins" not in wanted.keys() & saved["view"].keys():
        return saved
    return saved | {"view": saved["view"] | {"check_joins": wanted["check_joins"]}}


def rebuild_setting(saved: Json, numbers: Json, own: Classes = ()) -> Setting:
    """Returns the view or sampler with this description and these array arguments."""
    kind, static = _class_and_arguments(saved, own)
    check_known(f"{kind.__name__} argument", numbers, kind._defaults(static=False))
    return kind(**static, **numbers)


def _class_and_arguments(saved: Json, own: Classes) -> tuple[type[Setting], Json]:
    classes = {kind.__name__: kind for kind in (*_SETTINGS, *own)}
    check_known("setting", [saved["type"]], classes)
    return classes[saved["type"]], {name: x for name, x in saved.items() if name != "type"}


def rebuild_config(saved: Json) -> Config:
    """Returns the config of the saved buffer on the default device."""
    schema, streams = Schema.of(structure.rebuild(saved["item"])), tuple(saved["streams"])
    return Config(schema, streams, saved["slots"], saved["when_full"], layout=layout_on(None))


def check_precision(saved: Json) -> None:
    """Refuses fields that JAX would narrow without a word."""
    for name, node in structure.nodes(saved["item"]):
        if (dtype := node.get("dtype")) and jax.dtypes.canonicalize_dtype(dtype) != np.dtype(dtype):
            raise ValueError(
                f"{name} was saved as {dtype}, which JAX cannot hold with x64 off. "
                'Call jax.config.update("jax_enable_x64", True) first.'
            )


def difference(saved: Json, like: Json) -> str | None:
    """Says where two descriptions first differ."""
    ours, theirs = _as_typed(saved), _as_typed(like)
    for name in ours:
        if ours[name] != theirs[name]:
            return f"{name} was saved as {ours[name]}, but like has {theirs[name]}"
    return structure.difference(saved["item"], like["item"])


def _as_call(setting: Json) -> str:
    given = (f"{name}={_plain(value)!r}" for name, value in setting.items() if name != "type")
    return f"{setting['type']}({', '.join(given)})"


def _as_typed(description: Json) -> Json:
    return {
        "the shape of the stack": tuple(description["stacked"]),
        "streams": tuple(description["streams"]),
        "capacity": math.prod(description["streams"]) * description["slots"],
        "view": _as_call(description["view"]),
        "sampler": _as_call(description["sampler"]),
        "when_full": description["when_full"],
    }
