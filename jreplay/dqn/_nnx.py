"""One pass through an NNX module.

An NNX module holds its layers, streams and statistics, so a pass prepares a copy and then calls it.

NNX can fail to import beside a new JAX, where Linen still works. So this file reaches it as
`flax.nnx`, which whoever has an NNX module has imported.
"""

import functools
import inspect
import operator
from typing import Any

import flax
import jax

from jreplay._base import versions
from jreplay._base.pytree import PyTree
from jreplay.dqn import _switches
from jreplay.dqn._switches import SWITCHES, Effects, Pass, Path, Switches, layer_at, parameters


def is_module(value: Any) -> bool:
    """Whether the value is an NNX module."""
    return hasattr(flax, "nnx") and isinstance(value, flax.nnx.Module)


def split(module: Any) -> tuple[Any, PyTree, PyTree]:
    """Returns the graph, the parameters and the other variables."""
    graph, *states = flax.nnx.split(module, flax.nnx.Param, ...)
    params, others = map(versions.nnx_to_dict, states)
    return graph, params, others


def _find(graph: Any, kind: Any) -> dict[Path, Any]:
    """Returns the nodes of one kind by their paths, inner ones first."""
    return {path: node for path, node in flax.nnx.iter_graph(graph) if isinstance(node, kind)}


def stream_names(graph: Any) -> set[str]:
    """Returns the names of the random streams that a module holds."""
    return {stream.key.tag for stream in _find(graph, flax.nnx.RngStream).values()}


