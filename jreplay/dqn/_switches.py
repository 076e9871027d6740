"""The arguments and attributes by which a module is told whether it trains."""

import contextlib
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax

_OF_STATISTICS = ("use_running_average", "update_stats")
_TRUE_MEANS_OFF = ("deterministic", "use_running_average")
SWITCHES = ("train", "training", "is_training", "deterministic", *_OF_STATISTICS)
_KEY = re.compile(r"((p?rng|random|noise|dropout)_)?(key|rng)")

Path: TypeAlias = tuple[Any, ...]
Uses: TypeAlias = set[tuple[Path, str]]
"""The paths of layers, each with the name of a stream or a collection."""


class Effects(NamedTuple):
    """What the layers drew and wrote in one call of a module."""

    draws: Uses
    writes: Uses


class Pass(NamedTuple):
    """What one pass through a module may do."""

    key: jax.Array | None
    streams: tuple[str, ...] | None
    """The random streams that the key seeds, or None for all."""
    mutable: tuple[Any, ...]
    """The collections that it may change."""
    must_draw: bool
    """Whether noise that stays off is an error: in training, unless the user has set `rngs`."""
    must_change: bool
    """The same for variables that stay as they are, and `mutable`."""

    def settings(self, seeded: set[str], own: set[str], has_statistics: bool) -> dict[str, bool]:
        """Returns each switch's value for a layer that draws from the streams `own`.

        Modules use `train` or `deterministic` for both noise and statistics, and only the pass
        that learns wants both. So each layer's switch follows what that layer has.
        """
        learns = bool(self.mutable)
        if own or has_statistics:
            is_on = bool(own & seeded) or (learns and has_statistics)
        else:  # Its caller may hand it a key.
            is_on = bool(seeded) or self.must_draw
        return {
            name: value_for(name, learns if name in _OF_STATISTICS else is_on) for name in SWITCHES
        }


def value_for(switch: str, on: bool) -> bool:
    """Returns the value that turns the switch on or off."""
    return on != (switch in _TRUE_MEANS_OFF)


def argument(call: inspect.BoundArguments, name: str) -> Any:
    """Returns what the call passes or defaults to, or None if there is neither."""
    value = call.arguments.get(name, call.signature.parameters[name].default)
    return None if value is inspect.Parameter.empty else value


def parameters(layer: Any) -> Mapping[str, inspect.Parameter]:
    """Returns those of the layer's `__call__`."""
    return inspect.signature(layer.__call__).parameters if callable(layer) else {}


def check_statistics_are_off(owners: Collection[Path], given: dict[Path, dict[str, Any]]) -> None:
    """For a pass that must read the stored statistics. `given` has the switches of each layer.

    The nearest layer that has a switch decides about statistics, and may be on for its noise.
    """
    for path in owners:
        around = (given.get(path[:end]) for end in range(len(path), -1, -1))
        switches = next(filter(None, around), {})
        on = [name for name, value in switches.items() if value == value_for(name, True)]
        if on and switches.keys().isdisjoint(_OF_STATISTICS):
            where = f"the layer {'/'.join(map(str, path))!r}" if path else "the module"
            raise ValueError(
                f"One switch, {on[0]}, serves both noise and the statistics of {where}, but this "
                "pass needs noise with the stored statistics. Let the statistics obey an argument "
                "named use_running_average in the layer that holds them, or pass rngs=() to "
                "dqn.init to do without noise."
            )


def check_other_arguments(
    module: Any, allowed: Pass, found: Effects, attempt: Callable[[dict[str, bool]], Effects]
) -> None:
    """Refuses a module that would train more with an argument that the learner does not set."""
    for name, parameter in parameters(module).items():
        takes_key = parameter.default is None and _KEY.fullmatch(name)
        if takes_key and allowed.must_draw and not found.draws:
            raise ValueError(
                f"The module takes {name}=, which the learner does not pass, so it draws no noise. "
                "Let it draw from self.make_rng in Linen or from rngs= in NNX, or pass rngs=() to "
                "dqn.init to do without noise."
            )
        flips = {}
        if parameter.kind is parameter.VAR_KEYWORD:
            flips = {switch: value_for(switch, True) for switch in SWITCHES}
        elif isinstance(parameter.default, bool) and name not in SWITCHES:
            flips = {name: not parameter.default}
        for switch, value in flips.items():
            more = found
            with contextlib.suppress(Exception):  # The module owes us no support for this call.
                more = attempt({switch: value})
            options = ["rngs=()"] * (allowed.must_draw and not more.draws <= found.draws)
            options += ["mutable=()"] * (allowed.must_change and not more.writes <= found.writes)
            if options:
                raise ValueError(
                    f"Some layers train only with {switch}={value}, which the learner does not "
                    "pass. Let them obey an argument named train in the signature of __call__, or "
                    f"pass {' and '.join(options)} to dqn.init to keep them off."
                )


def held_off(layer: str, option: str, name: str) -> ValueError:
    """The error for a layer that the module keeps from training, on purpose or by oversight."""
    what = "draws no noise" if option == "rngs" else "keeps its statistics"
    return ValueError(
        f"The layer {layer} {what} even in the pass that learns, because the module turns it off. "
        "To train it, give the module's __call__ an argument named train, and hand that on, as in "
        "deterministic=not train or use_running_average=not train. To keep it so, pass "
        f'{option}=() to dqn.init, or {option}="{name}" if other layers should train.'
    )
