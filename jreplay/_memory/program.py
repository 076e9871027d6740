"""Runs calls as one compiled program, after making sure that there is memory for it.

A program that fails for lack of memory takes the arrays that were donated to it along.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jreplay._core.buffer import Buffer, config_of
from jreplay._kernels import finished
from jreplay._memory import record
from jreplay._memory.calls import Call, Verb
from jreplay._memory.placement import check_room

Plan = tuple[tuple[Verb, tuple[Any, ...]], ...]
"""The verb and the static arguments of each call. Only the last may have a result."""

_LARGE = 2**24


class Program:
    """It takes and returns the buffer's leaves, since building a `Buffer` takes a while."""

    def __init__(self, structure: Any, plan: Plan) -> None:
        self._structure, self._plan = structure, plan
        donates = any(verb.donates for verb, _ in plan)
        self._jitted = jax.jit(self._traced, donate_argnums=0 if donates else ())
        self._scratch: int | None = None
        self.new_bytes = 0
        """What it returns beyond the donated arrays, on each device. Known after one call."""

    def _traced(self, leaves: list[Any], words: jax.Array, arrays: list[Any]) -> tuple[Any, Any]:
        buffer: Buffer = self._structure.unflatten(leaves)
        reader, result = record.Reader(words), None
        changes = sum(verb.changes for verb, _ in self._plan)
        for turn, ((verb, static), own) in enumerate(zip(self._plan, arrays, strict=True), 1):
            function = verb.bind(config_of(buffer), reader, *static, *own)
            if not verb.changes:
                result = function(buffer)
            elif verb.has_result:
                buffer, result = function(buffer)
            else:
                buffer = finished(function(buffer)) if turn < changes else function(buffer)
        state = jax.tree.leaves(buffer) if verb.keeps_structure else buffer
        return state if changes else None, result

    def __call__(self, leaves: list[Any], calls: Sequence[Call], word: np.dtype) -> Any:
        """Returns the new leaves, or a buffer of a new structure, or None; and the result."""
        words = record.joined([piece for call in calls for piece in call.pieces], word)
        args = leaves, words, [call.arrays for call in calls]
        if self._scratch is None:
            sizes: Any = self._jitted.lower(*args).compile().memory_analysis()
            self.new_bytes = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
            self._scratch = sizes.temp_size_in_bytes + words.nbytes
        check_room(self._scratch + self.new_bytes, leaves[0].sharding.addressable_devices)
        returned = self._jitted(*args)
        # Waiting brings a failure to light before the caller has let go of the old arrays.
        return jax.block_until_ready(returned) if self.new_bytes > _LARGE else returned


program_for = functools.lru_cache(maxsize=256)(Program)
