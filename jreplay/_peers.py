"""The few scalars that the shards of a buffer exchange."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._pytree import PyTree


@dataclasses.dataclass(frozen=True)
class Peers:
    """Reductions over the mesh axes that a buffer is split along. With none, they do nothing."""

    axes: tuple[str, ...] = ()
    count: int = 1

    def index(self) -> jax.Array:
        return lax.axis_index(self.axes) if self.axes else jnp.int32(0)

    def sum(self, value: PyTree) -> PyTree:
        return lax.psum(value, self.axes) if self.axes else value

    def max(self, value: jax.Array) -> jax.Array:
        return lax.pmax(value, self.axes) if self.axes else value

    def min(self, value: jax.Array) -> jax.Array:
        return lax.pmin(value, self.axes) if self.axes else value
