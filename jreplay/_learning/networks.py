"""NNX and Linen networks as pure functions of their variables."""

import dataclasses
import sys
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

from jreplay._base.pytree import PyTree
from jreplay._base.schema import is_key
from jreplay._compat import versions


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A network without its arrays: a Linen module or an NNX graph."""

    definition: Any
    key_dtypes: tuple[Any, ...]
    """For each other variable, None unless it is a typed key. Serializers need those as data."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Blueprint) or self.key_dtypes != other.key_dtypes:
            return False
        try:
            return bool(self.definition == other.definition)
        except ValueError:  # Comparing Linen modules fails when an attribute is an array.
            return self.definition is other.definition

    def __hash__(self) -> int:
        return hash(type(self.definition))  # A Linen module with a list attribute has no hash.

    def build(self, params: PyTree, others: PyTree) -> Any:
        """Returns an NNX module, or Linen variables."""
        leaves, structure = jax.tree.flatten(others)
        leaves = [
            leaf if dtype is None else versions.wrap_key_data(leaf, dtype)
            for leaf, dtype in zip(leaves, self.key_dtypes, strict=True)
        ]
        others = jax.tree.unflatten(structure, leaves)
        if isinstance(self.definition, linen.Module):
            return {**others, "params": params}
        return versions.nnx_merge(self.definition, params, others)

    def apply(self, params: PyTree, others: PyTree, obs: PyTree) -> jax.Array:
        built = self.build(params, others)
        if isinstance(self.definition, linen.Module):
            q = self.definition.apply(built, obs)
        else:
            built.eval()  # The other variables are fixed, so dropout would repeat one mask.
            q = built(obs)
        if not isinstance(q, jax.Array):
            raise TypeError(
                f"The network must return one array [B, actions], got a {type(q).__name__}. "
                "Wrap it in a module that returns the action values alone."
            )
        return q


def take_apart(network: Any, variables: Any) -> tuple[Blueprint, PyTree, PyTree]:
    """Returns the blueprint, the parameters and the other variables."""
    if not isinstance(network, linen.Module):
        return _take_apart_nnx(network, variables)
    if variables is None or "params" not in variables:
        raise ValueError(
            "A Linen network needs variables=network.init(key, batch_of_observations)."
        )
    others = {name: value for name, value in variables.items() if name != "params"}
    return _parts(network, variables["params"], others)


def _take_apart_nnx(network: Any, variables: Any) -> tuple[Blueprint, PyTree, PyTree]:
    # Whoever has an NNX module has imported NNX. It can fail to import beside a new release of
    # JAX, and that should not stop users of Linen.
    nnx: Any = sys.modules.get("flax.nnx")
    if nnx is None or not isinstance(network, nnx.Module):
        raise TypeError(f"network must be a Flax NNX or Linen module, got {network!r}.")
    if variables is not None:
        raise ValueError("variables is for Linen: an NNX network holds its own. Leave it out.")
    graph, *states = nnx.split(network, nnx.Param, ...)
    return _parts(graph, *map(versions.nnx_to_dict, states))


def _parts(definition: Any, params: PyTree, others: PyTree) -> tuple[Blueprint, PyTree, PyTree]:
    if not jax.tree.leaves(params):
        raise ValueError("The network has no parameters to learn. In NNX, make them nnx.Param.")
    # A weak type would not survive the first update, and a loop would trace again.
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), params)
    others = jax.tree.map(jnp.asarray, others)
    key_dtypes = tuple(x.dtype if is_key(x.dtype) else None for x in jax.tree.leaves(others))
    others = jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x.dtype) else x, others)
    return Blueprint(definition, key_dtypes), params, others
