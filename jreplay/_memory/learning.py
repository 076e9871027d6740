"""A user's step of learning, as a program of its own or as a call on the buffer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jreplay._base.checks import is_traced
from jreplay._base.pytree import PyTree
from jreplay._base.records import Batch
from jreplay._base.schema import Shape, detached
from jreplay._core import verbs
from jreplay._core.buffer import Buffer, config_of
from jreplay._memory.calls import MayFailError
from jreplay._memory.drawing import draw
from jreplay._memory.keys import typed

LearnStep = Callable[[PyTree, Batch, jax.Array], tuple[PyTree, Any, PyTree]]

_OF_THE_STEP = np.array([0, 0xFFFF0000], np.uint32)
"""Turns the key of a draw into that of its step. The draw has split and folded its own."""


@functools.lru_cache(maxsize=16)
def compiled(step: LearnStep, has_scores: bool) -> Any:
    """Returns `step`, but taking the words of the draw's key, and with a fourth result.

    That is None, or `()` if the step calls back into Python and so could fail while it runs.
    """
    jitted = jax.jit(lambda *args: step(*args))  # It traces once, and ignores the step's donations.

    def checked(state: PyTree, batch: Batch, key: jax.Array) -> tuple[PyTree, Any, PyTree, Any]:
        args = state, batch, typed(key ^ _OF_THE_STEP)
        returned = jitted(*args)
        if not isinstance(returned, tuple) or len(returned) != 3:
            is_tuple = isinstance(returned, tuple)
            got = f"{len(returned)} values" if is_tuple else f"a {type(returned).__name__}"
            raise TypeError(
                f"step must return (state, errors, aux), got {got}. Return None for errors to "
                "leave the priorities alone, and None for aux if there is nothing to report."
            )
        new_state, errors, aux = returned
        if errors is not None:
            _, errors, _ = verbs.check_update(batch.id, errors, None)
            if has_scores:
                raise ValueError(
                    'step returned errors, which would replace the scores of KeepBest(by="score"). '
                    "Define a step that returns None in their place. To change scores, call update."
                )
        traced = jax.make_jaxpr(jitted)(*args) if is_traced(key) else None  # Not if jit is off.
        may_fail = traced is not None and (traced.effects or "callback" in str(traced))
        return new_state, errors, aux, () if may_fail else None

    return jax.jit(checked)


@functools.lru_cache(maxsize=16)
def with_burn_in(step: Any, burn_in: int) -> LearnStep:
    """Tells a step that asks for it what a batch of `Sequences` does not show."""
    asks = "burn_in" in inspect.signature(step, follow_wrapped=False).parameters
    is_bound = isinstance(step, functools.partial) and "burn_in" in step.keywords
    return functools.partial(step, burn_in=burn_in) if asks and not is_bound else step


def detached_state(state: PyTree) -> PyTree:
    """Copies the NumPy leaves, which JAX may read after the user has reused them."""
    has_any = np.ndarray in map(type, jax.tree_util.tree_leaves(state))
    return jax.tree.map(detached, state) if has_any else state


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
    state, errors, aux, risk = compiled(step, config_of(buffer).has_scores)(state, batch, key)
    if risk is not None:
        raise MayFailError
    return buffer if errors is None else verbs.update(buffer, batch.id, errors), (state, aux)
