"""Translates between jreplay's ids and flashbax's indices, which are one int32 for each row.

flashbax numbers the n windows that a buffer has room for by where they are stored. Ours add a
multiple of n that tells the lap of the ring, so that an index can go stale:

    index = flashbax's index + n * (1 + lap)

The lap starts again at 0 before the sum would overflow. An index below n has no lap, and names
whatever is stored there now. -1 names nothing.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jreplay import Buffer
from jreplay._base.meshes import split_by_compiler
from jreplay._core.buffer import config_of
from jreplay._core.rows import marks
from jreplay._kernels import take, wrap
from jreplay.flashbax._plan import window_of


class _Numbering:
    """The static numbers of one buffer. The period divides the rows of a stream."""

    def __init__(self, buffer: Buffer) -> None:
        _, self.period = window_of(buffer.view)
        self.per_stream = config_of(buffer).slots // self.period
        self.total = buffer.capacity // self.period

    def lap(self, serial: jax.Array) -> jax.Array:
        laps = jnp.uint32(2**31 // self.total - 1)
        return lax.rem(lax.div(serial, jnp.uint32(self.per_stream)), laps).astype(jnp.int32)


@jax.jit
@split_by_compiler
def indices_of(buffer: Buffer, id: jax.Array) -> jax.Array:
    """Returns the indices of ids `[B, 2]` that were just drawn."""
    n, at = _Numbering(buffer), marks(buffer)
    stream, serial = id[:, 0].astype(jnp.int32) - 1, id[:, 1]
    offset = (serial - take(at.oldest_serial, stream)).astype(jnp.int32)
    oldest = lax.div(take(at.oldest_entry_row, stream), jnp.int32(n.period))
    index = stream * n.per_stream + wrap(oldest + offset, n.per_stream)
    return jnp.where(stream < 0, -1, index + n.total * (1 + n.lap(serial)))


@jax.jit
@split_by_compiler
def ids_of(buffer: Buffer, indices: jax.Array) -> jax.Array:
    """Returns the ids `[K, 2]` of indices `[K]`. A stale index gives a stale id."""
    n, at = _Numbering(buffer), marks(buffer)
    tag, index = lax.div(indices, jnp.int32(n.total)), lax.rem(indices, jnp.int32(n.total))
    stream = lax.div(index, jnp.int32(n.per_stream))
    oldest = lax.div(take(at.oldest_entry_row, stream), jnp.int32(n.period))
    oldest_serial = take(at.oldest_serial, stream)
    offset = wrap(index - stream * n.per_stream - oldest, n.per_stream)
    serial = oldest_serial + offset.astype(jnp.uint32)
    serial = jnp.where((tag == 0) | (tag == 1 + n.lap(serial)), serial, oldest_serial - 1)
    id = jnp.stack([(stream + 1).astype(jnp.uint32), serial], axis=1)
    return jnp.where(indices[:, None] < 0, 0, id)
