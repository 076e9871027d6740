"""What `Prioritized` and `Ranked` share: their settings, and three ways to scale the weights."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.peers import Peers
from jreplay._base.pytree import static
from jreplay._samplers.base import BuiltIn, Draw, rarest_drawn, weighted
from jreplay._stores.ring import Ring


class WeightedSampler(BuiltIn):
    """A sampler whose bias is corrected by importance weights."""

    alpha: ArrayLike
    beta: ArrayLike
    stratified: bool = static(default=True)
    normalize: str = static(default="batch")

    def _checked(self) -> Self:
        return self.replace(
            alpha=checks.real_number("alpha", self.alpha),
            beta=checks.real_number("beta", self.beta),
            stratified=checks.switch("stratified", self.stratified),
            normalize=checks.one_of("normalize", self.normalize, "batch", "buffer", "none"),
        )

    @property
    def _normalizes_batch(self) -> bool:
        return self.normalize == "batch"

    def _rarest(self, state: Any) -> jax.Array:
        """The smallest positive chance of any position, if there is one."""
        raise NotImplementedError

    def _draw(
        self, state: Any, ring: Ring, key: jax.Array, size: int, beta: Any, peers: Peers
    ) -> Draw:
        position, chance = self._choose(state, ring, key, size)
        valid = chance > 0
        if self.normalize == "batch":
            unit = rarest_drawn(chance, peers)
        elif self.normalize == "buffer":
            unit = peers.min(self._rarest(state))
            # This is always true, but it makes the next update wait for this read of the state.
            # Otherwise XLA would copy the state.
            valid &= unit >= 0
        else:
            unit = peers.count / peers.sum(ring.size()).astype(jnp.float32)
        return weighted(position, chance, valid, unit, self.beta if beta is None else beta, peers)
