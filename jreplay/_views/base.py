"""What the verbs ask of a view, and what the views of episodes share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax

from jreplay._base import checks
from jreplay._base.matching import leaves_like
from jreplay._base.pytree import PyTree, Setting
from jreplay._base.records import Step
from jreplay._base.schema import FLAG, Field, Shape
from jreplay._stores.base import Store
from jreplay._stores.cuts import Cuts
from jreplay._stores.eviction import Overwrite, Rule, WhenFull
from jreplay._stores.tape import Extent, Tape


class View(Setting):
    """The type of `Items`, `Transitions` and the other views, for annotations.

    Its methods are private, so subclasses of your own are not supported.

    Examples:
        >>> isinstance(jreplay.Transitions(n=3), jreplay.View)
        True
    """

    _slots_per_step: ClassVar[int] = 1
    """The most slots that one write takes in a stream."""
    _reads_at_random: ClassVar[bool] = False
    """Whether `_read` uses its key."""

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

    @property
    def _window(self) -> Shape:
        """The time axis of each row that `_read` returns, if there is one."""
        return ()

    def _least_slots(self) -> int:
        """The slots that a stream needs for one window."""
        return 1

    def _store(self, fields: PyTree, streams: int, slots: int, rule: Rule) -> Store:
        raise NotImplementedError

    def _check_may_lose(self, name: str, stored: Any, got: Any) -> None:
        """Refuses traced values that may not fit their field, if no item can be left out."""

    def _cuts(self, store: Store, items: Any, mask: jax.Array, lost: Any) -> Cuts | None:
        """Where items `[T, streams]`, of which some may be `lost`, end episodes without a flag."""
        return None

    def _can_read(self, **overrides: Any) -> jax.Array | None:
        """Whether `_read` can follow these settings; None if it always can."""
        return None

    def _read(self, store: Store, position: jax.Array, key: jax.Array) -> PyTree:
        """Returns the data of positions `[B]`, with zeros for `NOWHERE`."""
        raise NotImplementedError

    def _rows(self, store: Store, position: jax.Array) -> jax.Array:
        """Returns the rows `[B, *window]` that `rewrite` changes, with `NOWHERE` for padding."""
        raise NotImplementedError

    def _check_rewrite(self, values: PyTree) -> None:
        """Refuses values for the fields that cannot be rewritten."""

    def _check_overrides(self, n: Any, gamma: Any) -> dict[str, Any]:
        """Returns the settings that `sample` overrides, as keyword arguments of `_read`."""
        for name, value in (("n", n), ("gamma", gamma)):
            if value is not None:
                raise ValueError(
                    f"{name} overrides that of a view such as Transitions, but this buffer's view "
                    f"is {type(self).__name__}, which has none. Leave it out."
                )
        return {}


class EpisodeView(View):
    """A view of `Step`s on a `Tape`."""

    if TYPE_CHECKING:  # Each view declares it, so that it comes last among its arguments.
        check_joins: bool = True

    _slots_per_step: ClassVar[int] = 2

    def _checked(self) -> Self:
        return self.replace(check_joins=checks.switch("check_joins", self.check_joins))

    def _extent(self) -> Extent:
        raise NotImplementedError

    def _fields(self, fields: PyTree, when_full: WhenFull) -> Step:
        view = type(self).__name__
        check_overwrites(self, when_full)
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
                    "stream axis: for a vector environment, even of one, pass streams=N. "
                    "Agents that are sampled together share their flags."
                )
        if not _are_alike(fields.obs, fields.next_obs):
            raise ValueError(
                "example.next_obs must have the structure and shapes of example.obs, "
                f"{_shapes(fields.obs)}, got {_shapes(fields.next_obs)}: they share their storage."
            )
        return fields.replace(next_obs=fields.obs, terminated=FLAG, truncated=FLAG)

    def _least_slots(self) -> int:
        extent = self._extent()
        return extent.back + extent.ahead + 1

    def _store(self, fields: PyTree, streams: int, slots: int, rule: Rule) -> Tape:
        return Tape.empty(fields, streams, slots, self._extent())

    def _cuts(self, store: Store, items: Step, mask: jax.Array, lost: Any) -> Cuts | None:
        assert isinstance(store, Tape)
        if lost is None and not self.check_joins:
            return None
        return store.cuts(items, mask, lost, self.check_joins)

    @property
    def _shows_episode_starts(self) -> bool:
        """Whether what is read at a step depends on where its episode began."""
        return self._extent().back > 0

    def _rows(self, store: Store, position: jax.Array) -> jax.Array:
        assert isinstance(store, Tape)
        return store.cursor(position).flat()

    def _check_rewrite(self, values: PyTree) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(
                f"values must be a dict of any of action, reward and extras, got a "
                f"{type(values).__name__}: {type(self).__name__} can rewrite only those."
            )
        if others := [name for name in values if name not in ("action", "reward", "extras")]:
            raise ValueError(
                f"values[{others[0]!r}] cannot be rewritten: under {type(self).__name__}, only "
                "action, reward and extras can, because neighbouring steps share observations "
                "and episode ends. Keep what changes in extras."
            )


def check_overwrites(view: View, when_full: WhenFull) -> None:
    """Refuses the rules that leave steps out."""
    if not isinstance(when_full, Overwrite):
        raise ValueError(
            f"when_full={type(when_full).__name__} needs the Items view: {type(view).__name__} "
            "reads consecutive steps, and leaving some out would join steps that do not follow "
            "each other. Store finished transitions or sequences as items."
        )


def check_window(name: str, steps: Any, least: int = 1) -> int:
    """Accepts a number of steps that each row reads."""
    return checks.whole_number(name, steps, least, checks.MAX_WINDOW)


def check_stack(stack: int | None, pad: str) -> dict[str, Any]:
    """Accepts None or a number of frames, and what fills a stack before the episode's start."""
    if checks.one_of("pad", pad, "zero", "reset") == "reset" and stack is None:
        raise ValueError(
            "pad says how a stack of frames is filled. Set stack too, or leave it out."
        )
    return {"stack": None if stack is None else check_window("stack", stack), "pad": pad}


def check_discount(name: str, value: Any) -> Any:
    """Accepts a number from 0 to 1, in the default float dtype."""
    return checks.real_number(name, value, most=1, dtype=float)


def _are_alike(obs: PyTree, next_obs: PyTree) -> bool:
    try:
        leaves = leaves_like(obs, next_obs, "next_obs")
    except ValueError:
        return False
    return [getattr(x, "shape", None) for x in leaves] == [x.shape for x in jax.tree.leaves(obs)]


def _shapes(fields: PyTree) -> str:
    return str(jax.tree.map(lambda field: f"shape {field.shape}", fields))