def resolve(module: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the streams that these names draw from. As in `nnx.Rngs`, "default" stands in."""
    held = stream_names(module)
    return tuple(sorted({name if name in held else "default" for name in names} & held))


def collections(module: Any, names: tuple[Any, ...]) -> dict[Any, PyTree]:
    """Returns the variables of each collection that the module has any of."""
    nnx = flax.nnx
    kinds = {name: nnx.BatchStat if name == "batch_stats" else name for name in names}
    other = nnx.Not(nnx.Any(nnx.Param, nnx.RngState))
    found = {
        name: versions.nnx_to_dict(nnx.state(module, nnx.All(kind, other)))
        for name, kind in kinds.items()
        if isinstance(kind, type)
    }
    return {name: variables for name, variables in found.items() if variables}


def call(module: Any, args: tuple[PyTree, ...], allowed: Pass) -> tuple[Any, PyTree]:
    """Returns the output and, if any are mutable, the other variables after the pass."""
    output, after, done = _run(module, args, allowed, {})
    for _, stream in done.draws:
        if allowed.key is None and stream in (allowed.streams or ()):
            raise _switches.unseeded(f"the random stream {stream!r}")
    for _, kind in done.writes:
        if allowed.must_change and not issubclass(kind, flax.nnx.BatchStat):
            raise _switches.undeclared(kind.__name__)
    _switches.check_other_arguments(
        module, allowed, done, lambda more: _run(module, args, allowed, more)[2]
    )
    if allowed.must_draw and not done.draws and (idle := _dropouts(module)):
        raise _switches.held_off(layer_at(next(iter(idle))), "rngs", "dropout")
    if allowed.must_change and not done.writes and (owners := _owners(module)):
        raise _switches.held_off(layer_at(owners[0]), "mutable", "batch_stats")
    return output, split(after)[2] if allowed.mutable else None


def _run(
    module: Any, args: tuple[PyTree, ...], allowed: Pass, more: dict[str, Any]
) -> tuple[Any, Any, Effects]:
    """Calls a copy of the module. Returns the output, that copy, and what the call changed."""
    nnx = flax.nnx
    module = nnx.clone(module)
    kwargs = _lend_streams(module, allowed)
    seeded = _seed([module, kwargs], allowed)
    _set_switches(module, allowed, seeded, lent=stream_names(kwargs))

    unwatched = nnx.Param, nnx.RngKey, nnx.Intermediate, nnx.Cache
    variables = _find([module, kwargs], nnx.Variable)
    before = {path: _arrays(x) for path, x in variables.items() if not isinstance(x, unwatched)}
    output = module(*args, **kwargs, **more)
    done = Effects(set(), set())
    for path, arrays in before.items():
        variable = variables[path]
        if all(map(operator.is_, arrays, _arrays(variable))):
            continue
        if isinstance(variable, nnx.RngCount):
            done.draws.add((path, variable.tag))
        else:
            done.writes.add((path, type(variable)))
    return output, module, done


def _arrays(variable: Any) -> list[jax.Array]:
    """In old releases of Flax a variable is no pytree, but the state of a list of them is."""
    return jax.tree.leaves(flax.nnx.state([variable]))


def _owners(module: Any) -> list[Path]:
    """Returns the paths of the layers that hold batch statistics."""
    return [path[:-1] for path in _find(module, flax.nnx.BatchStat)]


def _dropouts(module: Any) -> dict[Path, Any]:
    layers = _find(module, flax.nnx.Dropout | flax.nnx.MultiHeadAttention)
    return {path: layer for path, layer in layers.items() if _has_noise(layer)}


def _has_noise(layer: Any) -> bool:
    return getattr(layer, "rate", getattr(layer, "dropout_rate", None)) != 0


def _lend_streams(module: Any, allowed: Pass) -> dict[str, Any]:
    """Gives streams to layers built without, and returns one for a module that takes `rngs=`."""
    takes = parameters(module).get("rngs")
    if allowed.streams is not None or allowed.key is None:
        return {"rngs": None} if takes and takes.default is takes.empty else {}
    for layer in _dropouts(module).values():
        if layer.rngs is None:
            layer.rngs = flax.nnx.Rngs(0)
    return {"rngs": flax.nnx.Rngs(0)} if takes else {}


def _seed(graph: Any, allowed: Pass) -> set[str]:
    """Gives new keys to the streams that are on. Returns the names that the pass's key seeded."""
    nnx = flax.nnx
    names = sorted(stream_names(graph)) if allowed.streams is None else allowed.streams
    streams = [x for x in _find(graph, nnx.RngStream).values() if x.key.tag in names]
    for number, stream in enumerate(streams):
        (old,), structure = jax.tree.flatten(nnx.state(stream, nnx.RngKey))
        if allowed.key is None:
            key = jax.random.fold_in(old.ravel()[0], allowed.updates)
        else:  # Each name has its own key, from which each stream of that name gets one.
            key = jax.random.fold_in(allowed.key, names.index(stream.key.tag))
            key = jax.random.fold_in(key, number)
        # The keys keep their shape and generator, so a stack of layers gets one each.
        data = jax.random.key_data(old)
        new = versions.wrap_key_data(jax.random.bits(key, data.shape, data.dtype), old.dtype)
        nnx.update(stream, jax.tree.unflatten(structure, [new]))
    return set() if allowed.key is None else set(names)


def _set_switches(module: Any, allowed: Pass, seeded: set[str], lent: set[str]) -> None:
    nnx = flax.nnx
    has_state = not all(isinstance(x, nnx.Param) for x in _find(module, nnx.Variable).values())
    is_inert = not (has_state or _dropouts(module) or "rngs" in parameters(module))
    values: dict[Path, dict[str, Any]] = {}
    # Outer layers come first, because their `train()` and `eval()` reach the inner ones.
    for path, layer in reversed(_find(module, nnx.Module).items()):
        streams = stream_names(layer) | (lent if "rngs" in parameters(layer) else set())
        held = set(collections(layer, ("batch_stats", *allowed.statistics)))
        switches = allowed.switches(path, streams, held, seeded, is_inert)
        attributes = [] if is_inert else [name for name in SWITCHES if _is_flag(layer, name)]
        arguments = [name for name in SWITCHES if name in parameters(layer)]
        values[path] = {name: switches.value(name) for name in attributes + arguments}
        if type(layer).eval is not nnx.Module.eval:  # It has switches of its own.
            values[path]["train"] = switches.trains
            (layer.train if switches.trains else layer.eval)()
        for name in attributes:
            setattr(layer, name, switches.value(name))
        if arguments:
            owed = None
            if held and allowed.must_change:
                owed = "mutable", "batch_stats"
            elif not held and streams and allowed.must_draw and _has_noise(layer):
                owed = "rngs", min(streams)
            object.__setattr__(layer, "__class__", _switched(layer.__class__, switches, owed))
    if not allowed.mutable:
        _switches.check_statistics_are_off(_owners(module), values)


def _is_flag(layer: Any, name: str) -> bool:
    return isinstance(inspect.getattr_static(layer, name, 0), bool | None)


@functools.cache
def _switched(kind: Any, switches: Switches, owed: tuple[str, str] | None) -> type:
    """Returns a subclass that sets the switches among its arguments, since they beat attributes.

    If training is `owed`, a switch that stays off is an error. Then those are the option of
    `dqn.init` that would settle it, and a name for that option.
    """

    @functools.wraps(kind.__call__)
    def switched_call(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(kind.__call__).bind_partial(*args, **kwargs)
        values = switches.for_call(call)
        if owed and any(value is (not switches.value(name)) for name, value in values.items()):
            raise _switches.held_off(f"the layer {kind.__name__}", *owed)
        call.arguments.update(values)
        return kind.__call__(*call.args, **call.kwargs)

    # A subclass does not inherit this option.
    options = {} if getattr(kind, "_pytree__is_pytree", True) else {"pytree": False}
    return type(kind)(kind.__name__, (kind,), {"__call__": switched_call}, **options)
