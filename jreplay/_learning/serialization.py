"""Handlers that let `flax.serialization` save this package's pytrees."""

import dataclasses
import json
from typing import Any

import numpy as np
from flax import serialization

from jreplay._base.pytree import NODE_TYPES
from jreplay._core.buffer import Buffer
from jreplay._io.checkpoint import description

_DESCRIPTION = "description"


def _children(node: Any) -> dict[str, Any]:
    fields = (field for field in dataclasses.fields(node) if not field.metadata.get("static"))
    return {field.name: getattr(node, field.name) for field in fields}


def _to_state(node: Any) -> dict[str, Any]:
    state = serialization.to_state_dict(_children(node))
    if isinstance(node, Buffer):  # As an array, because state dicts get mapped over as pytrees.
        text = json.dumps(description.describe(node))
        state[_DESCRIPTION] = np.frombuffer(text.encode(), np.uint8)
    return state


def _shapes(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _shapes(child) for name, child in state.items() if name != _DESCRIPTION}
    return None if state is None else np.shape(state)


def _check_match(buffer: Buffer, state: dict[str, Any]) -> None:
    """Flax compares neither static settings nor shapes, and the arrays would be misread."""
    fault: str | None = "what was saved there is not a buffer"
    if isinstance(state, dict) and _DESCRIPTION in state:
        saved = json.loads(np.asarray(state[_DESCRIPTION], np.uint8).tobytes())
        fault = description.difference(saved, description.describe(buffer))
    if fault is None and _shapes(state) != _shapes(_to_state(buffer)):
        fault = "its sharding, its earlier samplers or its release of jreplay differs"
    if fault is not None:
        raise ValueError(
            f"The saved buffer is not like the target: {fault}. "
            "Build the target as the saved one was built, or use jreplay.save and jreplay.load."
        )


def _from_state(node: Any, state: dict[str, Any]) -> Any:
    if isinstance(node, Buffer):
        _check_match(node, state)
        state = {name: child for name, child in state.items() if name != _DESCRIPTION}
    return dataclasses.replace(node, **serialization.from_state_dict(_children(node), state))


def register_with_flax() -> None:
    """Registers every node type."""
    for node_type in NODE_TYPES:
        serialization.register_serialization_state(node_type, _to_state, _from_state, override=True)
