"""Turns the checked host arrays of a write into calls."""

import math
import operator
from typing import Any

import jax
import numpy as np

from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._core.config import Config
from jreplay._memory import calls, record
from jreplay._memory.calls import Call
from jreplay._memory.inputs import to_host
from jreplay._memory.tally import Flags

MOST_BYTES = 2**23
"""The most that one write brings from the host. A longer `extend` goes in several."""


class Packer:
    """Knows what each leaf of an item needs."""

    def __init__(self, config: Config, is_episodic: bool) -> None:
        schema, streams = config.schema, math.prod(config.streams)
        self.word = record.word_for(schema)
        fitting = MOST_BYTES // (streams * (schema.nbytes + 5))  # With the mask and the priority.
        self.most_steps = 4 ** (max(fitting.bit_length() - 1, 0) // 2)
        self._everywhere = b"\1" * streams
        self._odd = [i for i, field in enumerate(schema.fields) if not record.is_plain(field.dtype)]
        self._structure = schema.structure
        self._usual = [
            (np.ndarray, field.dtype, config.streams + field.shape) for field in schema.fields
        ]
        self._ends: tuple[int, ...] = ()
        if is_episodic:
            numbers: Step = schema.structure.unflatten(range(len(schema.fields)))
            self._ends = numbers.terminated, numbers.truncated

    def exact(self, item: PyTree) -> Call | None:
        """Returns the write of one item if it needs no checks: NumPy arrays, just as stored."""
        try:
            leaves = self._structure.flatten_up_to(item)
            if self._odd or [(type(x), x.dtype, x.shape) for x in leaves] != self._usual:
                return None
        except (ValueError, TypeError, AttributeError):
            return None
        return self._write(1, leaves, None, None)

    def writes(self, leaves: list[Any], mask: Any, priority: Any, steps: int) -> list[Call]:
        for i in self._odd:
            leaves[i] = record.to_plain(leaves[i])
        if steps <= self.most_steps:
            return [self._write(steps, leaves, mask, priority)]
        writes = []
        for start in range(0, steps, self.most_steps):
            end = min(start + self.most_steps, steps)
            part = jax.tree.map(operator.itemgetter(slice(start, end)), (leaves, mask, priority))
            writes.append(self._write(end - start, *part))
        return writes

    def _write(self, steps: int, leaves: list[Any], mask: Any, priority: Any) -> Call:
        pieces = [leaf.tobytes() for leaf in leaves]
        taken = self._everywhere * steps if mask is None else mask.tobytes()
        flags = Flags(taken, *[pieces[i] for i in self._ends])
        return calls.write(steps, pieces, flags, None if priority is None else priority.tobytes())

    def flags(self, steps: int, leaves: list[Any], mask: Any) -> Flags:
        """Fetches the flags of a write from a device, where they may be numbers of any type."""
        ends = [_as_bytes(leaves[i]) for i in self._ends]
        return Flags(self._everywhere * steps if mask is None else _as_bytes(mask), *ends)


def _as_bytes(flags: Any) -> bytes:
    return to_host(flags).astype(bool, copy=False).tobytes()
