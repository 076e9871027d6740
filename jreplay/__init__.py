"""Experience replay for JAX: a buffer is a pytree, and every verb is a pure function."""

from jreplay._base.records import (
    Batch,
    Chunk,
    Entries,
    HindsightTransition,
    Sequence,
    Stats,
    Step,
    Transition,
)
from jreplay._core.access import entries, read, rewrite
from jreplay._core.buffer import Buffer, init
from jreplay._core.contents import contents, episodes
from jreplay._core.mixing import sample_mixed, update_mixed
from jreplay._core.neighbours import newest, shift
from jreplay._core.resizing import remove, resize
from jreplay._core.verbs import (
    add,
    clear,
    extend,
    is_full,
    pop,
    sample,
    size,
    space,
    stats,
    truncate,
    update,
    with_sampler,
)
from jreplay._datasets.arrays import from_arrays
from jreplay._datasets.export import to_minari
from jreplay._datasets.lerobot import from_lerobot
from jreplay._datasets.minari import from_minari
from jreplay._datasets.vault import from_vault
from jreplay._debug.in_place import assert_in_place
from jreplay._debug.plot import plot
from jreplay._memory.actors.server import Server
from jreplay._memory.actors.writer import Writer, connect
from jreplay._memory.limiter import ClosedError, RateLimit
from jreplay._memory.shell import Memory
from jreplay._samplers.base import Sampler
from jreplay._samplers.prioritized import Prioritized
from jreplay._samplers.ranked import Ranked
from jreplay._samplers.recent import Recent
from jreplay._samplers.sum_tree import SumTree
from jreplay._samplers.uniform import Uniform
from jreplay._saving import earlier as _earlier
from jreplay._saving import pickles as _pickles
from jreplay._saving import train_states as _train_states
from jreplay._saving.pickles import _unpickle as _unpickle
from jreplay._saving.verbs import load, save
from jreplay._stores.eviction import Overwrite, Reject, WhenFull
from jreplay._stores.keep_best import KeepBest
from jreplay._stores.reservoir import Reservoir
from jreplay._views.base import View
from jreplay._views.chunks import Chunks
from jreplay._views.hindsight import Hindsight
from jreplay._views.items import Items
from jreplay._views.sequences import Sequences, sequence_priority
from jreplay._views.transitions import Transitions
from jreplay._views.windows import Windows

__version__ = "0.2.0"

__all__ = [
    "Batch",
    "Buffer",
    "Chunk",
    "Chunks",
    "ClosedError",
    "Entries",
    "Hindsight",
    "HindsightTransition",
    "Items",
    "KeepBest",
    "Memory",
    "Overwrite",
    "Prioritized",
    "Ranked",
    "RateLimit",
    "Recent",
    "Reject",
    "Reservoir",
    "Sampler",
    "Sequence",
    "Sequences",
    "Server",
    "Stats",
    "Step",
    "SumTree",
    "Transition",
    "Transitions",
    "Uniform",
    "View",
    "WhenFull",
    "Windows",
    "Writer",
    "add",
    "assert_in_place",
    "clear",
    "connect",
    "contents",
    "entries",
    "episodes",
    "extend",
    "from_arrays",
    "from_lerobot",
    "from_minari",
    "from_vault",
    "init",
    "is_full",
    "load",
    "newest",
    "plot",
    "pop",
    "read",
    "remove",
    "resize",
    "rewrite",
    "sample",
    "sample_mixed",
    "save",
    "sequence_priority",
    "shift",
    "size",
    "space",
    "stats",
    "to_minari",
    "truncate",
    "update",
    "update_mixed",
    "with_sampler",
]

_earlier.register_old_names()
_pickles.register(__name__)
_train_states.register()
