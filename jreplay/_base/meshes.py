"""Lets code that knows of no mesh run on one with explicit axes, as `jax.make_mesh` gives.

There an array's type names its mesh, and JAX must be told how the result of each gather, scatter
and product is split. That is so even if only a `vmap` around the code is split, as over seeds.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jreplay._base import versions
from jreplay._base.checks import is_traced
from jreplay._base.pytree import PyTree


def _explicit_mesh(values: PyTree) -> Any:
    """Returns the mesh with explicit axes that is set, or that a traced value is on, or None."""
    traced = filter(is_traced, jax.tree.leaves(values))
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in traced)
    return next((mesh for mesh in meshes if versions.axes_of(mesh, AxisType.Explicit)), None)


def split_by_compiler(
    function: Callable[..., PyTree], results: PyTree = PartitionSpec()
) -> Callable[..., PyTree]:
    """Lets the compiler decide how a traced function is split. `results` says how those are."""

    @functools.wraps(function)
    def automatic(*args: PyTree) -> PyTree:
        if (mesh := _explicit_mesh(args)) is None:
            return function(*args)
        axes = versions.axes_of(mesh, AxisType.Explicit)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=results)(*args)

    return automatic


def on_one_mesh(state: PyTree, source: PyTree = None) -> PyTree:
    """Puts all of a new state on the mesh that some of it is on, or what it was made from.

    A `vmap` that is split over a mesh cannot pass through a `scan` whose carry is on none.
    """
    traced = list(filter(is_traced, jax.tree.leaves((source, state))))
    return _placed(traced, state) if traced and _explicit_mesh(traced) is not None else state


@functools.partial(jax.jit, keep_unused=True)  # Outside `jit`, only the source knows the devices.
def _placed(source: PyTree, state: PyTree) -> PyTree:
    everywhere = NamedSharding(_explicit_mesh(source), PartitionSpec())

    def placed(leaf: jax.Array) -> jax.Array:
        is_placed = not jax.typeof(leaf).sharding.mesh.empty
        return leaf if is_placed else jax.sharding.reshard(leaf, everywhere)

    return jax.tree.map(placed, state)
