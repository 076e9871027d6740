"""The arguments and attributes by which a module is told whether it trains."""

import inspect
from typing import Any, NamedTuple

import jax

_OF_STATISTICS = ("use_running_average", "update_stats")
_TRUE_MEANS_OFF = ("deterministic", "use_running_average")
SWITCHES = ("train", "training", "is_training", "deterministic", *_OF_STATISTICS)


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


def held_off(layer: str, option: str, name: str) -> ValueError:
    """The error for a layer that the module keeps from training, on purpose or by oversight."""
    what = "draws no noise" if option == "rngs" else "keeps its statistics"
    return ValueError(
        f"The layer {layer} {what} even in the pass that learns, because the module turns it off. "
        "To train it, give the module's __call__ an argument named train, and hand that on, as in "
        "deterministic=not train or use_running_average=not train. To keep it so, pass "
        f'{option}=() to dqn.init, or {option}="{name}" if other layers should train.'
    )
