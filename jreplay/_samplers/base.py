"""What the verbs ask of a sampler, and what the samplers that use priorities share.

A sampler's *index* is any pytree that helps it to draw. Checkpoints hold the sampler's own fields
and the raw priorities, so the index must follow from those.
"""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.peers import Peers
from jreplay._base.pytree import Setting, static
from jreplay._kernels import Layout
from jreplay._stores.ring import Ring


class Draw(NamedTuple):
    """Arrays `[B]`, or scalars for all rows. A row that is not valid may hold anything else."""

    position: jax.Array
    valid: jax.Array
    probability: jax.Array
    weight: jax.Array


class Sampler(Setting):
    """The type of `Uniform`, `Prioritized`, `Ranked` and `Recent`, for annotations.

    Its methods are private, so subclasses of your own are not supported.

    Examples:
        >>> isinstance(jreplay.Prioritized(), jreplay.Sampler)
        True
    """

    _uses_priorities: ClassVar[bool] = False
    _uses_ages: ClassVar[bool] = False

    def _checked(self) -> Self:
        """Returns the sampler with its settings validated and in their stored dtypes."""
        raise NotImplementedError

    def _empty(self, ring: Ring, layout: Layout) -> Any:
        """The index of a ring of this shape with nothing to draw."""
        return None

    def _refresh(
        self, index: Any, position: jax.Array, priority: jax.Array, ready: jax.Array | None
    ) -> Any:
        """Takes note of the present state of positions `[K]`, which may repeat or be `NOWHERE`.

        `priority` is that of all positions. `ready[K]` says which of these can be drawn; None
        means that all of them could and still can.
        """
        return index

    def _initial_priority(self, index: Any, peers: Peers) -> jax.Array | None:
        """The priority of a new entry, if it is not the largest ever accepted."""
        return None

    def _masses(self, index: Any, ring: Ring, priority: jax.Array | None) -> jax.Array:
        """Numbers in proportion to the chances of all positions. Only the ready ones count."""
        raise NotImplementedError

    def _rewritten(self, index: Any) -> list[Any]:
        """The arrays of the index that every refresh writes anew, by design."""
        return []

    def _draw(
        self, index: Any, ring: Ring, key: jax.Array, size: int, beta: Any, peers: Peers
    ) -> Draw:
        raise NotImplementedError


class WeightedSampler(Sampler):
    """A sampler whose bias is corrected by importance weights."""

    _uses_priorities: ClassVar[bool] = True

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

    def _choose(self, index: Any, key: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        """Returns positions `[size]` and their chances, which are 0 if there is nothing to draw."""
        raise NotImplementedError

    def _rarest(self, index: Any) -> jax.Array:
        """The smallest positive chance of any position, if there is one."""
        raise NotImplementedError

    def _draw(
        self, index: Any, ring: Ring, key: jax.Array, size: int, beta: Any, peers: Peers
    ) -> Draw:
        position, chance = self._choose(index, key, size)
        valid = chance > 0
        if self.normalize == "batch":
            unit = rarest_drawn(chance, peers)
        elif self.normalize == "buffer":
            unit = peers.min(self._rarest(index))
            # This is always true, but it makes the next update wait for this read of the index.
            # Otherwise XLA would copy the index.
            valid &= unit >= 0
        else:
            unit = peers.count / peers.sum(ring.size()).astype(jnp.float32)
        return weighted(position, chance, valid, unit, self.beta if beta is None else beta, peers)


def rarest_drawn(chance: jax.Array, peers: Peers) -> jax.Array:
    """The smallest positive chance in the batch, on any shard."""
    return peers.min(jnp.min(jnp.where(chance > 0, chance, jnp.inf)))


def weighted(
    position: jax.Array, chance: jax.Array, valid: jax.Array, unit: Any, beta: Any, peers: Peers
) -> Draw:
    """Returns the draw with importance weights, which are 1 at the chance `unit`."""
    # Dividing first keeps the power finite.
    weight = (jnp.where(valid, unit, 1) / jnp.where(valid, chance, 1)) ** beta
    return Draw(position, valid, chance / peers.count, weight)
