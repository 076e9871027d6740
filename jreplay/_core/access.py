"""The pure functions that reach entries by their ids: `entries`, `read` and `rewrite`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.bits import bitwise
from jreplay._base.matching import leaves_like
from jreplay._base.pytree import PyTree
from jreplay._base.records import Batch, Entries
from jreplay._base.schema import FLAG, Field, Shape, as_array
from jreplay._core.buffer import Buffer, check_buffer
from jreplay._core.config import Config
from jreplay._core.running import ask, change
from jreplay._core.shard import Shard
from jreplay._core.sharding import batch_splits
from jreplay._core.verbs import check_id
from jreplay._views.base import View


def entries(buffer: Buffer, id: ArrayLike | None = None) -> Entries:
    """Returns the id, age and priority of everything that can be drawn.

    The shape is fixed, so it runs under `jit`: there is one row for each slot, and `valid` marks
    the drawable ones. Row i describes row i of `contents`, and padding comes last in each shard.
    With `read`, it is how to go through epochs, or to draw by a law of your own.

    Args:
        buffer: The buffer.
        id: Ids under any leading axes. If given, the result has only their rows, and costs the same
            at any capacity. A stale id gives a row that is not valid.

    Examples:
        >>> buffer = jreplay.init(0, 4, sampler=jreplay.Prioritized())
        >>> buffer = jreplay.extend(buffer, jnp.arange(3), priority=jnp.array([2.0, -9.0, 5.0]))
        >>> entries = jreplay.entries(buffer)
        >>> print(entries.priority, entries.age, entries.valid)
        [2. 9. 5. 0.] [2 1 0 0] [ True  True  True False]
    """
    check_buffer(buffer)
    return _entries(buffer, None if id is None else check_id(id))


@jax.jit
def _entries(buffer: Buffer, id: jax.Array | None) -> Entries:
    if id is None:
        return ask(buffer, Shard.entries, result=0)
    buffer._config.check_whole("id", id)
    return _unflattened(0, ask(buffer, Shard.entries, id, result=None), id.shape[:-1])


@jax.jit
def chances(buffer: Buffer) -> jax.Array:
    """Returns the probability of each row of `entries(buffer)`."""
    return ask(buffer, Shard.chances, result=0)


def read(buffer: Buffer, id: ArrayLike, *, key: jax.Array | None = None) -> Batch:
    """Returns the batch that `sample` would give for these ids, with probability and weight 1.

    Args:
        buffer: The buffer. If it is sharded, the ids may come in any order, and every device gets
            all rows.
        id: From `entries` or from a batch, under any leading axes. Ids `[K, B]` give K batches, as
            `sample` does. A stale id gives a row of zeros that is not valid.
        key: The PRNG key that draws the goals of `Hindsight`. The other views need none.

    Examples:
        >>> buffer = jreplay.extend(jreplay.init(0, 10), jnp.array([7, 8, 9]))
        >>> entries = jreplay.entries(buffer)
        >>> print(jreplay.read(buffer, entries.id[entries.valid & (entries.age < 2)]).data)
        [8 9]
    """
    check_buffer(buffer)
    if key is None and buffer._shard.view._reads_at_random:
        raise ValueError("key is needed to read Hindsight, which draws each row's goal. Pass key=.")
    return fetch(buffer, check_id(id), None if key is None else checks.random_key("key", key))


@jax.jit
def fetch(buffer: Buffer, id: jax.Array, key: jax.Array | None) -> Batch:
    """The compiled part of `read`."""
    buffer._config.check_whole("id", id)
    batch = ask(buffer, Shard.read, id, key, result=None)
    unflattened = functools.partial(_unflattened, lead=id.shape[:-1])
    return jax.tree.map(unflattened, batch_splits(buffer._shard.view._batch_axis), batch)


def _unflattened(axis: int, rows: PyTree, lead: Shape) -> PyTree:
    """Gives the shape `lead` to the rows along an axis, which is 1 if time comes first."""

    def unflattened(leaf: jax.Array) -> jax.Array:
        leaf = leaf.reshape(leaf.shape[:axis] + lead + leaf.shape[axis + 1 :])
        if axis and (time := _time_axis(axis, lead)):
            return bitwise(lambda x: jnp.moveaxis(x, 0, time), leaf)
        return leaf

    return jax.tree.map(unflattened, rows)


def _time_axis(batch_axis: int, lead: Shape) -> int:
    """A window's steps follow the axes of the ids. Time-major ones lead each batch: `[K, T, B]`."""
    return max(len(lead) - batch_axis, 0)


