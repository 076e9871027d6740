"""NNX and Linen networks as pure functions of their variables."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from jreplay._pytree import PyTree


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A network without its arrays: a Linen module or an NNX graph."""

    definition: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Blueprint):
            return False
        try:
            return bool(self.definition == other.definition)
        except ValueError:  # Comparing Linen modules fails when an attribute is an array.
            return self.definition is other.definition

    def __hash__(self) -> int:
        return hash(type(self.definition))  # A Linen module with a list attribute has no hash.

    def build(self, params: PyTree, others: PyTree) -> Any:
        """Returns an NNX module, or Linen variables."""
        if isinstance(self.definition, linen.Module):
            return {**others, "params": params}
        return nnx.merge(self.definition, params, others, copy=True)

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
    if isinstance(network, nnx.Module):
        if variables is not None:
            raise ValueError("variables is for Linen: an NNX network holds its own. Leave it out.")
        graph, params, others, *_ = nnx.split(network, nnx.Param, ...)
        return Blueprint(graph), _learnable(nnx.to_pure_dict(params)), nnx.to_pure_dict(others)
    if not isinstance(network, linen.Module):
        raise TypeError(f"network must be a Flax NNX or Linen module, got {network!r}.")
    if variables is None or "params" not in variables:
        raise ValueError(
            "A Linen network needs variables=network.init(key, batch_of_observations)."
        )
    others = {name: value for name, value in variables.items() if name != "params"}
    return Blueprint(network), _learnable(variables["params"]), others


def _learnable(params: PyTree) -> PyTree:
    if not jax.tree.leaves(params):
        raise ValueError("The network has no parameters to learn. In NNX, make them nnx.Param.")
    # A weak type would not survive the first update, and a loop would trace again.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), params)
