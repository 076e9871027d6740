"""Where a buffer lives, and running a function on each of its shards there."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jreplay._base import versions
from jreplay._base.pytree import PyTree
from jreplay._base.schema import Shape
from jreplay._core.buffer import Buffer, config_of, stack_shape
from jreplay._core.config import Config
from jreplay._core.shard import Shard


@dataclasses.dataclass(frozen=True)
class Placement:
    """A buffer's static facts and its devices.

    One sharding fits both the buffer's leaves, `[*stacked, shards, ...]`, and the stored arrays,
    `[*stacked, streams, ...]`. If it is None, they are on the default device and free to move.
    """

    config: Config
    stacked: Shape
    sharding: Sharding | None = None

    @classmethod
    def of(cls, buffer: Buffer) -> Self:
        """Also takes a buffer of NumPy arrays or `ShapeDtypeStruct`s."""
        config, stacked = config_of(buffer), stack_shape(buffer)
        largest = max(jax.tree.leaves(buffer), key=lambda leaf: math.prod(leaf.shape))
        found = versions.as_named(getattr(largest, "sharding", None), stacked)
        mesh = config.mesh
        spec: tuple[Any, ...] = (None,) * len(stacked)
        if isinstance(found, NamedSharding):
            # The user's pmap or shard_map may have split the stack among devices.
            if isinstance(found.mesh, Mesh) and mesh in (None, found.mesh):
                mesh, spec = found.mesh, (*found.spec, *spec)[: len(stacked)]
            found = None
        if config.mesh is not None:
            spec = (*spec, config.peers.axes)
        if mesh is not None:
            return cls(config, stacked, NamedSharding(mesh, PartitionSpec(*spec)))
        return cls(config, stacked, found if getattr(largest, "committed", True) else None)

    @property
    def mesh(self) -> Any:
        return self.sharding.mesh if isinstance(self.sharding, NamedSharding) else None

    @property
    def processes(self) -> int:
        """How many processes hold a part of the buffer, and so must save and load together."""
        if self.sharding is None:
            return 1
        devices: set[Any] = self.sharding.device_set
        return len({device.process_index for device in devices})

    def put(self, tree: PyTree) -> PyTree:
        """Moves only what is elsewhere."""

        def put(leaf: Any) -> jax.Array:
            if self.sharding is not None and isinstance(leaf, np.ndarray):
                return jax.make_array_from_callback(leaf.shape, self.sharding, leaf.__getitem__)
            return jax.device_put(leaf, self.sharding)

        return jax.tree.map(put, tree)

    def gather(self, leaf: jax.Array) -> np.ndarray:
        """Returns a small leaf as `[*stacked, shards]`, in every process."""
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            leaf = multihost_utils.process_allgather(leaf, tiled=True)
        whole = np.asarray(leaf)
        return whole if self.config.mesh is not None else np.expand_dims(whole, len(self.stacked))

    def each(self, function: Callable[..., Any], state: PyTree, arrays: PyTree = None) -> Any:
        """Calls `function(state, arrays)` for each shard of each buffer in the stack.

        It returns either a `Shard` or stored arrays.
        """

        def local(state: PyTree, arrays: PyTree) -> Any:
            if self.config.mesh is None:
                return function(state, arrays)
            result = function(jax.tree.map(lambda x: x[0], state), arrays)
            return jax.tree.map(lambda x: x[None], result) if isinstance(result, Shard) else result

        mapped: Callable[..., Any] = local
        for _ in self.stacked:
            mapped = jax.vmap(mapped)
        if isinstance(self.sharding, NamedSharding):
            mapped = versions.shard_map(mapped, self.mesh, self.sharding.spec, self.sharding.spec)
        return mapped(state, arrays)
