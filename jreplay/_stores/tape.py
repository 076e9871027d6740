"""The store of episodes: one row per observation, so that each is stored once.

    obs      a0   a1   a2   b0   b1   b2       two episodes; the second is still open
    step     x    x    .    x    x    .        action, reward and extras leave this observation
    first    x    .    .    x    .    .
                                      ^ head

An entry of the ring points at a row where a window may start. Rows without a step have no entry,
so the samplers never meet a hole.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base.pytree import PyTree, static
from jreplay._base.records import Step
from jreplay._kernels import (
    NOWHERE,
    Cursor,
    ceil_div,
    count,
    count_while,
    first_true,
    iota,
    longest_run,
    put,
    put_all,
    put_counters,
    put_distinct,
    put_scalars,
    running_max,
    running_sum,
    take,
    wrap,
)
from jreplay._stores.columns import Columns
from jreplay._stores.cuts import Cuts, find_cuts
from jreplay._stores.reel import Reel
from jreplay._stores.ring import Ring, WriteResult, packed
from jreplay._stores.saved import data, per_slot, per_stream

# The bits of a row's marks. ORIGIN is a stream's very first row.
STEP, TERMINATED, TRUNCATED, FIRST, ORIGIN = 1, 2, 4, 8, 16


def has(marks: jax.Array, bit: int) -> jax.Array:
    """Whether the bit is set."""
    return (marks & bit) != 0


def _bit(flag: jax.Array, bit: int) -> jax.Array:
    return flag.astype(jnp.uint8) * bit


@dataclasses.dataclass(frozen=True)
class Extent:
    """The rows that a view reads around an entry's own."""

    ahead: int
    """The steps, counting its own, that an entry waits for."""
    behind: int = 0
    frames: int = 1
    stride: int = 1
    crosses: bool = False
    """Whether windows run through episode ends. Stacks of frames never do."""
    full: bool = False
    """Whether only the windows that lie whole inside an episode have an entry."""

    @property
    def back(self) -> int:
        return self.behind + self.frames - 1

    def entries_in(self, rows: int) -> int:
        """The most entries that so many consecutive rows of one window can have."""
        # Across episode ends, each episode of one step has an entry and takes two rows.
        spacing = min(self.stride, 2) if self.crosses else self.stride
        return ceil_div(rows, spacing)

    @property
    def earliest(self) -> int:
        """The least time in an episode at which a step may have an entry."""
        return self.behind if self.full else 0

    def entries_before(self, time: Any) -> Any:
        """The entries that an episode's steps get before this time, which may be negative."""
        entries = ceil_div(time, self.stride) - ceil_div(self.earliest, self.stride)
        return jnp.maximum(entries, 0) if isinstance(entries, jax.Array) else max(entries, 0)

    def entries_of(self, steps: int) -> int:
        """The entries that stay of an episode that has ended after so many steps."""
        return self.entries_before(steps - self.ahead + 1 if self.full else steps)


class TapeCensus(NamedTuple):
    """The episodes on a tape. Every array leads with `[streams]`."""

    stored: jax.Array
    marks: jax.Array
    """`[streams, rows]`, oldest first."""
    elapsed: jax.Array
    has_entries: jax.Array
    oldest_entry_age: jax.Array
    newest_obs: PyTree


