"""One device's part of a buffer: the one place where views meet samplers.

Everything here is traced, and takes arguments that are already checked. Below this file, the
streams lie along one axis.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base.peers import Peers, mark_varying
from jreplay._base.pytree import PyTree, static
from jreplay._base.records import Batch, Entries, Stats
from jreplay._base.schema import FLAG, Schema, Shape
from jreplay._core.config import Config
from jreplay._core.ids import Ids
from jreplay._kernels import (
    NOWHERE,
    Changes,
    Layout,
    apply_at,
    count,
    index_where,
    iota,
    is_last,
    largest_and_counts,
    put_largest,
    put_scalars,
    running_max,
    take,
)
from jreplay._samplers.base import Draw, Sampler
from jreplay._stores.base import Store
from jreplay._stores.columns import with_layout
from jreplay._stores.eviction import NO_SCORE, WhenFull
from jreplay._stores.ring import Ring, WriteResult
from jreplay._stores.saved import Saved, elsewhere, nested, per_slot
from jreplay._stores.table import Table
from jreplay._stores.tape import Tape
from jreplay._views.base import View

COUNTERS = ("stale_ids", "nonfinite_priorities", "misfits", "rejected")
_MOST = 2**31 - 1


def _refresh(index: Any, inputs: tuple[Sampler, Ids], position: jax.Array) -> Any:
    sampler, ids = inputs
    entries = ids.entries_at(position, ids.ring.is_ready(position))
    return sampler._refresh(index, position, entries, is_update=False)


def _as_flags(mask: jax.Array | None, shape: Shape) -> jax.Array:
    return jnp.ones(shape, bool) if mask is None else mask.reshape(shape).astype(bool)


def _as_items(
    schema: Schema, lead: Shape, leaves: list[Any], mask: Any
) -> tuple[PyTree, jax.Array, jax.Array | None]:
    """Returns items and their mask, both `[*lead]`, and which of them do not fit, if any may."""
    pairs = zip(schema.fields, leaves, strict=True)
    items, lost = schema.cast([leaf.reshape(lead + field.shape) for field, leaf in pairs], 2)
    if mask is not None and (is_unclear := FLAG.misfits(mask.reshape(lead))) is not None:
        lost = is_unclear if lost is None else lost | is_unclear
    mask = _as_flags(mask, lead)
    return items, mask, None if lost is None else lost & mask


class Shard(Saved):
    """The state of a buffer. Its methods are the verbs, without the checks."""

    view: View = elsewhere()
    sampler: Sampler = elsewhere()
    store: Store = nested()
    priority: jax.Array | None = per_slot("priority")
    """`float32[positions]`, raw. None until a sampler or the rule needs them."""
    index: Any = elsewhere()
    """What the sampler draws from. It follows from the priorities and the ring."""
    max_priority: jax.Array = elsewhere()
    ignored: jax.Array = elsewhere()
    """`int32[len(COUNTERS)]`."""
    peers: Peers = static()

    @classmethod
    def empty(cls, config: Config, view: View, sampler: Sampler, when_full: WhenFull) -> Self:
        streams, slots, peers = config.local_streams, config.slots, config.peers
        rule = when_full._rule(peers.index() * streams + iota(streams), slots)
        store = view._store(config.schema.tree(), streams, slots, rule)
        has_priorities = sampler._uses_priorities or rule.uses_priorities
        return cls(
            view=view,
            sampler=sampler,
            store=with_layout(store, config.layout),
            priority=jnp.ones(streams * slots, jnp.float32) if has_priorities else None,
            index=sampler._empty(store.ring, config.layout),
            max_priority=jnp.float32(1),
            ignored=jnp.zeros(len(COUNTERS), jnp.int32),
            peers=peers,
        )

    @property
    def ids(self) -> Ids:
        store = self.store
        return Ids(ring=store.ring, rule=store.rule, priority=self.priority, peers=self.peers)

    @property
    def uses_priorities(self) -> bool:
        """Otherwise those that users give are ignored, and any that are stored stay as they are."""
        return self.sampler._uses_priorities or self.store.rule.uses_priorities

    def _as_priorities(self, given: jax.Array, shape: Shape) -> jax.Array:
        priority = lax.stop_gradient(given).astype(jnp.float32).reshape(shape)
        return priority if self.store.rule.has_scores else jnp.abs(priority)

    def counted(self, **amounts: jax.Array | int) -> Self:
        """Adds to the counters, which stop at their largest value."""
        if all(isinstance(amount, int) and amount == 0 for amount in amounts.values()):
            return self
        counter, extra = iota(len(COUNTERS)), jnp.zeros_like(self.ignored)
        for name, amount in amounts.items():
            extra += jnp.where(counter == COUNTERS.index(name), jnp.asarray(amount, jnp.int32), 0)
        return self.replace(ignored=self.ignored + jnp.minimum(extra, _MOST - self.ignored))

    def _refreshed(self, touched: jax.Array | None, changes: Changes | None = None) -> Self:
        """Tells the sampler the present state of these positions, or of those that changed."""
        if touched is None or not self.sampler._uses_priorities:
            return self
        inputs = self.sampler, self.ids
        return self.replace(index=apply_at(_refresh, self.index, inputs, touched, changes))

    def _refreshed_ready(self, position: jax.Array, *, is_update: bool) -> Self:
        """`_refreshed`, for positions `[K]` that are all ready or `NOWHERE`."""
        if not self.sampler._uses_priorities:
            return self
        entries = self.ids.entries_at(position)
        index = self.sampler._refresh(self.index, position, entries, is_update=is_update)
        return self.replace(index=index)

    def reindexed(self, layout: Layout) -> Self:
        """Builds the sampler's index, and the rule's, from the raw priorities."""
        ring = self.store.ring
        index = mark_varying(self.sampler._empty(ring, layout), like=ring.held)
        store = self.store.with_rule(self.store.rule.reindexed(ring, self.priority))
        position = iota(ring.positions)
        if (
            self.sampler._is_user_written()
        ):  # Its law may give mass to any position that it is shown.
            position = jnp.where(ring.is_ready(position), position, NOWHERE)
        return self.replace(store=store, index=index)._refreshed(position)

    def write(
        self,
        leaves: list[Any],
        mask: Any,
        priority: Any,
        only: Any = None,
        *,
        schema: Schema,
        steps: int,
    ) -> Self:
        """Stores so many items in each stream. For a single one, the time axis may be missing.

        Every shard may instead get all items of `only` some streams, and finds its own among them.
        """
        initial = self.sampler._initial_priority(self.index, self.peers)
        # Such a default can change at every step, unless all new items take it and show at once.
        is_constant = initial is None or (priority is None and isinstance(self.store, Table))
        if steps > 1 and not is_constant:

            def one(shard: Self, step: tuple[Any, Any, Any]) -> tuple[Self, None]:
                return shard.write(*step, only, schema=schema, steps=1), None

            return lax.scan(one, self, (leaves, mask, priority))[0]
        store = self.store
        if only is not None:
            only -= self.peers.index() * store.ring.streams
            is_own = (only >= 0) & (only < store.ring.streams)
            store, mask = store.narrowed(only), _as_flags(mask, (steps, len(only))) & is_own
        items, mask, lost = _as_items(schema, (steps, store.ring.streams), leaves, mask)
        cuts = self.view._cuts(store, items, mask, lost)
        mask = mask if lost is None else mask & ~lost
        offered = (
            self._priorities(mask, priority, initial)[1] if store.rule.uses_priorities else None
        )
        store, written = store.write(items, mask, cuts, offered)
        if only is not None:
            store = self.store.widened(store, jnp.where(is_own, only, NOWHERE))
        misfits = (0 if cuts is None else cuts.breaks) + (0 if lost is None else count(lost))
        shard = self.replace(store=store).counted(rejected=written.rejected, misfits=misfits)
        return shard._prioritized(written, priority, initial, before=self.store.ring)

    def _prioritized(self, written: WriteResult, priority: Any, initial: Any, before: Ring) -> Self:
        """Gives the new entries their priorities, and tells the sampler what the write changed."""
        if self.priority is None:
            return self
        shard, priority = self._priorities(written.admitted, priority, initial)
        shard = shard.replace(priority=put_scalars(self.priority, written.position, priority))
        if written.touched is None:
            return shard._refreshed_ready(written.position.reshape(-1), is_update=False)
        changes = self.store.ring.changes_since(before, steps=len(written.position))
        return shard._refreshed(written.touched, changes)

    def _priorities(
        self, admitted: jax.Array, given: Any, initial: jax.Array | None
    ) -> tuple[Self, jax.Array]:
        """Returns the priorities `[T, streams]` of new items, and raises the maximum.

        NaN and infinity get the default from before their step, unless that would evict an item.
        """
        if given is None or not self.uses_priorities:
            return self, jnp.full(admitted.shape, self.max_priority if initial is None else initial)
        priority = self._as_priorities(given, admitted.shape)
        finite = jnp.isfinite(priority)
        accepted = jnp.where(admitted & finite, priority, 0)
        default, largest = running_max(self.max_priority, self.peers.max(jnp.max(accepted, axis=1)))
        shard = self.replace(max_priority=largest)
        shard = shard.counted(nonfinite_priorities=count(admitted & ~finite))
        if self.store.rule.uses_priorities:
            return shard, jnp.where(finite, priority, NO_SCORE if self.store.rule.has_scores else 0)
        return shard, jnp.where(finite, priority, default[:, None] if initial is None else initial)

    def breaks(self, leaves: list[Any], mask: Any, schema: Schema, steps: int) -> jax.Array:
        """Flags the steps `[T, streams]` of a `write` that would not join the open episode."""
        assert isinstance(self.store, Tape)
        items, mask, _ = _as_items(schema, (steps, self.store.ring.streams), leaves, mask)
        return self.store.cuts(items, mask, None, check_joins=True).before

    def update(self, id: jax.Array, priority: jax.Array) -> Self:
        """Every shard gets all ids, and finds its own among them."""
        if self.priority is None or not self.uses_priorities:
            return self
        id, priority = id.reshape(-1, 2), self._as_priorities(priority, (-1,))
        named = self.ids.is_own(id)
        position = self.ids.position_of(id)
        fresh = position != NOWHERE
        finite = jnp.isfinite(priority)
        position = index_where(fresh & finite, position)
        priority = jnp.where(fresh & finite, priority, 0)
        stored = put_largest(self.priority, position, priority)
        flags = named & ~fresh, fresh & ~finite
        largest, stale, nonfinite = largest_and_counts(self.max_priority, priority, *flags)
        rule = self.store.rule.reprioritized(self.store.ring, position, take(stored, position))
        shard = self.replace(
            store=self.store.with_rule(rule), priority=stored, max_priority=self.peers.max(largest)
        )
        shard = shard._refreshed_ready(position, is_update=True)
        return shard.counted(stale_ids=stale, nonfinite_priorities=nonfinite)

    def sample(self, key: jax.Array, beta: Any, overrides: dict[str, Any], shape: Shape) -> Batch:
        """Draws this shard's part of a batch of the shape `(B,)`, or of `(K, B)`."""
        if len(shape) > 1:
            keys = jax.random.split(key, shape[0])
            return jax.vmap(lambda key: self.sample(key, beta, overrides, shape[1:]))(keys)
        size = shape[0] // self.peers.count
        if self.peers.axes:
            key = jax.random.fold_in(key, self.peers.index())
        draw = self.sampler._draw(self.index, self.store.ring, key, size, beta, self.peers)
        if (is_possible := self.view._can_read(**overrides)) is not None:
            draw = draw._replace(valid=draw.valid & is_possible)
        return self._batch(draw, jax.random.fold_in(key, 0), overrides)

    def read(self, id: jax.Array, key: Any) -> Batch:
        """Every shard gets all ids, and returns all rows."""
        return self.peers.merge(self._certain(self.ids.position_of(id.reshape(-1, 2)), key))

    def rewrite(
        self, id: jax.Array, mask: jax.Array, values: PyTree, lost: jax.Array | None
    ) -> Self:
        """Every shard gets all ids `[B]`, and a mask `[B, *window]`. The rest is flat."""
        position = self.ids.position_of(id)
        row = jnp.where(mask, self.view._rows(self.store, position), NOWHERE).reshape(-1)
        misfits: jax.Array | int = 0
        if lost is not None:
            misfits, row = count(lost & (row != NOWHERE)), jnp.where(lost, NOWHERE, row)
        named = self.ids.is_own(id) & mask.reshape(len(id), -1).any(axis=1)
        shard = self.replace(store=self.store.rewrite(index_where(is_last(row), row), values))
        return shard.counted(stale_ids=count(named & (position == NOWHERE)), misfits=misfits)

    def entries(self, id: jax.Array | None = None) -> Entries:
        """Describes this shard's positions, or these ids on whichever shard they are."""
        if id is not None:
            return self.peers.merge(self.ids.entries_at(self.ids.position_of(id.reshape(-1, 2))))
        position = self.store.listed_positions()
        return self.ids.entries_at(jnp.where(self.store.ring.is_ready(position), position, NOWHERE))

    def chances(self) -> jax.Array:
        """The probability with which a row of a batch is each of this shard's `entries`."""
        ring = self.store.ring
        mass = self.sampler._masses(self.index, ring, self.priority)
        mass = jnp.where(ring.is_ready(iota(ring.positions)), mass, 0)
        chance = mass / jnp.where(mass.sum() > 0, mass.sum(), 1) / self.peers.count
        position = self.store.listed_positions()
        return jnp.where(position == NOWHERE, 0, take(chance, position))

    def newest(self, number: int) -> jax.Array:
        """Every shard returns the ids `[number * streams, 2]` of all shards' streams."""
        ring = self.store.ring
        stream = iota(ring.streams * self.peers.count)[None] - self.peers.index() * ring.streams
        offset = take(ring.ready, stream) - 1 - iota(number)[:, None]
        found = (stream >= 0) & (stream < ring.streams) & (offset >= 0)
        position = jnp.where(found, ring.position_at(stream, offset), NOWHERE)
        return self.peers.merge(self.ids.identify(position.reshape(-1))[0])

    def shift(self, id: jax.Array, steps: jax.Array, reach: int) -> tuple[jax.Array, jax.Array]:
        """Every shard gets all ids `[B, 2]`, and returns all rows."""
        ring, position = self.store.ring, self.ids.position_of(id)
        found, offset = position != NOWHERE, ring.offset_of(position)
        last = take(ring.ready, ring.stream_of(position)) - 1
        steps = jnp.where(found, jnp.clip(steps, -offset, last - offset), 0)
        steps = self.store.neighbours(position, steps, reach)
        # The entries of a stream have consecutive serial numbers.
        moved = jnp.stack([id[:, 0], id[:, 1] + steps.astype(jnp.uint32)], axis=1)
        return self.peers.merge((jnp.where(found[:, None], moved, 0), steps))

    def _batch(self, draw: Draw, key: Any, overrides: dict[str, Any]) -> Batch:
        position = index_where(draw.valid, draw.position)
        id, stream = self.ids.identify(position)
        return Batch(
            data=self.view._read(self.store, position, key, **overrides),
            id=id,
            stream=stream,
            probability=jnp.where(draw.valid, draw.probability, 0),
            weight=jnp.where(draw.valid, draw.weight, 0),
            valid=position != NOWHERE,
        )

    def _certain(self, position: jax.Array, key: Any = None) -> Batch:
        """A batch of rows that were asked for, and not drawn."""
        one = jnp.float32(1)
        return self._batch(Draw(position, position != NOWHERE, one, one), key, {})

    def pop(self, number: int) -> tuple[Self, Batch]:
        store, position = self.store.pop(number)
        return self.replace(store=store)._refreshed(position), self._certain(position)

    def truncate(self, mask: jax.Array | None) -> Self:
        store, touched = self.store.truncate(_as_flags(mask, (self.store.ring.streams,)))
        changes = store.ring.changes_since(self.store.ring, steps=1)
        return self.replace(store=store)._refreshed(touched, changes)

    def cleared(self, layout: Layout) -> Self:
        store = self.store.cleared()
        return self.replace(
            store=store.with_rule(store.rule.reindexed(store.ring, self.priority)),
            index=self.sampler._empty(self.store.ring, layout),
            max_priority=jnp.ones_like(self.max_priority),
        )

    def resized(self, slots: int, keep_ids: bool, layout: Layout) -> Self:
        shard, store = self, self.store
        if (keep := store.rule.survivors(store.ring, self.priority, slots)) is not None:
            assert isinstance(store, Table)
            shard = self._moved(*store.keeping(keep))
        store, source = shard.store.resized(slots)
        if not keep_ids:
            store = store.replace(ring=store.ring.renumbered())
        return shard._moved(store, source).reindexed(layout)

    def without(self, id: jax.Array, layout: Layout) -> Self:
        """Every shard gets all ids `[B, 2]`, and finds its own among them."""
        position = self.ids.position_of(id)
        shard = self.counted(stale_ids=count(self.ids.is_own(id) & (position == NOWHERE)))
        return shard._moved(*self.store.without(position)).reindexed(layout)

    def _moved(self, store: Store, source: jax.Array) -> Self:
        """Takes a store whose entries were at the positions `source`. The index is left behind."""
        priority = None if self.priority is None else take(self.priority, source)
        return self.replace(store=store, priority=priority)

    def taking_over(self, old: Self, slots: jax.Array, layout: Layout) -> Self:
        """Finishes a shard that was dealt data: it gets all else of the old one but its ids."""
        store = self.store.taking_over(old.store, slots)
        unused = self.peers.max(jnp.max(old.store.ring.renumbered().serial))
        store = store.replace(ring=store.ring.replace(serial=store.ring.serial + unused))
        return old.replace(store=store, priority=self.priority).reindexed(layout)

    def with_sampler(self, sampler: Sampler, layout: Layout) -> Self:
        priority = self.priority
        if priority is None and sampler._uses_priorities:
            priority = jnp.full(self.store.ring.positions, self.max_priority)
        return self.replace(sampler=sampler, priority=priority).reindexed(layout)

    def with_layout(self, layout: Layout) -> Self:
        return self.replace(store=with_layout(self.store, layout)).reindexed(layout)

    def size(self) -> jax.Array:
        return self.peers.sum(self.store.ring.size())

    def is_full(self) -> jax.Array:
        return self.peers.max(jnp.max(self.store.space())) == 0

    def stats(self) -> Stats:
        ignored = self.ignored
        if self.peers.axes:  # Summed in halves, so that the total saturates too.
            high, low = self.peers.sum(ignored >> 16), self.peers.sum(ignored & 0xFFFF)
            high += low >> 16
            ignored = jnp.where(high >= 1 << 15, _MOST, (high << 16) | (low & 0xFFFF))
        counts = dict(zip(COUNTERS, ignored, strict=True))
        initial = self.sampler._initial_priority(self.index, self.peers)
        default = self.max_priority if initial is None else initial
        return Stats(size=self.size(), max_priority=default, **counts)
