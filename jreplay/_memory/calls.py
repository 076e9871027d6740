"""The calls that a memory makes on its buffer, in a form that lets several share one program."""

import dataclasses
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jreplay._base.schema import Shape
from jreplay._core import verbs
from jreplay._core.buffer import Buffer
from jreplay._core.config import Config
from jreplay._memory.record import Reader
from jreplay._memory.tally import Flags

Bound = Callable[[Buffer], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Verb:
    """The traced side of a kind of call."""

    bind: Callable[..., Bound]
    """Takes the config, the record's reader, and the call's `static` and `arrays`. The function
    that it returns gives the new buffer, the result, or both in that order."""
    changes: bool = True
    has_result: bool = False
    donates: bool = True
    keeps_structure: bool = True


class Call(NamedTuple):
    verb: Verb
    static: tuple[Any, ...] = ()
    pieces: Sequence[bytes] = ()
    """The arguments that go into the record, in the order that the verb takes them."""
    arrays: tuple[Any, ...] = ()
    """The arguments that are passed as they are."""
    flags: Flags | None = None


def _bind_write(config: Config, record: Reader, steps: int, has_priority: bool) -> Bound:
    lead = (steps, *config.streams)
    leaves = [record.take(lead + field.shape, field.dtype) for field in config.schema.fields]
    mask = record.take(lead, np.bool_)
    priority = record.take(lead, np.float32) if has_priority else None
    return lambda buffer: verbs.write(buffer, leaves, mask, priority, timed=True)


def _bind_update(config: Config, record: Reader, shape: Shape, id: Any = None) -> Bound:
    id = record.take((*shape, 2), np.uint32) if id is None else id
    priority = record.take(shape, np.float32)
    return lambda buffer: verbs.reprioritize(buffer, id, priority, None)


def _bind_draw(
    config: Config, record: Reader, shape: Shape, has_beta: bool, *scalars: Any
) -> Bound:
    key = jax.random.wrap_key_data(record.take((2,), np.uint32), impl="threefry2x32")
    beta = record.take((), np.float32) if has_beta else None
    overrides = {name: record.take((), dtype) for name, dtype in scalars}
    return lambda buffer: verbs.draw(buffer, key, shape, beta, overrides)


def _bind_other(_: Config, __: Reader, function: Any, options: Any, ___: Any, *args: Any) -> Bound:
    return lambda buffer: function(buffer, *args, **dict(options))


_WRITE, _UPDATE, _UPDATE_BY_IDS = Verb(_bind_write), Verb(_bind_update), Verb(_bind_update)
_DRAW = Verb(_bind_draw, changes=False, has_result=True, donates=False)
CHANGE = Verb(_bind_other)
READ = Verb(_bind_other, changes=False, has_result=True, donates=False)
POP = Verb(_bind_other, has_result=True)
REINDEX = Verb(_bind_other, keeps_structure=False)
RESIZE = Verb(_bind_other, keeps_structure=False, donates=False)


def other(verb: Verb, function: Callable[..., Any], *arrays: Any, **static: Any) -> Call:
    """A call of `function(buffer, *arrays, **static)`."""
    leaves, structure = jax.tree.flatten(arrays)
    shapes = structure, *(leaf.shape for leaf in leaves)  # The program's bytes depend on them.
    return Call(verb, (function, tuple(static.items()), shapes), arrays=arrays)


def write(steps: int, leaves: list[bytes], flags: Flags, priority: bytes | None) -> Call:
    """An `extend` of host arrays."""
    extra = [flags.mask] if priority is None else [flags.mask, priority]
    return Call(_WRITE, (steps, priority is not None), leaves + extra, (), flags)


def update(id: np.ndarray, priority: np.ndarray) -> Call:
    """An `update` of host arrays, padded to a power of 2 with ids of zeros, which name nothing."""
    rows = 1 << (priority.size - 1).bit_length()
    pieces = [x.tobytes().ljust(x.nbytes // priority.size * rows, b"\0") for x in (id, priority)]
    return Call(_UPDATE, ((rows,),), pieces)


def update_by_ids(id: jax.Array, priority: np.ndarray) -> Call:
    """An `update` of ids that are on the device, with priorities from the host."""
    return Call(_UPDATE_BY_IDS, (priority.shape,), (priority.tobytes(),), (id,))


def draw(shape: Shape, key: int, beta: np.ndarray | None, overrides: dict[str, Any]) -> Call:
    """A `sample` with a 64-bit key."""
    words = struct.pack("2I", *divmod(key, 2**32))
    pieces = (words,) if beta is None else (words, beta.tobytes())
    if not overrides:
        return Call(_DRAW, (shape, beta is not None), pieces)
    scalars = [(name, x.dtype) for name, x in overrides.items()]
    values = [x.tobytes() for x in overrides.values()]
    return Call(_DRAW, (shape, beta is not None, *scalars), [*pieces, *values])


def merged(calls: list[Call]) -> list[Call]:
    """Makes one write of each run of writes."""
    runs: list[list[Call]] = []
    for call in calls:
        last = runs[-1][0] if runs else None
        if last and last.verb is call.verb is _WRITE and last.static[1] == call.static[1]:
            runs[-1].append(call)
        else:
            runs.append([call])
    return [_padded(run) if run[0].verb is _WRITE else run[0] for run in runs]


def _padded(run: list[Call]) -> Call:
    """Zeros mask the steps that fill it up to a power of 4, so few lengths need a program."""
    if len(run) == 1 and run[0].static[0] == 1:
        return run[0]
    steps = sum(call.static[0] for call in run)
    length = 4 ** -(-(steps - 1).bit_length() // 2)
    columns = map(b"".join, zip(*(call.pieces for call in run), strict=True))
    pieces = [column.ljust(len(column) // steps * length, b"\0") for column in columns]
    return Call(_WRITE, (length, run[0].static[1]), pieces)
