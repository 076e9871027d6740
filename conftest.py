"""Settings for the tests and for the examples in docstrings."""

import os
import re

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

# These compile many programs, and need nothing that the newest JAX lacks.
HEAVY = re.compile(
    r"test_(properties|sharding|checkpoint|compilation|laws|in_place|order|reservoir|benchmarks"
    r"|atari|r2d2|gymnasium_dqn|cliffwalk|her|vdn)"
)


def pytest_addoption(parser):
    parser.addoption("--half", type=int, choices=(0, 1), help="run half of the heavy tests")


def pytest_collection_modifyitems(config, items):
    """CI gives each version of JAX one half, so that both fit its time."""
    if (half := config.getoption("half")) is None:
        return
    heavy = [item for item in items if HEAVY.match(item.path.name)]
    # The parity of the bits does not fall in step with the parameters, as that of the index would.
    others = {item for index, item in enumerate(heavy) if index.bit_count() % 2 != half}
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