def rewrite(
    buffer: Buffer, id: ArrayLike, values: PyTree, *, mask: ArrayLike | None = None
) -> Buffer:
    """Returns the buffer with new values for stored fields. No id or priority changes.

    Where rows overlap, the last one wins. A stale id is ignored, and `stats` counts it.

    Args:
        buffer: The buffer.
        id: From a batch or from `entries`, under any leading axes.
        values: Under `Items` and `Windows`, the item, or a nested dict of some of its fields. Under
            the other views, a nested dict of any of `action`, `reward` and `extras`. Leaves are
            `[B, ...]`, or for `Windows` and `Sequences` shaped as they were sampled; padding is
            skipped. Under `Transitions`, they belong to the window's first step, so `reward` is
            that step's own, and not the sum of n.
        mask: `[B]`, or one flag for each step of the windows, or one for all rows. Where it is
            false, nothing changes or is counted.

    Examples:
        >>> buffer = jreplay.add(jreplay.init({"obs": 0, "value": 0.0}, 10), {"obs": 7, "value": 0})
        >>> batch = jreplay.sample(buffer, key, 2)
        >>> buffer = jreplay.rewrite(buffer, batch.id, {"value": jnp.array([1.0, 2.0])})
        >>> print(jreplay.contents(buffer)["value"])
        [2.]
    """
    args = check_rewrite(check_buffer(buffer), buffer._shard.view, id, values, mask)
    return overwrite(buffer, *args)


def check_rewrite(
    config: Config, view: View, id: Any, values: PyTree, mask: Any
) -> tuple[Any, list[Any], Any]:
    """Returns the arguments of `overwrite`, or raises. The mask comes shaped like the leaves."""
    id, schema = check_id(id), config.schema
    rows = id.shape[:-1]
    time = _time_axis(view._batch_axis, rows)
    lead = rows[:time] + view._window + rows[time:]
    if mask is not None:
        mask = FLAG.check("mask", as_array("mask", mask))
        if mask.shape not in ((), rows, lead):
            each_step = f", or {lead} for each step" if view._window else ""
            raise ValueError(
                f"mask must be one flag or have shape {rows}{each_step}, got {mask.shape}."
            )
        is_by_row = mask.shape == rows and view._window
        xp = np if isinstance(mask, np.ndarray) else jnp
        mask = xp.broadcast_to(xp.expand_dims(mask, time) if is_by_row else mask, lead)
    view._check_rewrite(values)
    try:
        leaves = leaves_like(schema.tree(), values, "values", partial=True)
    except ValueError as error:
        raise ValueError(f"{error}. Pass a nested dict of fields of the example.") from None
    if all(leaf is None for leaf in leaves):
        raise ValueError("values holds no arrays. Pass the fields to rewrite, in a dict.")

    def checked(path: str, field: Field, leaf: Any) -> Any:
        array = as_array(name := "values" + path, leaf)
        if array.shape != lead + field.shape:
            each = "step of each window, as sample gives it" if view._window else "id"
            raise ValueError(
                f"{name} must have shape {lead + field.shape}, got {array.shape}. Nothing is "
                f"broadcast: pass one value for each {each}."
            )
        return field.check(name, array, mask)

    triples = zip(schema.paths, schema.fields, leaves, strict=True)
    return id, [None if x is None else checked(path, field, x) for path, field, x in triples], mask


@jax.jit
def overwrite(buffer: Buffer, id: jax.Array, leaves: list[Any], mask: Any) -> Buffer:
    """The compiled part of `rewrite`."""
    config, view, rows = buffer._config, buffer._shard.view, math.prod(id.shape[:-1])
    if not rows:
        return buffer
    config.check_whole("id, values or mask", (id, leaves, mask))
    shape, axes = (rows, *view._window), id.ndim - 1 + len(view._window)

    def flat(leaf: jax.Array) -> jax.Array:
        """Orders the steps row by row, so that the last row wins under `time_major` too."""
        if view._batch_axis:
            time = _time_axis(view._batch_axis, id.shape[:-1])
            leaf = bitwise(lambda x: jnp.moveaxis(x, time, axes - 1), leaf)
        return leaf.reshape(math.prod(shape), *leaf.shape[axes:])

    def local(shard: Shard, id: jax.Array, leaves: list[Any], mask: Any) -> Shard:
        values, lost = config.schema.cast([None if x is None else flat(x) for x in leaves], 1)
        flags = jnp.ones(shape, bool) if mask is None else flat(mask).astype(bool).reshape(shape)
        return shard.rewrite(id.reshape(-1, 2), flags, values, lost)

    return change(buffer, local, id, leaves, mask)
