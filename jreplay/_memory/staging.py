"""A buffer, and the calls that are staged: accepted, but not yet run on it.

A call into JAX costs far more than the work of a small `add` or `update`. So those only check their
arguments, copy them, and append them to a list. Whatever reads the buffer runs the list first.
A loop that repeats itself gets one program for all of its calls.

The caller holds the memory's lock. `append` may be interrupted anywhere, because it makes one
change. Everything else needs signal handlers to be `Deferred`.
"""

import collections
import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jreplay._base import versions
from jreplay._base.signals import Deferred
from jreplay._core import verbs
from jreplay._core.buffer import Buffer, config_of, state_of, static_view
from jreplay._memory import ending, tally, writes
from jreplay._memory.calls import Call, MayFailError, Verb, change, read
from jreplay._memory.inputs import to_host
from jreplay._memory.joins import Joins
from jreplay._memory.program import MOST_PROGRAMS, Plan, Program, program_for
from jreplay._memory.saving import History
from jreplay._memory.tally import Tally
from jreplay._memory.writes import MOST_BYTES, Write
from jreplay._views.base import EpisodeView

_MOST_CALLS = 256
_LONGEST_PLAN, _MOST_SHARED, _MOST_COUNTED = 4, 16, 1024
_REPEATS, _STEP_REPEATS = 16, 8
"""A step gets its shared program first, so that its draws never need one of their own."""
_CONFIG: Any = jax.config
_NOTHING = contextlib.nullcontext()


