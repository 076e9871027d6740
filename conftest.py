"""Settings and fixtures for the tests and for the examples in docstrings."""

import gc
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jreplay
import jreplay.flashbax as fbx
from jreplay import dqn
from jreplay._kernels import platforms

pytest.register_assert_rewrite("tests.helpers")
collect_ignore = ["tests/data", "tests/device"]

jax.config.update("jax_num_cpu_devices", 4)

# Most of the suite's time is compilation. These settings make machine code cheaper to generate, and
# leave alone XLA's passes that decide what is copied. Set XLA_FLAGS, even to nothing, to drop them.
QUICK_CODE_GENERATION = (
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
)
if "XLA_FLAGS" not in os.environ:
    # The environment is for workers and subprocesses. This process has imported JAX already.
    os.environ.update(XLA_FLAGS=" ".join(QUICK_CODE_GENERATION), JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    jax.config.update("jax_disable_most_optimizations", True)
# Source locations in compiled programs serve only a profiler, and they slow lowering.
jax.config.update("jax_traceback_in_locations_limit", 0)
# Workers and subprocesses share one GPU, so none of them may reserve most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# The workers share compiled programs with each other and with later runs. An older JAX goes
# without: JAX 0.5.3 may skip a `while_loop` in a program that it reads back from the cache.
if jax.__version_info__ >= (0, 10) and jax.config.jax_compilation_cache_dir is None:
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

# Tracing makes millions of objects that JAX's caches keep. At Python's default thresholds, the
# garbage collector would search them for cycles again and again.
gc.set_threshold(100_000, 20, 100)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_marked = item.get_closest_marker("long_in_other_layouts")
        if is_marked and item.callspec.params["layout"] != jax.default_backend():
            item.add_marker("long")


@pytest.fixture(params=["cpu", "gpu"])
def layout(request):
    """Runs a test with the layout and kernels of a CPU, then with those of an accelerator.

    To choose others, use `pytest.mark.parametrize("layout", [...], indirect=True)`. Whatever
    caches a buffer or a traced program between tests must have the layout in its key.
    """
    with platforms.forced(request.param):
        yield request.param


@pytest.fixture
def rng(request):
    """A generator that is seeded by the test's name."""
    from tests.helpers.seeded import rng_named

    return rng_named(request.node.name)


@pytest.fixture
def optimized_code():
    """Turns optimization back on, for training that runs for longer than it compiles."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def cpu_by_default():
    """Puts new arrays on a CPU, for tests that compare them exactly with those on a CPU mesh."""
    if jax.default_backend() == "cpu":  # Naming the device would compile every program anew.
        yield
    else:
        with jax.default_device(jax.devices("cpu")[0]):
            yield


@pytest.fixture
def exact_products():
    """By default, an accelerator rounds the factors of a matrix product to about three digits."""
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        yield


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """JAX keeps what it compiles, which would grow each worker by half a gigabyte a minute."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    from tests.helpers.networks import nnx  # Helpers must load after `register_assert_rewrite`.

    step = jreplay.Step(
        obs=np.zeros(4),
        action=0,
        reward=1.0,
        next_obs=np.ones(4),
        terminated=False,
        truncated=False,
    )
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jreplay=jreplay, step=step)
    doctest_namespace.update(dqn=dqn, fbx=fbx, nnx=nnx, optax=optax, key=jax.random.key(0))
