"""Turns a function of one shard into a function of all of them, each on its own device."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jreplay._base import versions
from jreplay._base.meshes import split_by_compiler
from jreplay._base.peers import manual_axes
from jreplay._base.pytree import PyTree
from jreplay._base.records import Batch
from jreplay._core.config import Config

SHARD = "shard"
Split = int | str | None
"""How the shards divide an array: along the axis of this number, or with None not at all. `SHARD`
is for a state, whose leaves lead with an axis `[shards]` that the shards do not see."""


def batch_splits(data_axis: int) -> Batch:
    """Returns the axis of each part of a batch that its rows lie along."""
    rows: Any = 0
    return Batch(data=data_axis, id=rows, stream=rows, probability=rows, weight=rows, valid=rows)


def on_shards(
    config: Config, function: Callable[..., Any], splits: PyTree, results: PyTree
) -> Callable[..., Any]:
    """`shard_map`, with a `Split` for each argument and result. It also takes a single shard."""
    mesh, axes = config.mesh, config.peers.axes
    if mesh is None:
        return split_by_compiler(function)
    if inside := set(axes) & set(manual_axes()):
        raise ValueError(
            f"This buffer is already split along {', '.join(map(repr, sorted(inside)))}, so it "
            "cannot be used inside shard_map. Call this outside shard_map, or give each device "
            "a buffer made without sharding."
        )

    def spec(split: Split) -> PartitionSpec:
        axis = 0 if isinstance(split, str) else split
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, axes)

    in_specs, out_specs = jax.tree.map(spec, (splits, results), is_leaf=_is_none)

    def local(*args: Any) -> Any:
        args = _each(lambda split, x: x[0] if split is SHARD else x, splits, args)
        return _each(lambda split, x: x[None] if split is SHARD else x, results, function(*args))

    def partly_automatic(*args: Any) -> Any:
        current_mesh = jax.sharding.get_abstract_mesh()
        return versions.shard_map(local, current_mesh, in_specs, out_specs)(*args)

    def reshard(split: Split, leaf: Any) -> jax.Array:
        return jax.sharding.reshard(leaf, NamedSharding(mesh, spec(split)))

    explicit = versions.axes_of(jax.sharding.get_abstract_mesh(), AxisType.Explicit)
    if others := tuple(axis for axis in explicit if axis not in axes):
        # A `vmap` over seeds may be split along the other axes of the mesh that is set.
        mapped = jax.sharding.auto_axes(partly_automatic, axes=others, out_sharding=out_specs)
    else:
        mapped = versions.shard_map(local, mesh, in_specs, out_specs)
    if axes[0] in versions.axes_of(mesh, AxisType.Explicit):
        # On an explicit mesh, shard_map moves nothing by itself.
        return lambda *args: mapped(*_each(reshard, splits, args))
    return mapped


def _each(change: Callable[[Split, Any], Any], splits: PyTree, values: PyTree) -> PyTree:
    """Changes each leaf, given the split of the subtree that it is in."""

    def subtree(split: Split, value: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: change(split, leaf), value)

    return jax.tree.map(subtree, splits, values, is_leaf=_is_none)


def _is_none(split: Split) -> bool:
    return split is None
