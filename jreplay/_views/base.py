"""What the verbs ask of a view, and what the views of episodes share."""

from typing import ClassVar, Self

import jax

from jreplay._base import checks
from jreplay._base.pytree import PyTree, Setting
from jreplay._base.records import Step
from jreplay._base.schema import FLAG, Field, Schema
from jreplay._kernels import Layout
from jreplay._stores.base import Store
from jreplay._stores.eviction import Overwrite, Rule, WhenFull
from jreplay._stores.tape import Extent, Tape


class View(Setting):
    """The type of `Items`, `Transitions`, `Sequences` and `Hindsight`, for annotations.

    Its methods are private, so subclasses of your own are not supported.

    Examples:
        >>> isinstance(jreplay.Transitions(n=3), jreplay.View)
        True
    """

    _slots_per_step: ClassVar[int] = 1
    """The most slots that one write takes in a stream."""

    def _checked(self) -> Self:
        """Returns the view with its settings validated and in their stored dtypes."""
        return self

    def _fields(self, fields: PyTree, when_full: WhenFull) -> PyTree:
        """Refuses what this view cannot work with, and returns the fields that users write."""
        return fields

    @property
    def _batch_axis(self) -> int:
        """The batch axis of what `_read` returns."""
        return 0

    def _least_slots(self) -> int:
        """The slots that a stream needs for one window."""
        return 1

    def _store(self, fields: PyTree, streams: int, slots: int, rule: Rule, layout: Layout) -> Store:
        raise NotImplementedError

    def _read(self, store: Store, position: jax.Array, key: jax.Array) -> PyTree:
        """Returns the data of positions `[B]`, with zeros for `NOWHERE`."""
        raise NotImplementedError


class EpisodeView(View):
    """A view of `Step`s on a `Tape`."""

    _slots_per_step: ClassVar[int] = 2

    def _extent(self) -> Extent:
        raise NotImplementedError

    def _fields(self, fields: PyTree, when_full: WhenFull) -> Step:
        view = type(self).__name__
        if not isinstance(when_full, Overwrite):
            raise ValueError(
                f"when_full={type(when_full).__name__} needs the Items view: {view} reads "
                "consecutive steps, and leaving some out would join steps that do not follow "
                "each other. Store finished transitions or sequences as items."
            )
        if not isinstance(fields, Step):
            got = "an array" if isinstance(fields, Field) else f"a {type(fields).__name__}"
            raise TypeError(
                f"example must be a jreplay.Step for the {view} view, got {got}. "
                "Wrap it in a Step, or use view=Items() to store any pytree."
            )
        if type(fields) is not Step:
            raise TypeError(
                f"example must be a plain jreplay.Step, got its subclass {type(fields).__name__}: "
                f"{view} would not keep other fields. Put them in extras."
            )
        for name in ("terminated", "truncated"):
            flag = getattr(fields, name)
            if not isinstance(flag, Field) or flag.shape != ():
                raise ValueError(
                    f"example.{name} must be one flag, got {_shapes(flag)}. The example has no "
                    "stream axis: pass one environment's step, and streams=N to init. "
                    "Agents that are sampled together share their flags."
                )
        obs, next_obs = Schema.of(fields.obs), Schema.of(fields.next_obs)
        if obs.structure != next_obs.structure or _shapes(fields.obs) != _shapes(fields.next_obs):
            raise ValueError(
                "example.next_obs must have the structure and shapes of example.obs, "
                f"{_shapes(fields.obs)}, got {_shapes(fields.next_obs)}: they share their storage."
            )
        return fields.replace(next_obs=fields.obs, terminated=FLAG, truncated=FLAG)

    def _least_slots(self) -> int:
        extent = self._extent()
        return extent.back + extent.ahead + 1

    def _store(self, fields: PyTree, streams: int, slots: int, rule: Rule, layout: Layout) -> Tape:
        return Tape.empty(fields, streams, slots, self._extent(), layout)


def check_stack(stack: int | None) -> int | None:
    """Accepts None or a number of frames."""
    return None if stack is None else checks.whole_number("stack", stack)


def _shapes(fields: PyTree) -> str:
    return str(jax.tree.map(lambda field: f"shape {field.shape}", fields))
