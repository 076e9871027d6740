"""Opens the functions of a buffer that 0.1.0 pickled, as methods of objects that held its sizes.

The table of old names sends `pickle` here. It fills such an object, then asks it for each method.
"""

import dataclasses
from typing import Any

import jax

from jreplay.flashbax._plan import Plan
from jreplay.flashbax.buffers.flat_buffer import TransitionSample, _in_pairs
from jreplay.flashbax.buffers.prioritised_flat_buffer import PrioritisedTransitionSample
from jreplay.flashbax.buffers.prioritised_trajectory_buffer import _prioritised
from jreplay.flashbax.buffers.trajectory_buffer import _uniform
from jreplay.flashbax.buffers.trajectory_queue import make_trajectory_queue


def _forward(name: str) -> Any:
    return lambda self, *args, **options: vars(self)[name](*args, **options)


class Verbs:
    """cloudpickle looks for each method on the class, and not on the object."""

    init, add, sample, can_add, can_sample, set_priorities = map(
        _forward, ("init", "add", "sample", "can_add", "can_sample", "set_priorities")
    )


class BufferVerbs(Verbs):
    """Stands for the functions of a buffer, with or without priorities."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        old["added"] = dataclasses.replace(old["added"], by_stream=bool(old["streams"]))
        plan = Plan(*(old[name] for name in Plan._fields))
        is_prioritised = "exponent" in old
        buffer = _prioritised(plan, old["exponent"]) if is_prioritised else _uniform(plan)
        pairs = PrioritisedTransitionSample if is_prioritised else TransitionSample
        vars(self).update(vars(_in_pairs(buffer, pairs) if old["gives_pairs"] else buffer))


class QueueVerbs(Verbs):
    """Stands for the functions of a queue."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        sizes = old["rows"], old["streams"][0], old["steps_in"], old["steps_out"]
        vars(self).update(vars(make_trajectory_queue(*sizes)))


def first_rows(sample: Any, size: int, number: int) -> Any:
    """cloudpickle holds a mixer's own code, which calls this."""
    return jax.tree.map(lambda x: x[:size], sample)
