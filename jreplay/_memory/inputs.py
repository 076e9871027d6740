"""Decides which arguments come to the host, where they can wait for a later call."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jreplay._base import checks, versions
from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.schema import LeadingAxes, Shape, as_array, check_nesting, is_key

_CONFIG: Any = jax.config
_SHAPES_ON_DEVICE = 4


def check_untraced(*values: Any) -> None:
    """Refuses traced values, and any call under `jit`, where it would happen only once."""
    if not versions.is_transforming():
        return
    if any(map(checks.is_traced, jax.tree.leaves((values, jax.device_put(0))))):
        raise TypeError(
            "A Memory changes in place, so it cannot be used under jit, vmap or scan. "
            "Use memory.to_buffer() and the pure functions there."
        )


def to_host(array: Any) -> Any:
    """Returns a NumPy array, but leaves typed keys as they are."""
    if isinstance(array, np.ndarray) or is_key(array.dtype):
        return array
    if not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    # `device_get` is slower, but a transfer guard allows it.
    return jax.device_get(array) if _CONFIG.jax_transfer_guard_device_to_host else np.asarray(array)


def host_copy(tree: PyTree) -> PyTree:
    """Returns NumPy arrays that outlive the donation of these."""
    return jax.tree.map(lambda leaf: to_host(leaf).copy(), tree)


def read_on_host(name: str, value: Any) -> Any:
    """`as_array`, and then `to_host`."""
    return to_host(as_array(name, value))


class FewShapes:
    """Lets arguments of the first few shapes stay on their device.

    Each such shape needs a program of its own, while the host can pad any shape to a usual one.
    """

    def __init__(self) -> None:
        self._shapes: set[Any] = set()

    def admit(self, shape: Shape) -> bool:
        if len(self._shapes) < _SHAPES_ON_DEVICE:
            self._shapes.add(shape)
        return shape in self._shapes


def example_from(items: PyTree, streams: Shape, timed: bool) -> PyTree:
    """Strips the time and stream axes from the first write."""
    if timed and isinstance(items, list):
        raise TypeError(
            "items must be one pytree of arrays [T, ...], got a list. Stack a list of items with "
            "jax.tree.map(lambda *x: np.stack(x), *items); if one item is a list, pass example."
        )
    check_nesting("item", items)
    lead = LeadingAxes(streams, timed)

    def strip(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        name = "item" + jax.tree_util.keystr(path)
        array = as_array(name, leaf)
        own = array.shape[timed + len(streams) :]
        lead.check(name, array.shape, own)
        return jax.ShapeDtypeStruct(own, array.dtype)

    def as_float(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        is_float = jnp.issubdtype(leaf.dtype, jnp.inexact)
        return leaf if is_float else jax.ShapeDtypeStruct(leaf.shape, jnp.float32)

    example = jax.tree.map_with_path(strip, items)
    if isinstance(example, Step):
        return example.replace(reward=jax.tree.map(as_float, example.reward))
    return example
