"""What is static about a buffer, as JSON and back."""

import math

import jax
import numpy as np

from jreplay._base.pytree import Setting
from jreplay._base.schema import Schema
from jreplay._core.buffer import Buffer, config_of, stack_shape, state_of
from jreplay._core.config import Config
from jreplay._samplers.prioritized import Prioritized
from jreplay._samplers.ranked import Ranked
from jreplay._samplers.recent import Recent
from jreplay._samplers.uniform import Uniform
from jreplay._saving import structure
from jreplay._saving.arrays import WHEN_FULL
from jreplay._saving.structure import Json, check_known
from jreplay._views.hindsight import Hindsight
from jreplay._views.items import Items
from jreplay._views.sequences import Sequences
from jreplay._views.transitions import Transitions
from jreplay._views.windows import Windows

_SETTINGS: dict[str, type[Setting]] = {
    "Items": Items,
    "Transitions": Transitions,
    "Sequences": Sequences,
    "Hindsight": Hindsight,
    "Windows": Windows,
    "Uniform": Uniform,
    "Prioritized": Prioritized,
    "Ranked": Ranked,
    "Recent": Recent,
}
_LATER_ARGUMENTS = ("pad", "initial", "check_joins")


def describe(buffer: Buffer) -> Json:
    """Returns all that `like` must share with a checkpoint. Sharding and layout are not in it."""
    config, state = config_of(buffer), state_of(buffer)
    return {
        "item": structure.describe(config.schema.tree()),
        "stacked": list(stack_shape(buffer)),
        "streams": list(config.streams),
        "slots": config.slots,
        "view": _describe_setting(state.view),
        "sampler": _describe_setting(state.sampler),
        "when_full": config.when_full,
    }


def _describe_setting(setting: Setting) -> Json:
    return _as_written(type(setting), setting._arguments(static=True))


def _as_written(kind: type[Setting], arguments: Json) -> Json:
    """An argument that release 0.1 lacks is left out at its default, so 0.1 can read the rest."""
    defaults = kind._defaults(static=True)
    is_idle = [name for name in _LATER_ARGUMENTS if arguments.get(name) == defaults.get(name)]
    return {"type": kind.__name__} | {
        name: x for name, x in arguments.items() if name not in is_idle
    }


def check_own_types(buffer: Buffer) -> None:
    """Refuses a user's subclass of a setting: `load` could not rebuild it, or would mistake it."""
    state, when_full = state_of(buffer), config_of(buffer).when_full
    for role, setting in (("view", state.view), ("sampler", state.sampler)):
        if type(setting) not in _SETTINGS.values():
            raise foreign_class(role, type(setting).__name__)
    if when_full not in WHEN_FULL:
        raise foreign_class("when_full", when_full)


def foreign_class(role: str, name: str) -> TypeError:
    """Returns the error for saving a setting of a user's own class."""
    fix = "Call with_sampler" if role == "sampler" else "Make the buffer"
    return TypeError(
        f"The buffer's {role} is your own class {name}, which load could not rebuild because a "
        f"checkpoint holds no code. {fix} with one of jreplay's own classes, or save the buffer "
        "inside your train state with Orbax."
    )


def complete(saved: Json) -> Json:
    """Returns the description as this release would write it, or refuses what it does not know."""
    structure.check_nodes(saved["item"])
    check_known("when_full", [saved["when_full"]], WHEN_FULL)
    settings = {}
    for role in ("view", "sampler"):
        given = dict(saved[role])
        kind = given.pop("type")
        check_known(role, [kind], _SETTINGS)
        settings[role] = _as_written(_SETTINGS[kind], with_defaults(kind, given, static=True))
    return saved | settings


def with_joins_of(like: Buffer, saved: Json) -> Json:
    """Lets `like` set `check_joins`, which bears only on later writes."""
    view = {name: x for name, x in saved["view"].items() if name != "check_joins"}
    wanted = _describe_setting(state_of(like).view)
    return saved | {"view": view | {name: x for name, x in wanted.items() if name == "check_joins"}}


def with_defaults(kind: str, saved: Json, static: bool) -> Json:
    """Adds the arguments that a view or sampler has gained. A default must keep what it did."""
    defaults = _SETTINGS[kind]._defaults(static=static)
    check_known(f"{kind} argument", saved, defaults)
    return defaults | saved


def rebuild_setting(saved: Json, numbers: Json) -> Setting:
    """Returns the view or sampler with this description and these array arguments."""
    static = {name: value for name, value in saved.items() if name != "type"}
    return _SETTINGS[saved["type"]](**static, **numbers)


def rebuild_config(saved: Json) -> Config:
    """Returns the config of the saved buffer on one device."""
    schema = Schema.of(structure.rebuild(saved["item"]))
    return Config(schema, tuple(saved["streams"]), saved["slots"], saved["when_full"])


def check_precision(saved: Json) -> None:
    """Refuses fields that JAX would narrow without a word."""
    for name, leaf in structure.arrays_in(saved["item"]):
        if jax.dtypes.canonicalize_dtype(leaf["dtype"]) != np.dtype(leaf["dtype"]):
            raise ValueError(
                f"{name} was saved as {leaf['dtype']}, which JAX cannot hold with x64 off. "
                'Call jax.config.update("jax_enable_x64", True) first.'
            )


def difference(saved: Json, like: Json) -> str | None:
    """Says where two descriptions first differ."""
    ours, theirs = _as_typed(saved), _as_typed(like)
    for name in ours:
        if ours[name] != theirs[name]:
            return f"{name} was saved as {ours[name]}, but like has {theirs[name]}"
    return structure.difference(saved["item"], like["item"])


def _as_typed(description: Json) -> Json:
    def call(setting: Json) -> str:
        given = (f"{name}={value!r}" for name, value in sorted(setting.items()) if name != "type")
        return f"{setting['type']}({', '.join(given)})"

    return {
        "the shape of the stack": tuple(description["stacked"]),
        "streams": tuple(description["streams"]),
        "capacity": math.prod(description["streams"]) * description["slots"],
        "view": call(description["view"]),
        "sampler": call(description["sampler"]),
        "when_full": description["when_full"],
    }
