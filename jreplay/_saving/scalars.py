"""The few numbers that belong to a whole buffer, by name and back."""

from typing import Any

import jax
import numpy as np

from jreplay._core.shard import COUNTERS, Shard
from jreplay._saving import earlier
from jreplay._saving.description import Classes, rebuild_setting
from jreplay._saving.placement import Placement
from jreplay._saving.structure import Json


def describe(shard: Shard, placement: Placement) -> Json:
    """Returns arrays `[*stacked]`; the counts of what was ignored have `[shards]` too."""

    def shared(leaf: Any) -> np.ndarray:
        return np.asarray(placement.gather(leaf).take(0, axis=len(placement.stacked)))

    counts = np.moveaxis(placement.gather(shard.ignored), -1, 0)
    return {
        "view": jax.tree.map(shared, shard.view._arguments(static=False)),
        "sampler": jax.tree.map(shared, shard.sampler._arguments(static=False)),
        "max_priority": shared(shard.max_priority),
        "ignored": dict(zip(COUNTERS, counts, strict=True)),
    }


def rebuild(saved: Json, description: Json, placement: Placement, own: Classes) -> dict[str, Any]:
    """Returns NumPy leaves shaped as the buffer's are. JSON has lists in place of the arrays."""
    shards, stacked = placement.config.peers.count, placement.stacked

    def shared(value: Any) -> np.ndarray:
        each = np.asarray(value) if np.ndim(value) else np.full(stacked, value)
        return np.stack([each] * shards, axis=len(stacked)) if placement.config.shard_axis else each

    def setting(role: str) -> Any:
        numbers = {name: np.array(x) if type(x) is list else x for name, x in saved[role].items()}
        return jax.tree.map(shared, rebuild_setting(description[role], numbers, own))

    def counts(value: Any) -> np.ndarray:
        each = np.zeros((*stacked, 1), np.int64) + value
        if each.shape[-1] != shards:  # Only the total shows, so the first shard takes it all.
            each = each.sum(-1, keepdims=True) * (np.arange(shards) == 0)
        each = np.minimum(each, np.iinfo(np.int32).max).astype(np.int32)
        return each.reshape(stacked + placement.config.shard_axis)

    ignored = earlier.with_all_counters(saved["ignored"])
    return {
        "view": setting("view"),
        "sampler": setting("sampler"),
        "max_priority": shared(saved["max_priority"]).astype(np.float32),
        "ignored": np.stack([counts(ignored[name]) for name in COUNTERS], axis=-1),
    }
