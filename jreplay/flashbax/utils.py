"""Questions about the shapes of a batch, and about how much a state holds."""

from typing import Any

import jax

from jreplay.flashbax._time_axis import get_tree_shape_prefix, steps_held

__all__ = ["get_timestep_count", "get_tree_shape_prefix"]


def get_timestep_count(buffer_state: Any) -> jax.Array:
    """Returns the steps that a state holds in all streams together."""
    return steps_held(buffer_state).sum(axis=-1)
