"""The calls that a memory makes on its buffer, as data, so that several can share one program."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jreplay._base.schema import Shape

_ALIGNMENT, _LARGE = 64, 2**16
_flatten = jax.tree_util.default_registry.flatten


class MayFailError(Exception):
    """Raised while tracing a call that could fail as it runs, and take a donated buffer along."""


class Verb(NamedTuple):
    """All of a call that a compiled program depends on."""

    function: Callable[..., Any]
    changes: bool
    options: tuple[tuple[str, Any], ...]
    structure: Any
    kinds: tuple[tuple[Shape, Any], ...]
    """The shape of each leaf of the arguments, and its dtype if it is a NumPy array."""


class Call(NamedTuple):
    """A call of `function(buffer, *args, **options)`, with the leaves of `args`."""

    verb: Verb
    leaves: list[Any]
    unsure: list[Any]
    """The leaves that JAX may still be computing, and fail to."""


def change(function: Callable[..., Any], *args: Any, **options: Any) -> Call:
    """A call that gets the buffer donated. It returns the new one, or that and a result."""
    return _call(function, True, args, options)


def read(function: Callable[..., Any], *args: Any, **options: Any) -> Call:
    """A call that returns a result, and leaves the buffer as it is."""
    return _call(function, False, args, options)


def _call(function: Callable[..., Any], changes: bool, args: Any, options: dict[str, Any]) -> Call:
    leaves, structure = _flatten(args)
    kinds, unsure = [], []
    for leaf in leaves:
        if type(leaf) is np.ndarray:
            kinds.append((leaf.shape, leaf.dtype))
        else:
            kinds.append((getattr(leaf, "shape", ()), None))
            unsure.append(leaf)
    verb = Verb(function, changes, tuple(options.items()), structure, tuple(kinds))
    return Call(verb, leaves, unsure)


def usual_rows(rows: int) -> int:
    """Rounds the rows of a batch up to a power of 2. Below 32, fewer would be no faster."""
    return max(1 << (rows - 1).bit_length(), 32)


def padded(array: np.ndarray, length: int) -> np.ndarray:
    """Appends zeros along the first axis, so that few lengths need a program."""
    whole = aligned((length, *array.shape[1:]), array.dtype)
    whole[: len(array)], whole[len(array) :] = array, 0
    return whole


def aligned(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Returns an empty array. If it is large, JAX can use it on a CPU without a copy."""
    if (size := math.prod(shape) * dtype.itemsize) < _LARGE:
        return np.empty(shape, dtype)
    block = np.empty(size + _ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
