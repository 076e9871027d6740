"""The few numbers that belong to a whole buffer, as JSON and back."""

from typing import Any

import numpy as np

from jreplay._checkpoint.description import arguments, rebuild_setting
from jreplay._checkpoint.placement import Placement
from jreplay._checkpoint.structure import Json
from jreplay._shard import COUNTERS, Shard


def describe(shard: Shard, placement: Placement) -> Json:
    """Returns nested lists `[*stacked]`; the counts of what was ignored have `[shards]` too."""

    def shared(leaf: Any) -> Any:
        return placement.gather(leaf)[..., 0].tolist()

    ignored = placement.gather(shard.ignored)
    return {
        "view": {name: shared(x) for name, x in arguments(shard.view, static=False).items()},
        "sampler": {name: shared(x) for name, x in arguments(shard.sampler, static=False).items()},
        "max_priority": shared(shard.max_priority),
        "ignored": {name: ignored[..., i].tolist() for i, name in enumerate(COUNTERS)},
    }


def rebuild(saved: Json, description: Json, placement: Placement) -> dict[str, Any]:
    """Returns NumPy leaves shaped as the buffer's are."""
    shards = placement.layout.peers.count
    shape = placement.stacked + placement.layout.shard_axis

    def shared(value: Any, dtype: Any = np.float64) -> np.ndarray:
        return np.repeat(np.array(value, dtype)[..., None], shards, axis=-1).reshape(shape)

    def counts(value: Any) -> np.ndarray:
        each = np.array(value, np.int64)
        if each.shape[-1] != shards:  # Only the total shows, so the first shard takes it all.
            each = each.sum(-1, keepdims=True) * (np.arange(shards) == 0)
        return np.minimum(each, np.iinfo(np.int32).max).astype(np.int32).reshape(shape)

    settings = {
        name: rebuild_setting(description[name], {k: shared(v) for k, v in saved[name].items()})
        for name in ("view", "sampler")
    }
    return settings | {
        "max_priority": shared(saved["max_priority"], np.float32),
        "ignored": np.stack([counts(saved["ignored"][name]) for name in COUNTERS], axis=-1),
    }
