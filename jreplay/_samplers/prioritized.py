"""Proportional prioritized sampling."""

from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.pytree import Node
from jreplay._kernels import (
    Layout,
    SegmentTree,
    in_halves,
    mass_of,
    take,
)
from jreplay._samplers.base import WeightedSampler
from jreplay._stores.ring import Ring


class Masses(Node):
    """The index of `Prioritized`. Only `normalize="buffer"` pays for the tree of minima."""

    sums: SegmentTree
    minima: SegmentTree | None


class Prioritized(WeightedSampler):
    """Draws position i in proportion to `(|p[i]| + eps) ** alpha` (Schaul et al., 2016).

    The importance weight is `(size * probability) ** -beta`, scaled as `normalize` says.

    Args:
        alpha: How much priorities count; 0 is uniform. May be traced.
        beta: How much of the bias the weights correct; 1 is all. May be traced, and `sample` can
            override it.
        eps: Keeps an error of 0 drawable. With `eps=0`, such a position is never drawn.
        stratified: Draw once from each of `batch_size` equal parts of the total mass, which lowers
            the variance. Any slice of the batch is still a fair sample, unless the buffer is
            sharded: then each shard draws one consecutive part of the batch.
        normalize: Divide the weights by the largest in the `"batch"`, by the largest in the
            `"buffer"`, or by nothing (`"none"`).

    Examples:
        >>> buffer = jreplay.init(0, 10, sampler=jreplay.Prioritized(alpha=1.0, eps=0.0))
        >>> buffer = jreplay.extend(buffer, jnp.arange(2), priority=jnp.array([1.0, -3.0]))
        >>> print(jnp.sort(jreplay.sample(buffer, key, 4).probability))
        [0.25 0.75 0.75 0.75]
    """

    alpha: ArrayLike = 0.6
    beta: ArrayLike = 0.4
    eps: ArrayLike = 1e-6

    def _checked(self) -> Self:
        return super()._checked().replace(eps=checks.real_number("eps", self.eps))

    def _empty(self, ring: Ring, layout: Layout) -> Masses:
        minima = layout.tree(ring.positions, least=True) if self.normalize == "buffer" else None
        return Masses(sums=layout.tree(ring.positions), minima=minima)

    def _refresh(
        self, index: Masses, position: jax.Array, priority: jax.Array, ready: jax.Array | None
    ) -> Masses:
        def refresh(index: Masses, position: jax.Array, ready: jax.Array | None) -> Masses:
            base = take(priority, position) + self.eps
            drawn = base > 0 if ready is None else ready & (base > 0)
            mass = mass_of(base, self.alpha, len(priority))
            minima = index.minima and index.minima.set(position, jnp.where(drawn, mass, jnp.inf))
            return Masses(sums=index.sums.set(position, jnp.where(drawn, mass, 0)), minima=minima)

        return in_halves(refresh, index, position, ready)

    def _choose(self, index: Masses, key: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        return index.sums.draw(key, size, self.stratified)

    def _rarest(self, index: Masses) -> jax.Array:
        assert index.minima is not None
        return index.minima.root / index.sums.root