class Stage:
    """`buffer` must be the only owner of its arrays. Call `recount` before anything else."""

    def __init__(self, buffer: Buffer) -> None:
        self.adopt(buffer)
        self.streams = math.prod(buffer.streams)
        self._most_steps = writes.most_steps(self.config.schema, self.streams)
        self.is_episodic = isinstance(static_view(buffer), EpisodeView)
        self._slots_per_step = static_view(buffer)._slots_per_step
        self._numbers = writes.leaf_numbers(self.config.schema)
        self.checks_joins = getattr(static_view(buffer), "check_joins", False)
        self._calls: list[Write | Call] = []
        self._appended = self._counted = self._breaks = 0
        self._one_step: Verb | None = None
        self.has_writers = False
        """Their writes come at any moment and in any length, and each mix would be compiled."""
        self._load = 0.0
        """The staged steps, as a share of the longest write."""
        self._has_x64 = _CONFIG.jax_enable_x64

    def adopt(self, buffer: Buffer) -> None:
        """Takes a buffer in place of the present one. No call may be staged."""
        self._leaves: list[jax.Array] = jax.tree.leaves(buffer)
        self._structure: Any = jax.tree.structure(buffer)
        self.config, self.devices = config_of(buffer), self._leaves[0].sharding.addressable_devices
        self.is_on_host = self.config.layout.is_for_host
        self.uses_priorities = state_of(buffer).uses_priorities
        self._programs: dict[Plan, Program] = {}
        self._repeats: collections.Counter[Plan] = collections.Counter()

    def buffer(self) -> Buffer:
        """Returns the buffer with every call done. The next change deletes its arrays."""
        self.run()
        return self._structure.unflatten(self._leaves)

    # What the host knows of the buffer. It lags until the staged writes are counted.

    @property
    def tally(self) -> Tally:
        self._count()
        return self._tally

    @property
    def joins(self) -> Joins:
        self._count()
        return self._known_joins()

    def breaks(self) -> int:
        """Returns how many of the steps written here did not join their episode."""
        self._count()
        return self._breaks

    def recount(self, *, is_empty: bool) -> None:
        """Starts the tally and the history anew, from what the buffer holds."""
        buffer, self._joins, self.history = self.buffer(), None, History()
        view, slots = static_view(buffer), self.config.slots
        if is_empty:
            self._tally = tally.of_nothing(view, slots, self.streams)
        else:
            self._tally = tally.of_census(view, slots, jax.tree.map(to_host, verbs.census(buffer)))
        if is_empty and self.checks_joins:
            self._joins = Joins(self.config.schema, None, np.zeros(self.streams, bool))

    def _known_joins(self) -> Joins:
        """Asks the device where the episodes stand, if the host has not seen the last write."""
        if self._joins is None:
            newest, is_open = self._run_alone(read(_open_episodes))
            newest = [writes.flat(leaf).copy() for leaf in jax.tree.leaves(newest)]
            self._joins = Joins(self.config.schema, newest, to_host(is_open))
        return self._joins

    def _count(self) -> None:
        if self._counted == len(self._calls):
            return
        if self._counted + 1 < len(self._calls):
            self._calls[self._counted :] = writes.merged(self._calls[self._counted :], self.streams)
        for call in self._calls[self._counted :]:
            if isinstance(call, Write):
                ends = self._ends(call)
                breaks = self._known_joins().follow(call, ends) if self.checks_joins else None
                self._note(call, ends, breaks)
            self._counted += 1

    def _ends(self, write: Write) -> Any:
        return writes.ends_of(write, self._numbers) if self.is_episodic else None

    def _note(self, write: Write, ends: Any, breaks: np.ndarray | None) -> None:
        self._tally.write(write, ends, breaks)
        self.history.note(rows=write.steps * self._slots_per_step)
        if breaks is not None:
            self._breaks += int(np.count_nonzero(breaks))

    # Changes

    def most_steps(self, write: Write) -> int:
        """Returns the longest write to the same streams that may be staged."""
        only = write.only
        return (
            self._most_steps if only is None else writes.most_steps(self.config.schema, len(only))
        )

    def append(self, call: Write | Call) -> None:
        """Accepts a call, which must fail for no reason but room."""
        load = 0.0
        if type(call) is Write:
            load = call.steps / (self.most_steps(call) if call.only else self._most_steps)
        if self._appended >= _MOST_CALLS or self._load + load > 1:
            with Deferred():
                self.run()
        self._load += load
        self._appended += 1
        self._calls.append(call)

    def write_now(self, write: Write, args: tuple[Any, Any, Any], *, timed: bool) -> None:
        """Writes arrays that stay on their device, and that the user may donate next."""
        (leaves, mask, priority), breaks = args, None
        if self.checks_joins:
            breaks = to_host(self.run(read(verbs.breaks, leaves, mask, timed=timed)))
        self.run(change(verbs.write, leaves, mask, priority, timed=timed))
        self._note(write, self._ends(write), breaks)
        self._joins = None

    def truncate(self, mask: np.ndarray) -> None:
        self.run(change(ending.truncate, mask))
        self._tally.truncate(mask.ravel())
        if self._joins is not None:
            self._joins.truncate(mask.ravel())

    # Running

    def run(self, last: Call | None = None) -> Any:
        """Runs the staged calls, and then one more, whose result it returns.

        If there is no room for one, it and the later ones stay staged, but for `last`.
        """
        waiting = self._waiting()
        if waiting and last is not None and (program := self._shared([*waiting, last])):
            return self._run_together(program, [*waiting, last])
        self._run_first(len(waiting), waiting)
        return None if last is None else self._run_alone(last)

    def run_step(self, step: Call, batch_bytes: int) -> Any:
        """Runs a user's step in one program with the last write, if that is safe and pays.

        Otherwise it does nothing, and returns None.
        """
        # The step must meet the caller's settings, such as a check for NaN, and no shield.
        if self._needs_shield() or _CONFIG.jax_disable_jit:
            return None
        waiting = self._waiting()
        calls = [*(x for x in waiting[-1:] if x.verb.function is writes.write_flat), step]
        plan = tuple([call.verb for call in calls])
        if (program := self._programs.get(plan)) is None:
            sizes = (getattr(leaf, "nbytes", 0) for leaf in step.leaves)
            if not self._recurs(plan, _STEP_REPEATS) or batch_bytes + sum(sizes) >= MOST_BYTES:
                return None
            program = self._program(plan)
        self._run_first(len(waiting) + 1 - len(calls), waiting)
        try:
            return self._run_together(program, calls)
        except MayFailError:
            del self._programs[plan]
            self._repeats[plan] = -sys.maxsize
            return None

    def _waiting(self) -> list[Call]:
        """Returns the staged calls that could share a program."""
        self._count()
        merged = writes.merged(self._calls, self.streams)
        calls = [self._as_call(x) if isinstance(x, Write) else x for x in merged]
        if self.has_writers:
            functions = (call.verb.function for call in calls)
            irregular = max(
                (i for i, x in enumerate(functions, 1) if x is writes.write_flat), default=0
            )
            self._run_first(irregular, calls)
            del calls[:irregular]
        return calls

    def _as_call(self, write: Write) -> Call:
        """All plain writes of one step have one verb, which takes a while to work out."""
        if write.steps > 1 or write.only or write.mask is not None or write.priority is not None:
            return write.as_call(self.streams)
        self._one_step = self._one_step or write.as_call(self.streams).verb
        return Call(self._one_step, write.leaves, [])

    def _run_first(self, number: int, waiting: list[Call]) -> None:
        for done in range(number):
            self._run_alone(waiting[done])
            self._leave(waiting[done + 1 :])

    def _run_together(self, program: Program, calls: list[Call]) -> Any:
        result = self._execute(program, calls)
        self._leave([])
        return result

    def _leave(self, waiting: Sequence[Write | Call]) -> None:
        self._calls[:] = waiting
        self._appended = self._counted = len(waiting)
        self._load = float(bool(waiting))

    def _shared(self, calls: list[Call]) -> Program | None:
        """Returns one program for all the calls, if they are worth it."""
        plan = tuple([call.verb for call in calls])
        if (program := self._programs.get(plan)) or len(plan) > _LONGEST_PLAN:
            return program
        # A large batch is safer in a program that donates nothing, and would gain little.
        last = self._programs.get(plan[-1:])
        is_worth_it = self._recurs(plan, _REPEATS) and last and last.new_bytes < MOST_BYTES
        return self._program(plan) if is_worth_it else None

    def _recurs(self, plan: Plan, repeats: int) -> bool:
        """Counts the plan, and returns whether it has come often enough to repay a compilation."""
        if len(self._repeats) >= _MOST_COUNTED:
            self._repeats.clear()
        self._repeats[plan] += 1
        shared = sum(len(other) > 1 for other in self._programs)
        return self._repeats[plan] > repeats and shared < _MOST_SHARED

    def _program(self, plan: Plan) -> Program:
        if plan not in self._programs:
            if len(self._programs) >= MOST_PROGRAMS:
                self._programs.clear()  # Those that are still in use come back from `program_for`.
            self._programs[plan] = program_for(self._structure, plan)
        return self._programs[plan]

    def _run_alone(self, call: Call) -> Any:
        return self._execute(self._program((call.verb,)), [call])

    def _wait_for(self, call: Call) -> None:
        """An argument whose own computation fails would spoil the buffer. Its call is dropped."""
        try:
            jax.block_until_ready(call.unsure)
        except Exception:
            self._leave([other for other in self._calls if other is not call])
            raise

    def _execute(self, program: Program, calls: list[Call]) -> Any:
        for call in calls:
            if call.unsure:
                self._wait_for(call)
        if self._needs_shield():
            with self.own_settings():
                changed, result = program(self._leaves, calls, self.devices)
        else:
            changed, result = program(self._leaves, calls, self.devices)
        if isinstance(changed, Buffer):
            self.adopt(changed)
        elif changed is not None:
            self._leaves = changed
        return result

    def shielded(self) -> contextlib.AbstractContextManager[None]:
        """`own_settings`, at no cost where they are in force already."""
        return self.own_settings() if self._needs_shield() else _NOTHING

    def _needs_shield(self) -> bool:
        return bool(
            _CONFIG.jax_debug_nans
            or _CONFIG.jax_debug_infs
            or _CONFIG.jax_transfer_guard_host_to_device
            or (self._has_x64 and not _CONFIG.jax_enable_x64)
        )

    @contextlib.contextmanager
    def own_settings(self) -> Iterator[None]:
        """Shields staged calls from the settings of the later call that happens to run them.

        A check for NaN would raise only after the arrays had been donated, and so lose them.
        """
        x64 = versions.enable_x64() if self._has_x64 else _NOTHING
        with x64, jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
            yield


def _open_episodes(buffer: Buffer) -> tuple[Any, jax.Array]:
    census = verbs.census(buffer)
    return census.newest_obs, census.elapsed > 0
