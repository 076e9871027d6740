"""What a memory has been told, and making its `State` from that."""

import functools
import math
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jreplay._base.pytree import PyTree
from jreplay._base.schema import Shape
from jreplay._core.buffer import (
    UNORDERED,
    Buffer,
    check_sampler,
    check_view,
    check_when_full,
    config_of,
    init,
    static_view,
)
from jreplay._core.config import check_capacity, check_streams
from jreplay._memory import placement
from jreplay._memory.codec import Codec
from jreplay._memory.inputs import check_untraced, host_copy
from jreplay._memory.state import State
from jreplay._memory.storage import check_storage
from jreplay._samplers.base import Sampler
from jreplay._saving import verbs as checkpoint
from jreplay._stores.eviction import WhenFull
from jreplay._views.base import View
from jreplay._views.items import Items

_FIRST_CAPACITY = 1024
NO_VIEW = Items()
"""The default view of a memory, which `record` may replace."""


class Options:
    """The arguments of `Memory`, checked. A memory without an example has only these."""

    def __init__(
        self,
        capacity: int | float | None,
        streams: Any,
        view: View,
        sampler: Sampler,
        when_full: WhenFull,
        sharding: NamedSharding | None,
        device: Any,
        directory: Any = None,
        compress: Any = False,
    ) -> None:
        if device is not None and sharding is not None:
            raise ValueError("device and sharding both say where the storage goes. Pass one.")
        self.when_full = jax.tree.map(jnp.copy, check_when_full(when_full))
        self.rule = self.when_full._name
        self.streams, self.view = check_streams(streams), check_view(view)
        self.has_view = view is not NO_VIEW
        self.recorders: weakref.WeakSet[Any] = weakref.WeakSet()
        self.sampler = check_sampler(sampler, self.rule)
        self.sharding, self.device = sharding, placement.check_device(device)
        self.capacity = self.check_capacity(capacity, self.streams)
        # This claims the directory, so it comes after all that could be refused.
        self.storage = check_storage(directory, compress, is_sharded=sharding is not None)

    def for_init(self) -> dict[str, Any]:
        names = "streams", "view", "sampler", "when_full", "sharding"
        return {name: getattr(self, name) for name in names}

    def check_capacity(self, capacity: int | float | None, streams: Shape) -> int | None:
        """Returns it rounded up. Also refuses to grow under a rule that chooses what stays."""
        if capacity is not None:
            return check_capacity(capacity, streams, self.view) * math.prod(streams)
        if self.rule in UNORDERED:
            raise ValueError(
                f"A {self.rule} buffer needs a capacity: with None it would never be full."
            )
        return None

    def note_cut(self, mask: np.ndarray) -> None:
        """Tells the recorders that the open episodes of these streams have been ended for them."""
        for recorder in self.recorders:
            recorder.note_cut(mask.ravel())

    def new_state(self, example: PyTree) -> State:
        """Returns the state of an empty memory."""
        check_untraced()
        least = self.view._least_slots() * math.prod(self.streams)
        capacity = self.capacity or max(_FIRST_CAPACITY, least)
        make, codec = functools.partial(init, example, capacity, **self.for_init()), None
        with placement.default_device(self.device):
            if self.storage:
                codec = Codec(config_of(jax.eval_shape(make)), self.view, self.storage)
                make = functools.partial(init, codec.example(), capacity, **self.for_init())
            placement.check_room_for(jax.eval_shape(make), self.sharding)
            buffer = jax.block_until_ready(make())
        return State(buffer, self.device, codec, is_empty=True)

    def state_holding(self, buffer: Buffer) -> State:
        """Returns the state of a memory that holds a copy of the buffer."""
        if self.storage is None:
            return self.state_owning(placement.copied(buffer, self.device), None)
        codec = Codec(config := config_of(buffer), static_view(buffer), self.storage)
        kept = checkpoint.converted(buffer, codec.inner(config), codec.stowed)
        return self.state_owning(kept, codec)

    def state_owning(self, buffer: Buffer, codec: Codec | None) -> State:
        """Returns the state of a memory that takes over the buffer, and with it these options."""
        self.capacity, self.streams = buffer.capacity, buffer.streams
        self.view, self.sampler = host_copy((buffer.view, buffer.sampler))
        self.rule, self.has_view = config_of(buffer).when_full, True
        return State(buffer, self.device, codec)
