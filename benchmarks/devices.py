"""Compiles for an H100 or a TPU v5e on a machine that has neither. Nothing is run.

The compilers come with the extras `compile-gpu` and `compile-tpu`.
"""

import functools
import importlib.util
import os

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

COMPILERS = {"gpu": "jax_cuda13_plugin", "tpu": "libtpu"}
NAMES = {"gpu": "H100", "tpu": "TPU v5e"}

# What XLA would otherwise ask the card, as a `GpuTargetConfigProto`.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 19 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  clock_rate_ghz: 1.98
  core_count: 132
  fpus_per_core: 128
  device_memory_size: 85000000000
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""
# libtpu looks for a cloud metadata server unless it is told what machine it is on.
_TPU_HOST = {
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_LOG_DIR": "disabled",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
# Autotuning times kernels on the card.
OPTIONS = {"gpu": {"xla_gpu_autotune_level": 0}, "tpu": {}}


def has_compiler(platform):
    return importlib.util.find_spec(COMPILERS[platform]) is not None


@functools.cache
def absent_device(platform):
    """Returns a sharding over one device that need not exist."""
    if platform == "gpu":
        jax.devices()  # JAX loads its plugins at the first use of a backend.
        topology = topologies.get_topology_desc(
            "h100", "cuda", target_config=_H100, topology="1x1x1"
        )
    else:
        os.environ.update(_TPU_HOST)
        topology = topologies.get_topology_desc("v5e:2x2", "tpu")
    return NamedSharding(Mesh(topology.devices[:1], "device"), PartitionSpec())


def placed(args, platform):
    """Returns the shapes of the arguments, on the absent device."""
    sharding = absent_device(platform)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)


def jit_for(platform, function):
    """Returns the function with its first argument donated, ready for `placed` arguments."""
    return jax.jit(function, donate_argnums=0, compiler_options=OPTIONS[platform])
