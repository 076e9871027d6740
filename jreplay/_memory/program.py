"""Runs calls as one compiled program, after making sure that there is memory for it.

A program that fails for lack of memory takes the arrays that were donated to it along.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jreplay._core.buffer import Buffer
from jreplay._kernels import finished
from jreplay._memory.calls import Call, Verb
from jreplay._memory.parcel import Parcel
from jreplay._memory.placement import check_room

Plan = tuple[Verb, ...]
"""Only the last call may have a result."""

MOST_PROGRAMS = 64
"""So many are kept for each memory, and as many more for all. Each takes megabytes."""
_LARGE = 2**24


class Program:
    """It takes and returns the buffer's leaves, since building a `Buffer` takes a while."""

    def __init__(self, structure: Any, plan: Plan) -> None:
        self._structure, self._plan = structure, plan
        self._changes = sum(verb.changes for verb in plan)
        self._jitted = jax.jit(self._traced, donate_argnums=0 if self._changes else ())
        self._parcel = Parcel([kind for verb in plan for kind in verb.kinds])
        self._is_compiled = False
        self._scratch = self.new_bytes = 0
        """What it returns beyond the donated arrays, on each device. Known once compiled."""

    def _traced(self, leaves: list[Any], arguments: Any) -> tuple[Any, Any]:
        buffer, result = self._structure.unflatten(leaves), None
        given = iter(self._parcel.unpack(*arguments))
        for turn, verb in enumerate(self._plan, 1):
            args = verb.structure.unflatten([next(given) for _ in verb.kinds])
            returned = verb.function(buffer, *args, **dict(verb.options))
            if not verb.changes:
                result = returned
            elif isinstance(returned, Buffer):
                buffer = finished(returned) if turn < self._changes else returned
            else:
                buffer, result = returned
        if not self._changes:
            return None, result
        leaves, structure = jax.tree.flatten(buffer)
        return leaves if structure == self._structure else buffer, result

    def _arguments(self, calls: Sequence[Call]) -> Any:
        return self._parcel.pack([leaf for call in calls for leaf in call.leaves])

    def _compile(self, leaves: list[Any], calls: Sequence[Call]) -> None:
        arguments = self._arguments(calls)
        sizes: Any = self._jitted.lower(leaves, arguments).compile().memory_analysis()
        from_host = sum(x.nbytes for x in jax.tree.leaves(arguments) if isinstance(x, np.ndarray))
        self._scratch = sizes.temp_size_in_bytes + from_host
        self.new_bytes = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        self._is_compiled = True

    def __call__(self, leaves: list[Any], calls: Sequence[Call], devices: set[Any]) -> Any:
        """Returns the new leaves, or a buffer of a new structure, or None; and the result."""
        if not self._is_compiled:
            self._compile(leaves, calls)
        check_room(self._scratch + self.new_bytes, devices)
        returned = self._jitted(leaves, self._arguments(calls))
        # Waiting brings a failure to light before the caller has let go of the old arrays.
        return jax.block_until_ready(returned) if self.new_bytes > _LARGE else returned


program_for = functools.lru_cache(MOST_PROGRAMS)(Program)
