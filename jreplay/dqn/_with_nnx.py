"""The random streams and collections of an NNX module, and one pass through it.

Each function imports NNX, because that can fail beside a new JAX, where Linen still works.
"""

import functools
import inspect
import operator
from typing import Any

import jax
from jax.typing import ArrayLike

from jreplay._base import versions
from jreplay._base.pytree import PyTree
from jreplay.dqn._switches import (
    Effects,
    Pass,
    Path,
    argument,
    check_other_arguments,
    check_statistics_are_off,
    held_off,
    parameters,
    value_for,
)


def split(module: Any) -> tuple[Any, PyTree, PyTree]:
    """Returns the graph, the parameters and the other variables."""
    from flax import nnx

    graph, *states = nnx.split(module, nnx.Param, ...)
    params, others = map(versions.nnx_to_dict, states)
    return graph, params, others


def _nodes(module: Any, kind: Any) -> list[Any]:
    from flax import nnx

    return [node for _, node in nnx.iter_graph(module) if isinstance(node, kind)]


def _streams(module: Any) -> list[Any]:
    from flax import nnx

    return _nodes(module, nnx.RngStream)


def stream_names(module: Any) -> set[str]:
    """Returns the names of the random streams that the module holds."""
    return {stream.key.tag for stream in _streams(module)}


