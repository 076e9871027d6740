"""The private names that pickles from earlier releases refer to.

A pickle names the module and class of each object, and its attributes. When one of them moves or is
renamed, add a line here. A field that holds arrays must never be renamed: Orbax and Flax find a
train state's arrays by those names, and offer no place to translate them.
"""

import importlib
import sys
import types
from typing import Any

_MOVED_MODULES = {
    "_buffer": "_core.buffer",
    "_checkpoint": "_io.checkpoint",
    "_checkpoint.verbs": "_io.checkpoint.verbs",
    "_in_place": "_debug.in_place",
    "_layout": "_core.config",
    "_offline": "_io.datasets",
    "_offline.arrays": "_io.datasets.arrays",
    "_offline.episodes": "_io.datasets.episodes",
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
    "_layout.Layout": "_core.config.Config",
    "_memory.Memory": "_memory.shell.Memory",
    "_memory._refuse_load": "_memory.shell._refuse_load",
    "_stores.eviction.Gate": "_stores.eviction.RejectRule",
    "_stores.eviction.Lottery": "_stores.reservoir.ReservoirRule",
    "_stores.eviction.Reservoir": "_stores.reservoir.Reservoir",
    "_stores.tape.Reach": "_stores.tape.Extent",
    "_verbs.contents": "_core.contents.contents",
    "_verbs.resize": "_core.resizing.resize",
}
_MOVED_IN_LEARNER = {"_learning.learner.update": "_learning.update.update"}
_RENAMED_FIELDS = {"Buffer": {"_layout": "_config"}, "Tape": {"reach": "extent"}}


def register_old_names() -> None:
    """Lets `pickle` find every module and class under the name that a release gave it."""
    for old, new in _MOVED_MODULES.items():
        # A copy, because an old class name may mean something else in the new module.
        alias = sys.modules[f"jreplay.{old}"] = types.ModuleType(f"jreplay.{old}")
        vars(alias).update((k, v) for k, v in vars(_module(new)).items() if not k.startswith("__"))
    _alias(_MOVED_CLASSES)


def register_old_learner_names() -> None:
    """The same for the learner, which `import jreplay` must not load because it needs Flax."""
    _alias(_MOVED_IN_LEARNER)


def _alias(moved: dict[str, str]) -> None:
    for old, new in moved.items():
        (old_module, old_name), (module, name) = old.rsplit(".", 1), new.rsplit(".", 1)
        setattr(_module(old_module), old_name, getattr(_module(module), name))


def with_current_names(kind: type, state: dict[str, Any]) -> dict[str, Any]:
    """Returns a pickled object's attributes under the names that they have now."""
    renamed = _RENAMED_FIELDS.get(kind.__name__, {})
    return {renamed.get(name, name): value for name, value in state.items()}


def _module(name: str) -> Any:
    return importlib.import_module(f"jreplay.{name}")
