"""The check for room, on accelerators that report their memory in each of the known ways."""

import jax
import pytest

from jreplay._memory import placement


class Accelerator:
    platform = "gpu"

    def __init__(self, stats):
        self.memory_stats = lambda: stats


@pytest.fixture(autouse=True)
def _room_for_a_gigabyte(monkeypatch):
    def empty(shape, dtype, device):
        if shape[0] * shape[1] > 2**30:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        return jax.device_put(0)

    monkeypatch.setattr(placement.jnp, "empty", empty)


@pytest.mark.parametrize(
    "stats",
    [{"bytes_limit": 2**31, "bytes_in_use": 2**30}, {"bytes_limit": 0, "bytes_in_use": 99}, None],
    ids=["preallocated", "cuda_async", "platform"],
)
def test_only_what_does_not_fit_is_refused(stats):
    for nbytes in (100, 2**29):
        placement.check_room(nbytes, [Accelerator(stats)])
    with pytest.raises(MemoryError, match=r"needs at least 2\.1 GB"):
        placement.check_room(2**31, [Accelerator(stats)])
