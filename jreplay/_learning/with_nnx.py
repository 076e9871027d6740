"""The random streams and collections of an NNX module, and one pass through it.

Each function imports NNX, because that can fail beside a new JAX, where Linen still works.
"""

from typing import Any

import jax

from jreplay._base.pytree import PyTree
from jreplay._compat import versions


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
    module: Any,
    args: tuple[PyTree, ...],
    keys: dict[str, jax.Array | None],
    mutable: tuple[Any, ...],
) -> tuple[Any, PyTree]:
    """Returns the output and, if any are mutable, the other variables after the pass."""
    from flax import nnx

    # Dropout whose stream gets no fresh key would repeat one mask, so every layer starts off.
    module.eval()
    if not (keys or mutable):
        return module(*args), None
    seeded = {name for name, key in keys.items() if key is not None}
    normalizes = covers_batch_statistics(mutable)
    for layer in _nodes(module, nnx.Module):
        if seeded and hasattr(layer, "deterministic"):
            own = stream_names(layer)
            layer.deterministic = bool(own) and not own & seeded
        if normalizes and hasattr(layer, "use_running_average"):
            layer.use_running_average = False

    streams = [stream for stream in _streams(module) if stream.key.tag in keys]
    for number, stream in enumerate(streams):
        if (key := keys[stream.key.tag]) is not None:
            _reseed(stream, jax.random.fold_in(key, number))
    unseeded = [stream for stream in streams if stream.key.tag not in seeded]
    counts = [jax.tree.leaves(nnx.state(stream, nnx.RngCount))[0] for stream in unseeded]
    output = module(*args)
    for stream, count in zip(unseeded, counts, strict=True):
        if jax.tree.leaves(nnx.state(stream, nnx.RngCount))[0] is not count:
            raise ValueError(
                f"The network draws from the random stream {stream.key.tag!r}, and would repeat "
                "the same noise. Pass key= to dqn.q_values. To run without noise where there is no "
                "key, let the layer obey an attribute named deterministic, as nnx.Dropout does."
            )
    return output, split(module)[2] if mutable else None


def _reseed(stream: Any, key: jax.Array) -> None:
    """Gives the stream keys of its own shape and generator, so a stack of layers gets one each."""
    from flax import nnx

    def fresh(old: jax.Array) -> jax.Array:
        data = jax.random.key_data(old)
        return versions.wrap_key_data(jax.random.bits(key, data.shape, data.dtype), old.dtype)

    nnx.update(stream, jax.tree.map(fresh, nnx.state(stream, nnx.RngKey)))
