"""A memory as the target of a recorder: fitting it to an environment, and sharing its streams."""

import contextlib
import copy
import dataclasses
import importlib.util
import math
from typing import Any

import jax
import numpy as np

from jreplay._base import checks
from jreplay._base.matching import leaves_like
from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.schema import Field, LeadingAxes, Schema, Shape
from jreplay._core.buffer import check_needs_no_scores
from jreplay._memory.inputs import read_on_host
from jreplay._memory.limiter import ClosedError
from jreplay._memory.options import Options
from jreplay._memory.writes import Intake, Write, overlap
from jreplay._recording.target import Form, Target
from jreplay._stores.eviction import Overwrite
from jreplay._views.items import Items
from jreplay._views.transitions import Transitions


def record(target: Target, env: Any, extras: Any, terminal_on_life_loss: Any) -> Any:
    if importlib.util.find_spec("gymnasium") is None:
        raise ImportError('record needs Gymnasium: pip install "jreplay[gymnasium]".')
    from jreplay._recording import wrappers

    return wrappers.record(env, target, extras, terminal_on_life_loss)


def check_stream(stream: Any) -> int | None:
    return None if stream is None else checks.whole_number("stream", stream, least=0)


def step_of(frames: Step, streams: Shape, leaves: list[np.ndarray], extras: PyTree) -> Step:
    """Returns the step that a recorder's flat leaves stand for."""
    fields, structure = jax.tree.flatten(frames)
    shaped = [x.reshape(streams + field.shape) for x, field in zip(leaves, fields, strict=True)]
    return jax.tree.unflatten(structure, shaped).replace(extras=extras)


