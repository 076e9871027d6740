"""Runs calls as one compiled program, after making sure that there is memory for it.

A program that fails for lack of memory takes the arrays that were donated to it along.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jreplay._core.buffer import Buffer
from jreplay._kernels import finished
from jreplay._memory.calls import Call, Verb
from jreplay._memory.placement import check_room

Plan = tuple[Verb, ...]
"""Only the last call may have a result."""

_LARGE = 2**24


class Program:
    """It takes and returns the buffer's leaves, since building a `Buffer` takes a while."""

    def __init__(self, structure: Any, plan: Plan) -> None:
        self._structure, self._plan = structure, plan
        self._changes = sum(verb.changes for verb in plan)
        self._jitted = jax.jit(self._traced, donate_argnums=0 if self._changes else ())
        self._scratch: int | None = None
        self.new_bytes = 0
        """What it returns beyond the donated arrays, on each device. Known after one call."""

    def _traced(self, leaves: list[Any], arguments: list[Any]) -> tuple[Any, Any]:
        buffer, result = self._structure.unflatten(leaves), None
        for turn, (verb, args) in enumerate(zip(self._plan, arguments, strict=True), 1):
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

    def __call__(self, leaves: list[Any], calls: Sequence[Call]) -> Any:
        """Returns the new leaves, or a buffer of a new structure, or None; and the result."""
        arguments = [call.args for call in calls]
        if self._scratch is None:
            sizes: Any = self._jitted.lower(leaves, arguments).compile().memory_analysis()
            self.new_bytes = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
            transferred = sum(leaf.nbytes for leaf in jax.tree.leaves(arguments))
            self._scratch = sizes.temp_size_in_bytes + transferred
        check_room(self._scratch + self.new_bytes, leaves[0].sharding.addressable_devices)
        returned = self._jitted(leaves, arguments)
        # Waiting brings a failure to light before the caller has let go of the old arrays.
        return jax.block_until_ready(returned) if self.new_bytes > _LARGE else returned


program_for = functools.lru_cache(maxsize=256)(Program)
