"""Inside `shard_map`: the few scalars that shards exchange, and the types of their state."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base import versions
from jreplay._base.bits import bitwise
from jreplay._base.pytree import PyTree


@dataclasses.dataclass(frozen=True)
class Peers:
    """Reductions over the mesh axes that a buffer is split along. With none, they do nothing."""

    axes: tuple[str, ...] = ()
    count: int = 1

    def index(self) -> jax.Array:
        return lax.axis_index(self.axes) if self.axes else jnp.int32(0)

    def sum(self, value: PyTree) -> PyTree:
        return lax.psum(value, self.axes) if self.axes else value

    def merge(self, rows: PyTree) -> PyTree:
        """Gives every shard all the rows, where each row is zeros on all shards but one."""
        return jax.tree.map(lambda leaf: bitwise(self.sum, leaf), rows) if self.axes else rows

    def max(self, value: jax.Array) -> jax.Array:
        return lax.pmax(value, self.axes) if self.axes else value

    def min(self, value: jax.Array) -> jax.Array:
        return lax.pmin(value, self.axes) if self.axes else value


def manual_axes() -> tuple[str, ...]:
    """The mesh axes of the `shard_map` that is being traced."""
    return versions.axes_of(jax.sharding.get_abstract_mesh(), jax.sharding.AxisType.Manual)


def mark_varying(state: PyTree, like: jax.Array | None = None) -> PyTree:
    """Inside the user's `shard_map`, gives new state the type of arrays that differ among devices.

    The state would get that type at its first write, and `scan` refuses a carry whose type changes.
    It varies along the same mesh axes as the array `like`, or along all of them.
    """
    if not manual_axes():
        return state
    # Unlike `lax.pcast`, this takes leaves that vary already. XLA removes it.
    either = jnp.any(lax.axis_index(manual_axes()) if like is None else like)
    return jax.tree.map(lambda leaf: lax.select(either, leaf, leaf), state)
