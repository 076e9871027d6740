"""The few numbers that belong to a whole buffer, as JSON and back."""

from typing import Any

import numpy as np

from jreplay._core.shard import COUNTERS, Shard
from jreplay._saving.description import rebuild_setting, with_defaults
from jreplay._saving.placement import Placement
from jreplay._saving.structure import Json


def describe(shard: Shard, placement: Placement) -> Json:
    """Returns nested lists `[*stacked]`; the counts of what was ignored have `[shards]` too."""

    def shared(leaf: Any) -> Any:
        return placement.gather(leaf)[..., 0].tolist()

    ignored = placement.gather(shard.ignored)
    return {
        "view": {name: shared(x) for name, x in shard.view._arguments(static=False).items()},
        "sampler": {name: shared(x) for name, x in shard.sampler._arguments(static=False).items()},
        "max_priority": shared(shard.max_priority),
        "ignored": {name: ignored[..., i].tolist() for i, name in enumerate(COUNTERS)},
    }


def rebuild(saved: Json, description: Json, placement: Placement) -> dict[str, Any]:
    """Returns NumPy leaves shaped as the buffer's are."""
    shards = placement.config.peers.count
    shape = placement.stacked + placement.config.shard_axis

    def shared(value: Any, dtype: Any = np.float64) -> np.ndarray:
        return np.full((*placement.stacked, shards), np.array(value, dtype)[..., None]).reshape(
            shape
        )

    def setting(role: str) -> Any:
        numbers = with_defaults(description[role]["type"], saved[role], static=False)
        arrays = {name: shared(x) for name, x in numbers.items() if x is not None}
        return rebuild_setting(description[role], arrays)

    def counts(name: str) -> np.ndarray:
        if name not in saved["ignored"]:  # An earlier release did not count it.
            return np.zeros(shape, np.int32)
        each = np.array(saved["ignored"][name], np.int64)
        if each.shape[-1] != shards:  # Only the total shows, so the first shard takes it all.
            each = each.sum(-1, keepdims=True) * (np.arange(shards) == 0)
        return np.minimum(each, np.iinfo(np.int32).max).astype(np.int32).reshape(shape)

    return {
        "view": setting("view"),
        "sampler": setting("sampler"),
        "max_priority": shared(saved["max_priority"], np.float32),
        "ignored": np.stack([counts(name) for name in COUNTERS], axis=-1),
    }
