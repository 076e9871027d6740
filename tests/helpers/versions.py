"""One spelling for the parts of JAX that the tests use and that differ among its versions."""

import functools

import jax
import pytest

if hasattr(jax, "enable_x64"):
    enable_x64 = jax.enable_x64
else:
    from jax.experimental import enable_x64 as enable_x64

if hasattr(jax, "shard_map"):
    shard_map = shard_map_of_loops = jax.shard_map
else:
    from jax.experimental.shard_map import shard_map

    # This older one cannot check which results of a `while_loop` are replicated.
    shard_map_of_loops = functools.partial(shard_map, check_rep=False)

set_mesh = jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh

HAS_EXPLICIT_MESHES = jax.__version_info__ >= (0, 7, 2)


def require_explicit_meshes():
    if not HAS_EXPLICIT_MESHES:
        pytest.skip(f"JAX {jax.__version__} is too old for explicit meshes")
