"""Which platform a kernel is chosen for."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax

_forced: str | None = None


@contextlib.contextmanager
def forced(platform: str) -> Iterator[None]:
    """For tests: uses the layout and kernels of "cpu", "gpu" or "tpu", whatever the device.

    JAX's caches tell the programs apart by the buffer's layout, so use a buffer under the same
    platform that it was made under.
    """
    global _forced
    before, _forced = _forced, platform
    try:
        yield
    finally:
        _forced = before


def platform_of(device: Any = None) -> str:
    """Returns the platform of a device, or of the one that new arrays go to."""
    device = device or jax.default_device.value or jax.default_backend()
    return _forced or (device if isinstance(device, str) else device.platform)


def by_platform(*args: Any, cpu: Callable[..., Any], accelerator: Callable[..., Any]) -> Any:
    """Calls one of two forms that give the same result, chosen when the program is lowered."""
    if _forced is not None:
        return (cpu if _forced == "cpu" else accelerator)(*args)
    return lax.platform_dependent(*args, cpu=cpu, default=accelerator)