class Tape(Reel):
    """The rows are observations, each with the step that leaves it, if there is one."""

    obs: Columns = data("obs")
    reward: Columns = data("reward")
    other: Columns = data(("action", "extras"))
    """The action and the extras."""
    marks: jax.Array = per_slot("marks")
    """`uint8[rows + 1]`, padded like a column."""
    anchor: jax.Array = per_slot("entry_clock")
    """`uint32[positions]`: the clock when the entry's row was written. Unlike a row index, this
    also tells whether the row has been overwritten since."""
    clock: jax.Array = per_stream("clock")
    """`uint32[streams]`: the rows ever written. It wraps; only differences are used."""
    head: jax.Array = per_stream("newest_row")
    stored: jax.Array = per_stream("rows")
    elapsed: jax.Array = per_stream("episode_steps")
    """`int32[streams]`: the steps of the open episode, less any whole strides past one window."""
    extent: Extent = static()

    @classmethod
    def empty(cls, fields: Step, streams: int, rows: int, extent: Extent) -> Self:
        total, zeros = streams * rows, jnp.zeros(streams, jnp.int32)
        return cls(
            ring=Ring.empty(streams, rows, waits=extent.ahead > 1),
            obs=Columns.zeros(fields.obs, total),
            reward=Columns.zeros(fields.reward, total),
            other=Columns.zeros((fields.action, fields.extras), total),
            marks=jnp.zeros(total + 1, jnp.uint8),
            anchor=jnp.zeros(total, jnp.uint32),
            clock=jnp.zeros(streams, jnp.uint32),
            head=zeros + (rows - 1),
            stored=zeros,
            elapsed=zeros,
            extent=extent,
        )

    # Reading

    def cursor(self, position: jax.Array) -> Cursor:
        """The rows of these entries; not valid for `NOWHERE`."""
        stream = self.ring.stream_of(position)
        clock_at_row_zero = self.clock - self.head.astype(jnp.uint32)
        row = (take(self.anchor, position) - take(clock_at_row_zero, stream)).astype(jnp.int32)
        return Cursor.at(stream, row, position != NOWHERE, self.ring.slots)

    def marks_at(self, cursor: Cursor) -> jax.Array:
        return take(self.marks, cursor.flat())

    def _marked(self, bit: int, cursor: Cursor, rows: int, step: int = 1) -> jax.Array:
        """Flags which of so many rows from the cursor on have the mark, along a new last axis."""
        span, _ = cursor.span(0, rows, step)
        return has(self.marks_at(span), bit)

    def steps_from(self, cursor: Cursor, most: int) -> jax.Array:
        """How many stored steps of its episode start at the cursor, up to `most`."""
        return first_true(~self._marked(STEP, cursor, most))

    def neighbours(self, position: jax.Array, steps: jax.Array, reach: int) -> jax.Array:
        ring, stride, sign = self.ring, self.extent.stride, jnp.sign(steps)
        start = ring.stream_of(position) * ring.slots
        entry = sign, start, position - start, take(self.anchor, position)

        def rows_to(i: jax.Array, sign: Any, start: Any, slot: Any, anchor: Any) -> jax.Array:
            """The rows from an entry's to that of the one `i + 1` entries away."""
            other = start + wrap(slot + sign * (i + 1), ring.slots)
            return sign * (take(self.anchor, other) - anchor).astype(jnp.int32)

        if stride == 1:  # Every episode's end adds a row without an entry.
            return sign * count_while(
                lambda i, *x: rows_to(i, *x) == i + 1, abs(steps), reach, *entry
            )

        def is_step(i: jax.Array, sign: Any, start: Any, row: Any) -> jax.Array:
            return has(take(self.marks, start + wrap(row + sign * (i + 1), ring.slots)), STEP)

        # A short episode may take just the rows of a stride, so here only the marks show its end.
        cursor, most = self.cursor(position), ring.slots // stride
        limit, most = jnp.minimum(abs(steps), most) * stride, max(min(reach, most), 1) * stride
        rows = longest_run(is_step, limit, most, sign, cursor.start, cursor.row)
        steps = jnp.minimum(abs(steps), rows // stride)
        return sign * count_while(
            lambda i, rows, *x: rows_to(i, *x) <= rows, steps, reach, rows, *entry
        )

    def observe(self, cursor: Cursor, stack: int | None = None, pad: str = "zero") -> PyTree:
        """The observations at the cursor, each with the frames before it if `stack` is set."""
        if stack is not None:
            available = first_true(self._marked(FIRST, cursor, stack - 1, step=-1))
            cursor, distance = cursor.span(1 - stack, stack)
            too_early = -distance - available[..., None]
            if pad == "reset":
                cursor = cursor.moved(jnp.maximum(too_early, 0))
            else:
                cursor = cursor.only(too_early <= 0)
        return self.obs.read(cursor.indices())

    def _newest_obs(self) -> PyTree:
        return self.obs.read(self._newest().flat())

    def oldest_first(self) -> tuple[jax.Array, jax.Array]:
        ring, marks = self.ring, self.census().marks
        offset, position = ring.band(0, ring.slots)
        newest = ring.starts() + self.stored - 1
        row = jnp.where(offset < ring.held[None], newest[None] - self._age(position), NOWHERE)
        by_row = put_distinct(jnp.full_like(position, NOWHERE).reshape(-1), row, position)
        return by_row.reshape(marks.shape), has(marks, STEP)

    def census(self) -> TapeCensus:
        return TapeCensus(
            stored=self.stored,
            marks=self.marks_at(self._last_rows(self.ring.slots)),
            elapsed=self.elapsed,
            has_entries=self.ring.held > 0,
            oldest_entry_age=self._age(self.ring.band(0, 1)[1])[0],
            newest_obs=self._newest_obs(),
        )

    def listing(self, n: jax.Array) -> tuple[Step, jax.Array]:
        cursor = self._oldest().nth(self.stored, n)
        row = cursor.flat()
        marks = take(self.marks, row)
        # The last step of an open episode is marked too, or the next stream would continue it.
        is_last = has(marks, STEP) & ~has(self.marks_at(cursor.moved(1)), STEP)
        action, extras = self.other.read(row)
        steps = Step(
            obs=self.obs.read(row),
            action=action,
            reward=self.reward.read(row),
            next_obs=self.obs.read(cursor.moved(1).flat()),
            terminated=has(marks, TERMINATED),
            truncated=has(marks, TRUNCATED) | (is_last & ~has(marks, TERMINATED)),
            extras=extras,
        )
        return steps, has(marks, STEP)

    # Writing

    def cuts(self, items: Step, mask: jax.Array, lost: jax.Array | None, check_joins: bool) -> Cuts:
        newest = self._newest_obs() if check_joins else None
        return find_cuts(items, mask, lost, self.elapsed > 0, newest)

    def write(
        self, items: Step, mask: jax.Array, cuts: Cuts | None, priority: jax.Array | None
    ) -> tuple[Self, WriteResult]:
        """Stores steps `[T, streams]` with one scatter per array.

        Say that a stream's head is the row of observation a1, in an open episode. It is given the
        steps a1 -> a2, which ends the episode, then b0 -> b1 and b1 -> b2:

            step        a1->a2   b0->b1   b1->b2
            time          1        0        1        its index in its episode
            added         1        3        4        the rows added, up to its next_obs
            here        head    head + 2  head + 3   gets its obs, action, reward and marks
            ahead     head + 1   NOWHERE  head + 4   gets its next_obs, and zeros for the rest

        The second step has no `ahead`, because the third step's obs takes that row.
        """
        truncated, elapsed = items.truncated, self.elapsed
        if cuts is not None:
            truncated, elapsed = truncated | cuts.after, jnp.where(cuts.stored, 0, elapsed)
        ends = mask & (items.terminated | truncated)
        time, elapsed = self._episode_time(elapsed, mask, ends)
        # A step adds its next_obs to the tape, and an episode's first step its obs as well.
        first = mask & (time == 0)
        added = running_sum(mask.astype(jnp.int32) + first.astype(jnp.int32))
        total = added[-1]
        here = self._new_rows(added - 1, total, mask)
        # Two writes to one row must be avoided, because an accelerator lets either win.
        ahead = self._new_rows(added, total, ends | (mask & (added == total[None])))
        marks = (
            STEP
            | _bit(items.terminated, TERMINATED)
            | _bit(truncated, TRUNCATED)
            | _bit(first, FIRST)
            | _bit((self.stored[None] == 0) & (added == 2), ORIGIN)
        )
        new_marks = [(here, marks), (ahead, jnp.zeros_like(marks))]
        if cuts is not None:
            last_step = self._last_step(cuts.stored & (total + 1 < self.ring.slots))[None]
            new_marks.insert(0, (last_step, take(self.marks, last_step) | TRUNCATED))
        admitted = mask & (lax.rem(time, jnp.int32(self.extent.stride)) == 0)
        if self.extent.full:
            admitted &= time >= self.extent.earliest
            ring, position = self._push_full(admitted, time, ends, cuts)
        else:
            ring, position = self.ring.push(admitted)
        now = self.clock[None] + (added - 1).astype(jnp.uint32)
        tape = self._advanced(total).replace(
            ring=ring,
            obs=self.obs.write((here, items.obs), (ahead, items.next_obs)),
            reward=self.reward.write((here, items.reward), (ahead, None)),
            other=self.other.write((here, (items.action, items.extras)), (ahead, None)),
            marks=put_all(self.marks, new_marks),
            anchor=put_scalars(self.anchor, position, now),
            clock=self.clock + total.astype(jnp.uint32),
            elapsed=elapsed,
        )
        # Each step overwrites up to two rows, and the windows that read back into them go too.
        leaving = 2 * len(mask) + self.extent.entries_in(self.extent.back)
        touched = jnp.concatenate([self.ring.band(0, leaving)[1], self._arriving(len(mask))])
        tape = tape._expire(leaving)._release(count(admitted, axis=0), len(mask))
        return put_counters(tape, tape.stored), WriteResult(admitted, position, touched)

    def _push_full(
        self, admitted: jax.Array, time: jax.Array, ends: jax.Array, cuts: Cuts | None
    ) -> tuple[Ring, jax.Array]:
        """`Ring.push`, without the entries, old or new, whose episode ends inside their window."""
        length = jnp.where(ends, time + 1, NOWHERE)
        next_end = lax.cummin(
            jnp.where(ends, iota(len(ends))[:, None], len(ends) - 1), reverse=True
        )
        length = jnp.take_along_axis(length, next_end, axis=0)
        open_length = length[0] if cuts is None else jnp.where(cuts.stored, self.elapsed, length[0])
        return self._ending_at(open_length).push(admitted & (time <= length - self.extent.ahead))

    def _ending_at(self, length: jax.Array) -> Ring:
        """Takes back the waiting entries that an open episode of this length cannot complete."""
        extent, ring = self.extent, self.ring
        if not extent.full or ring.waiting is None:
            return ring
        complete = jnp.minimum(length - extent.ahead + 1, self.elapsed)
        incomplete = extent.entries_before(self.elapsed) - extent.entries_before(complete)
        return ring.retracted(jnp.minimum(incomplete, ring.waiting))

    def _last_step(self, where: jax.Array) -> jax.Array:
        return self._newest().moved(-1).only(where).flat()

    def _episode_time(
        self, elapsed: jax.Array, mask: jax.Array, ends: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns each step's index in its episode, and the new `elapsed`."""
        steps = running_sum(mask)
        began, last_began = running_max(-elapsed, jnp.where(ends, steps, -elapsed[None]))
        elapsed, stride = steps[-1] - last_began, self.extent.stride
        # Beyond the window only the phase of the stride matters, so no episode overflows this.
        long = stride * ceil_div(self.extent.earliest + self.extent.ahead, stride)
        elapsed = jnp.minimum(elapsed, long + lax.rem(elapsed, jnp.int32(stride)))
        return steps - 1 - began, elapsed

    def _arriving(self, steps: int) -> jax.Array:
        """The positions that can become ready within so many steps."""
        most = steps + self.extent.entries_in(self.extent.ahead - 1)
        # An episode's end completes all its windows at once, unless they run on through it.
        if self.extent.crosses:
            most = min(most, self.extent.entries_in(2 * steps))
        return self.ring.band(self.ring.ready, most)[1]

    def _age(self, position: jax.Array) -> jax.Array:
        """The rows written after those of the entries at `[K, streams]`."""
        return (self.clock[None] - take(self.anchor, position)).astype(jnp.int32)

    def _expire(self, most: int) -> Self:
        """Drops the entries, at most `most` per stream, that read a row which is gone."""
        extent, oldest = self.extent, self._oldest()
        # `cut` counts the oldest rows whose window would reach back into overwritten ones.
        reach = extent.frames - 1 if extent.crosses else extent.back
        cut = first_true(self._marked(FIRST, oldest, reach))
        if extent.crosses:
            cut = jnp.where(has(self.marks_at(oldest), ORIGIN), 0, cut + extent.behind)
        offset, position = self.ring.band(0, most)
        usable_rows = self.stored - cut
        gone = (offset < self.ring.held[None]) & (self._age(position) >= usable_rows[None])
        return self.replace(ring=self.ring.drop(count(gone, axis=0)))

    def _release(self, admitted: jax.Array | int = 0, steps: int = 0) -> Self:
        """Counts the entries whose window is not complete, after so many new entries and steps."""
        ring, extent = self.ring, self.extent
        if ring.waiting is None:
            return self
        if extent.crosses:
            waiting = jnp.minimum(ring.waiting + admitted, ring.held)
            if steps:
                offset, position = ring.band(ring.held - waiting, extent.entries_in(2 * steps))
                is_complete = (offset < ring.held[None]) & (self._age(position) >= extent.ahead)
                waiting -= count(is_complete, axis=0)
        else:
            complete = extent.entries_before(self.elapsed - extent.ahead + 1)
            waiting = jnp.minimum(extent.entries_before(self.elapsed) - complete, ring.held)
        return self.replace(ring=ring.replace(waiting=waiting))

    def rewrite(self, row: jax.Array, values: Step) -> Self:
        return self.replace(
            reward=self.reward.rewrite(row, values.reward),
            other=self.other.rewrite(row, (values.action, values.extras)),
        )

    def taking_over(self, old: Self, slots: jax.Array) -> Self:
        """Forgets the older rows, as if they had been overwritten."""
        tape = self.replace(stored=jnp.minimum(self.stored, slots))
        return tape._expire(self.ring.slots)._release()

    def truncate(self, mask: jax.Array) -> tuple[Self, jax.Array | None]:
        last_step = self._last_step(mask & (self.elapsed > 0))
        tape = self.replace(
            ring=self._ending_at(jnp.where(mask, self.elapsed, NOWHERE)),
            marks=put_distinct(self.marks, last_step, take(self.marks, last_step) | TRUNCATED),
            elapsed=jnp.where(mask, 0, self.elapsed),
        )
        releases = self.ring.waiting is not None and not self.extent.crosses
        return tape._release(), self._arriving(0) if releases else None

    def cleared(self) -> Self:
        zeros = jnp.zeros_like(self.stored)
        return self.replace(ring=self.ring.cleared(), stored=zeros, elapsed=zeros)

    def resized(self, slots: int) -> tuple[Self, jax.Array]:
        tape, source, row = self._resized(slots)
        return tape._moved(row, take(self.anchor, source))._expire(slots)._release(), source

    def _moved(self, row: jax.Array, anchor: jax.Array) -> Self:
        """Returns the tape whose row i is this one's `row[i]`."""
        return self.replace(
            obs=self.obs.moved(row),
            reward=self.reward.moved(row),
            other=self.other.moved(row),
            marks=take(self.marks, jnp.append(row, NOWHERE)),
            anchor=anchor,
        )

    def without(self, position: jax.Array) -> tuple[Self, jax.Array]:
        ring, row = self.ring, self._last_rows(self.ring.slots).flat()
        # These arrays are `[streams, rows]`, oldest first.
        begins = has(take(self.marks, row), FIRST) | (iota(ring.slots) == 0)[None]
        episode = ring.starts()[:, None] + running_sum(begins.T).T - 1
        is_named = put(
            jnp.zeros(ring.positions + 1, bool), self.cursor(position).flat(), position != NOWHERE
        )
        goes = put(jnp.zeros(ring.positions, bool), episode, take(is_named, row), "max")
        stays = (row != NOWHERE) & ~take(goes, episode)
        kept_row, stored = packed(row, stays)
        newer = stored[:, None] - running_sum(stays.T).T

        # These are `[streams, entries]`, oldest first.
        own_row = (ring.starts() + self.stored - 1)[None] - self._age(ring.band(0, ring.slots)[1])
        entry_stays, age = (take(x.reshape(-1), own_row).T for x in (stays, newer))
        entry_stays &= iota(ring.slots)[None] < ring.held[:, None]
        ring, source = ring.compacted(entry_stays)
        age, _ = packed(age, entry_stays)

        is_open = take(stays.reshape(-1), ring.starts() + self.stored - 1)
        tape = self.replace(
            ring=ring,
            head=wrap(stored - 1, ring.slots),
            stored=stored,
            elapsed=jnp.where(is_open, self.elapsed, 0),
        )._moved(kept_row.reshape(-1), (self.clock[:, None] - age.astype(jnp.uint32)).reshape(-1))
        # An episode that has become the oldest has nothing before it that was lost.
        origin = tape._oldest().only(~stays[:, 0]).flat()
        tape = tape.replace(
            marks=put_distinct(tape.marks, origin, take(tape.marks, origin) | ORIGIN)
        )
        if self.extent.crosses and ring.waiting is not None:
            waiting = count(age < self.extent.ahead, axis=1)
            tape = tape.replace(ring=ring.replace(waiting=waiting))
        return tape._expire(ring.slots)._release(), source
