"""A writer as the target of a recorder."""

import contextlib
from typing import Any

import numpy as np

from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.schema import Schema, Shape
from jreplay._memory import recording
from jreplay._memory.actors.rows import TRUNCATE
from jreplay._memory.limiter import ClosedError
from jreplay._recording.target import Form
from jreplay._saving import structure


class Lanes:
    """The writer's rows have a lane for each environment."""

    is_cut = False

    def __init__(self, writer: Any) -> None:
        self._writer, self._may_begin, self._is_exact = writer, False, False

    def prepare(self, fields: Step, streams: Shape, pad: str | None) -> Form:
        described = structure.describe(fields, with_code=False)
        with self._writer._lock:
            self._writer._linked()
            # The writer's own link may have gone over to rows.
            with contextlib.closing(self._writer._dial(None)) as link:
                reply = link.ask("prepare", fields=described, shape=streams, pad=pad)
        form = Form(structure.rebuild(reply["fields"]), reply["stack"], reply["pad"])
        self._frames = (
            recording.single_frames(form.fields, form.stack) if form.stack else form.fields
        )
        self._shape = streams
        return form

    def claim(self) -> None:
        self._may_begin = True

    def add(self, leaves: list[np.ndarray], extras: PyTree, mask: np.ndarray | None) -> None:
        writer = self._writer
        with writer._lock:
            link = writer._linked()
            if writer._owner is self and self._is_exact and extras is None:
                link.put(link.rows.of_leaves(leaves, mask), link.rows.width, None)
            elif writer._owner is self or self._may_begin:
                step = recording.step_of(self._frames, self._shape, leaves, extras)
                writer._write(self, self._shape, step, mask, None, None, timed=False)
                stored = writer._link.rows.schema
                self._is_exact = extras is None and stored == Schema.of(self._frames)
            else:
                raise RuntimeError(
                    "This writer has taken other steps during this episode. Give each environment "
                    "a writer of its own."
                )
            self._may_begin = False

    def truncate(self, mask: np.ndarray) -> None:
        writer = self._writer
        with writer._lock:
            if writer._owner is self and (link := writer._link) and not link.has_raised:
                try:
                    link.tell(TRUNCATE, mask)
                except ClosedError:  # The environment may outlive the memory. The writer will tell.
                    link.has_raised = False