class Streams:
    """The streams that one recorder writes: all of the memory's, or some from `first` on."""

    def __init__(self, memory: Any, first: int | None) -> None:
        self._memory, self._first = memory, first
        self._has_claim = self.is_cut = False
        self._writes = 0
        """How many writes the memory had taken after the last of this recorder."""
        self._intake: Intake | None = None
        """The memory's intake, once it has taken a step of this recorder just as it came.

        Later steps then skip the checks of `add`, which would take longer than all the rest.
        """

    def prepare(self, fields: Step, streams: Shape, pad: str | None) -> Form:
        memory = self._memory
        check_needs_no_scores("record", memory._options.rule)
        with memory._gate.alone():
            # The memory changes only once nothing can be refused.
            options, state = copy.copy(memory._options), memory._state
            is_unused = state is None or (options.rule == Overwrite.__name__ and not state.stored())
            has_changed = is_unused and not options.recorders and self._adapt(options, streams, pad)
            self._place(options.streams, streams)
            stack = getattr(options.view, "stack", None)
            frames = single_frames(fields, stack) if stack else fields
            if stack:
                _check_padding(pad, options.view.pad)
            if state is not None:
                stored = state.config.schema.tree()
                fields = _in_dtypes(fields, _matched(frames, stored))
                if has_changed:
                    state = options.new_state(jax.tree.map(_outline, stored))
            memory._options, memory._state, self._frames = options, state, frames
            options.recorders.add(self)
            return Form(fields, stack, getattr(options.view, "pad", "zero"))

    def _adapt(self, options: Options, streams: Shape, pad: str | None) -> bool:
        """Fills in what the user has left open. Returns whether there was anything."""
        view: Any = options.view
        if not options.has_view and options.rule == Overwrite.__name__:
            view = Transitions()._checked()
        elif getattr(view, "stack", None) and pad in ("zero", "reset") and pad != view.pad:
            view = view.replace(pad=pad)
        if options.streams or self._first is not None:
            streams = options.streams
        has_changed = view is not options.view or streams != options.streams
        options.view, options.streams, options.has_view = view, streams, True
        options.capacity = options.check_capacity(options.capacity, streams)
        return has_changed

    def _place(self, whole: Shape, own: Shape) -> None:
        first, count, total = self._first or 0, math.prod(own), math.prod(whole)
        if self._first is None and count != total:
            raise ValueError(
                f"The memory has {total} stream(s), but the environment needs {count}. Call "
                f"memory.resize(memory.capacity, streams={count}) first, or to write only some of "
                "the streams, pass the first of them as stream."
            )
        if first + count > total:
            raise ValueError(
                f"stream={first} needs a memory with at least streams={first + count}, but this "
                f"one has {total}."
            )
        self._whole, self._own, self._rows = whole, own, range(first, first + count)
        self._is_shared = whole != own

    def claim(self) -> None:
        if self._has_claim:
            return
        with self._memory._gate.alone():
            if writers := self._memory._gate.writers:
                writers.check_free(self._spread(np.ones(self._own, bool)).reshape(self._whole))
            for other in self._memory._options.recorders:
                other.give_way(self._rows)
            self._has_claim = True
            self.truncate(np.ones(self._own, bool))  # A checkpoint may hold open episodes.

    def give_way(self, streams: range) -> None:
        """Says that another begins to write these streams."""
        if overlap(streams, self._rows):
            self._has_claim = False

    def add(self, leaves: list[np.ndarray], extras: PyTree, mask: np.ndarray | None) -> None:
        if not self._has_claim:
            raise RuntimeError(
                "Another recorder has written to the same stream of the memory during this "
                "episode. Record an environment only once. To record several at a time, make the "
                "memory with streams=N, and give each its own: record(env, stream=i)."
            )
        if self._is_shared:
            mask = self._spread(np.ones(self._own, bool) if mask is None else mask)
            leaves = list(map(self._spread, leaves))
        memory = self._memory
        with memory._gate.lock:
            state, grows = memory._state, memory._options.capacity is None
            if state and state._intake is self._intake and extras is None:
                state.write(Write(1, leaves, mask), None, None, timed=False, grows=grows)
                self._writes = state.writes
                return
            extras = jax.tree.map(self._spread_extra, extras) if self._is_shared else extras
            step = step_of(self._frames, self._whole, leaves, extras)
            memory.add(step, mask=None if mask is None else mask.reshape(self._whole))
            self._writes = memory._state.writes if memory._state else 0
            if state and not memory._gate.limit and extras is None and state._intake.exact(step):
                self._intake = state._intake

    def truncate(self, mask: np.ndarray) -> None:
        if self._has_claim:
            # The environment may outlive the memory.
            with contextlib.suppress(ClosedError), self._memory._gate.alone():
                if (state := self._memory._state) and self._may_flag(state):
                    state.end_episodes(self._spread(mask).reshape(self._whole))

    def _may_flag(self, state: Any) -> bool:
        """Under `Items`, another's newest step need belong to no episode."""
        is_ours = self._writes > 0 if self._is_shared else self._writes == state.writes > 0
        return is_ours or not isinstance(state.view, Items)

    def note_cut(self, mask: np.ndarray) -> None:
        self.is_cut |= bool(mask[self._rows].any())

    def _spread(self, array: np.ndarray) -> np.ndarray:
        """Returns a flat array for all of the memory's streams, with zeros for those of others."""
        whole = np.zeros((math.prod(self._whole), array.size // math.prod(self._own)), array.dtype)
        own = whole[self._rows.start : self._rows.stop]
        own[:] = array.reshape(own.shape)
        return whole.ravel()

    def _spread_extra(self, value: Any) -> np.ndarray:
        array = read_on_host("extras", value)
        shape = array.shape[len(self._own) :]
        LeadingAxes(self._own, timed=False).check("extras", array.shape, shape)
        return self._spread(array).reshape(self._whole + shape)


def single_frames(fields: Step, stack: int) -> Step:
    def frame(field: Field) -> Field:
        if field.shape[:1] != (stack,):
            raise ValueError(
                f"The view has stack={stack}, but the environment's observations have shape "
                f"{field.shape}, so the agent would learn from other stacks than it sees. Record "
                f"FrameStackObservation(env, {stack}), or give ALE stack_num={stack}."
            )
        return dataclasses.replace(field, shape=field.shape[1:])

    obs = jax.tree.map(frame, fields.obs)
    return fields.replace(obs=obs, next_obs=obs)


def _check_padding(given: str | None, stored: str) -> None:
    if given not in (None, stored):
        how = f"with padding_type={given!r}" if given in ("zero", "reset") else "in its own way"
        raise ValueError(
            f"The environment pads its stacks {how}, but this memory would give them back with "
            f"pad={stored!r}. Use padding_type={stored!r}, or a memory whose view has no stack."
        )


def _matched(fields: Step, stored: PyTree) -> list[Field]:
    """Returns the stored field for each of these, or refuses a memory that holds something else."""
    if not isinstance(stored, Step):
        raise TypeError(
            "record stores a jreplay.Step, but this memory's items are something else. Use a new "
            "memory, without an example."
        )
    stored = stored.replace(extras=None)
    zeros = jax.tree.map(lambda field: np.zeros(field.shape, field.dtype), fields)
    try:
        Schema.of(stored).check(zeros, LeadingAxes((), timed=False), None, root="step")
    except (TypeError, ValueError) as error:
        raise type(error)(f"The environment does not fit what the memory stores: {error}") from None
    return leaves_like(fields, stored, "example")


def _in_dtypes(fields: Step, stored: list[Field]) -> Step:
    def in_dtype(field: Field, other: Field) -> Field:
        return dataclasses.replace(field, dtype=other.dtype)

    return jax.tree.map(in_dtype, fields, jax.tree.unflatten(jax.tree.structure(fields), stored))


def _outline(field: Field) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(field.shape, field.dtype)
