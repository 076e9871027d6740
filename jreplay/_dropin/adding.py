"""Turns what flashbax's `add` takes, which leads with the batch, into what `extend` takes."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jreplay._base.matching import leaves_like
from jreplay._base.pytree import PyTree
from jreplay._base.schema import Shape, as_array
from jreplay._core.config import Config


@dataclasses.dataclass(frozen=True)
class AddedAxes:
    """The axes that every leaf has before its own: the batch, then time."""

    has_batch: bool
    has_time: bool

    def for_extend(self, config: Config, batch: PyTree) -> tuple[PyTree, int]:
        """Returns leaves `[T, *streams, ...]`, and T.

        In a buffer without streams, the rows of a batch follow each other.
        """
        schema = config.schema
        try:
            given = leaves_like(schema.tree(), batch, "batch")
        except ValueError as error:
            raise ValueError(f"{error}. Pass the same structure as to init.") from None
        names = ["batch" + path for path in schema.paths]
        leaves = list(map(as_array, names, given))
        lead = leaves[0].shape[: self.has_batch + self.has_time]
        lead = config.streams + lead[len(config.streams) :]

        def arranged(name: str, leaf: Any, shape: Shape) -> Any:
            self._check(name, leaf.shape, lead, shape, config.streams)
            xp = np if isinstance(leaf, np.ndarray) else jnp
            leaf = xp.broadcast_to(leaf, lead + shape)
            if not config.streams:
                return leaf.reshape(math.prod(lead), *shape)
            return xp.swapaxes(leaf, 0, 1) if self.has_time else leaf[None]

        leaves = list(map(arranged, names, leaves, (field.shape for field in schema.fields)))
        return schema.structure.unflatten(leaves), len(leaves[0])

    def _check(self, name: str, got: Shape, lead: Shape, shape: Shape, streams: Shape) -> None:
        """As in flashbax, an item's own axis of length 1 is broadcast."""
        axes = self.has_batch + self.has_time
        has_axes = len(got) == axes + len(shape) and got[:axes] == lead
        if has_axes and all(n in (1, size) for n, size in zip(got[axes:], shape, strict=True)):
            return
        batch = f"add_batch_size={streams[0]}" if streams else "batch"
        words = [batch] * self.has_batch + ["time"] * self.has_time + list(map(str, shape))
        same = " Every leaf must lead with the same axes." if axes else ""
        raise ValueError(
            f"{name} must have shape ({', '.join(words)}), got {got}.{same} The example given to "
            "init must have no axes of batch or time."
        )
