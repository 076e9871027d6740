"""Settings for the tests and for the examples in docstrings."""

import collections
import os
import re
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jreplay
from jreplay import dqn

jax.config.update("jax_num_cpu_devices", 4)
# Most of the suite's time is compilation. This spares LLVM's share; XLA's own passes still run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

# CI has no time for every test on two versions of JAX, so they share those that compile much.
SHARED = re.compile(
    r"tests/(examples/)?test_(laws|in_place|order|reservoir|benchmarks|atari|dtypes|memory|offline"
    r"|checkpoint_faults|r2d2|gymnasium_dqn|cliffwalk|her|vdn)\.py|tests/test_dqn\.py"
)
# Of these tests' many cases, each version gets a quarter.
SAMPLED = re.compile(
    r"tests/test_(properties|sharding|checkpoint|checkpoint_sharded|compilation)\.py"
)


def pytest_addoption(parser):
    parser.addoption("--share", type=int, choices=(0, 1), help="run a share of the heavy tests")


def pytest_collection_modifyitems(config, items):
    if (share := config.getoption("share")) is None:
        return
    tests = collections.defaultdict(list)
    for item in items:
        if SHARED.match(item.nodeid) or SAMPLED.match(item.nodeid):
            tests[item.nodeid.partition("[")[0]].append(item)
    others = set()
    for number, (name, cases) in enumerate(tests.items()):
        # Shuffled, or a share could fall in step with a parameter.
        cases.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        others |= set(cases) - set(cases[(share + number) % 2 :: 4 if SAMPLED.match(name) else 2])
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    step = jreplay.Step(
        obs=np.zeros(4),
        action=0,
        reward=1.0,
        next_obs=np.ones(4),
        terminated=False,
        truncated=False,
    )
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jreplay=jreplay, step=step)
    doctest_namespace.update(dqn=dqn, nnx=nnx, optax=optax, key=jax.random.key(0))