def resolve(module: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the streams that these names draw from. As in `nnx.Rngs`, "default" stands in."""
    held = stream_names(module)
    return tuple(sorted({name if name in held else "default" for name in names} & held))


def _variable_type(collection: Any) -> Any:
    from flax import nnx

    return nnx.BatchStat if collection == "batch_stats" else collection


def covers_batch_statistics(names: tuple[Any, ...]) -> bool:
    """Whether these collections include the variables of `nnx.BatchNorm`."""
    from flax import nnx

    kinds = map(_variable_type, names)
    return any(isinstance(kind, type) and issubclass(nnx.BatchStat, kind) for kind in kinds)


def collections(module: Any, names: tuple[Any, ...]) -> dict[Any, PyTree]:
    """Returns the variables of each collection that the module has any of."""
    from flax import nnx

    kinds = {name: _variable_type(name) for name in names}
    other = nnx.Not(nnx.Any(nnx.Param, nnx.RngState))
    found = {
        name: versions.nnx_to_dict(nnx.state(module, nnx.All(kind, other)))
        for name, kind in kinds.items()
        if isinstance(kind, type)
    }
    return {name: variables for name, variables in found.items() if variables}


def call(
    module: Any, args: tuple[PyTree, ...], allowed: Pass, updates: ArrayLike
) -> tuple[Any, PyTree]:
    """Returns the output and, if any are mutable, the other variables after the pass."""
    from flax import nnx

    kwargs = _lend_streams(module, allowed)
    streams = _streams([module, kwargs])
    if allowed.streams is not None:
        streams = [stream for stream in streams if stream.key.tag in allowed.streams]
    seeded = set() if allowed.key is None else {stream.key.tag for stream in streams}
    for number, stream in enumerate(streams):
        if allowed.key is None:
            _advance(stream, updates)
        else:
            # Each name has its own key, from which each stream of that name gets one.
            names = allowed.streams or sorted(seeded)
            key = jax.random.fold_in(allowed.key, names.index(stream.key.tag))
            _reseed(stream, jax.random.fold_in(key, number))
    _set_switches(module, allowed, seeded, lent=stream_names(kwargs))

    unseeded = streams if allowed.streams and allowed.key is None else []
    counts = [count for stream in unseeded for count in _nodes(stream, nnx.RngCount)]
    fixed = _fixed_variables(module) if allowed.must_change else []
    before = [(variable, _arrays(variable)) for variable in counts + fixed]
    attempt = functools.partial(_attempt, nnx.clone([module, kwargs]), args)
    output, found = _run(module, args, kwargs)
    for variable, leaves in before:
        if not all(map(operator.is_, leaves, _arrays(variable))):
            raise _unwanted_change(variable)
    if allowed.must_draw or allowed.must_change:
        check_other_arguments(module, allowed, found, attempt)
    if allowed.must_draw and not found.draws and (idle := _dropouts(module)):
        raise held_off(type(idle[0]).__name__, "rngs", "dropout")
    if allowed.must_change and not found.writes and (owners := _owners(module)):
        raise held_off(repr("/".join(map(str, owners[0]))), "mutable", "batch_stats")
    return output, split(module)[2] if allowed.mutable else None


def _run(module: Any, args: tuple[PyTree, ...], kwargs: dict[str, Any]) -> tuple[Any, Effects]:
    from flax import nnx

    found = Effects(set(), set())
    before = [
        (uses, path, node, _arrays(node))
        for path, node in nnx.iter_graph([module, kwargs])
        for uses, kind in zip(found, (nnx.RngCount, nnx.BatchStat), strict=True)
        if isinstance(node, kind)
    ]
    output = module(*args, **kwargs)
    for uses, path, node, leaves in before:
        if not all(map(operator.is_, leaves, _arrays(node))):
            uses.add((path[:-1], str(path[-1])))
    return output, found


def _attempt(call: list[Any], args: tuple[PyTree, ...], more: dict[str, bool]) -> Effects:
    """Runs a copy of a module and its keywords, for shapes alone and with more keywords."""
    from flax import nnx

    found = []

    def run() -> None:
        module, kwargs = nnx.clone(call)
        found.append(_run(module, args, kwargs | more)[1])

    jax.eval_shape(run)
    return found[0]


def _owners(module: Any) -> list[Path]:
    """Returns the paths of the layers that hold batch statistics."""
    from flax import nnx

    return [path[:-1] for path, node in nnx.iter_graph(module) if isinstance(node, nnx.BatchStat)]


def _dropouts(module: Any) -> list[Any]:
    from flax import nnx

    return list(filter(_has_noise, _nodes(module, nnx.Dropout | nnx.MultiHeadAttention)))


def _arrays(variable: Any) -> list[jax.Array]:
    """In old releases of Flax a variable is no pytree, but the state of a list of them is."""
    from flax import nnx

    return jax.tree.leaves(nnx.state([variable]))


def _fixed_variables(module: Any) -> list[Any]:
    """Returns the variables that might be statistics, but are not declared so."""
    from flax import nnx

    known = nnx.Param, nnx.BatchStat, nnx.RngState, nnx.Intermediate, nnx.Cache
    return [node for node in _nodes(module, nnx.Variable) if not isinstance(node, known)]


def _unwanted_change(variable: Any) -> ValueError:
    from flax import nnx

    if isinstance(variable, nnx.RngCount):
        return ValueError(
            f"The network draws from the random stream {variable.tag!r}, and would repeat "
            "the same noise. Pass key= to dqn.q_values. To run without noise where there is no "
            "key, let the layer obey an attribute named deterministic, as nnx.Dropout does."
        )
    kind = type(variable).__name__
    return ValueError(
        f"The module changes a variable of type {kind}, which by default is fixed. To train it, "
        f"make it an nnx.BatchStat or pass mutable={kind} to dqn.init. To keep it as it is, pass "
        "mutable=()."
    )


def _lend_streams(module: Any, allowed: Pass) -> dict[str, Any]:
    """Gives streams to layers built without, and returns one for a module that takes `rngs=`."""
    from flax import nnx

    if allowed.streams is not None or allowed.key is None:
        takes = parameters(module).get("rngs")
        return {"rngs": None} if takes and takes.default is takes.empty else {}
    for layer in _dropouts(module):
        if layer.rngs is None:
            layer.rngs = nnx.Rngs(0)
    return {"rngs": nnx.Rngs(0)} if "rngs" in parameters(module) else {}


def _has_noise(layer: Any) -> bool:
    return getattr(layer, "rate", getattr(layer, "dropout_rate", None)) != 0


def _set_switches(module: Any, allowed: Pass, seeded: set[str], lent: set[str]) -> None:
    from flax import nnx

    has_state = not all(isinstance(node, nnx.Param) for node in _nodes(module, nnx.Variable))
    can_train = has_state or _dropouts(module) or "rngs" in parameters(module)
    switches: dict[Path, dict[str, Any]] = {}
    # Outer layers come first, because their `train()` and `eval()` reach the inner ones.
    for path, layer in reversed(list(nnx.iter_graph(module))):
        if not isinstance(layer, nnx.Module):
            continue
        own = stream_names(layer) | (lent if "rngs" in parameters(layer) else set())
        has_statistics = bool(collections(layer, ("batch_stats", *allowed.mutable)))
        settings = allowed.settings(seeded, own, has_statistics)
        if not covers_batch_statistics(allowed.mutable):
            settings["use_running_average"] = True
        takes, given = parameters(layer), switches.setdefault(path, {})
        if type(layer).eval is not nnx.Module.eval:  # It has switches of its own.
            given["train"] = settings["train"]
            (layer.train if settings["train"] else layer.eval)()
        if not can_train:  # A switch with a value serves something else, such as a second output.
            required = [name for name in takes if not isinstance(takes[name].default, bool)]
            settings = {name: x for name, x in settings.items() if name in required}
        for name, value in settings.items():
            if isinstance(inspect.getattr_static(layer, name, 0), bool | None):
                setattr(layer, name, value)
                given[name] = value
        if arguments := tuple(item for item in settings.items() if item[0] in takes):
            given.update(arguments)
            if has_statistics:
                owed = ("mutable", "batch_stats") if allowed.must_change else None
            else:
                draws = allowed.must_draw and own and _has_noise(layer)
                owed = ("rngs", min(own)) if draws else None
            kind: Any = type(layer)
            switched = _switched(kind, arguments, layer is module, owed)
            object.__setattr__(layer, "__class__", switched)  # The layer is this pass's own copy.
    if not allowed.mutable:
        check_statistics_are_off(_owners(module), switches)


@functools.cache
def _switched(
    kind: Any,
    settings: tuple[tuple[str, bool], ...],
    is_outermost: bool,
    owed: tuple[str, str] | None,
) -> type:
    """Returns a subclass that sets the switches among its arguments, since they beat attributes.

    A layer inside that its module turns off stays off. That is an error if training is `owed`:
    then those are the option of `dqn.init` that would settle it, and a name for that option.
    """

    @functools.wraps(kind.__call__)
    def switched_call(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(kind.__call__).bind_partial(*args, **kwargs)
        for name, wanted in settings:
            given = argument(call, name)
            if given is wanted:
                continue
            if is_outermost or given is None or wanted != value_for(name, True):
                call.arguments[name] = wanted
            elif owed and isinstance(given, bool):
                raise held_off(kind.__name__, *owed)
        return kind.__call__(*call.args, **call.kwargs)

    # A subclass does not inherit this option.
    options = {} if getattr(kind, "_pytree__is_pytree", True) else {"pytree": False}
    return type(kind)(kind.__name__, (kind,), {"__call__": switched_call}, **options)


def _advance(stream: Any, updates: ArrayLike) -> None:
    """Gives a layer that draws even without a key new noise after each update."""
    from flax import nnx

    (keys,) = jax.tree.leaves(nnx.state(stream, nnx.RngKey))
    _reseed(stream, jax.random.fold_in(keys.ravel()[0], updates))


def _reseed(stream: Any, key: jax.Array) -> None:
    """Gives the stream keys of its own shape and generator, so a stack of layers gets one each."""
    from flax import nnx

    def fresh(old: jax.Array) -> jax.Array:
        data = jax.random.key_data(old)
        return versions.wrap_key_data(jax.random.bits(key, data.shape, data.dtype), old.dtype)

    nnx.update(stream, jax.tree.map(fresh, nnx.state(stream, nnx.RngKey)))
