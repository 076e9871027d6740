"""Between the positions of one shard, and the ids, streams and entries that users see."""

import jax
import jax.numpy as jnp

from jreplay._base.peers import Peers
from jreplay._base.pytree import Node, static
from jreplay._base.records import Entries
from jreplay._kernels import NOWHERE, take
from jreplay._stores.eviction import Rule
from jreplay._stores.ring import Ring


class Ids(Node):
    """An id is a prefix and a serial number. One of zeros names nothing."""

    ring: Ring
    rule: Rule
    priority: jax.Array | None
    peers: Peers = static()

    @property
    def _prefixes(self) -> int:
        return self.rule.id_prefixes(self.ring)

    def _first_prefix(self) -> jax.Array:
        """Users' ids number the prefixes over all shards, from 1."""
        return 1 + self.peers.index() * self._prefixes

    def _prefix(self, id: jax.Array) -> jax.Array:
        return id[:, 0].astype(jnp.int32) - self._first_prefix()

    def position_of(self, id: jax.Array) -> jax.Array:
        """The positions of ids `[B, 2]`: `NOWHERE` for one that is stale or another shard's."""
        return self.rule.position_of(self.ring, self._prefix(id), id[:, 1])

    def is_own(self, id: jax.Array) -> jax.Array:
        """Flags the ids of this shard, so that only one shard counts a stale id.

        An id from before a resize to fewer streams may lie beyond all shards. The last one gets it.
        """
        if not self.peers.axes:
            return id[:, 0] != 0
        prefix, is_last_shard = self._prefix(id), self.peers.index() == self.peers.count - 1
        return (prefix >= 0) & (is_last_shard | (prefix < self._prefixes))

    def identify(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The ids and the streams of positions `[B]`, with zeros for `NOWHERE`."""
        ring, valid = self.ring, position != NOWHERE
        prefix, serial = self.rule.id_of(ring, position)
        id = jnp.stack([(prefix + self._first_prefix()).astype(jnp.uint32), serial], axis=1)
        stream = ring.stream_of(position) + self.peers.index() * ring.streams
        return jnp.where(valid[:, None], id, 0), jnp.where(valid, stream, 0)

    def entries_at(self, position: jax.Array, valid: jax.Array | None = None) -> Entries:
        """Describes positions `[B]`. By default all are valid but `NOWHERE`."""
        valid = position != NOWHERE if valid is None else valid
        age = self.rule.age_of(self.ring, position)
        id, stream = self.identify(jnp.where(valid, position, NOWHERE))
        priority = jnp.float32(1) if self.priority is None else take(self.priority, position)
        return Entries(
            id=id,
            stream=stream,
            age=None if age is None else jnp.where(valid, age, 0),
            priority=jnp.where(valid, priority, 0),
            valid=valid,
        )
