"""The decorator of samples, and of the sets of functions that the makers return."""

from typing import TypeVar, dataclass_transform

import chex

_Class = TypeVar("_Class")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def record(cls: type[_Class]) -> type[_Class]:
    """Makes a chex dataclass, as scripts expect, with a constructor that type checkers can see."""
    return chex.dataclass(cls, frozen=True)
