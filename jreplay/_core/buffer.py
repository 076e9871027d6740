"""The `Buffer` pytree, and `init`."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jreplay._base import checks
from jreplay._base.meshes import on_one_mesh
from jreplay._base.peers import mark_varying
from jreplay._base.pytree import Node, PyTree, static
from jreplay._base.schema import Schema, Shape, fields_of
from jreplay._core.config import (
    Config,
    check_capacity,
    check_layout,
    check_sharding,
    check_streams,
    layout_on,
)
from jreplay._core.shard import COUNTERS, Shard
from jreplay._core.sharding import SHARD, on_shards
from jreplay._samplers.base import Sampler
from jreplay._samplers.prioritized import Prioritized
from jreplay._samplers.uniform import Uniform
from jreplay._stores.eviction import Overwrite, WhenFull
from jreplay._stores.keep_best import BY_ERROR, BY_SCORE
from jreplay._stores.reservoir import Reservoir
from jreplay._views.base import View
from jreplay._views.items import Items

LABEL = "jreplay_array"
UNORDERED = Reservoir.__name__, BY_SCORE, BY_ERROR
INDEX = "the sampler's index"
_COUNTERS_PER_STREAM = 4
"""An array with no more entries than this for each stream does not grow with the capacity."""
_SMALL_INDEX = 4096
"""A sampler may rebuild arrays of so many entries at every step, because that is faster."""


class Buffer(Node):
    """A replay buffer: an immutable pytree that `init` makes. Its fields are private.

    Attributes:
        capacity: The slots in all streams together, as an `int`, after rounding up.
        streams: The shape of the streams: `()`, `(N,)` or longer.
        view: The view, with its settings as arrays. In a stack of buffers they are stacked too.
        sampler: The sampler, likewise.

    Examples:
        >>> jreplay.add(jreplay.init(jnp.zeros(4), 1000, streams=2), jnp.ones((2, 4)))
        Buffer(size=2, capacity=1000, streams=(2,), view=Items(), sampler=Uniform(replace=True),
               when_full=Overwrite, 16.1 kB)
        >>> buffer = jreplay.init(0.0, 10, streams=4, sampler=jreplay.Prioritized(alpha=0.5))
        >>> print(buffer.capacity, buffer.streams, buffer.sampler.alpha)
        12 (4,) 0.5
    """

    _shard: Shard
    _config: Config = static()

    @property
    def capacity(self) -> int:
        return self._config.capacity

    @property
    def streams(self) -> Shape:
        return self._config.streams

    @property
    def view(self) -> View:
        return jax.tree.map(self._of_one_shard, self._shard.view)

    @property
    def sampler(self) -> Sampler:
        return jax.tree.map(self._of_one_shard, self._shard.sampler)

    def _of_one_shard(self, setting: Any) -> Any:
        """Every shard has a copy of each setting, along the axis after those of a stack."""
        if self._config.mesh is None:
            return setting
        axis = len(self._stacked)
        if isinstance(setting, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(
                setting.shape[:axis] + setting.shape[axis + 1 :], setting.dtype
            )
        # The copies are equal. Unlike indexing, a reduction works on any mesh.
        return setting.max(axis=axis)

    @property
    def _stacked(self) -> Shape:
        """The leading axes that `vmap` gave every leaf."""
        shape = np.shape(self._shard.max_priority)
        return shape[: len(shape) - len(self._config.shard_axis)]

    def _shown(self, setting: Any) -> Any:
        """Unlike the properties, this never computes on a device, so any buffer can be printed."""
        is_sharded = self._config.mesh is not None and _is_on_hand(setting)
        return np.asarray(setting).take(0, len(self._stacked)) if is_sharded else setting

    def __repr__(self) -> str:
        config, leaves = self._config, jax.tree.leaves(self)
        facts = [f"capacity={config.capacity}", f"streams={config.streams}"]
        if not leaves or not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in leaves):
            return f"Buffer({', '.join(facts)}, leaves that are not arrays)"
        ring, view, sampler = self._shard.store.ring, self._shard.view, self._shard.sampler
        size: Any = "?"
        if _is_on_hand(ring.held):
            ready = np.asarray(ring.held) - (
                0 if ring.waiting is None else np.asarray(ring.waiting)
            )
            size = ready.reshape(*self._stacked, -1).sum(-1).tolist()
        view, sampler = jax.tree.map(self._shown, (view, sampler))
        facts = [f"size={size}", *facts, f"view={view}", f"sampler={sampler}"]
        facts.append(f"when_full={config.when_full}")
        if _is_on_hand(self._shard.ignored):
            counts = np.asarray(self._shard.ignored)[..., COUNTERS.index("misfits")]
            if counts.any():
                facts.append(f"misfits={counts.reshape(*self._stacked, -1).sum(-1).tolist()}")
        if config.mesh is not None:
            facts.append(f"shards={config.peers.count}")
        if self._stacked:
            facts.append(f"stacked={self._stacked}")
        facts.append(format_bytes(sum(math.prod(x.shape) * x.dtype.itemsize for x in leaves)))
        return f"Buffer({', '.join(facts)})"


def _is_on_hand(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array) and not checks.is_traced(leaf):
        return not leaf.is_deleted() and leaf.is_fully_addressable
    return isinstance(leaf, np.ndarray)


def format_bytes(number: float) -> str:
    """Returns a size such as "1.5 MB"."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if number >= scale:
            return f"{number / scale:.1f} {unit}"
    return f"{number:.0f} B"


