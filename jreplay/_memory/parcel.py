"""Sends the small NumPy arguments of a program as one array, since each costs a transfer."""

import math
from typing import Any

import jax
import numpy as np
from jax import lax

from jreplay._base.schema import Shape
from jreplay._kernels import ceil_div

_MOST_ELEMENTS = 2**12
"""For a longer array, the copy would cost more than the transfer."""
_STORED_AS: dict[Any, Any] = {np.dtype(x): x for x in (np.float32, np.int32, np.uint32)}
_STORED_AS[np.dtype(bool)] = np.uint8


class Parcel:
    """Takes each argument's shape, and its dtype if it is on the host."""

    def __init__(self, kinds: list[tuple[Shape, Any]]) -> None:
        self._kinds = kinds
        self._inside = {
            i: bytes(-math.prod(shape) * dtype.itemsize % 4)
            for i, (shape, dtype) in enumerate(kinds)
            if dtype in _STORED_AS and math.prod(shape) <= _MOST_ELEMENTS
        }
        """The padding that fills each one's last word."""
        self._outside = sorted(set(range(len(kinds))) - set(self._inside))

    def pack(self, leaves: list[Any]) -> tuple[np.ndarray, list[Any]]:
        """Returns the words of the small arguments, and the other arguments."""
        pieces = [leaves[i].tobytes() + padding for i, padding in self._inside.items()]
        return np.frombuffer(b"".join(pieces), np.uint32), [leaves[i] for i in self._outside]

    def unpack(self, words: jax.Array, others: list[Any]) -> list[Any]:
        """The inverse, inside the program."""
        leaves, end = dict(zip(self._outside, others, strict=True)), 0
        for i in self._inside:
            shape, dtype = self._kinds[i]
            size = math.prod(shape)
            start, end = end, end + ceil_div(size * dtype.itemsize, 4)
            values = lax.bitcast_convert_type(words[start:end], _STORED_AS[dtype])
            leaves[i] = values.ravel()[:size].astype(dtype).reshape(shape)
        return [leaves[i] for i in range(len(leaves))]
