"""Lets `flax.serialization` check a saved buffer against its target, and convert its layout."""

import functools
import json
from typing import Any

import jax
import numpy as np
from flax import serialization

from jreplay._base.pytree import children_of, from_state_dict, to_state_dict
from jreplay._core.buffer import Buffer, config_of
from jreplay._core.verbs import with_layout
from jreplay._kernels import Layout
from jreplay._saving import description

_DESCRIPTION = "description"


def _to_state(buffer: Buffer) -> dict[str, Any]:
    text = json.dumps(description.describe(buffer))
    # As an array, because state dicts get mapped over as pytrees.
    return to_state_dict(buffer) | {_DESCRIPTION: np.frombuffer(text.encode(), np.uint8)}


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
        saved = description.complete(saved, description.own_classes(target))
        fault = description.difference(saved, description.describe(target))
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


def _from_state(target: Buffer, state: dict[str, Any]) -> Buffer:
    shapes = _as_saved(target, state)
    saved = from_state_dict(shapes, {name: x for name, x in state.items() if name != _DESCRIPTION})
    return with_layout(saved, config_of(target).layout)


def register() -> None:
    """Gives `Buffer` these handlers, in place of those that every `Node` has."""
    serialization.register_serialization_state(Buffer, _to_state, _from_state, override=True)
