"""The saved form of a buffer: a description, and parts that are named arrays.

Pickles and a `Memory`'s conversions take a buffer apart with `Source`. They and checkpoints put one
together with `Outline`. Both move a few slots of every stream at a time, to spare memory.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jreplay._base import versions
from jreplay._core.buffer import Buffer, from_state, state_of
from jreplay._core.config import Config
from jreplay._core.shard import Shard
from jreplay._saving import arrays, description, earlier, scalars
from jreplay._saving.placement import Placement
from jreplay._saving.structure import Json
from jreplay._stores.saved import Arrays

MAX_PARTS = 2**16
# A part is a 32nd of the buffer, but worth the fixed cost of a call, and small for each process.
_PARTS, _LEAST_BYTES, _MOST_BYTES = 32, 2**25, 2**28


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Turns off the caller's mesh and JAX's checks for debugging: a stored NaN is no fault."""
    with (
        versions.without_mesh(),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        yield


class Part(NamedTuple):
    """So many slots of every stream, from `start`. The part with none has the streams' counters."""

    name: str
    start: int
    slots: int


def parts_in(content: Json) -> list[Part]:
    """Returns the parts that go with what `Source.describe` gave."""
    slots, width = content["buffer"]["slots"], content["slots_per_part"]
    starts = range(0, slots, width)
    runs = [Part(f"slots-{i}", start, min(width, slots - start)) for i, start in enumerate(starts)]
    return [Part("streams", 0, 0), *runs]


class Source(NamedTuple):
    """A buffer that is being taken apart."""

    placement: Placement
    shard: Shard

    @classmethod
    def of(cls, buffer: Buffer) -> Self:
        placement = Placement.of(buffer)
        return cls(placement, placement.put(state_of(buffer)))

    def describe(self, config: Config, *, with_code: bool = False) -> Json:
        """Returns all but the parts. `config` is theirs, and may have larger leaves than ours."""
        return {
            "buffer": description.describe(from_state(config, self.shard), with_code=with_code),
            "scalars": scalars.describe(self.shard, self.placement),
            "slots_per_part": self._slots_per_part(config),
        }

    def _slots_per_part(self, config: Config) -> int:
        total = sum(leaf.nbytes for leaf in jax.tree.leaves(self.shard))
        total += config.capacity * max(
            config.schema.nbytes - self.placement.config.schema.nbytes, 0
        )
        wanted = min(max(total // _PARTS, _LEAST_BYTES), _MOST_BYTES * self.placement.processes)
        parts = min(max(-(-total // wanted), 1), MAX_PARTS)
        return -(-config.slots // parts)

    def read(self, part: Part) -> Arrays:
        return _extract(self.placement, part.slots, self.shard, np.int32(part.start))

    def outline(self, content: Json, own: description.Classes = ()) -> "Outline":
        """Returns the outline of a copy in the same place."""
        return Outline.of(content, self.placement, self.shard.priority is not None, own)

    def check_loadable(self, content: Json, own: description.Classes = ()) -> None:
        """Rehearses loading on shapes alone, so that a bad checkpoint never replaces a good one."""
        description.check_precision(content["buffer"])
        when_full = self.placement.config.when_full
        if when_full not in arrays.WHEN_FULL:
            raise description.foreign_class("when_full", when_full)
        blank = self.outline(content, own).shapes()
        found, wanted = (shard.replace(index=None) for shard in (self.shard, blank))
        # As text, because JAX finds two structures equal even if their rules' classes differ.
        if str(jax.tree.structure(found)) != str(jax.tree.structure(wanted)):
            raise description.foreign_class("when_full", when_full)
        for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
            if (got.shape, earlier.current_dtype(got.dtype)) != (want.shape, want.dtype):
                raise ValueError(
                    f"buffer has an array {got.dtype}{list(got.shape)} where init made "
                    f"{want.dtype}{list(want.shape)}, so it could not be loaded. Leave the buffer "
                    "out of any jax.tree.map that casts or slices your state."
                )


class Outline(NamedTuple):
    """A buffer that is being put together: all but its parts."""

    placement: Placement
    has_priorities: bool
    scalars: Arrays

    @classmethod
    def of(
        cls,
        content: Json,
        placement: Placement,
        has_priorities: bool,
        own: description.Classes = (),
    ) -> Self:
        """Takes what `Source.describe` gave, and the user's own classes of the settings in it."""
        known = scalars.rebuild(content["scalars"], content["buffer"], placement, own)
        return cls(placement, has_priorities, placement.put(known) if placement.sharding else known)

    def with_config(self, config: Config) -> Self:
        return self._replace(placement=dataclasses.replace(self.placement, config=config))

    def shapes(self) -> Shard:
        return _blank.eval_shape(*self)

    def shapes_of(self, parts: list[Part]) -> dict[str, Arrays]:
        """Returns the shapes that the arrays of each part must have."""
        shapes = self.shapes()
        by_length = {
            slots: _extract.eval_shape(self.placement, slots, shapes, np.int32(0))
            for slots in {part.slots for part in parts}
        }
        return {part.name: by_length[part.slots] for part in parts}

    def filled(self, parts: list[Part], read: Callable[[Part], Arrays | None]) -> Buffer:
        """Returns the buffer with what `read` gives for each part. None leaves it blank."""
        shard = _blank(*self)
        for part in parts:
            if (arrays := read(part)) is not None:
                shard = _insert(self.placement, part.slots, shard, arrays, np.int32(part.start))
            del arrays
            jax.block_until_ready(shard)  # Or the next part would be read while this one is held.
        return from_state(self.placement.config, _reindex(self.placement, shard))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _extract(placement: Placement, number: int, shard: Shard, start: Any) -> Arrays:
    def local(shard: Shard, _: None) -> Arrays:
        return arrays.read_slots(shard, start, number) if number else shard.stream_arrays()

    return placement.each(local, shard)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _insert(placement: Placement, number: int, shard: Shard, part: Arrays, start: Any) -> Shard:
    def local(shard: Shard, part: Arrays) -> Shard:
        if number:
            return arrays.write_slots(shard, part, start)
        return shard.with_stream_arrays(part)

    return placement.each(local, shard, part)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _blank(placement: Placement, has_priorities: bool, known: Arrays) -> Shard:
    return placement.each(lambda x, _: arrays.blank(placement.config, x, has_priorities), known)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _reindex(placement: Placement, shard: Shard) -> Shard:
    return placement.each(lambda shard, _: shard.reindexed(placement.config.layout), shard)
