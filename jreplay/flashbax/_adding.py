"""Turns what flashbax's `add` takes, which leads with the batch, into what `extend` takes."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jreplay._base.matching import leaves_like
from jreplay._base.pytree import PyTree
from jreplay._base.schema import Field, Schema, Shape, as_array, field_of, is_key


@dataclasses.dataclass(frozen=True, kw_only=True)
class AddedAxes:
    """The axes that every leaf has before its own: the batch, then time."""

    has_batch: bool = True
    has_time: bool = True
    by_stream: bool = True
    """Each row of the batch goes to its own stream. Otherwise they follow each other in one."""

    def for_extend(self, schema: Schema, streams: Shape, rows: int, batch: PyTree) -> PyTree:
        """Returns leaves `[T, *streams, ...]`, for a time axis of so many rows."""
        try:
            given = leaves_like(schema.tree(), batch, "batch")
        except ValueError as error:
            raise ValueError(f"{error}. Pass the same structure as to init.") from None
        names, count = ["batch" + path for path in schema.paths], math.prod(streams)
        lead = as_array(names[0], given[0]).shape[: self.has_batch + self.has_time]
        if self.by_stream:
            lead = (count, *lead[1:])
        elif count > 1:
            raise ValueError(
                f"state has {count} streams, but this buffer adds to one. Add with a flat or "
                f"trajectory buffer that has add_batch_size={count}."
            )
        steps = math.prod(lead) // count

        def arranged(name: str, value: Any, field: Field) -> Any:
            leaf = as_array(name, value)
            self._check_shape(name, leaf.shape, lead, field.shape, count)
            _check_dtype(name, value, field.dtype)
            xp = np if isinstance(leaf, np.ndarray) else jnp
            leaf = xp.broadcast_to(leaf, lead + field.shape)
            if self.by_stream and self.has_time:
                leaf = xp.swapaxes(leaf, 0, 1)
            return leaf.reshape(steps, *streams, *field.shape)

        leaves = list(map(arranged, names, given, schema.fields))
        if steps > rows:
            raise ValueError(
                f"batch has {steps} steps for a time axis that holds {rows}, so its first "
                f"{steps - rows} would be lost. Add fewer at a time, or make a longer buffer."
            )
        return schema.structure.unflatten(leaves)

    def _check_shape(self, name: str, got: Shape, lead: Shape, shape: Shape, streams: int) -> None:
        """As in flashbax, an item's own axis of length 1 is broadcast."""
        axes = self.has_batch + self.has_time
        has_axes = len(got) == axes + len(shape) and got[:axes] == lead
        if has_axes and all(n in (1, size) for n, size in zip(got[axes:], shape, strict=True)):
            return
        batch = f"add_batch_size={streams}" if self.by_stream else "batch"
        words = [batch] * self.has_batch + ["time"] * self.has_time + list(map(str, shape))
        same = " Every leaf must lead with the same axes." if axes else ""
        raise ValueError(
            f"{name} must have shape ({', '.join(words)}), got {got}.{same} The example given to "
            "init must have no axes of batch or time."
        )


def _check_dtype(name: str, value: Any, stored: Any) -> None:
    """Refuses a dtype that has values which the field lacks, whatever this leaf holds.

    `extend` would leave an item that does not fit out of its stream, and the streams of a state
    must advance together.
    """
    got = field_of(name, value).dtype  # As under jit, which takes NumPy's 64 bits for 32.
    if got == stored or _widens(got, stored):
        return
    # A Python int, such as a reward of 0, may stand for a float whose range holds any integer.
    is_untyped = isinstance(value, int) or getattr(value, "weak_type", False)
    if is_untyped and jnp.issubdtype(got, jnp.integer) and stored in (np.float32, np.float64):
        return
    raise TypeError(
        f"{name} is stored as {stored}, which cannot hold every {got}. Cast it, or give the "
        "example at init the dtype that you add."
    )


def _widens(got: Any, stored: Any) -> bool:
    if is_key(got) or is_key(stored):
        return False
    # NumPy also calls some casts safe that keep the size and lose digits, as int64 to float64 does.
    return bool(np.can_cast(got, stored)) and (got == np.bool_ or got.itemsize < stored.itemsize)
