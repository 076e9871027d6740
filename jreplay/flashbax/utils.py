"""The names that scripts import from `flashbax.utils`."""

from jreplay.flashbax._time_axis import get_timestep_count, get_tree_shape_prefix

__all__ = ["get_timestep_count", "get_tree_shape_prefix"]
