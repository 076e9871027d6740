"""The view of windows of items."""

import dataclasses
from typing import Any, Self

import jax

from jreplay._base import checks
from jreplay._base.pytree import PyTree, static
from jreplay._base.schema import Shape
from jreplay._stores.base import Store
from jreplay._stores.eviction import Rule, WhenFull
from jreplay._stores.trajectories import Trajectories
from jreplay._views.base import View, check_overwrites, check_window


class Windows(View):
    """Stores any pytree and reads `length` consecutive items of one stream, `[B, length, ...]`.

    It knows nothing of episodes: keep your own flags in the item. A window can be drawn once it is
    complete, and until its first item is overwritten, so it never crosses the write head. It has
    one priority: the one given with its first item.

    Args:
        length: The items in a window.
        stride: A window starts at every so many items of a stream, since `init` or `clear`.
        time_major: Return `data` as `[length, B, ...]`. The rest of the `Batch` leads with `[B]`.

    Examples:
        >>> buffer = jreplay.init(0, 5, view=jreplay.Windows(3, stride=2))
        >>> buffer = jreplay.extend(buffer, jnp.arange(6))
        >>> print(jreplay.size(buffer), jreplay.sample(buffer, key, 1).data)
        1 [[2 3 4]]
    """

    length: int = dataclasses.field(kw_only=False, metadata={"static": True})
    stride: int = static(default=1)
    time_major: bool = static(default=False)

    def _checked(self) -> Self:
        return self.replace(
            length=check_window("length", self.length),
            stride=checks.whole_number("stride", self.stride, most=2**28),
            time_major=checks.switch("time_major", self.time_major),
        )

    def _fields(self, fields: PyTree, when_full: WhenFull) -> PyTree:
        check_overwrites(self, when_full)
        return fields

    def _check_may_lose(self, name: str, stored: Any, got: Any) -> None:
        if self.length > 1:
            raise TypeError(
                f"{name} is stored as {stored}, got traced {got}, which may not fit. Leaving out "
                "such an item would join items of Windows that do not follow each other. Clip it "
                f"and cast it to {stored}, or give the example a wider dtype."
            )

    @property
    def _batch_axis(self) -> int:
        return int(self.time_major)

    @property
    def _window(self) -> Shape:
        return (self.length,)

    def _least_slots(self) -> int:
        return self.length

    def _store(self, fields: PyTree, streams: int, slots: int, rule: Rule) -> Store:
        return Trajectories.empty(fields, streams, slots, self.length, self.stride)

    def _read(self, store: Store, position: jax.Array, key: jax.Array) -> PyTree:
        assert isinstance(store, Trajectories)
        row = store.windows(position, time_major=self.time_major)
        return store.columns.read(row, windows=not self.time_major)

    def _rows(self, store: Store, position: jax.Array) -> jax.Array:
        assert isinstance(store, Trajectories)
        return store.windows(position)
