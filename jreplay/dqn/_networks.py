"""NNX and Linen modules as pure functions of their variables."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import ArrayLike

from jreplay._base import versions
from jreplay._base.pytree import PyTree
from jreplay._base.schema import is_key
from jreplay.dqn import _with_linen as with_linen
from jreplay.dqn import _with_nnx as with_nnx
from jreplay.dqn._switches import Pass


class Variables(NamedTuple):
    """The arrays of one module."""

    params: PyTree
    others: PyTree


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A module without its arrays: a Linen module or an NNX graph.

    Its *statistics* are those of its other variables that an update may change.
    """

    definition: Any
    key_dtypes: tuple[Any, ...]
    """For each other variable, None unless it is a typed key. Serializers need those as data."""
    rngs: tuple[str, ...] | None = ()
    """The random streams that get fresh keys, or None for all."""
    mutable: tuple[Any, ...] = ()
    statistics_at: tuple[int, ...] = ()
    """The indices of the statistics among the leaves of the other variables."""
    mutable_is_default: bool = False

    def _settings(self) -> tuple[Any, ...]:
        return self.key_dtypes, self.rngs, self.mutable, self.statistics_at, self.mutable_is_default

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Blueprint) or self._settings() != other._settings():
            return False
        try:
            return bool(self.definition == other.definition)
        except ValueError:  # Comparing Linen modules fails when an attribute is an array.
            return self.definition is other.definition

    def __hash__(self) -> int:
        return hash(type(self.definition))  # A Linen module with a list attribute has no hash.

    def build(self, variables: Variables) -> Any:
        """Returns an NNX module, or Linen variables."""
        leaves, structure = jax.tree.flatten(variables.others)
        leaves = [
            leaf if dtype is None else versions.wrap_key_data(leaf, dtype)
            for leaf, dtype in zip(leaves, self.key_dtypes, strict=True)
        ]
        others = jax.tree.unflatten(structure, leaves)
        if isinstance(self.definition, linen.Module):
            return {**others, "params": variables.params}
        return versions.nnx_merge(self.definition, variables.params, others)

    def statistics(self, others: PyTree) -> list[jax.Array]:
        leaves = jax.tree.leaves(others)
        return [leaves[index] for index in self.statistics_at]

    def with_statistics(self, others: PyTree, statistics: Sequence[jax.Array]) -> PyTree:
        leaves, structure = jax.tree.flatten(others)
        for index, leaf in zip(self.statistics_at, statistics, strict=True):
            leaves[index] = leaf.astype(leaves[index].dtype)
        return jax.tree.unflatten(structure, leaves)

    def apply(
        self,
        variables: Variables,
        *args: PyTree,
        key: jax.Array | None,
        training: bool = False,
        updates: ArrayLike = 0,
    ) -> tuple[Any, list[jax.Array]]:
        """Returns the module's output and its statistics, which change only in training."""
        built, mutable = self.build(variables), self.mutable if training else ()
        allowed = Pass(
            key=None if self.rngs == () else key,
            streams=self.rngs,
            mutable=mutable,
            must_draw=training and self.rngs is None,
            must_change=training and self.mutable_is_default,
        )
        if isinstance(self.definition, linen.Module):
            output, others = with_linen.call(self.definition, built, args, allowed)
        else:
            output, others = with_nnx.call(built, args, allowed, updates)
        if not mutable:
            return output, self.statistics(variables.others)
        # The pass may have made new variables, as `sow` does, so the indices no longer hold.
        by_path = dict(zip(_paths(others), jax.tree.leaves(others), strict=True))
        paths = _paths(variables.others)
        return output, [by_path[paths[index]] for index in self.statistics_at]


def take_apart(
    name: str,
    module: Any,
    variables: Any,
    rngs: tuple[str, ...] | None,
    mutable: tuple[Any, ...] | None,
) -> tuple[Blueprint, Variables]:
    """Splits the "network" or the "mixer". The blueprint keeps the names that the module has."""
    names = ("batch_stats",) if mutable is None else mutable
    argument = "variables" if name == "network" else f"{name}_variables"
    # Whoever has an NNX module has imported NNX. It can fail to import beside a new release of
    # JAX, and that should not stop users of Linen.
    nnx: Any = sys.modules.get("flax.nnx")
    if isinstance(module, linen.Module):
        if variables is None or "params" not in variables:
            inputs = "batch_of_observations" if name == "network" else "q, obs"
            raise ValueError(f"A Linen {name} needs {argument}={name}.init(key, {inputs}).")
        definition, params = module, variables["params"]
        others = {kind: value for kind, value in variables.items() if kind != "params"}
        collections = {kind: {kind: others[kind]} for kind in names if others.get(kind)}
    elif nnx is not None and isinstance(module, nnx.Module):
        if variables is not None:
            raise ValueError(f"{argument} is for Linen: an NNX {name} holds its own. Leave it out.")
        definition, params, others = with_nnx.split(module)
        collections = with_nnx.collections(module, names)
        rngs = rngs and with_nnx.resolve(module, rngs)
    else:
        raise TypeError(f"{name} must be a Flax NNX or Linen module, got {module!r}.")
    if name == "network" and not jax.tree.leaves(params):
        raise ValueError("The network has no parameters to learn. In NNX, make them nnx.Param.")

    changing = {path for tree in collections.values() for path in _paths(tree)}
    statistics_at = tuple(index for index, path in enumerate(_paths(others)) if path in changing)
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, others))
    key_dtypes = tuple(x.dtype if is_key(x.dtype) else None for x in leaves)
    leaves = [jax.random.key_data(x) if is_key(x.dtype) else x for x in leaves]
    leaves = [_strong(x) if index in statistics_at else x for index, x in enumerate(leaves)]
    blueprint = Blueprint(
        definition, key_dtypes, rngs, tuple(collections), statistics_at, mutable is None
    )
    others = jax.tree.unflatten(structure, leaves)
    return blueprint, Variables(jax.tree.map(_strong, params), others)


def _paths(tree: PyTree) -> list[str]:
    return [jax.tree_util.keystr(path) for path, _ in jax.tree_util.tree_leaves_with_path(tree)]


def _strong(leaf: Any) -> jax.Array:
    """A weak type would not survive the first update, and a loop would trace again."""
    return jnp.asarray(leaf, jnp.result_type(leaf))
