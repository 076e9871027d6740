"""The device that a memory keeps its buffer on, and whether there is room on it."""

import contextlib
import gc
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jreplay._base import checks
from jreplay._core import verbs
from jreplay._core.buffer import Buffer, config_of, format_bytes
from jreplay._core.config import layout_on
from jreplay._kernels import Layout
from jreplay._saving.placement import Placement

_MARGIN = 2**20


def check_device(device: Any) -> Any:
    """Accepts None, a device or a platform."""
    if isinstance(device, str):
        return jax.local_devices(backend=device)[0]
    if device is not None:
        checks.instance("device", device, jax.Device, 'a jax.Device or a platform such as "cpu"')
    return device


def default() -> Any:
    """Returns the device that new arrays go to."""
    return check_device(jax.default_device.value or jax.default_backend())


def default_device(device: Any) -> Any:
    """Returns a context in which new arrays go to the device, if there is one."""
    return contextlib.nullcontext() if device is None else jax.default_device(device)


def _fits(nbytes: int, devices: Collection[Any]) -> bool:
    device = next(iter(devices))
    stats = device.memory_stats() or {}
    if stats.get("bytes_limit"):  # An allocator that reserves nothing reports 0, or no figures.
        return bool(nbytes + _MARGIN <= stats["bytes_limit"] - stats["bytes_in_use"])
    try:
        if Layout.of(device).is_for_host:
            np.empty(nbytes * len(devices) + _MARGIN, np.uint8)  # Its pages are never touched.
        elif nbytes > _MARGIN:  # A trial costs a launch and a wait, too much for every small call.
            rows = nbytes // _MARGIN + 1
            jnp.empty((rows, _MARGIN), jnp.uint8, device=device).block_until_ready()
    except (MemoryError, ValueError, jax.errors.JaxRuntimeError):
        return False
    return True


def check_room(nbytes: int, devices: Collection[Any]) -> None:
    """Raises `MemoryError` unless each of the devices could allocate so many more bytes."""
    if _fits(nbytes, devices):
        return
    gc.collect()  # An array that was just dropped may not have been freed yet.
    if not _fits(nbytes, devices):
        raise MemoryError(
            f"This call needs at least {format_bytes(nbytes * len(devices))} more, and cannot get "
            "it. The memory still holds all its data. Use a smaller batch or capacity, or free "
            "other arrays."
        )


def check_room_for(buffer: Buffer, sharding: Any) -> None:
    """`check_room` for a new buffer of these shapes, by default on the default device."""
    nbytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(buffer))
    devices = [default()] if sharding is None else sharding.addressable_devices
    check_room(nbytes // config_of(buffer).peers.count, devices)


def moved(buffer: Buffer, device: Any) -> Buffer:
    """Returns the buffer on the device, if there is one, in the layout of where it then is."""
    if config_of(buffer).mesh is not None:
        return buffer
    if device is not None:
        buffer = jax.device_put(buffer, device)
    return verbs.with_layout(buffer, layout_on(Placement.of(buffer).sharding))


def copied(buffer: Buffer, device: Any) -> Buffer:
    """Like `moved`, but the result shares nothing with the buffer, and no longer reads it."""
    with default_device(device):
        check_room_for(buffer, None if device else Placement.of(buffer).sharding)
    return jax.block_until_ready(jax.tree.map(jnp.copy, moved(buffer, device)))


def sharding_of(buffer: Any) -> NamedSharding | None:
    """Returns the `sharding` that a buffer was made with. Anything else has none."""
    if not isinstance(buffer, Buffer) or (config := config_of(buffer)).mesh is None:
        return None
    return NamedSharding(config.mesh, PartitionSpec(config.peers.axes))
