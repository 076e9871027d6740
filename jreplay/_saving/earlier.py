"""All that is needed only to read what the earlier releases stored.

Their pickles name the module and class of each object, and its attributes. When one of those moves
or is renamed, add it here. Later pickles name nothing private, but for the attributes of a learner.
"""

import functools
import importlib
import pkgutil
import sys
import types
from typing import Any

import jax.numpy as jnp

from jreplay._base.pytree import Node, Setting
from jreplay._core.shard import COUNTERS

# Modules that had public functions or classes, which are now found under their public names.
_FORMER_MODULES = """
    _buffer _checkpoint.verbs _in_place _memory _offline.arrays _offline.episodes _records _verbs
    _io.checkpoint.verbs _io.datasets.arrays _io.datasets.episodes _io.datasets.vault
    _learning.heads _learning.learner _learning.update _learning.values _stores.eviction
    _dropin.makers _dropin.mixer _dropin.records _dropin.state
""".split()  # noqa: SIM905
_PUBLIC_MODULES = {
    "_learning": ["jreplay.dqn"],
    "_dropin": [
        "jreplay.flashbax",
        "jreplay.flashbax.buffers.mixer",
        "jreplay.flashbax.buffers.prioritised_flat_buffer",
        "jreplay.flashbax.buffers.prioritised_trajectory_buffer",
        "jreplay.flashbax.buffers.trajectory_queue",
    ],
}
# Where the private ones are now.
_MOVED = {
    "_dropin.adding.AddedAxes": "flashbax._adding.AddedAxes",
    "_dropin.mixer._check_one_each": "flashbax.buffers.mixer._check_one_each",
    "_dropin.mixer._first_rows": "flashbax._earlier.first_rows",
    "_dropin.verbs._Verbs": "flashbax._earlier.Verbs",
    "_dropin.verbs.BufferVerbs": "flashbax._earlier.BufferVerbs",
    "_dropin.verbs.PrioritisedVerbs": "flashbax._earlier.BufferVerbs",
    "_dropin.verbs.QueueVerbs": "flashbax._earlier.QueueVerbs",
    "_layout.Layout": "_core.config.Config",
    "_learning.networks.Blueprint": "dqn._Blueprint",
    "_memory._refuse_load": "_saving.earlier._unused",
    "_memory.shell._refuse_load": "_saving.earlier._unused",
    "_peers.Peers": "_base.peers.Peers",
    "_ring.Ring": "_stores.ring.Ring",
    "_samplers.order.Log": "_kernels.order.Log",
    "_samplers.order.Order": "_kernels.order.Order",
    "_samplers.order.Run": "_kernels.order.Run",
    "_samplers.tree.Tree": "_kernels.heap_tree.Tree",
    "_schema.Field": "_base.schema.Field",
    "_schema.Schema": "_base.schema.Schema",
    "_shard.Shard": "_core.shard.Shard",
    "_stores.eviction.Gate": "_stores.eviction.RejectRule",
    "_stores.eviction.Lottery": "_stores.reservoir.ReservoirRule",
    "_stores.tape.Reach": "_stores.tape.Extent",
}
_RENAMED_FIELDS = {"Buffer": {"_layout": "_config"}, "Tape": {"reach": "extent"}}
_set_state = Node.__setstate__


def register_old_names() -> None:
    """Lets `pickle` find every function and class under the name that a release gave it."""
    for old in {*_FORMER_MODULES, *(name.rpartition(".")[0] for name in _MOVED)}:
        name = "jreplay"
        for part in old.split("."):  # An import that begins before `jreplay` is loaded needs each.
            name += f".{part}"
            sys.modules.setdefault(name, types.ModuleType(name))
        vars(sys.modules[name])["__getattr__"] = functools.partial(_find, old)
    Node.__setstate__ = _set_attributes  # type: ignore[method-assign, assignment]


def _find(old: str, name: str) -> Any:
    """Imports only when asked, since `import jreplay` must not load the learner's libraries."""
    if moved := _MOVED.get(f"{old}.{name}"):
        return pkgutil.resolve_name(f"jreplay.{moved}")
    if not name.startswith("_"):  # Tools such as `inspect` ask every module for its `__file__`.
        for public in _PUBLIC_MODULES.get(old.split(".")[0], ["jreplay"]):
            if name in (module := importlib.import_module(public)).__all__:
                return getattr(module, name)
    raise AttributeError(f"module 'jreplay.{old}' has no attribute {name!r}")


def _set_attributes(node: Node, state: dict[str, Any]) -> None:
    """Gives a pickled object its attributes, under the names that they have now."""
    renamed = _RENAMED_FIELDS.get(type(node).__name__, {})
    _set_state(node, {renamed.get(name, name): value for name, value in state.items()})


def with_all_arguments(kind: type[Setting], saved: dict[str, Any]) -> dict[str, Any]:
    """Adds the static arguments that a setting has gained. A default must keep what it did."""
    return kind._defaults(static=True) | saved


def with_all_counters(saved: dict[str, Any]) -> dict[str, Any]:
    """Adds a count of zero for what `stats` did not count then."""
    return dict.fromkeys(COUNTERS, 0) | saved


def current_dtype(dtype: Any) -> Any:
    """Returns the dtype that such an array has now. 0.1 did not widen integers of 2 or 4 bits."""
    is_packed = jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits < 8
    return jnp.int8 if is_packed else dtype


def _unused() -> None:
    """Stands in for a function that a pickle holds, and that nothing calls any more."""
