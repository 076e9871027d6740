"""A user's step of learning, as a program of its own or as a call on the buffer."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jreplay._base.pytree import PyTree
from jreplay._base.records import Batch
from jreplay._base.schema import Shape
from jreplay._core import verbs
from jreplay._core.buffer import Buffer
from jreplay._memory.drawing import draw
from jreplay._memory.keys import typed

LearnStep = Callable[[PyTree, Batch, jax.Array], tuple[PyTree, Any, PyTree]]

_OF_THE_STEP = np.array([0, 0xFFFF0000], np.uint32)
"""Turns the key of a draw into that of its step. The draw has split and folded its own."""


@functools.lru_cache(maxsize=16)
def compiled(step: LearnStep) -> Any:
    """Returns `step`, but taking the words of the draw's key."""

    def checked(state: PyTree, batch: Batch, key: jax.Array) -> tuple[PyTree, Any, PyTree]:
        returned = step(state, batch, typed(key ^ _OF_THE_STEP))
        if not isinstance(returned, tuple) or len(returned) != 3:
            is_tuple = isinstance(returned, tuple)
            got = f"{len(returned)} values" if is_tuple else f"a {type(returned).__name__}"
            raise TypeError(
                f"step must return (state, errors, aux), got {got}. Return None for errors to "
                "leave the priorities alone, and None for aux if there is nothing to report."
            )
        if returned[1] is not None:
            verbs.check_update(batch.id, returned[1], None)
        return returned

    return jax.jit(checked)


def learn(
    buffer: Buffer,
    state: PyTree,
    key: jax.Array,
    beta: Any,
    overrides: dict[str, Any],
    step: LearnStep,
    shape: Shape,
) -> tuple[Buffer, tuple[PyTree, PyTree]]:
    """Draws, steps the state, and writes the errors back."""
    batch = draw(buffer, key, beta, overrides, shape)
    state, errors, aux = compiled(step)(state, batch, key)
    return buffer if errors is None else verbs.update(buffer, batch.id, errors), (state, aux)
