"""The calls that a memory makes on its buffer, as data, so that several can share one program."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


class Verb(NamedTuple):
    """All of a call that a compiled program depends on."""

    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]
    shapes: tuple[Any, ...]
    changes: bool


class Call(NamedTuple):
    """A call of `function(buffer, *args, **options)`."""

    verb: Verb
    args: tuple[Any, ...]


def change(function: Callable[..., Any], *args: Any, **options: Any) -> Call:
    """A call that gets the buffer donated. It returns the new one, or that and a result."""
    return Call(Verb(function, tuple(options.items()), _shapes(args), True), args)


def read(function: Callable[..., Any], *args: Any, **options: Any) -> Call:
    """A call that returns a result, and leaves the buffer as it is."""
    return Call(Verb(function, tuple(options.items()), _shapes(args), False), args)


def _shapes(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([getattr(leaf, "shape", ()) for leaf in jax.tree_util.tree_leaves(args)])


def usual_rows(rows: int) -> int:
    """Rounds the rows of a batch up to a power of 2. Below 32, fewer would be no faster."""
    return max(1 << (rows - 1).bit_length(), 32)


def padded(array: np.ndarray, length: int) -> np.ndarray:
    """Appends zeros along the first axis, so that few lengths need a program."""
    whole = np.zeros((length, *array.shape[1:]), array.dtype)
    whole[: len(array)] = array
    return whole