def config_of(buffer: Buffer) -> Config:
    """Returns the static facts about a buffer, or about a stack of them."""
    return buffer._config


def static_view(buffer: Buffer) -> View:
    """Returns the view for its static facts. Unlike the property, this computes nothing."""
    return buffer._shard.view


def stack_shape(buffer: Buffer) -> Shape:
    """Returns the leading axes that `vmap` or `pmap` gave every leaf."""
    return buffer._stacked


def state_of(buffer: Buffer) -> Shard:
    """Returns the state, for checkpoints. Its leaves lead with `[*stacked, *shard_axis]`."""
    return buffer._shard


def from_state(config: Config, state: Shard) -> Buffer:
    """The inverse of `config_of` and `state_of`."""
    return Buffer(_shard=state, _config=config)


def long_arrays(buffer: Buffer) -> Iterator[tuple[int, str, int]]:
    """Yields the leaves that a step must not copy, which need only have a shape.

    Each comes as its number among the leaves, what it holds, and its elements in one shard.
    """
    roles = {"store": "the stored data", "priority": "the priorities", "index": INDEX}
    leading = len(buffer._stacked + buffer._config.shard_axis)
    counters = _COUNTERS_PER_STREAM * buffer._config.local_streams
    rewritten = buffer._shard.sampler._rewritten(buffer._shard.index)
    for number, (path, leaf) in enumerate(jax.tree.leaves_with_path(buffer._shard)):
        role, elements = roles.get(path[0].name), math.prod(leaf.shape[leading:])
        if role == INDEX and (elements <= _SMALL_INDEX or any(leaf is x for x in rewritten)):
            continue
        if role and elements > counters:
            yield number, role, elements


def check_buffer(buffer: Any) -> Config:
    """Accepts one buffer, and returns its config."""
    checks.instance("buffer", buffer, Buffer, "a Buffer from jreplay.init")
    if buffer._stacked:
        raise ValueError(
            f"buffer is a stack of buffers with leading shape {buffer._stacked}. Call this under "
            "jax.vmap, or take one of them with jax.tree.map(lambda x: x[0], buffer)."
        )
    return buffer._config


def check_sampler(sampler: Any, when_full: str) -> Sampler:
    """Accepts a sampler with settings in range, that can work under the rule of this name."""
    choices = "Uniform(), Prioritized(), Ranked(), Recent(...) or one of your own"
    checks.setting("sampler", sampler, Sampler, choices)
    if sampler._uses_ages:
        check_ordered("Recent", when_full)
    if when_full == BY_SCORE and isinstance(sampler, Prioritized):
        raise ValueError(
            "Prioritized draws in proportion to a priority, but a score may be negative. Use "
            'Ranked(), or KeepBest(by="error") if yours never are.'
        )
    return sampler._checked()


def check_ordered(user: str, when_full: str) -> None:
    """Refuses a rule that does not know the ages of its items."""
    if when_full in UNORDERED:
        raise ValueError(
            f"{user} goes by age, but a {when_full} buffer keeps no order among its items. "
            f"Do without {user}, or use when_full=Overwrite()."
        )


