"""Telling each layer whether it trains, and refusing a module that would not train as told.

A *switch* is an argument or attribute with one of the names in `SWITCHES`. These rules hold for
Linen and NNX alike, which differ only in how a layer is reached and watched.
"""

import contextlib
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.typing import ArrayLike

_OF_STATISTICS = ("use_running_average", "update_stats")
_TRUE_MEANS_OFF = ("deterministic", "use_running_average")
SWITCHES = ("train", "training", "is_training", "deterministic", *_OF_STATISTICS)
_KEY = re.compile(r"((p?rng|random|noise|dropout)_)?(key|rng)")

Path: TypeAlias = tuple[Any, ...]


class Effects(NamedTuple):
    """What one call of a module did: paths, each with the stream or the collection used there."""

    draws: set[tuple[Path, str]]
    writes: set[tuple[Path, Any]]


Attempt: TypeAlias = Callable[[dict[str, Any]], Effects]
"""Calls a module with further keyword arguments."""


class Switches(NamedTuple):
    """How one pass sets the switches of one layer."""

    trains: bool
    changes_statistics: bool
    may_stay_off: bool = False
    may_stay_on: bool = False

    def value(self, name: str, given: Any = None) -> Any:
        """Returns the value for a switch that the module has set to `given`, or left open."""
        is_on = self.changes_statistics if name in _OF_STATISTICS else self.trains
        may_stay = self.may_stay_off if is_on else self.may_stay_on
        return given if may_stay and given is not None else _value_for(name, is_on)

    def for_call(self, call: inspect.BoundArguments, skip: Collection[str] = ()) -> dict[str, Any]:
        """Returns values for the switches among the arguments. Those in `skip` may stay open."""
        values = {}
        for name, parameter in call.signature.parameters.items():
            given = call.arguments.get(name, parameter.default)
            given = None if given is parameter.empty else given
            if name in SWITCHES and (given is not None or name not in skip):
                values[name] = self.value(name, given)
        return values


class Pass(NamedTuple):
    """What one pass through a module may do."""

    key: jax.Array | None
    updates: ArrayLike
    """Renews the noise of an NNX layer that draws although there is no key."""
    streams: tuple[str, ...] | None
    """The random streams that the key seeds, or None for all."""
    statistics: tuple[Any, ...]
    """The collections that the pass that learns changes."""
    mutable: tuple[Any, ...]
    """The collections that this pass may change: those, or none."""
    must_draw: bool
    """Whether noise that stays off is an error: in learning, unless the user has set `rngs`."""
    must_change: bool
    """The same for variables that stay as they are, and `mutable`."""

    def switches(
        self, path: Path, streams: set[str], collections: set[Any], seeded: set[str], is_inert: bool
    ) -> Switches:
        """Returns the switches of a layer that has these streams and collections of statistics.

        Modules use `train` or `deterministic` for both noise and statistics, and only the pass
        that learns wants both. So each layer's switch follows what that layer has.
        """
        changes = not collections.isdisjoint(self.mutable)
        if streams or collections:
            trains = changes or not streams.isdisjoint(seeded)
        else:  # Its caller may hand it a key.
            trains = bool(seeded) or self.must_draw
        if not collections:  # It may have variables that are not known to be statistics.
            changes = bool(self.mutable) or self.must_change
        # A layer inside that its module turns off may be meant to stay off. In a module with no
        # noise or statistics, a switch serves something else, such as a second output.
        return Switches(trains, changes, may_stay_off=bool(path) or is_inert, may_stay_on=is_inert)


def _value_for(switch: str, on: bool) -> bool:
    """Returns the value that turns the switch on or off."""
    return on != (switch in _TRUE_MEANS_OFF)


def parameters(layer: Any) -> Mapping[str, inspect.Parameter]:
    """Returns those of the layer's `__call__`."""
    return inspect.signature(layer.__call__).parameters if callable(layer) else {}


