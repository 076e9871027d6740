"""A draw, as a call on the buffer, and keeping the sizes that need a program few."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jreplay._base.records import Batch
from jreplay._base.schema import Shape
from jreplay._core import verbs
from jreplay._core.buffer import Buffer
from jreplay._memory.calls import usual_rows
from jreplay._memory.inputs import to_host
from jreplay._memory.keys import typed

_FIRST_SIZES, _USES, _MOST_SIZES, _MOST_ROWS = 4, 32, 32, 4096


class Request(NamedTuple):
    """The checked arguments of `sample`. It draws `drawn`, which may be larger than `shape`."""

    key: np.ndarray
    shape: Shape
    drawn: Shape
    beta: Any
    overrides: dict[str, Any]


class Sizes:
    """A loop such as `sample(min(len(memory), 256))` would compile a program at every turn.

    So only the first few sizes, and those that keep coming, get their own. For any other, a power
    of 2 is drawn and then cut, since any run of a batch's rows is a fair sample. That changes which
    rows a key draws, so checkpoints hold `uses`.
    """

    def __init__(self, uses: Any = ()) -> None:
        self.uses: dict[int, int] = dict(uses)
        """How often each of the latest sizes has come, newest last."""

    def to_draw(self, shape: Shape) -> Shape:
        size = shape[0]
        if len(shape) > 1 or size > _MOST_ROWS or size == usual_rows(size):
            return shape
        uses = self.uses.pop(size, _USES if len(self.uses) < _FIRST_SIZES else 0)
        self.uses[size] = min(uses + 1, _USES)
        if len(self.uses) > _MOST_SIZES:
            del self.uses[next(iter(self.uses))]
        return shape if uses == _USES else (usual_rows(size),)


def draw(buffer: Buffer, key: jax.Array, beta: Any, overrides: Any, shape: Shape) -> Batch:
    """The traced side of a `Request`."""
    return verbs.draw(buffer, typed(key), shape, beta, overrides)


def cut(batch: Batch, rows: int, data_axis: int, *, normalize: bool) -> Batch:
    """Returns the first rows. The host cuts them, since that too would need a program."""
    data, rest = jax.tree.map(to_host, (batch.data, batch.replace(data=None)))
    data = jax.tree.map(lambda x: x[:, :rows] if data_axis else x[:rows], data)
    rest = jax.tree.map(lambda x: x[:rows], rest)
    largest = rest.weight.max() if normalize and rest.weight.any() else 1
    return jax.device_put(rest.replace(data=data, weight=rest.weight / largest))
