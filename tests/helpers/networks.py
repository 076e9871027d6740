"""Small networks, and the means to skip what needs NNX where Flax cannot import it."""

import jax.numpy as jnp
import pytest
from flax import linen

from jreplay import dqn


class _WithoutNNX:
    """Stands in for the module, and skips the test or the docstring that first uses it."""

    def __getattr__(self, name):
        if name.startswith("_"):  # Pytest and doctest inspect the names in a module.
            raise AttributeError(name)
        pytest.skip("Flax cannot import NNX beside this version of JAX")


try:
    from flax import nnx
except ImportError:
    nnx = _WithoutNNX()

HAS_NNX = not isinstance(nnx, _WithoutNNX)
needs_nnx = pytest.mark.skipif(not HAS_NNX, reason="Flax cannot import NNX beside this JAX")


def linear_learner(key, inputs, optimizer, dtype=jnp.float32, **options):
    """Returns a learner with a kernel and a bias for two actions, in NNX or else in Linen."""
    if HAS_NNX:
        network = nnx.Linear(inputs, 2, param_dtype=dtype, rngs=nnx.Rngs(key))
        return dqn.init(network, optimizer, **options)
    network = linen.Dense(2, param_dtype=dtype)
    variables = network.init(key, jnp.zeros((1, inputs)))
    return dqn.init(network, optimizer, variables=variables, **options)


# In Flax 0.10.3, `nnx.to_pure_dict` is missing and a module is not yet a pytree.
needs_recent_nnx = pytest.mark.skipif(
    not (HAS_NNX and hasattr(nnx, "Pytree")), reason="the example needs the NNX of Flax 0.12"
)
