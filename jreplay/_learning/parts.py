"""The arguments of `dqn.init` that describe the modules: checked, and taken apart."""

import warnings
from typing import Any

from flax import linen

from jreplay._learning import with_nnx
from jreplay._learning.networks import Blueprint, Variables, take_apart


def take_all_apart(
    modules: dict[str, tuple[Any, Any]], rngs: Any, mutable: Any
) -> dict[str, tuple[Blueprint, Variables]]:
    """Splits each module, given with its Linen variables, and checks what was said of its state."""
    streams, collections = _names("rngs", rngs, str), _names("mutable", mutable, str | type)
    parts = {name: take_apart(name, *pair, streams, collections) for name, pair in modules.items()}
    blueprints = [blueprint for blueprint, _ in parts.values()]

    for collection in collections:
        if not any(collection in blueprint.mutable for blueprint in blueprints):
            raise ValueError(
                f"mutable names {collection!r}, but there are no such variables beside the "
                'parameters. Name "batch_stats", another collection of a Linen module, or a '
                "subclass of nnx.Variable."
            )
    # A Linen module shows its streams only when it runs, and then a missing key is an error.
    nnx_modules = [module for module, _ in modules.values() if not isinstance(module, linen.Module)]
    for stream in streams if len(nnx_modules) == len(modules) else ():
        if not any(with_nnx.resolve(module, (stream,)) for module in nnx_modules):
            held = sorted(set().union(*map(with_nnx.stream_names, nnx_modules)))
            raise ValueError(
                f"rngs names {stream!r}, but the random streams that the network holds are {held}. "
                "A layer must keep its nnx.Rngs or its stream as an attribute."
            )

    for name, (module, variables) in modules.items():
        blueprint = parts[name][0]
        if rngs is None or streams:
            _warn_of_streams(name, module, blueprint)
        if mutable is None or collections:
            _warn_of_statistics(name, module, variables, collections)
    return parts


def _names(argument: str, value: Any, kind: Any) -> tuple[Any, ...]:
    names = () if value is None else (value,) if isinstance(value, kind) else value
    if not isinstance(names, tuple | list) or not all(isinstance(name, kind) for name in names):
        example = "dropout" if argument == "rngs" else "batch_stats"
        raise TypeError(
            f'{argument} must be a name or a tuple of names, such as ("{example}",), '
            f"got a {type(value).__name__}."
        )
    return tuple(dict.fromkeys(names))


def _warn_of_streams(name: str, module: Any, blueprint: Blueprint) -> None:
    if isinstance(module, linen.Module):
        return
    if fixed := tuple(sorted(with_nnx.stream_names(module) - {"params", *blueprint.rngs})):
        warnings.warn(
            f"The {name} holds the random streams {fixed}, which get no fresh keys: dropout stays "
            f"off, and a noisy layer repeats the same noise. Pass rngs={blueprint.rngs + fixed} to "
            "dqn.init, or rngs=() if that is what you want.",
            stacklevel=4,
        )


def _warn_of_statistics(name: str, module: Any, variables: Any, mutable: tuple[Any, ...]) -> None:
    if isinstance(module, linen.Module):
        fixed = "batch_stats" in variables and "batch_stats" not in mutable
    else:
        held = with_nnx.collections(module, ("batch_stats",))
        fixed = bool(held) and not with_nnx.covers_batch_statistics(mutable)
    if fixed:
        warnings.warn(
            f"The {name} has batch statistics, which will stay as they are now. Pass "
            'mutable=("batch_stats",) to dqn.init, or mutable=() if that is what you want.',
            stacklevel=4,
        )
