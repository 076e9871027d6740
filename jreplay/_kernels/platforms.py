"""Which platform a kernel is chosen for."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax

_LOWERINGS = {"cpu": ("cpu",), "gpu": ("cuda", "rocm")}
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


def unchanged(value: Any) -> Any:
    """The plain form of a kernel that only steers a compiler."""
    return value


def by_platform(
    *args: Any, plain: Callable[..., Any] = unchanged, **tuned: Callable[..., Any]
) -> Any:
    """Calls the form for "cpu" or "gpu" if one is given, and the plain form everywhere else.

    All forms must give the same result. The choice is made when the program is lowered.
    """
    if _forced is not None:
        return tuned.get(_forced, plain)(*args)
    forms = {name: form for platform, form in tuned.items() for name in _LOWERINGS[platform]}
    return lax.platform_dependent(*args, default=plain, **forms)
