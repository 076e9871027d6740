"""Gymnasium's spaces as fields, and their values as flat arrays that nothing else refers to."""

import functools
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from jreplay._base.pytree import PyTree
from jreplay._base.schema import Field, Shape, as_array, field_of

Leaves = list[np.ndarray]

_ARRAYS = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
_INTEGERS = frozenset([int, np.int32, np.int64])
_NUMBERS = _INTEGERS | {float, np.float32, np.float64}
_ON_HOST = _NUMBERS | {np.ndarray}
# `Field.check` takes as long as a step of a small environment. So the usual casts, from these
# types to the default dtypes, skip it if the numbers are small.
_USUAL_CASTS: dict[Any, frozenset[type]] = {np.int32: _INTEGERS, np.float32: _NUMBERS}
_SMALL = 2**31


def fields_in(name: str, space: spaces.Space) -> PyTree:
    """Returns a `Field`, or dicts and tuples of them."""
    if isinstance(space, spaces.Dict):
        return {key: fields_in(f"{name}[{key!r}]", part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(fields_in(f"{name}[{i}]", part) for i, part in enumerate(space))
    if not isinstance(space, _ARRAYS):
        raise TypeError(
            f"{name} is a {type(space).__name__}, whose values are not arrays of one shape. "
            "Encode or remove it with a wrapper, and record that."
        )
    return field_of(name, jax.ShapeDtypeStruct(space.shape, space.dtype))


def without_jax(action: Any) -> Any:
    """Fetches JAX arrays, which many environments refuse. One number comes as a NumPy scalar."""
    if type(action) in _ON_HOST:
        return action
    return jax.tree.map(lambda x: np.array(x)[()] if isinstance(x, jax.Array) else x, action)


class Copier:
    """Copies values `[*streams, ...]` in the dtypes of the fields, or refuses them."""

    def __init__(self, name: str, fields: PyTree, streams: Shape) -> None:
        self._parts = [
            _Part(name, path, field, streams) for path, field in jax.tree.leaves_with_path(fields)
        ]

    def leaves(self, value: Any) -> Leaves:
        leaves = []  # A comprehension costs a call before Python 3.12.
        for part in self._parts:
            leaves.append(part.copy(value))
        return leaves


class _Part:
    """One array of a space."""

    def __init__(self, name: str, path: Any, field: Field, streams: Shape) -> None:
        self._name = name + jax.tree_util.keystr(path)
        self._keys = [key.key if hasattr(key, "key") else key.idx for key in path]
        self._field, self._dtype, self._shape = field, field.dtype, streams + field.shape
        self._casts = _USUAL_CASTS.get(field.dtype.type, frozenset())

    def copy(self, value: Any) -> np.ndarray:
        for key in self._keys:
            value = value[key]
        if type(value) in self._casts and not self._shape and -_SMALL < value < _SMALL:
            return _number(value, self._dtype)
        array = value if type(value) is np.ndarray else np.asarray(as_array(self._name, value))
        if array.shape != self._shape:
            raise ValueError(
                f"{self._name} must have shape {self._shape} in this environment, "
                f"got {array.shape}."
            )
        if array.dtype == self._dtype:
            return array.flatten()
        if array.dtype.type in self._casts and _squared_norm(array) < _SMALL**2:
            return array.astype(self._dtype).ravel()
        return self._field.check(self._name, array).ravel()


@functools.lru_cache(maxsize=256)
def _number(value: float, dtype: np.dtype) -> np.ndarray:
    """Most environments have few actions and rewards, and no leaf is ever changed."""
    return np.array([value], dtype)


def _squared_norm(array: np.ndarray) -> float:
    """A bound on the largest square. For a small array, NumPy's `max` is several times slower."""
    numbers = array.astype(float, copy=False)
    return float(np.vdot(numbers, numbers))
