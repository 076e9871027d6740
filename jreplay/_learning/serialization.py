"""Handlers that let `flax.serialization` save this package's pytrees."""

import dataclasses
from typing import Any

import numpy as np
from flax import serialization

from jreplay._pytree import NODE_TYPES


def _children(node: Any) -> dict[str, Any]:
    fields = (field for field in dataclasses.fields(node) if not field.metadata.get("static"))
    return {field.name: getattr(node, field.name) for field in fields}


def _to_state(node: Any) -> dict[str, Any]:
    return serialization.to_state_dict(_children(node))


def _shapes(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _shapes(child) for name, child in state.items()}
    return None if state is None else np.shape(state)


def _from_state(node: Any, state: dict[str, Any]) -> Any:
    # Flax compares no shapes, and a buffer with another capacity's arrays would be misread.
    if type(node).__name__ == "Buffer" and _shapes(state) != _shapes(_to_state(node)):
        raise ValueError(
            f"The saved buffer does not match the target, {node}. "
            "Build the target with the arguments that the saved one had at init."
        )
    return dataclasses.replace(node, **serialization.from_state_dict(_children(node), state))


def register_with_flax() -> None:
    """Registers every node type."""
    for node_type in NODE_TYPES:
        serialization.register_serialization_state(node_type, _to_state, _from_state, override=True)
