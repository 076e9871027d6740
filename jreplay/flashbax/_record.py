"""Samples, and the sets of functions that the makers return."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

import chex

_Class = TypeVar("_Class")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def record(cls: type[_Class]) -> type[_Class]:
    """Makes a chex dataclass, as scripts expect, with a constructor that type checkers can see."""
    return chex.dataclass(cls, frozen=True)


def bound(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`functools.partial`, with the `__name__` that decorators and profilers ask for."""
    partial: Any = functools.partial(function, *args, **options)
    partial.__name__ = function.__name__.lstrip("_")
    return partial
