"""Rank-based prioritized sampling."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jreplay._base.pytree import Node, static
from jreplay._base.records import Entries
from jreplay._kernels import NOWHERE, Layout, Order, SegmentTree, iota, mass_of, put
from jreplay._samplers.weighted import WeightedSampler
from jreplay._stores.ring import Ring


class Ranking(Node):
    """The state of `Ranked`: a tree draws a rank, and the order says who has it."""

    order: Order
    law: SegmentTree
    streams: int = static()
    slots: int = static()


def _transposed(index: jax.Array, rows: int, columns: int) -> jax.Array:
    """Numbers positions slot by slot, or back. Stream by stream, stream 0 would win every tie."""
    row, column = lax.div(index, jnp.int32(columns)), lax.rem(index, jnp.int32(columns))
    return jnp.where(index == NOWHERE, NOWHERE, column * rows + row)


class Ranked(WeightedSampler):
    """Draws position i in proportion to `rank[i] ** -alpha` (Schaul et al., 2016).

    Rank 1 has the largest `|p|`, or the highest of `KeepBest`'s scores. Ranks are exact at every
    step. Ties rank by slot within the stream, and then by stream. Outliers and the scale of the
    errors do not matter, but a cycle costs several times as much as with `Prioritized`.

    Args:
        alpha: How much ranks count; 0 is uniform. May be traced.
        beta: How much of the bias the weights correct; 1 is all. May be traced, and `sample` can
            override it.
        stratified: As in `Prioritized`.
        normalize: As in `Prioritized`.

    Examples:
        >>> buffer = jreplay.init(0, 10, sampler=jreplay.Ranked(alpha=1.0))
        >>> buffer = jreplay.extend(buffer, jnp.arange(2), priority=jnp.array([1.0, 1e9]))
        >>> print(jnp.sort(jreplay.sample(buffer, key, 3).data))
        [0 1 1]
    """

    alpha: ArrayLike = 0.7
    beta: ArrayLike = 0.5

    def _mass(self, rank: jax.Array) -> jax.Array:
        return mass_of(rank.astype(jnp.float32), -jnp.asarray(self.alpha), 1)

    def _empty(self, ring: Ring, layout: Layout) -> Ranking:
        order, law = layout.order(ring.positions), layout.tree(ring.positions)
        return Ranking(order=order, law=law, streams=ring.streams, slots=ring.slots)

    def _refresh(
        self, state: Ranking, position: jax.Array, entries: Entries, *, is_update: bool
    ) -> Ranking:
        transposed = _transposed(position, state.streams, state.slots)
        order = state.order.set(transposed, entries.priority, entries.valid)
        if is_update:
            return state.replace(order=order)
        # The law depends on the size alone, which K positions change by K at most.
        rank = jnp.minimum(state.order.size, order.size) + iota(len(position))
        mass = jnp.where(rank < order.size, self._mass(rank + 1), 0)
        law = state.law.set(jnp.where(rank < len(order.key), rank, NOWHERE), mass)
        return state.replace(order=order, law=law)

    def _masses(self, state: Ranking, ring: Ring, priority: jax.Array | None) -> jax.Array:
        rank = iota(ring.positions)
        position = _transposed(state.order.at(rank), state.slots, state.streams)
        position = jnp.where(rank < state.order.size, position, NOWHERE)
        return put(jnp.zeros(ring.positions, jnp.float32), position, self._mass(rank + 1))

    def _rewritten(self, state: Ranking) -> list[jax.Array]:
        return jax.tree.leaves(state.order.first_level)

    def draw(self, state: Ranking, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        rank, chance = state.law.draw(key, count, self.stratified)
        return _transposed(state.order.at(rank), state.slots, state.streams), chance

    def _rarest(self, state: Ranking) -> jax.Array:
        return self._mass(jnp.maximum(state.order.size, 1)) / state.law.root
