"""The static facts about a buffer, and the checks of the arguments that set them."""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, Sharding

from jreplay._base import checks, versions
from jreplay._base.peers import Peers
from jreplay._base.pytree import PyTree
from jreplay._base.schema import Schema, Shape
from jreplay._kernels import Layout, ceil_div
from jreplay._stores.keep_best import BY_SCORE
from jreplay._views.base import View


@dataclasses.dataclass(frozen=True)
class Config:
    """What is known of a buffer when tracing. A sharded one's leaves lead with `[shards]`."""

    schema: Schema
    streams: Shape
    slots: int
    when_full: str
    mesh: Mesh | None = None
    peers: Peers = Peers()
    layout: Layout = Layout.CPU
    """The default is also that of pickles from before there were several layouts."""

    @property
    def capacity(self) -> int:
        return math.prod(self.streams) * self.slots

    @property
    def has_scores(self) -> bool:
        """Whether the priorities are the user's scores, and no learner's errors."""
        return self.when_full == BY_SCORE

    @property
    def local_streams(self) -> int:
        return math.prod(self.streams) // self.peers.count

    @property
    def shard_axis(self) -> Shape:
        """The leading axes that every leaf has because of sharding."""
        return () if self.mesh is None else (self.peers.count,)

    def check_divides(self, name: str, total: int) -> None:
        """Refuses a number of rows that the shards cannot draw in equal parts."""
        if total % self.peers.count:
            raise ValueError(
                f"{name} must be a multiple of the buffer's {self.peers.count} shards, "
                f"got {total}: each device draws an equal share."
            )

    def check_whole(self, name: str, values: PyTree) -> None:
        """Refuses traced arrays split along explicit mesh axes, if the buffer is not sharded."""
        for leaf in jax.tree.leaves(values) if self.mesh is None else ():
            if any(axes is not None for axes in jax.typeof(leaf).sharding.spec):
                raise ValueError(
                    f"{name} is split over devices, as {jax.typeof(leaf)}, but the buffer is not. "
                    "Pass sharding to init, or gather the array with jax.sharding.reshard."
                )


def layout_on(sharding: Sharding | None) -> Layout:
    """Returns the layout for these devices, or for the one that new arrays go to."""
    is_abstract = isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh)
    return Layout.of(None if sharding is None or is_abstract else next(iter(sharding.device_set)))


def check_layout(layout: Any) -> Layout:
    """Accepts the name of a layout."""
    return Layout(checks.one_of("layout", layout, *(known.value for known in Layout)))


def check_streams(streams: Any) -> Shape:
    """Accepts a number of streams or a shape."""
    axes = streams if isinstance(streams, tuple | list) else (streams,)
    shape = tuple(checks.whole_number("streams", axis, most=checks.MAX_STREAMS) for axis in axes)
    checks.whole_number("The product of streams", math.prod(shape), most=checks.MAX_STREAMS)
    return shape


def check_capacity(capacity: Any, streams: Shape, view: View) -> int:
    """Returns the slots that each stream gets."""
    total, number = checks.whole_number("capacity", capacity), math.prod(streams)
    slots, least = ceil_div(total, number), view._least_slots()
    if slots < least:
        raise ValueError(
            f"capacity={total} leaves {slots} slots for each of {number} streams, but one window "
            f"of {view} needs {least}. Use a capacity of at least {least * number}."
        )
    if slots * number >= 1.25 * checks.MAX_CAPACITY:
        raise ValueError(
            f"capacity={total} rounds up to {slots * number:,} for {number:,} streams, far above "
            f"{checks.MAX_CAPACITY:,}. Use fewer streams."
        )
    return slots


def check_sharding(sharding: Any, streams: Shape) -> tuple[Mesh | None, Peers]:
    """Returns the mesh and the axes of it that the first stream axis is split along."""
    if sharding is None:
        return None, Peers()
    wanted = 'a NamedSharding such as NamedSharding(mesh, PartitionSpec("data"))'
    checks.instance("sharding", sharding, NamedSharding, wanted)
    first, *rest = tuple(sharding.spec) or (None,)
    if first is None or any(axis is not None for axis in rest):
        raise ValueError(
            f"sharding must split the first stream axis and no other, got {sharding.spec}. "
            f"Pass {wanted}."
        )
    axes = first if isinstance(first, tuple) else (first,)
    versions.check_explicit_meshes(sharding.mesh)
    if len({axis in versions.axes_of(sharding.mesh, AxisType.Explicit) for axis in axes}) > 1:
        raise ValueError(
            f"sharding splits the streams along {axes}, of which some are explicit mesh axes and "
            "some automatic. Give them one AxisType."
        )
    shards = math.prod(sharding.mesh.shape[axis] for axis in axes)
    if not streams or streams[0] % shards:
        raise ValueError(
            f"The first axis of streams must be a multiple of the {shards} shards, got "
            f"streams={streams}: each device keeps whole streams."
        )
    return sharding.mesh, Peers(axes, shards)
