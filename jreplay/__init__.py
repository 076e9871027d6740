"""Experience replay for JAX: a buffer is a pytree, and every verb is a pure function."""

from jreplay._base.records import Batch, HindsightTransition, Sequence, Stats, Step, Transition
from jreplay._compat.pickles import register_old_names as _register_old_names
from jreplay._core.buffer import Buffer, init
from jreplay._core.verbs import (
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
from jreplay._debug.in_place import assert_in_place
from jreplay._io.checkpoint.verbs import load, save
from jreplay._io.datasets.arrays import from_arrays
from jreplay._io.datasets.episodes import from_minari
from jreplay._memory.shell import Memory
from jreplay._samplers.base import Sampler
from jreplay._samplers.prioritized import Prioritized
from jreplay._samplers.ranked import Ranked
from jreplay._samplers.uniform import Uniform
from jreplay._stores.eviction import Overwrite, Reject, WhenFull
from jreplay._stores.reservoir import Reservoir
from jreplay._views.base import View
from jreplay._views.hindsight import Hindsight
from jreplay._views.items import Items
from jreplay._views.sequences import Sequences, sequence_priority
from jreplay._views.transitions import Transitions

_register_old_names()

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
    "Sampler",
    "Sequence",
    "Sequences",
    "Stats",
    "Step",
    "Transition",
    "Transitions",
    "Uniform",
    "View",
    "WhenFull",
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
