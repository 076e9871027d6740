"""A buffer, and the calls that are staged: accepted, but not yet run on it.

A call into JAX costs far more than the work of a small `add` or `update`. So those only check their
arguments, copy them, and append a `Call` to a list. Whatever reads the buffer runs the list first.
A loop that repeats itself gets one program for all of its calls.

The caller holds the memory's lock. `append` may be interrupted anywhere, because it makes one
change. Everything else needs signal handlers to be `Deferred`.
"""

import collections
import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax

from jreplay._base import versions
from jreplay._base.signals import Deferred
from jreplay._core.buffer import Buffer, config_of, state_of, static_view
from jreplay._memory import calls
from jreplay._memory.calls import Call
from jreplay._memory.continuity import Joins
from jreplay._memory.packing import MOST_BYTES, Packer
from jreplay._memory.program import Plan, Program, program_for
from jreplay._memory.tally import Tally

_MOST_CALLS = 256
# Calls share a program once they have come often enough to repay its compilation.
_REPEATS, _LONGEST_PLAN, _MOST_SHARED = 16, 4, 16
_CONFIG: Any = jax.config
_NOTHING = contextlib.nullcontext()


class Stage:
    """`buffer` must be the only owner of its arrays. Set `tally` before any call."""

    _tally: Tally

    def __init__(self, buffer: Buffer, *, is_episodic: bool) -> None:
        self._adopt(buffer)
        self.packer = Packer(self.config, is_episodic)
        checks_joins = getattr(static_view(buffer), "check_joins", False)
        streams = math.prod(self.config.streams)
        self.joins = Joins(self.config.schema, streams) if checks_joins else None
        """Like the tally, it lags until the staged writes are counted."""
        self._calls: list[Call] = []
        self._steps = self._tallied = 0
        self._has_x64 = _CONFIG.jax_enable_x64

    def _adopt(self, buffer: Buffer) -> None:
        self._leaves: list[jax.Array] = jax.tree.leaves(buffer)
        self._structure: Any = jax.tree.structure(buffer)
        self.config = config_of(buffer)
        self.uses_priorities = state_of(buffer).sampler._uses_priorities
        self._programs: dict[Plan, Program] = {}
        self._repeats: collections.Counter[Plan] = collections.Counter()

    @property
    def devices(self) -> set[Any]:
        return self._leaves[0].sharding.addressable_devices

    @property
    def tally(self) -> Tally:
        """The tally, with the staged writes counted."""
        self.count()
        return self._tally

    @tally.setter
    def tally(self, tally: Tally) -> None:
        self._tally = tally

    def count(self) -> None:
        """Brings the tally and the joins up to the staged writes."""
        for call in self._calls[self._tallied :]:
            if call.flags is not None:
                flags = self.joins.follow(call.pieces, call.flags) if self.joins else call.flags
                self._tally.write(flags)
        self._tallied = len(self._calls)

    def append(self, call: Call, steps: int = 0) -> None:
        """Accepts a call that writes so many steps. It must fail for no reason but room."""
        if len(self._calls) >= _MOST_CALLS or self._steps + steps > self.packer.most_steps:
            with Deferred():
                self.run()
        self._steps += steps
        self._calls.append(call)

    def buffer(self) -> Buffer:
        """Returns the buffer with every call done. The next change deletes its arrays."""
        self.run()
        return self._structure.unflatten(self._leaves)

    def run(self, last: Call | None = None) -> Any:
        """Runs the staged calls, and then one more, whose result it returns.

        If there is no room for one, it and the later ones stay staged, but for `last`.
        """
        self.count()
        waiting = calls.merged(self._calls)
        if waiting and last is not None and len(waiting) < _LONGEST_PLAN:
            plan = tuple([call[:2] for call in (*waiting, last)])
            if plan in self._programs or self._is_worth_sharing(plan):
                result = self._run(plan, [*waiting, last])
                self._leave([])
                return result
        for done, call in enumerate(waiting, 1):
            self._run((call[:2],), [call])
            self._leave(waiting[done:])
        return None if last is None else self._run((last[:2],), [last])

    def _leave(self, waiting: list[Call]) -> None:
        self._calls[:], self._tallied = waiting, len(waiting)
        self._steps = self.packer.most_steps if waiting else 0

    def _is_worth_sharing(self, plan: Plan) -> bool:
        self._repeats[plan] += 1
        last = self._programs.get(plan[-1:])
        return (
            self._repeats[plan] > _REPEATS
            and sum(len(other) > 1 for other in self._programs) < _MOST_SHARED
            # A large batch is safer in a program that donates nothing, and would gain little.
            and last is not None
            and last.new_bytes < MOST_BYTES
        )

    def _has_own_settings(self) -> bool:
        return not (
            _CONFIG.jax_debug_nans
            or _CONFIG.jax_debug_infs
            or _CONFIG.jax_transfer_guard_host_to_device
            or self._has_x64 > _CONFIG.jax_enable_x64
        )

    @contextlib.contextmanager
    def own_settings(self) -> Iterator[None]:
        """Shields staged calls from the settings of the later call that happens to run them.

        A check for NaN would raise only after the arrays had been donated, and so lose them.
        """
        x64 = versions.enable_x64() if self._has_x64 else _NOTHING
        with x64, jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
            yield

    def shielded(self) -> contextlib.AbstractContextManager[None]:
        """`own_settings`, at no cost where they are in force already."""
        return _NOTHING if self._has_own_settings() else self.own_settings()

    def _run(self, plan: Plan, together: list[Call]) -> Any:
        program = self._programs.get(plan) or program_for(self._structure, plan)
        with self.shielded():
            changed, result = program(self._leaves, together, self.packer.word)
        self._programs[plan] = program
        if isinstance(changed, Buffer):
            self._adopt(changed)
        elif changed is not None:
            self._leaves = changed
        return result
