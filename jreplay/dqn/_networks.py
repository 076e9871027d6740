"""NNX and Linen modules as pure functions of their variables."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import ArrayLike

from jreplay._base import versions
from jreplay._base.pytree import PyTree
from jreplay._base.schema import is_key
from jreplay.dqn import _linen, _nnx
from jreplay.dqn._switches import Pass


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

    def __eq__(self, other: object) -> bool:
        names = [field.name for field in dataclasses.fields(self)]
        try:
            return [getattr(self, x) for x in names] == [getattr(other, x, None) for x in names]
        except ValueError:  # Two Linen modules cannot be compared if an attribute is an array.
            return False

    def __hash__(self) -> int:
        return hash(type(self.definition))  # A Linen module with a list attribute has no hash.


class Network(NamedTuple):
    """A module with its arrays: the parameters, and all other variables."""

    blueprint: Blueprint
    params: PyTree
    others: PyTree

    def build(self) -> Any:
        """Returns an NNX module, or Linen variables."""
        leaves, structure = jax.tree.flatten(self.others)
        leaves = [
            leaf if dtype is None else versions.wrap_key_data(leaf, dtype)
            for leaf, dtype in zip(leaves, self.blueprint.key_dtypes, strict=True)
        ]
        others = jax.tree.unflatten(structure, leaves)
        if isinstance(self.blueprint.definition, linen.Module):
            return {**others, "params": self.params}
        return versions.nnx_merge(self.blueprint.definition, self.params, others)

    def statistics(self, changed: PyTree = None) -> list[jax.Array]:
        """Returns the statistics: those in `changed`, and else the stored ones."""
        stored = jax.tree.leaves_with_path(self.others)
        # A pass may make new variables, as `sow` does, so only the paths hold.
        by_path = dict(stored + jax.tree.leaves_with_path(changed))
        return [by_path[stored[index][0]] for index in self.blueprint.statistics_at]

    def with_statistics(self, statistics: list[jax.Array]) -> Self:
        leaves, structure = jax.tree.flatten(self.others)
        for index, leaf in zip(self.blueprint.statistics_at, statistics, strict=True):
            leaves[index] = leaf.astype(leaves[index].dtype)
        return self._replace(others=jax.tree.unflatten(structure, leaves))

    def apply(
        self, args: tuple[PyTree, ...], key: jax.Array | None, learns: bool, updates: ArrayLike = 0
    ) -> tuple[Any, list[jax.Array]]:
        """Returns the module's output and its statistics, which change only if the pass learns."""
        blueprint = self.blueprint
        allowed = Pass(
            key=None if blueprint.rngs == () else key,
            updates=updates,
            streams=blueprint.rngs,
            statistics=blueprint.mutable,
            mutable=blueprint.mutable if learns else (),
            must_draw=learns and blueprint.rngs is None,
            must_change=learns and blueprint.mutable_is_default,
        )
        if isinstance(blueprint.definition, linen.Module):
            output, changed = _linen.call(blueprint.definition, self.build(), args, allowed)
        else:
            output, changed = _nnx.call(self.build(), args, allowed)
        return output, self.statistics(changed)


def take_apart(modules: dict[str, tuple[Any, Any]], rngs: Any, mutable: Any) -> dict[str, Network]:
    """Splits each module, given with its Linen variables, and checks the options of `dqn.init`."""
    streams = _names("rngs", rngs, str, example="dropout")
    collections = _names("mutable", mutable, str | type, example="batch_stats")
    parts = {name: _split(name, *pair, streams, collections) for name, pair in modules.items()}
    for collection in collections or ():
        if not any(collection in part.blueprint.mutable for part in parts.values()):
            raise ValueError(
                f"mutable names {collection!r}, but there are no such variables beside the "
                'parameters. Name "batch_stats", another collection of a Linen module, or a '
                "subclass of nnx.Variable."
            )
    # A Linen module shows its streams only when it runs, so its names are checked then.
    graph = [module for module, _ in modules.values()]
    for stream in streams if streams and all(map(_nnx.is_module, graph)) else ():
        if not _nnx.resolve(graph, (stream,)):
            raise ValueError(
                f"rngs names {stream!r}, but the random streams that the network holds are "
                f"{sorted(_nnx.stream_names(graph))}. A layer must keep its nnx.Rngs or its stream "
                "as an attribute."
            )
    return parts


def _names(argument: str, value: Any, kind: Any, example: str) -> tuple[Any, ...] | None:
    if value is None:
        return None
    names = (value,) if isinstance(value, kind) else value
    if not isinstance(names, tuple | list) or not all(isinstance(name, kind) for name in names):
        raise TypeError(
            f'{argument} must be a name or a tuple of names, such as ("{example}",), '
            f"got a {type(value).__name__}."
        )
    return tuple(dict.fromkeys(names))


def _split(
    name: str,
    module: Any,
    variables: Any,
    rngs: tuple[str, ...] | None,
    mutable: tuple[Any, ...] | None,
) -> Network:
    """Splits the "network" or the "mixer". The blueprint keeps the names that the module has."""
    names = ("batch_stats",) if mutable is None else mutable
    argument = "variables" if name == "network" else f"{name}_variables"
    if isinstance(module, linen.Module):
        if variables is None or "params" not in variables:
            inputs = "batch_of_observations" if name == "network" else "q, obs"
            raise ValueError(f"A Linen {name} needs {argument}={name}.init(key, {inputs}).")
        definition, params = module, variables["params"]
        others = {kind: value for kind, value in variables.items() if kind != "params"}
        collections = {kind: {kind: others[kind]} for kind in names if others.get(kind)}
    elif _nnx.is_module(module):
        if variables is not None:
            raise ValueError(f"{argument} is for Linen: an NNX {name} holds its own. Leave it out.")
        definition, params, others = _nnx.split(module)
        collections = _nnx.collections(module, names)
        rngs = rngs and _nnx.resolve(module, rngs)
    else:
        raise TypeError(f"{name} must be a Flax NNX or Linen module, got {module!r}.")
    if name == "network" and not jax.tree.leaves(params):
        raise ValueError("The network has no parameters to learn. In NNX, make them nnx.Param.")

    changing = {path for x in collections.values() for path, _ in jax.tree.leaves_with_path(x)}
    leaves = jax.tree.leaves_with_path(jax.tree.map(jnp.asarray, others))
    key_dtypes = tuple(x.dtype if is_key(x.dtype) else None for _, x in leaves)
    statistics_at = tuple(index for index, (path, _) in enumerate(leaves) if path in changing)
    blueprint = Blueprint(
        definition, key_dtypes, rngs, tuple(collections), statistics_at, mutable is None
    )
    arrays = [jax.random.key_data(x) if is_key(x.dtype) else x for _, x in leaves]
    others = jax.tree.unflatten(jax.tree.structure(others), arrays)
    network = Network(blueprint, jax.tree.map(_strong, params), others)
    return network.with_statistics(jax.tree.map(_strong, network.statistics()))


def _strong(leaf: Any) -> jax.Array:
    """A weak type would not survive the first update, and a loop would trace again."""
    return jnp.asarray(leaf, jnp.result_type(leaf))
