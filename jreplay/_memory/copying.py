"""A memory's attributes as plain values, for copies and pickles, and back.

Pickles hold these names, so they never change.
"""

from typing import Any

import jax

from jreplay._memory.drawing import Sizes
from jreplay._memory.gate import Gate
from jreplay._memory.keys import Keys
from jreplay._memory.options import Options
from jreplay._memory.saving import Saves
from jreplay._memory.storage import Directory

Attributes = dict[str, Any]
_LIVE = ("_gate", "_keys", "_state", "_saves", "load")


def snapshot(memory: Any) -> Attributes:
    """What a subclass has added to the memory goes along."""
    gate, options = memory._gate, memory._options
    if isinstance(options.storage, Directory):
        raise TypeError(
            "A Memory with a directory cannot be copied or pickled, as two cannot share the "
            "folder. Use save, and load with another directory."
        )
    with gate.alone():
        gate.settle()
        keys, state, device = memory._keys, memory._state, options.device
        rest = {name: value for name, value in vars(memory).items() if name not in _LIVE}
        return rest | {
            "_buffer": state and state.copy_of_buffer(device),  # The next write donates its own.
            "_capacity": options.capacity,
            "_options": options.for_init(),
            "_has_view": options.has_view,
            "_device": device and (device.platform, device.id),
            "_compress": options.storage is not None,
            "_limit": gate.limit,
            "_key": keys.words,
            "_is_seeded": keys.is_seeded,
            "_sizes": dict(memory._sizes.uses),
        }


def revived(snapshot: Attributes) -> Attributes:
    """The inverse. It takes over the snapshot's buffer."""
    rest = dict(snapshot)
    buffer, capacity = rest.pop("_buffer"), rest.pop("_capacity")
    options = Options(
        capacity,
        **rest.pop("_options"),
        device=_device_named(rest.pop("_device")),
        compress=rest.pop("_compress", False),
    )
    state = None
    if buffer is not None:
        is_plain = options.storage is None
        state = options.state_owning(buffer, None) if is_plain else options.state_holding(buffer)
    options.has_view = rest.pop("_has_view", True)
    options.capacity, stored = capacity, state.stored() if state else 0
    keys, gate = Keys(0, is_sharded=False), Gate(rest.pop("_limit", None), stored)
    keys.words, keys.is_seeded = list(map(int, rest.pop("_key"))), rest.pop("_is_seeded", True)
    if not keys.is_seeded and not stored:  # It is a template, as for one memory for each agent.
        keys = Keys(None, is_sharded=options.sharding is not None)
    rest["_sizes"] = Sizes(rest.get("_sizes", ()))
    live = {"_options": options, "_state": state, "_keys": keys, "_gate": gate, "_saves": Saves()}
    return rest | live


def _device_named(name: tuple[str, int] | None) -> Any:
    """On a machine with fewer devices, this takes the platform's first."""
    if name is None:
        return None
    devices = jax.local_devices(backend=name[0])
    return next((device for device in devices if device.id == name[1]), devices[0])