def rehearse(run: Attempt, kwargs: dict[str, Any]) -> Effects:
    """Returns the effects of a run, which is traced for its shapes alone."""
    found = []
    jax.eval_shape(lambda: found.append(run(kwargs)))
    return found[0]


def check_other_arguments(module: Any, allowed: Pass, effects: Effects, run: Attempt) -> None:
    """Refuses a module that would train more with an argument that the learner does not set."""
    if not (allowed.must_draw or allowed.must_change):
        return
    flips: dict[str, bool] = {}
    for name, parameter in parameters(module).items():
        takes_key = parameter.default is None and _KEY.fullmatch(name)
        if takes_key and allowed.must_draw and not effects.draws:
            raise ValueError(
                f"The module takes {name}=, which the learner does not pass, so it draws no noise. "
                "Let it draw from self.make_rng in Linen or from rngs= in NNX, or pass rngs=() to "
                "dqn.init to do without noise."
            )
        if parameter.kind is parameter.VAR_KEYWORD:
            flips |= {switch: _value_for(switch, True) for switch in SWITCHES}
        elif isinstance(parameter.default, bool) and name not in SWITCHES:
            flips[name] = not parameter.default
    for name, value in flips.items():
        more = effects
        with contextlib.suppress(Exception):  # The module owes us no support for this call.
            more = rehearse(run, {name: value})
        options = ["rngs=()"] * (allowed.must_draw and not more.draws <= effects.draws)
        options += ["mutable=()"] * (allowed.must_change and not more.writes <= effects.writes)
        if options:
            raise ValueError(
                f"Some layers train only with {name}={value}, which the learner does not pass. "
                "Let them obey an argument named train in the signature of __call__, or pass "
                f"{' and '.join(options)} to dqn.init to keep them off."
            )


def check_statistics_are_off(owners: list[Path], values: dict[Path, dict[str, Any]]) -> None:
    """For a pass that must read the stored statistics. `values` has the switches of each layer.

    The nearest layer that has a switch decides about statistics, and may be on for its noise.
    """
    for path in owners:
        around = (values.get(path[:end]) for end in range(len(path), -1, -1))
        switches = next(filter(None, around), {})
        on = [name for name, value in switches.items() if value == _value_for(name, True)]
        if on and switches.keys().isdisjoint(_OF_STATISTICS):
            raise ValueError(
                f"One switch, {on[0]}, serves both noise and the statistics of {layer_at(path)}, "
                "but this pass needs noise with the stored statistics. Let the statistics obey an "
                "argument named use_running_average in the layer that holds them, or pass rngs=() "
                "to dqn.init to do without noise."
            )


def layer_at(path: Path) -> str:
    """Names a layer in an error."""
    return f"the layer {'/'.join(map(str, path))!r}" if path else "the module"


def held_off(layer: str, option: str, name: str) -> ValueError:
    """The error for a layer that the module keeps from training, on purpose or by oversight."""
    what = "draws no noise" if option == "rngs" else "keeps its statistics"
    return ValueError(
        f"Even in the pass that learns, {layer} {what}, because it is turned off. To train it, "
        "give the module's __call__ an argument named train, and hand that on, as in "
        "deterministic=not train or use_running_average=not train. To keep it so, pass "
        f'{option}=() to dqn.init, or {option}="{name}" if other layers should train.'
    )


def undeclared(collection: str) -> ValueError:
    """The error for variables that a module can change, and that are no batch statistics."""
    return ValueError(
        f"The module can change its {collection} variables, which by default are fixed. To train "
        f"them, pass mutable={collection} to dqn.init. To keep them as they are, pass mutable=()."
    )


def unseeded(stream: str) -> ValueError:
    """The error for a module that draws noise in a pass that has no key for it."""
    return ValueError(
        f"The module draws from {stream}, which has no key. Pass key= to dqn.q_values, and if you "
        "set rngs= in dqn.init, name the stream there. To run without noise where there is no "
        "key, let the layer obey an argument or attribute named deterministic, as Dropout does."
    )
