"""One spelling of each call that differs between JAX 0.5.3, with the Flax of its time, and today.

Every check of a library's version is in this file.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental
import jax.extend.core
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

_JAX = jax.__version_info__
_EXPLICIT_MESHES = (0, 7, 2)

CPU_FUSES_LOOPS = _JAX >= (0, 12)
"""Measured on JAX 0.12 against 0.10: XLA:CPU compiles a small loop into one kernel that hands no
work to other threads, but its gathers of rows wait for one cache miss at a time."""

TRANSPOSES_STACKS = _JAX < (0, 10)
"""Whether XLA:CPU transposes a whole array to use indices that the members of a `vmap` share."""

FOLDS_RUNNING_SUMS = _JAX < (0, 10)
"""Whether XLA sums a long constant while it compiles, which takes over 10 s for a million rows."""

CPU_ORDERS_WRITES = _JAX >= (0, 12, 2)
"""Whether XLA:CPU can by itself put a write to an array after the reads that do not feed it."""


def shard_map(function: Callable[..., Any], mesh: Any, in_specs: Any, out_specs: Any) -> Any:
    """`jax.shard_map`, without its check of which results are replicated."""
    specs = {"mesh": mesh, "in_specs": in_specs, "out_specs": out_specs}
    if _JAX >= (0, 6, 1):
        return jax.shard_map(function, **specs, check_vma=False)
    from jax.experimental import shard_map as old  # type: ignore[attr-defined, unused-ignore]

    return old.shard_map(function, **specs, check_rep=False)


def varying_axes(value: Any) -> frozenset[str] | None:
    """The axes of `shard_map` along which a value's type says that it varies. None before 0.6."""
    kind: Any = jax.typeof(value)
    return kind.mat.varying if hasattr(kind, "mat") else getattr(kind, "vma", None)


def can_loop_on_data() -> bool:
    """Whether a `while_loop` of unknown length can be trusted on a CPU.

    Up to JAX 0.6.0, such a loop may be skipped in a program read from the persistent cache.
    """
    return _JAX >= (0, 6, 1) or not getattr(jax.config, "jax_compilation_cache_dir", None)


_trace_state = (jax.extend.core if _JAX >= (0, 10) else jax.core).get_opaque_trace_state
with jax.core.eval_context():
    _EAGER = _trace_state(None)


def is_transforming() -> bool:
    """Whether `jit`, `vmap`, `grad` or the like is tracing. It runs no operation to find out."""
    return bool(_trace_state(None) != _EAGER)


def enable_x64() -> contextlib.AbstractContextManager[Any]:
    """Turns on 64-bit types in this thread."""
    return (jax if _JAX >= (0, 8) else jax.experimental).enable_x64(True)


def as_named(sharding: Any, stacked: tuple[int, ...]) -> Any:
    """Returns a sharding, but that of an older `pmap` as a `NamedSharding` of the stack's axes."""
    if type(sharding).__name__ != "PmapSharding":
        return sharding
    devices = sharding.devices
    axes = next(n for n in range(1, len(stacked) + 1) if math.prod(stacked[:n]) == devices.size)
    names = tuple(f"stack_{axis}" for axis in range(axes))
    return NamedSharding(Mesh(devices.reshape(stacked[:axes]), names), PartitionSpec(*names))


def axes_of(mesh: Any, kind: AxisType) -> tuple[str, ...]:
    """Returns the names of a mesh's axes of one type."""
    types = zip(mesh.axis_names, mesh.axis_types, strict=False) if mesh and not mesh.empty else ()
    return tuple(name for name, axis_type in types if axis_type == kind)


def has_mesh() -> bool:
    """Whether the caller has set a mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    return bool(mesh) and not mesh.empty


def check_explicit_meshes(mesh: Any) -> None:
    """Refuses a mesh with explicit axes on a JAX that cannot place arrays on it."""
    if _JAX < _EXPLICIT_MESHES and (axes := axes_of(mesh, AxisType.Explicit)):
        raise ValueError(
            f"sharding's mesh has the explicit axes {axes}, which need JAX "
            f"{'.'.join(map(str, _EXPLICIT_MESHES))} or later, but this is {jax.__version__}. "
            "Upgrade JAX, or give the axes AxisType.Auto."
        )


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """Leaves any mesh that the caller has set."""
    if _JAX >= (0, 10):
        return jax.set_mesh(None)
    enter = jax.set_mesh if _JAX >= (0, 7, 1) else jax.sharding.use_mesh  # type: ignore[attr-defined]
    return enter(Mesh(np.empty((), object), ()))


@functools.cache
def key_impl(dtype: Any) -> Any:
    """Returns the generator of keys of this dtype. Only a key can be asked, so this traces one."""
    found = []
    jax.eval_shape(
        lambda key: found.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), dtype)
    )
    return found[0]


def key_dtype(impl: str) -> Any:
    """The inverse of `key_impl`."""
    return jax.eval_shape(lambda: jax.random.key(0, impl=impl)).dtype


def wrap_key_data(data: Any, dtype: Any) -> jax.Array:
    """Returns keys of this dtype."""
    return jax.random.wrap_key_data(data, impl=key_impl(dtype))


def nnx_to_dict(state: Any) -> dict[Any, Any]:
    """Returns an NNX state as nested dicts of arrays."""
    from flax import nnx

    return nnx.to_pure_dict(state) if hasattr(nnx, "to_pure_dict") else state.to_pure_dict()


def nnx_merge(graph: Any, *states: Any) -> Any:
    """Returns a module from the results of `nnx_to_dict`, with variables of its own."""
    import flax
    from flax import nnx

    copies_by_default = tuple(map(int, flax.__version__.split(".")[:2])) < (0, 11)
    return nnx.merge(graph, *states) if copies_by_default else nnx.merge(graph, *states, copy=True)
