"""The arguments of `dqn.init` that describe the modules: checked, and taken apart."""

from typing import Any

from flax import linen

from jreplay.dqn import _with_nnx as with_nnx
from jreplay.dqn._networks import Blueprint, Variables, take_apart


def take_all_apart(
    modules: dict[str, tuple[Any, Any]], rngs: Any, mutable: Any
) -> dict[str, tuple[Blueprint, Variables]]:
    """Splits each module, given with its Linen variables, and checks what was said of its state."""
    streams, collections = _names("rngs", rngs, str), _names("mutable", mutable, str | type)
    parts = {name: take_apart(name, *pair, streams, collections) for name, pair in modules.items()}
    blueprints = [blueprint for blueprint, _ in parts.values()]

    for collection in collections or ():
        if not any(collection in blueprint.mutable for blueprint in blueprints):
            raise ValueError(
                f"mutable names {collection!r}, but there are no such variables beside the "
                'parameters. Name "batch_stats", another collection of a Linen module, or a '
                "subclass of nnx.Variable."
            )
    # A Linen module shows its streams only when it runs, so its names are checked then.
    nnx_modules = [module for module, _ in modules.values() if not isinstance(module, linen.Module)]
    for stream in streams if streams and len(nnx_modules) == len(modules) else ():
        if not any(with_nnx.resolve(module, (stream,)) for module in nnx_modules):
            held = sorted(set().union(*map(with_nnx.stream_names, nnx_modules)))
            raise ValueError(
                f"rngs names {stream!r}, but the random streams that the network holds are {held}. "
                "A layer must keep its nnx.Rngs or its stream as an attribute."
            )
    return parts


def _names(argument: str, value: Any, kind: Any) -> tuple[Any, ...] | None:
    if value is None:
        return None
    names = (value,) if isinstance(value, kind) else value
    if not isinstance(names, tuple | list) or not all(isinstance(name, kind) for name in names):
        example = "dropout" if argument == "rngs" else "batch_stats"
        raise TypeError(
            f'{argument} must be a name or a tuple of names, such as ("{example}",), '
            f"got a {type(value).__name__}."
        )
    return tuple(dict.fromkeys(names))
