"""Settings for the tests and for the examples in docstrings."""

import os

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
