"""Opens the functions of a buffer that 0.1.0 pickled, as methods of objects that held its sizes.

The table of old names sends `pickle` here. It fills such an object, then asks it for each method.
"""

import dataclasses
from typing import Any

from jreplay.flashbax._plan import Plan
from jreplay.flashbax.buffers.flat_buffer import TransitionSample, _in_pairs
from jreplay.flashbax.buffers.prioritised_flat_buffer import PrioritisedTransitionSample
from jreplay.flashbax.buffers.prioritised_trajectory_buffer import _prioritised
from jreplay.flashbax.buffers.trajectory_buffer import _uniform
from jreplay.flashbax.buffers.trajectory_queue import make_trajectory_queue


class BufferVerbs:
    """Stands for the functions of a buffer, with or without priorities."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        old["added"] = dataclasses.replace(old["added"], by_stream=bool(old["streams"]))
        plan = Plan(*(old[name] for name in Plan._fields))
        is_prioritised = "exponent" in old
        buffer = _prioritised(plan, old["exponent"]) if is_prioritised else _uniform(plan)
        pairs = PrioritisedTransitionSample if is_prioritised else TransitionSample
        vars(self).update(vars(_in_pairs(buffer, pairs) if old["gives_pairs"] else buffer))


class QueueVerbs:
    """Stands for the functions of a queue."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        sizes = old["rows"], old["streams"][0], old["steps_in"], old["steps_out"]
        vars(self).update(vars(make_trajectory_queue(*sizes)))
