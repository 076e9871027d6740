"""Works on any state through what flashbax's shows: a ring of steps `[streams, time, ...]`.

Besides ours, a state may be flashbax's own, as `Vault.read` returns it. That one is read and
written where it lies: turning it into a `Buffer` would copy all its data at every call, and change
the type of a loop's carry.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jreplay
from jreplay._base.meshes import split_by_compiler
from jreplay._base.pytree import PyTree
from jreplay._base.schema import Field, Schema, Shape, field_of
from jreplay._core.buffer import config_of, stack_shape
from jreplay._core.rows import marks, renew_waiting, rows_at
from jreplay.flashbax._adding import AddedAxes
from jreplay.flashbax._state import State


def get_tree_shape_prefix(tree: PyTree, n_axes: int = 1) -> Shape:
    """Returns the lengths of the first axes, which all leaves must share."""
    shapes = {np.shape(leaf)[:n_axes] for leaf in jax.tree.leaves(tree)}
    if len(shapes) != 1:
        raise ValueError(f"All leaves must share their first {n_axes} axes, got {sorted(shapes)}.")
    return shapes.pop()


def extent(state: Any) -> Shape:
    """Returns the number of streams and the length of the time axis."""
    if isinstance(state, State):
        return config_of(state.buffer).local_streams, config_of(state.buffer).slots
    return get_tree_shape_prefix(state.experience, np.ndim(state.is_full) + 2)[-2:]


def steps_held(state: Any) -> jax.Array:
    """Returns the steps in each stream, `[..., streams]`."""
    if isinstance(state, State):
        return marks(state.buffer).rows_in_use
    streams, rows = extent(state)
    return jnp.where(state.is_full, rows, state.current_index)[..., None].repeat(streams, axis=-1)


def _check_not_stacked(state: Any) -> None:
    if lead := stack_shape(state.buffer) if isinstance(state, State) else np.shape(state.is_full):
        raise ValueError(f"state is a stack with leading shape {lead}. Call this under jax.vmap.")


def append(state: Any, batch: PyTree, axes: AddedAxes) -> Any:
    """Returns a state of the same type, with the batch after its newest steps."""
    _check_not_stacked(state)
    if not isinstance(state, State):
        return _append_to_arrays(state, batch, axes)
    config = config_of(state.buffer)
    items = axes.for_extend(config.schema, config.streams, config.slots, batch)
    # flashbax sets a window's priority when its last step comes, and `Windows` at its first.
    buffer = renew_waiting(state.buffer, steps=len(jax.tree.leaves(items)[0]))
    return state.replace(buffer=jreplay.extend(buffer, items))


def _append_to_arrays(state: Any, batch: PyTree, axes: AddedAxes) -> Any:
    def field(array: Any) -> Field:
        return Field(array.shape[2:], field_of("state.experience", array).dtype)

    (streams, rows), schema = extent(state), Schema.of(jax.tree.map(field, state.experience))
    leaves = jax.tree.leaves(axes.for_extend(schema, (streams,), rows, batch))
    steps = len(leaves[0])
    time = (state.current_index + jnp.arange(steps)) % rows

    def written(path: str, field: Field, array: Any, leaf: Any) -> jax.Array:
        leaf = jnp.asarray(field.check("batch" + path, leaf), field.dtype)
        return jnp.asarray(array).at[:, time].set(leaf.swapaxes(0, 1), unique_indices=True)

    arrays = map(written, schema.paths, schema.fields, jax.tree.leaves(state.experience), leaves)
    return state.replace(
        experience=schema.structure.unflatten(arrays),
        current_index=(state.current_index + steps) % rows,
        is_full=steps_held(state)[0] + steps >= rows,
    )


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def draw(state: Any, key: jax.Array, size: int, length: int, period: int) -> PyTree:
    """Returns uniform windows `[size, length, ...]`, which start whole periods after the oldest."""
    _check_not_stacked(state)
    check_holds(state, length)
    return split_by_compiler(functools.partial(_windows, size, length, period))(state, key)


def check_holds(state: Any, length: int) -> None:
    """Refuses a sequence that is longer than the time axis."""
    if length > (rows := extent(state)[1]):
        raise ValueError(
            f"state has a time axis of {rows} steps, too short for a sequence of {length}. Sample "
            "shorter sequences, or make or read a longer state."
        )


def _windows(size: int, length: int, period: int, state: Any, key: jax.Array) -> PyTree:
    rows, held = extent(state)[1], steps_held(state)
    next_row = marks(state.buffer).next_row if isinstance(state, State) else state.current_index
    windows = jnp.maximum((held - length) // period + 1, 0)
    # The windows of all streams are numbered in one sequence.
    ends = jnp.cumsum(windows)
    number = jax.random.randint(key, (size, 1), 0, ends[-1])
    stream = jnp.searchsorted(ends[:-1], number, side="right", method="scan_unrolled")
    start = (next_row - held)[stream] + (number - (ends - windows)[stream]) * period
    time, has_window = (start + jnp.arange(length)[None]) % rows, ends[-1] > 0
    if isinstance(state, State):
        return rows_at(state.buffer, stream, time, has_window)
    drawn = jax.tree.map(lambda array: array[stream, time], state.experience)
    return jax.tree.map(lambda x: jnp.where(has_window, x, jnp.zeros_like(x)), drawn)
