"""Proportional prioritized sampling."""

from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.peers import Peers
from jreplay._base.pytree import Node, static
from jreplay._base.records import Entries
from jreplay._kernels import LARGEST, Layout, SegmentTree, mass_of, set_leaves
from jreplay._samplers.weighted import WeightedSampler
from jreplay._stores.ring import Ring


class Masses(Node):
    """The state of `Prioritized`. Only `normalize="buffer"` pays for the tree of minima."""

    sums: SegmentTree
    minima: SegmentTree | None


class MassesAndMaxima(Masses):
    """The state under `initial="max_stored"`. The least negated priority is the largest one."""

    negated: SegmentTree


class Prioritized(WeightedSampler):
    """Draws position i in proportion to `(|p[i]| + eps) ** alpha` (Schaul et al., 2016).

    The importance weight is `(size * probability) ** -beta`, scaled as `normalize` says.

    Args:
        alpha: How much priorities count; 0 is uniform. May be traced.
        beta: How much of the bias the weights correct; 1 is all. May be traced, and `sample` can
            override it.
        eps: Keeps an error of 0 drawable. With `eps=0`, such a position is never drawn.
        stratified: Draw once from each of `batch_size` equal parts of the total mass, which lowers
            the variance.
        normalize: Divide the weights by the largest in the `"batch"`, by the largest in the
            `"buffer"`, or by nothing (`"none"`).
        initial: The default priority of a new item. `"max_ever"` is the largest of 1 and all that
            were accepted since `init` or `clear`. `"max_stored"` is the largest that can be drawn
            now, or 1 if there is none, so an outlier is forgotten once no item has it. That takes
            a second tree, and an `extend` may have to go step by step.

    Examples:
        >>> buffer = jreplay.init(0, 10, sampler=jreplay.Prioritized(alpha=1.0, eps=0.0))
        >>> buffer = jreplay.extend(buffer, jnp.arange(2), priority=jnp.array([1.0, -3.0]))
        >>> print(jnp.sort(jreplay.sample(buffer, key, 4).probability))
        [0.25 0.75 0.75 0.75]
    """

    alpha: ArrayLike = 0.6
    beta: ArrayLike = 0.4
    eps: ArrayLike = 1e-6
    initial: str = static(default="max_ever")

    def _checked(self) -> Self:
        initial = checks.one_of("initial", self.initial, "max_ever", "max_stored")
        return super()._checked().replace(eps=checks.real_number("eps", self.eps), initial=initial)

    def init(self, size: int) -> Masses:
        layout = Layout.default()
        minima = layout.tree(size, least=True) if self.normalize == "buffer" else None
        sums = layout.tree(size)
        if self.initial == "max_ever":
            return Masses(sums=sums, minima=minima)
        return MassesAndMaxima(sums=sums, minima=minima, negated=layout.tree(size, least=True))

    def refresh(self, state: Masses, position: jax.Array, entries: Entries) -> Masses:
        def leaves(state: Masses, _: jax.Array, raw: jax.Array, valid: jax.Array) -> Masses:
            base = raw + self.eps
            drawn = valid & (base > 0)
            mass = mass_of(base, self.alpha, state.sums.size)
            minima = state.minima and jnp.where(drawn, mass, LARGEST)
            values = state.replace(sums=jnp.where(drawn, mass, 0), minima=minima)
            if not isinstance(state, MassesAndMaxima):
                return values
            # The root is never NaN. Asking makes this write wait until the last one has read the
            # tree. Otherwise XLA would copy it.
            drawn &= ~jnp.isnan(state.negated.root)
            return values.replace(negated=jnp.where(drawn, -raw, LARGEST))

        return set_leaves(state, leaves, position, entries.priority, entries.valid)

    def draw(self, state: Masses, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        return state.sums.draw(key, count, self.stratified)

    def _initial_priority(self, state: Masses, peers: Peers) -> jax.Array | None:
        if not isinstance(state, MassesAndMaxima):
            return None
        least = peers.min(state.negated.root)
        return jnp.where(least > 0, 1, jnp.abs(least))

    def _masses(self, state: Masses, ring: Ring, priority: jax.Array | None) -> jax.Array:
        if self._is_user_written():
            return super()._masses(state, ring, priority)
        assert priority is not None
        base = priority + self.eps
        return jnp.where(base > 0, mass_of(base, self.alpha, state.sums.size), 0)

    def _rarest(self, state: Masses) -> jax.Array:
        assert state.minima is not None
        return state.minima.root / state.sums.root
