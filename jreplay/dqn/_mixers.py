"""From the values of a team's agents to the value of the team."""

import jax

from jreplay._base.pytree import PyTree
from jreplay.dqn._model import Model, Parts, Statistics


def mix(
    model: Model,
    parts: Parts,
    q: jax.Array,
    obs: PyTree,
    key: jax.Array | None,
    training: bool = False,
) -> tuple[jax.Array, Statistics]:
    """Returns the team's value `[B]` for the values `[B, agents]` of its agents' actions."""
    if "mixer" not in parts:
        return q.sum(axis=1), {}
    mixer = model.blueprints["mixer"]
    value, statistics = mixer.apply(parts["mixer"], q, obs, key=key, training=training)
    if not isinstance(value, jax.Array) or value.shape != q.shape[:1]:
        got = value.shape if isinstance(value, jax.Array) else f"a {type(value).__name__}"
        raise ValueError(
            f"The mixer must return one value for each row, {q.shape[:1]}, got {got}. "
            "Remove any axis of length 1."
        )
    return value.astype(q.dtype), {"mixer": statistics} if statistics else {}
