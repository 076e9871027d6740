"""The private names that pickles from earlier releases refer to.

Such a pickle names the module and class of each object, and its attributes. When one of them moves
or is renamed, add a line here.
"""

import functools
import importlib
import sys
import types
from typing import Any

import jax.numpy as jnp

from jreplay._base.pytree import Node, Setting
from jreplay._core.shard import COUNTERS

_MOVED_MODULES = {
    "_buffer": "_core.buffer",
    "_checkpoint": "_saving",
    "_checkpoint.verbs": "_saving.verbs",
    "_dropin": "flashbax",
    "_dropin.adding": "flashbax._adding",
    "_dropin.makers": "flashbax",
    "_dropin.mixer": "flashbax",
    "_dropin.records": "flashbax.buffers.prioritised_trajectory_buffer",
    "_dropin.state": "flashbax.buffers.prioritised_trajectory_buffer",
    "_dropin.verbs": "flashbax._earlier",
    "_in_place": "_debug.in_place",
    "_io": "_saving",
    "_io.checkpoint": "_saving",
    "_io.checkpoint.verbs": "_saving.verbs",
    "_io.datasets": "_datasets",
    "_io.datasets.arrays": "_datasets.arrays",
    "_io.datasets.episodes": "_datasets.minari",
    "_io.datasets.vault": "_datasets.vault",
    "_layout": "_core.config",
    "_learning": "dqn",
    "_learning.heads": "dqn._heads",
    "_learning.learner": "dqn._learner",
    "_learning.networks": "dqn._networks",
    "_learning.update": "dqn._update",
    "_learning.values": "dqn._values",
    "_offline": "_datasets",
    "_offline.arrays": "_datasets.arrays",
    "_offline.episodes": "_datasets.minari",
    "_peers": "_base.peers",
    "_records": "_base.records",
    "_ring": "_stores.ring",
    "_samplers.order": "_kernels.order",
    "_samplers.tree": "_kernels.heap_tree",
    "_schema": "_base.schema",
    "_shard": "_core.shard",
    "_verbs": "_core.verbs",
}
_MOVED_CLASSES = {
    "_dropin.records.ExperiencePair": "flashbax.buffers.flat_buffer.ExperiencePair",
    "_dropin.records.Mixer": "flashbax.buffers.mixer.Mixer",
    "_dropin.records.PrioritisedTransitionSample": (
        "flashbax.buffers.prioritised_flat_buffer.PrioritisedTransitionSample"
    ),
    "_dropin.records.TrajectoryQueue": "flashbax.buffers.trajectory_queue.TrajectoryQueue",
    "_dropin.records.TrajectoryQueueSample": (
        "flashbax.buffers.trajectory_queue.TrajectoryQueueSample"
    ),
    "_dropin.records.TransitionSample": "flashbax.buffers.flat_buffer.TransitionSample",
    "_dropin.state.TrajectoryQueueState": "flashbax.buffers.trajectory_queue.TrajectoryQueueState",
    "_dropin.verbs.PrioritisedVerbs": "flashbax._earlier.BufferVerbs",
    "_layout.Layout": "_core.config.Config",
    "_learning.learner.update": "dqn.update",
    "_memory.Memory": "_memory.shell.Memory",
    "_memory._refuse_load": "_saving.earlier._unused",
    "_memory.shell._refuse_load": "_saving.earlier._unused",
    "_stores.eviction.Gate": "_stores.eviction.RejectRule",
    "_stores.eviction.Lottery": "_stores.reservoir.ReservoirRule",
    "_stores.eviction.Reservoir": "_stores.reservoir.Reservoir",
    "_stores.tape.Reach": "_stores.tape.Extent",
    "_verbs.contents": "_core.contents.contents",
    "_verbs.resize": "_core.resizing.resize",
}
_RENAMED_FIELDS = {"Buffer": {"_layout": "_config"}, "Tape": {"reach": "extent"}}
_set_state = Node.__setstate__


def register_old_names() -> None:
    """Lets `pickle` find every module and class under the name that a release gave it."""
    for old in _MOVED_MODULES:
        sys.modules[f"jreplay.{old}"] = types.ModuleType(f"jreplay.{old}")
    for old in {*_MOVED_MODULES, *(name.rpartition(".")[0] for name in _MOVED_CLASSES)}:
        vars(_module(old))["__getattr__"] = functools.partial(_find, old)
    Node.__setstate__ = _set_attributes  # type: ignore[method-assign, assignment]


def _find(module: str, name: str) -> Any:
    """Imports only when asked, since `import jreplay` must not load the learner's libraries."""
    if moved := _MOVED_CLASSES.get(f"{module}.{name}"):
        module, _, name = moved.rpartition(".")
        return getattr(_module(module), name)
    if module in _MOVED_MODULES and not name.startswith("__"):
        return getattr(_module(_MOVED_MODULES[module]), name)
    raise AttributeError(f"module 'jreplay.{module}' has no attribute {name!r}")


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


def _module(name: str) -> Any:
    return importlib.import_module(f"jreplay.{name}")
