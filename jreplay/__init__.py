"""Experience replay for JAX: a buffer is a pytree, and every verb is a pure function."""

from jreplay._buffer import Buffer, init
from jreplay._checkpoint.verbs import load, save
from jreplay._in_place import assert_in_place
from jreplay._memory import Memory
from jreplay._offline.arrays import from_arrays
from jreplay._offline.episodes import from_minari
from jreplay._records import Batch, HindsightTransition, Sequence, Stats, Step, Transition
from jreplay._samplers.prioritized import Prioritized
from jreplay._samplers.ranked import Ranked
from jreplay._samplers.uniform import Uniform
from jreplay._stores.eviction import Overwrite, Reject, Reservoir
from jreplay._verbs import (
    add,
    clear,
    contents,
    extend,
    is_full,
    pop,
    resize,
    sample,
    size,
    space,
    stats,
    truncate,
    update,
    with_sampler,
)
from jreplay._views.hindsight import Hindsight
from jreplay._views.items import Items
from jreplay._views.sequences import Sequences, sequence_priority
from jreplay._views.transitions import Transitions

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Buffer",
    "Hindsight",
    "HindsightTransition",
    "Items",
    "Memory",
    "Overwrite",
    "Prioritized",
    "Ranked",
    "Reject",
    "Reservoir",
    "Sequence",
    "Sequences",
    "Stats",
    "Step",
    "Transition",
    "Transitions",
    "Uniform",
    "add",
    "assert_in_place",
    "clear",
    "contents",
    "extend",
    "from_arrays",
    "from_minari",
    "init",
    "is_full",
    "load",
    "pop",
    "resize",
    "sample",
    "save",
    "sequence_priority",
    "size",
    "space",
    "stats",
    "truncate",
    "update",
    "with_sampler",
]
