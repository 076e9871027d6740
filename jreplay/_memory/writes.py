"""Steps on the host, from the user's arguments to the one call that writes a run of them."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jreplay._base import versions
from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.schema import Schema, is_key
from jreplay._core import verbs
from jreplay._core.buffer import Buffer, config_of
from jreplay._core.config import Config
from jreplay._memory.calls import Call, change, padded
from jreplay._memory.inputs import to_host

MOST_BYTES = 2**23
"""The most that one write brings from the host. A longer `extend` goes in several."""
_FEW_BYTES = 1024


class Write(NamedTuple):
    """Checked steps `[T, streams]`, in flat NumPy arrays that nothing else refers to."""

    steps: int
    leaves: list[np.ndarray]
    mask: np.ndarray | None = None
    priority: np.ndarray | None = None
    only: range | None = None
    """The streams that it is for, if not all."""

    @classmethod
    def of(cls, steps: int, leaves: list[Any], mask: Any, priority: Any) -> "Write":
        """Takes what `check_write` returned, on the host."""
        mask = None if mask is None or np.count_nonzero(mask) == mask.size else mask.ravel()
        priority = None if priority is None else priority.ravel()
        return cls(steps, list(map(flat, leaves)), mask, priority)

    def taken(self, streams: int) -> np.ndarray:
        """Returns the mask as `[T, streams]`, or for `only` its own streams."""
        shape = self.steps, len(self.only) if self.only else streams
        return np.ones(shape, bool) if self.mask is None else self.mask.reshape(shape)

    def part(self, start: int, length: int) -> "Write":
        def cut(column: np.ndarray) -> np.ndarray:
            return column.reshape(self.steps, -1)[start : start + length].ravel()

        leaves, mask, priority = jax.tree.map(cut, self[1:4])
        return Write(min(length, self.steps - start), leaves, mask, priority, self.only)

    def as_call(self, streams: int) -> Call:
        """Masked steps fill the write up to a power of 4."""
        only = () if self.only is None else (np.array(self.only, np.int32),)
        if self.steps == 1:
            return change(write_flat, self.leaves, self.mask, self.priority, *only, steps=1)
        length = 4 ** math.ceil((self.steps - 1).bit_length() / 2)
        columns = self.leaves, self.taken(streams).ravel(), self.priority
        if length > self.steps:
            columns = jax.tree.map(lambda x: padded(x, len(x) // self.steps * length), columns)
        return change(write_flat, *columns, *only, steps=length)


class Intake:
    """Recognizes an item that needs no checks: NumPy arrays, just as they are stored."""

    def __init__(self, config: Config) -> None:
        self._structure, fields = config.schema.structure, config.schema.fields
        self._usual = [(np.ndarray, x.dtype, config.streams + x.shape) for x in fields]
        self._needs_score = config.has_scores

    def exact(self, item: PyTree) -> Write | None:
        if type(item) is Write:  # A recorder has made it for this memory.
            return item
        if self._needs_score:
            return None
        try:
            leaves = self._structure.flatten_up_to(item)
            if [(type(x), x.dtype, x.shape) for x in leaves] != self._usual:
                return None
        except (ValueError, TypeError, AttributeError):
            return None
        return Write(1, list(map(np.ndarray.copy, map(np.ndarray.ravel, leaves))))


def ends_of(write: Write, numbers: Step) -> np.ndarray:
    """Flags the steps that end their episode. `numbers` is from `leaf_numbers`."""
    terminated, truncated = write.leaves[numbers.terminated], write.leaves[numbers.truncated]
    return np.logical_or(to_host(terminated), to_host(truncated)).ravel()


def leaf_numbers(schema: Schema) -> PyTree:
    """Returns an item with the number of each leaf in its place."""
    return schema.structure.unflatten(range(len(schema.fields)))


def flat(leaf: Any) -> np.ndarray:
    """Returns a flat NumPy array. NumPy has no typed keys, so those come as their words."""
    return to_host(jax.random.key_data(leaf) if is_key(leaf.dtype) else leaf).ravel()


def most_steps(schema: Schema, streams: int) -> int:
    """The longest write to so many streams."""
    step_bytes = streams * (schema.nbytes + 5)  # With mask and priority.
    return unpadded_length(MOST_BYTES // step_bytes)


def unpadded_length(most: int) -> int:
    """The longest write of up to so many steps, but of at least one, that needs no padding."""
    return 4 ** ((max(most, 1).bit_length() - 1) // 2)


def overlap(a: range, b: range) -> bool:
    """Whether two runs of streams have any in common."""
    return a.start < b.stop and b.start < a.stop


def merged(staged: list[Write | Call], streams: int) -> list[Write | Call]:
    """Makes one write of each run of writes that all have priorities, or all have none.

    Writes to other streams may lie between those of a run.
    """
    if len(staged) == 2 and type(staged[0]) is not Write:  # A loop's update and add, quickly.
        return staged
    runs: list[list[Any]] = []
    run: list[Any] = []
    earlier = None
    for call in staged:
        kind = (call.priority is None, call.only) if type(call) is Write else None
        if kind is None or kind != earlier:
            if not (kind and kind[1] and (run := _earlier_run(*kind, runs))):
                runs.append(run := [])
            earlier = kind
        run.append(call)
    return [run[0] if len(run) == 1 else _joined(run, streams) for run in runs]


def _earlier_run(is_plain: bool, own: Any, runs: list[list[Any]]) -> list[Any]:
    """Returns a run that such a write to some streams can join, or an empty list."""
    for run in reversed(runs):
        if type(first := run[0]) is not Write or not first.only:
            break
        if first.only == own and (first.priority is None) == is_plain:
            return run
        if overlap(first.only, own):
            break
    return []


def _concatenated(parts: tuple[np.ndarray, ...]) -> np.ndarray:
    if parts[0].nbytes > _FEW_BYTES:
        return np.concatenate(parts)
    # For many small arrays, this is several times as fast.
    return np.frombuffer(b"".join(map(np.ndarray.tobytes, parts)), parts[0].dtype)


def _joined(run: list[Write], streams: int) -> Write:
    steps, leaves, masks, priorities, only = zip(*run, strict=True)
    is_masked = any(mask is not None for mask in masks)
    return Write(
        sum(steps),
        list(map(_concatenated, zip(*leaves, strict=True))),
        np.concatenate([write.taken(streams) for write in run], axis=None) if is_masked else None,
        None if priorities[0] is None else np.concatenate(priorities),
        only[0],
    )


def write_flat(
    buffer: Buffer, leaves: list[Any], mask: Any, priority: Any, only: Any = None, *, steps: int
) -> Buffer:
    """The traced side of a `Write`."""
    config = config_of(buffer)
    lead, items = (steps, *(config.streams if only is None else only.shape)), []
    for field, leaf in zip(config.schema.fields, leaves, strict=True):
        if is_key(field.dtype):
            words = field.dtype.itemsize // leaf.dtype.itemsize
            leaf = versions.wrap_key_data(leaf.reshape(-1, words), field.dtype)
        items.append(leaf.reshape(lead + field.shape))
    mask, priority = jax.tree.map(lambda column: column.reshape(lead), (mask, priority))
    if only is not None:
        return verbs.write_to(buffer, only, items, mask, priority)
    return verbs.write(buffer, items, mask, priority, timed=True)
