"""Work on the indices that changed, which are usually few and now and then many."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base import versions
from jreplay._base.pytree import PyTree
from jreplay._kernels.cursor import Cursor
from jreplay._kernels.indexing import iota, materialize
from jreplay._kernels.platforms import by_platform
from jreplay._kernels.stacks import largest_in_stack


class Changes(NamedTuple):
    """Runs `[R]` of consecutive indices."""

    first: Cursor
    sizes: jax.Array
    usual: int
    """About how many indices they have together, most of the time."""


def apply_at(
    function: Callable[[PyTree, PyTree, jax.Array], PyTree],
    state: PyTree,
    inputs: PyTree,
    index: jax.Array,
    changes: Changes | None = None,
) -> PyTree:
    """Returns `function(state, inputs, index)`, with the indices as a vector.

    If only the `changes` among them matter, a CPU may go through just those, in chunks padded with
    `NOWHERE`. An accelerator would wait for the host at every turn of that loop, so it takes all
    indices at once. So does a derivative, which cannot pass backwards through such a loop. The
    function must not close over an array.
    """

    def at_once(state: PyTree, inputs: PyTree, index: jax.Array, *_: PyTree) -> PyTree:
        return function(state, inputs, materialize(index.reshape(-1)))

    chunk = index.size if changes is None else max(4 * changes.usual, 32)
    if changes is None or index.size <= 4 * chunk or not versions.can_loop_on_data():
        return at_once(state, inputs, index)

    @jax.custom_jvp
    def in_chunks(state: PyTree, inputs: PyTree, _: PyTree, first: Cursor, sizes: PyTree) -> PyTree:
        longest = largest_in_stack(jnp.sum(sizes, dtype=jnp.int32))

        def turn(carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
            done, state = carry
            index = first.nth(sizes, done + iota(chunk)).indices()
            return done + chunk, function(state, inputs, index)

        # Inside `shard_map`, the counter needs the type of the sizes.
        return lax.while_loop(lambda carry: carry[0] < longest, turn, (0 * longest, state))[1]

    in_chunks.defjvp(functools.partial(jax.jvp, at_once))
    args = state, inputs, index, changes.first, changes.sizes
    return by_platform(*args, plain=at_once, cpu=in_chunks)
