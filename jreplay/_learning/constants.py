"""The values that a module or an optimizer reads from Python, which JAX compiles as constants.

JAX finds a program again by the identity of the module and the optimizer, whatever they now read.
So the learner's compiled functions also take a fingerprint of those values as a static argument.
"""

import dataclasses
import dis
import functools
import numbers
import operator
import sys
import types
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from flax import linen

from jreplay._base.checks import is_traced

Reader: TypeAlias = Callable[[], Any]
"""Looks a value up anew along its whole path, since any object on the way may be replaced."""

_LIBRARIES = {"flax", "jax", "jreplay", "optax", *sys.stdlib_module_names}
_SCALARS = (numbers.Number, np.generic, str, types.NoneType)


def fingerprint(*roots: Any) -> Hashable:
    """Returns something that changes when a value does that these modules or optimizers read."""
    return tuple(_mark(_read(reader)) for root in roots for reader in _readers(_Identity(root)))


class _Identity:
    """Compares by address, and keeps its object alive so that no other gets that address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _read(reader: Reader) -> Any:
    try:
        return reader()
    except (AttributeError, LookupError, TypeError, ValueError):  # The path has ceased to exist.
        return None


def _mark(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, _SCALARS):
        return repr(value)  # NaN would not equal itself.
    return None if is_traced(value) else _Identity(value)


@functools.lru_cache(maxsize=256)
def _readers(root: _Identity) -> list[Reader]:
    """Follows attributes, keys, closures and globals, but only by names that the code uses.

    That keeps out what merely lies nearby, such as the step count of a trainer whose method is a
    schedule, which would compile the learner again at every step.
    """
    names = {"__call__", "setup"}
    seen: dict[int, Any] = {}

    def below(reader: Reader, can_change: bool) -> Iterator[Reader]:
        value = _read(reader)
        if isinstance(value, (*_SCALARS, np.ndarray, jax.Array)):
            if can_change or isinstance(value, np.ndarray):
                yield reader
        elif id(value) not in seen:
            seen[id(value)] = value
            for step, is_variable in list(_steps(value, names)):
                yield from below(functools.partial(_then, reader, step), can_change or is_variable)

    while True:  # Code that is found late may name what was passed over.
        known = len(names)
        seen.clear()
        readers = list(below(lambda: root.value, can_change=False))
        if len(names) == known:
            return readers


def _then(reader: Reader, step: Callable[[Any], Any]) -> Any:
    return step(reader())


def _steps(value: Any, names: set[str]) -> Iterator[tuple[Callable[[Any], Any], bool]]:
    """Yields a getter for each thing that the value holds, and whether it can be replaced."""
    attribute, item = operator.attrgetter, operator.itemgetter
    if isinstance(value, types.FunctionType):
        yield from _steps_of_function(value, names)
    elif isinstance(value, types.MethodType):
        yield attribute("__func__", "__self__"), False
    elif isinstance(value, functools.partial):
        yield lambda x: (x.func, *x.args, *x.keywords.values()), False
    elif isinstance(value, property):
        yield attribute("fget"), False
    elif isinstance(value, Mapping):
        yield from ((item(key), True) for key in value if key in names)
    elif isinstance(value, tuple | list):
        yield from ((item(index), False) for index in range(len(value)))
    elif isinstance(value, type):
        if _is_users(value.__module__):
            yield attribute("__bases__"), False
            yield vars, False
    elif isinstance(value, types.ModuleType):
        if _is_users(value.__name__):
            yield vars, False
    else:
        yield type, False
        # An NNX graph is made of frozen dataclasses. Flax reads their fields, not the user's code.
        options = getattr(type(value), "__dataclass_params__", None)
        if isinstance(value, linen.Module) or (options and options.frozen):
            yield from ((attribute(field.name), False) for field in dataclasses.fields(value))
        elif hasattr(value, "__dict__"):
            yield from ((attribute(name), True) for name in vars(value) if name in names)


def _steps_of_function(
    function: types.FunctionType, names: set[str]
) -> Iterator[tuple[Callable[[Any], Any], bool]]:
    """Also adds the names that it reads. A library's function counts only for what it wraps."""
    is_users = _is_users(function.__globals__.get("__name__"))
    instructions = list(_instructions(function.__code__)) if is_users else []

    def named(*operations: str) -> set[str]:
        found = (x.argval for x in instructions if x.opname in operations)
        return {name for name in found if isinstance(name, str)}

    # What the function itself writes, such as a count of its calls, changes at each compilation.
    written = named("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL")
    names.update(named("LOAD_ATTR", "LOAD_METHOD") - written)
    if not any(x.opname == "STORE_SUBSCR" for x in instructions):
        names.update(named("LOAD_CONST"))
    for index, name in enumerate(function.__code__.co_freevars):
        if name not in written:
            yield functools.partial(lambda i, f: f.__closure__[i].cell_contents, index), is_users
    for name in sorted((named("LOAD_GLOBAL") - written) & function.__globals__.keys()):
        yield functools.partial(lambda name, f: f.__globals__[name], name), True
    if is_users:
        yield operator.attrgetter("__defaults__"), False


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _is_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return not is_installed and (module or "").partition(".")[0] not in _LIBRARIES
