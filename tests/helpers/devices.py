"""Several devices on any machine: the simulated CPUs, whatever the default device is."""

import math

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from tests.helpers.versions import HAS_EXPLICIT_MESHES, require_explicit_meshes

# For tests that are not about the type of a mesh: explicit axes are the stricter, if JAX has them.
PREFERRED = AxisType.Explicit if HAS_EXPLICIT_MESHES else AxisType.Auto


def cpus():
    return jax.devices("cpu")


def cpu_mesh(shape, names, *axis_types):
    """The axes are automatic by default. Skips the test if this JAX lacks a type asked for."""
    if AxisType.Explicit in axis_types:
        require_explicit_meshes()
    grid = np.reshape(cpus()[: math.prod(shape)], shape)
    return Mesh(grid, names, axis_types=axis_types or None)


def over(devices, axis_type=AxisType.Auto):
    """Returns the sharding that splits the first axis over so many devices."""
    return NamedSharding(cpu_mesh((devices,), ("data",), axis_type), PartitionSpec("data"))
