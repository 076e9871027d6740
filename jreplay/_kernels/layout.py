"""The shapes that a buffer's arrays have on each platform."""

import contextlib
import contextvars
import enum
import math
from collections.abc import Iterator
from typing import Any

from jreplay._kernels.heap_tree import Tree
from jreplay._kernels.order import Order, log_limits
from jreplay._kernels.platforms import platform_of
from jreplay._kernels.tree import SegmentTree
from jreplay._kernels.wide_tree import WideTree

_GPU_CACHE_LINE = 32
_TPU_VECTOR = 128
"""Both count elements. A row of either length is read in one piece."""


class Layout(enum.Enum):
    """Makes the arrays whose best shape depends on the platform."""

    CPU = "cpu"
    GPU = "gpu"
    TPU = "tpu"

    @classmethod
    def of(cls, device: Any = None) -> "Layout":
        """Returns the layout for a device, or for the one that new arrays go to."""
        return _BY_PLATFORM.get(platform_of(device), cls.GPU)

    @classmethod
    def default(cls) -> "Layout":
        """Returns the layout of the buffer that is being made, or else the default device's."""
        return _default.get() or cls.of()

    @contextlib.contextmanager
    def as_default(self) -> Iterator[None]:
        """Surrounds the user's code that makes arrays for a buffer of this layout."""
        token = _default.set(self)
        try:
            yield
        finally:
            _default.reset(token)

    @property
    def is_for_host(self) -> bool:
        """Whether the arrays are meant for the host's own memory, which needs no transfer."""
        return self is Layout.CPU

    def tree(self, leaves: int, *, least: bool = False) -> SegmentTree:
        """Returns an empty tree of sums or, with `least`, of minima."""
        if self is Layout.CPU:
            return Tree.empty(leaves, least=least)
        arity = _GPU_CACHE_LINE if self is Layout.GPU else _TPU_VECTOR
        return WideTree.empty(leaves, arity, least=least)

    def order(self, positions: int) -> Order:
        """Returns an empty rank order.

        To ask whether a log is full, a GPU would have to wait for the host at every step. It moves
        memory fast enough to do without logs, and merges every change into the run at once.
        """
        return Order.empty(positions, () if self is Layout.GPU else log_limits(positions))

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape in which a column stores a field.

        A TPU copies a whole column to read or write a large row, unless the row is flat and fills
        whole vectors.
        """
        if self is Layout.TPU and (size := math.prod(shape)) > _TPU_VECTOR:
            return (size + -size % _TPU_VECTOR,)
        return shape


_BY_PLATFORM = {layout.value: layout for layout in Layout}
_default: contextvars.ContextVar[Layout | None] = contextvars.ContextVar("layout", default=None)
