"""Notices a step that does not go on from the open episode's last observation."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jreplay._base.schema import is_key
from jreplay._memory.record import is_plain, to_plain
from jreplay._memory.tally import Flags
from jreplay._stores.tape import TapeCensus

MESSAGE = (
    "A step's obs is not the next_obs of the step before it in stream {}, whose episode has not "
    "ended, so two episodes may be joined into one. After you reset an environment by hand, or "
    "load a memory, call memory.truncate() before you add. This memory will not warn again."
)


class Observed(NamedTuple):
    """The observations `[T, streams]` of a write as bytes, leaf by leaf, or their `digest`."""

    obs: list[bytes]
    next_obs: list[bytes]
    flags: Flags
    is_digest: bool


@functools.partial(jax.jit, static_argnums=(1, 2))
def digest(leaves: list[jax.Array], dtypes: tuple[Any, ...], rows: int) -> jax.Array:
    """Returns `uint32[rows]`: a weighted sum of each observation's bits."""
    total = jnp.zeros(rows, jnp.uint32)
    for leaf, dtype in zip(leaves, dtypes, strict=True):
        values = jax.random.key_data(leaf) if is_key(dtype) else jnp.real(leaf.astype(dtype))
        bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.uint32)
        bits = bits.reshape(rows, bits.size // rows)
        odd = 2 * lax.broadcasted_iota(jnp.uint32, bits.shape, 1) + 1
        total = total * 31 + jnp.sum((bits ^ bits >> 15) * odd, axis=1, dtype=jnp.uint32)
    return total


class OpenEpisodes(NamedTuple):
    """Each stream's last `next_obs` as bytes, leaf by leaf, and a flag for each stream."""

    next_obs: list[bytes]
    is_open: bytes
    is_digest: bool = False

    @classmethod
    def of(cls, census: TapeCensus) -> "OpenEpisodes":
        leaves = jax.tree.leaves(census.newest_obs)
        plain = (leaf if is_plain(leaf.dtype) else to_plain(leaf) for leaf in leaves)
        return cls([leaf.tobytes() for leaf in plain], (census.elapsed > 0).tobytes())

    def truncated(self, mask: np.ndarray) -> "OpenEpisodes":
        is_open = np.frombuffer(self.is_open, np.bool_) & ~mask.ravel()
        return self._replace(is_open=is_open.tobytes())


def follow(
    before: OpenEpisodes | None, write: Observed, streams: int
) -> tuple[OpenEpisodes, int | None]:
    """Returns the open episodes after a write, and a stream that jumped, if any did.

    Observations are compared bit by bit, as they are stored, so NaN equals NaN.
    """
    obs, next_obs, flags, is_digest = write
    if before is None or before.is_digest != is_digest:  # There is nothing to compare with.
        before = OpenEpisodes(
            [bytes(len(x) * streams // len(flags.mask)) for x in obs], bytes(streams)
        )
    if obs == before.next_obs and len(flags.mask) == streams and 0 not in flags.mask:
        going_on = (~flags.ends(streams)).tobytes() if flags.has_ends() else flags.mask
        return OpenEpisodes(next_obs, going_on, is_digest), None

    taken, stream = flags.taken(streams), np.arange(streams)
    # Time 0 is the step before this write. `latest[t]` is each stream's last step up to time t.
    time = np.arange(len(taken) + 1)[:, None]
    latest = np.maximum.accumulate(np.where(np.vstack([taken[:1], taken]), time, 0))
    is_open = np.vstack([np.frombuffer(before.is_open, np.bool_), ~flags.ends(streams)])
    is_open, jumps, last = is_open[latest, stream], np.zeros_like(taken), []
    for earlier, given, following in zip(before.next_obs, obs, next_obs, strict=True):
        width = len(earlier) // streams
        word = np.dtype(f"u{math.gcd(width, 8)}")
        shape = (len(taken) + 1, streams, width // word.itemsize)
        expected = np.frombuffer(earlier + following, word).reshape(shape)[latest, stream]
        jumps |= (expected[:-1] != np.frombuffer(given, word).reshape(expected[1:].shape)).any(
            axis=2
        )
        last.append(expected[-1].tobytes())
    jumped = (jumps & taken & is_open[:-1]).nonzero()[1]
    return OpenEpisodes(last, is_open[-1].tobytes(), is_digest), int(jumped[0]) if len(
        jumped
    ) else None
