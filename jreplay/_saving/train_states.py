"""Handlers that let `flax.serialization` save this package's pytrees."""

import dataclasses
import functools
import json
from typing import Any

import jax
import numpy as np
from flax import serialization

from jreplay._base.pytree import NODE_TYPES, children_of
from jreplay._core.buffer import Buffer, config_of
from jreplay._core.verbs import with_layout
from jreplay._kernels import Layout
from jreplay._saving import description

_DESCRIPTION = "description"


def _to_state(node: Any) -> dict[str, Any]:
    state = serialization.to_state_dict(children_of(node))
    if isinstance(node, Buffer):  # As an array, because state dicts get mapped over as pytrees.
        text = json.dumps(description.describe(node))
        state[_DESCRIPTION] = np.frombuffer(text.encode(), np.uint8)
    return state


def _shapes(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _shapes(child) for name, child in state.items() if name != _DESCRIPTION}
    return None if state is None else np.shape(state)


def _as_saved(target: Buffer, state: dict[str, Any]) -> Buffer:
    """Returns the shapes of the target in the layout that the state was saved in.

    Flax compares neither static settings nor shapes, and the arrays would be misread.
    """
    fault: str | None = "what was saved there is not a buffer"
    if isinstance(state, dict) and _DESCRIPTION in state:
        saved = json.loads(np.asarray(state[_DESCRIPTION], np.uint8).tobytes())
        wanted = description.describe(target)
        # Only the target knows a user's own subclass of a setting, so `complete` would refuse it.
        fault = description.difference(saved, wanted) and description.difference(
            description.complete(saved), wanted
        )
    if fault is None and (odd := set(state["_shard"]["view"]) ^ set(children_of(target.view))):
        fault = f"only one of their views has a {min(odd)}"
    if fault is None:
        if _shapes(state) == _shapes(_to_state(target)):
            return target
        for layout in Layout:
            shapes = jax.eval_shape(functools.partial(with_layout, layout=layout), target)
            if _shapes(state) == _shapes(_to_state(shapes)):
                return shapes
        fault = "its sharding or its earlier samplers differ"
    raise ValueError(
        f"The saved buffer is not like the target: {fault}. "
        "Build the target as the saved one was built, or use jreplay.save and jreplay.load."
    )


def _from_state(node: Any, state: dict[str, Any]) -> Any:
    return dataclasses.replace(node, **serialization.from_state_dict(children_of(node), state))


def _buffer_from_state(target: Buffer, state: dict[str, Any]) -> Buffer:
    shapes = _as_saved(target, state)
    saved = _from_state(shapes, {name: x for name, x in state.items() if name != _DESCRIPTION})
    return with_layout(saved, config_of(target).layout)


def register() -> None:
    """Registers every node type that has been defined."""
    for kind in NODE_TYPES:
        restore = _buffer_from_state if kind is Buffer else _from_state
        serialization.register_serialization_state(kind, _to_state, restore, override=True)