def check_needs_no_scores(user: str, when_full: str) -> None:
    """Refuses a rule that needs a score with each item."""
    if when_full == BY_SCORE:
        raise ValueError(
            f'KeepBest(by="score") needs the score of each new item, and {user} has none to give. '
            "Write the items yourself, with add or extend and priority=."
        )


def check_view(view: Any) -> View:
    """Accepts a view with settings in range."""
    views = "Items(), Transitions(), Sequences(...), Chunks(...), Hindsight(...) or Windows(...)"
    checks.setting("view", view, View, views)
    return view._checked()


def check_when_full(when_full: Any) -> WhenFull:
    """Accepts an eviction rule."""
    rules = "Overwrite(), Reservoir(key), KeepBest(by=...) or Reject()"
    checks.setting("when_full", when_full, WhenFull, rules)
    return when_full._checked()


def init(
    example: PyTree,
    capacity: int | float,
    *,
    streams: int | tuple[int, ...] = (),
    view: View = Items(),
    sampler: Sampler = Uniform(),
    when_full: WhenFull = Overwrite(),
    sharding: NamedSharding | None = None,
    layout: str | None = None,
) -> Buffer:
    """Returns an empty buffer.

    Args:
        example: One item, without stream or time axes, of arrays, scalars or `ShapeDtypeStruct`s.
            Only its shapes and dtypes are used. `Items` and `Windows` take any pytree, and the
            other views a `Step`.
        capacity: The slots in all streams together, rounded up to a multiple of their number.
            Under `Items` and `Windows` a slot holds an item. Under the other views it holds an
            observation, so an episode of k steps takes k + 1.
        streams: The writers that step in parallel: `N` environments, or a shape such as
            `(environments, agents)`. Each has its own write head and its own episodes.
        view: What a drawn position becomes: `Items`, `Windows`, `Transitions`, `Sequences`,
            `Chunks` or `Hindsight`.
        sampler: Which positions are drawn: `Uniform`, `Prioritized`, `Ranked`, `Recent`, or a
            `Sampler` of your own.
        when_full: What a write does to a full stream: `Overwrite`, `Reservoir`, `KeepBest` or
            `Reject`.
        sharding: Splits the first stream axis over devices, as in
            `NamedSharding(mesh, PartitionSpec("data"))`.
        layout: Shapes the arrays as for a `"cpu"`, `"gpu"` or `"tpu"`, in place of the device in
            use. This makes the target with which Orbax restores a state from such a device.

    Examples:
        >>> buffer = jreplay.init(
        ...     step, 100_000, streams=16,
        ...     view=jreplay.Transitions(n=3, gamma=0.99), sampler=jreplay.Prioritized(),
        ... )
        >>> print(jreplay.size(buffer))
        0
    """
    view, when_full, shape = check_view(view), check_when_full(when_full), check_streams(streams)
    config = Config(
        Schema.of(view._fields(fields_of(example), when_full)),
        shape,
        check_capacity(capacity, shape, view),
        when_full._name,
        *check_sharding(sharding, shape),
        layout_on(sharding) if layout is None else check_layout(layout),
    )
    settings = view, check_sampler(sampler, config.when_full), when_full
    return on_one_mesh(_init(config, *settings), source=(example, settings))


@functools.partial(jax.jit, static_argnums=0)
def _init(config: Config, *settings: Any) -> Buffer:
    empty = functools.partial(Shard.empty, config)
    shard = on_shards(config, empty, (None, None, None), SHARD)(*settings)
    return labelled(Buffer(_shard=mark_varying(shard), _config=config))


def labelled(buffer: Buffer) -> Buffer:
    """Tells `assert_in_place` of new arrays, in the name of an empty call that is only traced."""
    leaves, first = jax.tree.leaves(buffer), len(buffer._config.shard_axis)
    arrays = (leaves[number] for number, _, _ in long_arrays(buffer))

    def nothing() -> None:
        pass

    nothing.__name__ = " ".join(f"{LABEL}:{x.dtype}{list(x.shape[first:])}" for x in arrays)
    jax.jit(nothing)()
    return buffer
