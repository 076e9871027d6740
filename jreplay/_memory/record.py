"""The record: all host arguments of one compiled call, joined into a single array.

Each argument of a call costs a transfer, whatever its size. The host joins the arguments' bytes,
and the compiled program reads them back in the same order.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jreplay._base import versions
from jreplay._base.schema import Field, Schema, Shape, is_key
from jreplay._stores.columns import encoded


def word_for(schema: Schema) -> np.dtype:
    """Returns the record's dtype. Reading another width takes time, so it suits most bytes."""
    narrow = sum(math.prod(field.shape) for field in schema.fields if field.dtype.itemsize == 1)
    return np.dtype(np.uint8 if 2 * narrow > schema.nbytes else np.uint32)


def _is_sub_byte(dtype: Any) -> bool:
    for kind, info in ((jnp.integer, jnp.iinfo), (jnp.floating, jnp.finfo)):
        if jnp.issubdtype(dtype, kind):
            return bool(info(dtype).bits < 8)
    return False


def is_plain(dtype: Any) -> bool:
    """Whether a leaf's own bytes can go into a record. Otherwise it needs `to_plain`."""
    return not is_key(dtype) and not _is_sub_byte(dtype)


def to_plain(leaf: Any) -> np.ndarray:
    """Converts keys, and numbers of less than a byte, without loss."""
    return np.asarray(jax.random.key_data(leaf)) if is_key(leaf.dtype) else leaf.astype(np.float32)


def joined(pieces: list[bytes], word: np.dtype) -> np.ndarray:
    """Returns a record of arguments that each start at a whole word."""
    padded = [x + bytes(odd) if (odd := -len(x) % word.itemsize) else x for x in pieces]
    return np.frombuffer(b"".join(padded), word)


class Reader:
    """Takes arguments from the front of a traced record."""

    def __init__(self, record: jax.Array) -> None:
        self._record, self._start = record, 0

    def take(self, shape: Shape, dtype: Any) -> jax.Array:
        if is_key(dtype):
            data = encoded(Field(shape, dtype))
            return versions.wrap_key_data(self.take(data.shape, data.dtype), dtype)
        dtype = np.dtype(dtype)
        if dtype == np.bool_:
            return self.take(shape, np.uint8) != 0
        if _is_sub_byte(dtype):
            return self.take(shape, np.float32).astype(dtype)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            parts = self.take((*shape, 2), jnp.finfo(dtype).dtype)
            return lax.complex(parts[..., 0], parts[..., 1])
        size, word = math.prod(shape), self._record.dtype.itemsize
        start, self._start = self._start, self._start - (-size * dtype.itemsize // word)
        words = self._record[start : self._start]
        if dtype.itemsize > word:
            words = words.reshape(size, dtype.itemsize // word)
        # Moved as integers, the NaNs of narrow floats keep their bits.
        bits = lax.bitcast_convert_type(words, f"uint{8 * dtype.itemsize}")
        return lax.bitcast_convert_type(bits.reshape(-1)[:size].reshape(shape), dtype)
