"""Work that is usually short and now and then long, at the cost of its real length on a CPU."""

import functools
from collections.abc import Callable

import jax
from jax import lax

from jreplay._base import versions
from jreplay._base.pytree import PyTree
from jreplay._kernels.indexing import iota
from jreplay._kernels.platforms import by_platform
from jreplay._kernels.stacks import largest_in_stack


def in_chunks(
    part: Callable[[PyTree, PyTree, jax.Array], PyTree],
    whole: Callable[[PyTree, PyTree], PyTree],
    state: PyTree,
    inputs: PyTree,
    length: jax.Array,
    chunk: int,
) -> PyTree:
    """Returns `whole(state, inputs)`, or the equal result of `part` for all n below `length`.

    `part(state, inputs, n)` gets `chunk` numbers at a time, and must ignore those from `length` on.
    An accelerator would wait for the host at every turn of that loop, so it does the whole. So does
    a derivative, which cannot pass backwards through such a loop. Neither function may close over
    an array.
    """

    def at_once(state: PyTree, inputs: PyTree, length: jax.Array) -> PyTree:
        return whole(state, inputs)

    @jax.custom_jvp
    def looped(state: PyTree, inputs: PyTree, length: jax.Array) -> PyTree:
        longest = largest_in_stack(length)

        def turn(carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
            start, state = carry
            return start + chunk, part(state, inputs, start + iota(chunk))

        # Inside `shard_map`, the counter needs the type of the length.
        return lax.while_loop(lambda carry: carry[0] < longest, turn, (0 * longest, state))[1]

    looped.defjvp(functools.partial(jax.jvp, at_once))
    if not versions.can_loop_on_data():
        return whole(state, inputs)
    return by_platform(state, inputs, length, plain=at_once, cpu=looped)
