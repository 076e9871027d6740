"""A learner's network, head and mixer, and where their arrays lie in the learner."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreplay._base.pytree import PyTree
from jreplay.dqn._heads import Head
from jreplay.dqn._networks import Blueprint, Variables

Parts: TypeAlias = dict[str, Variables]
"""The variables of the "network" and, if it is a module, of the "mixer"."""
Statistics: TypeAlias = dict[str, list[jax.Array]]


def widened(tree: PyTree) -> PyTree:
    """Returns a target copy. In 16 bits, the steps of Polyak averaging would round to nothing."""

    def widen(x: jax.Array) -> jax.Array:
        narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.itemsize < 4
        return x.astype(jnp.float32) if narrow else x

    return jax.tree.map(widen, tree)


@dataclasses.dataclass(frozen=True)
class Model:
    """The static half of a learner. Its methods take the learner's arrays.

    A learner holds `params` and `others`. With a mixer module, both are dicts by part. If the
    target network has its own statistics, `others` is `{"online": the other variables, "target":
    those statistics}`. With neither, they are the network's own.
    """

    network: Blueprint
    head: Head
    mixer: Blueprint | str | None

    @property
    def blueprints(self) -> dict[str, Blueprint]:
        parts = {"network": self.network, "mixer": self.mixer}
        return {name: part for name, part in parts.items() if isinstance(part, Blueprint)}

    @property
    def is_random(self) -> bool:
        return any(blueprint.rngs != () for blueprint in self.blueprints.values())

    @property
    def has_statistics(self) -> bool:
        return any(blueprint.mutable for blueprint in self.blueprints.values())

    @property
    def _target_has_statistics(self) -> bool:
        """By default it reads the online ones: learners saved with the defaults hold no copy."""
        return self.has_statistics and not self.network.mutable_is_default

    def _join(self, by_part: dict[str, PyTree]) -> PyTree:
        return by_part if "mixer" in self.blueprints else by_part["network"]

    def _by_part(self, tree: PyTree) -> dict[str, PyTree]:
        return tree if "mixer" in self.blueprints else {"network": tree}

    def _replaced(self, others: PyTree, statistics: Statistics) -> PyTree:
        online = self._by_part(others)
        return self._join(
            {
                name: blueprint.with_statistics(online[name], statistics.get(name, []))
                for name, blueprint in self.blueprints.items()
            }
        )

    def _parts(self, params: PyTree, others: PyTree) -> Parts:
        params, others = self._by_part(params), self._by_part(others)
        return {name: Variables(params[name], others[name]) for name in self.blueprints}

    def pack(self, parts: Parts) -> tuple[PyTree, PyTree]:
        """Returns a new learner's `params` and `others`."""
        params = self._join({name: part.params for name, part in parts.items()})
        others = self._join({name: part.others for name, part in parts.items()})
        if not self._target_has_statistics:
            return params, others
        statistics = {
            name: blueprint.statistics(parts[name].others)
            for name, blueprint in self.blueprints.items()
            if blueprint.mutable
        }
        return params, {"online": others, "target": widened(statistics)}

    def online(self, params: PyTree, others: PyTree) -> Parts:
        return self._parts(params, others["online"] if self._target_has_statistics else others)

    def target(self, params: PyTree, others: PyTree) -> Parts:
        if self._target_has_statistics:
            others = self._replaced(others["online"], others["target"])
        return self._parts(params, others)

    def with_statistics(
        self, others: PyTree, statistics: Statistics, move: Callable[[Any, Any], jax.Array]
    ) -> PyTree:
        """Returns `others` with new online statistics, and the target's moved towards them."""
        if not self._target_has_statistics:
            return self._replaced(others, statistics)
        target = jax.tree.map(move, others["target"], statistics)
        return {"online": self._replaced(others["online"], statistics), "target": target}

    def output(
        self,
        parts: Parts,
        obs: PyTree,
        key: jax.Array | None,
        training: bool = False,
        updates: ArrayLike = 0,
    ) -> tuple[jax.Array, Statistics]:
        """Returns the network's output, `[B, actions]` with any axes of agents and atoms."""
        output, statistics = self.network.apply(
            parts["network"], obs, key=key, training=training, updates=updates
        )
        atoms, team = self.head._shape, self.mixer is not None
        axes = ["B", *["agents"] * team, "actions", *map(str, atoms)]
        if not isinstance(output, jax.Array):
            raise TypeError(
                f"The network must return one array [{', '.join(axes)}], got a "
                f"{type(output).__name__}. Wrap it in a module that returns that array alone."
            )
        if atoms and output.shape[-1:] != atoms:
            raise ValueError(
                f"With {self.head}, the network must return [{', '.join(axes)}], got "
                f"{output.shape}. Reshape its last layer."
            )
        return output, {"network": statistics} if statistics else {}
