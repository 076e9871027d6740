"""Finds the blocks that the checkpoint in a folder lacks, and writes those.

A block is known by its rows and the digest of its bytes, so it does not matter how a buffer came to
differ from the checkpoint, or whether it is another buffer altogether.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jreplay._base.schema import Field
from jreplay._core.shard import Shard
from jreplay._kernels import ceil_div
from jreplay._saving import folder, index
from jreplay._saving.arrays import blank_of
from jreplay._saving.blocks import Fetch, Piece, Runs, local_shards
from jreplay._saving.index import BLOCK, Index, digest_of
from jreplay._saving.segments import SegmentWriter

# A smaller block makes a change cheaper to save, and the index longer.
_BLOCKS, _LEAST_BLOCK_BYTES = 2**16, 2**13
# A smaller segment is cheaper to write again once half of it is stale, and makes more files.
_SEGMENTS, _LEAST_SEGMENT_BYTES, _MOST_SEGMENT_BYTES = 2**8, 2**18, 2**22
_MOST_SMALL_SEGMENTS = 64


class Since(NamedTuple):
    """All that may have changed in the user's data since a save. The rest need not be read."""

    newest_rows: int
    """So many rows of each stream."""
    arrays: Collection[str]
    """And any row of these."""


class _Cut(NamedTuple):
    """The blocks of a piece, in the order in which `load` needs them, and their records."""

    piece: Piece
    blocks: Runs
    records: np.ndarray
    is_stored: np.ndarray
    """Flags the records that name a place in a segment, old or new."""

    def read(self, chosen: np.ndarray) -> Iterator[tuple[int, memoryview]]:
        blocks = Runs(self.blocks.start[chosen], self.blocks.stop[chosen])
        return zip(np.flatnonzero(chosen).tolist(), self.piece.read(blocks), strict=True)


class Delta:
    """One process's share of a save. Once it is made, it no longer needs the buffer."""

    def __init__(
        self,
        root: Path,
        token: int,
        shard: Shard,
        pooled: Mapping[str, tuple[Field, Fetch]],
        most_held: float,
    ) -> None:
        self._root, self._token, self._slots = root, token, shard.store.ring.slots
        self._shards = [_Local(*local, pooled) for local in local_shards(shard)]
        members, pieces = shard.max_priority.size, self._shards[0].pieces if self._shards else []
        arrays = [(piece.name, piece.rows * members, piece.row_bytes) for piece in pieces]
        self._arrays = np.array(arrays, index.ARRAY)
        total = sum(rows * size for _, rows, size in arrays) // jax.process_count()
        self._block_bytes = max(total // _BLOCKS, _LEAST_BLOCK_BYTES)
        wanted = min(max(total // _SEGMENTS, _LEAST_SEGMENT_BYTES), _MOST_SEGMENT_BYTES)
        largest = self._block_bytes + int(self._arrays["row_bytes"].max(initial=0))
        self._segment_bytes = max(wanted, largest)
        self._folder = index.blocks_folder(root, token, jax.process_index())
        self.writer = SegmentWriter(self._folder, self._segment_bytes, most_held)

    def take(self, old: Index, since: Since | None) -> None:
        """Hands the writer all that the old index does not have, or has in a wasteful segment."""
        shards, self._shards = self._shards, []
        self._streams = np.concatenate([Index.empty().streams, *(x.streams for x in shards)])
        stamps = np.stack([old.segments["size"], old.segments["modified"]], axis=1)
        is_intact = (old.stamps(self._root) == stamps).all(axis=1)
        usable, self._old_segments = old.blocks[is_intact[old.blocks["segment"]]], old.segments
        # A new sampler may have added the priorities, so an array's number can differ.
        numbers = {array: number for number, array in enumerate(old.arrays.tolist())}
        cuts = []
        for local, (number, array) in itertools.product(shards, enumerate(self._arrays.tolist())):
            cut = self._cut(local, number, usable[usable["array"] == numbers.get(array, -1)])
            self._write_changed(cut, _may_differ(cut, local, since), local)
            cuts.append(cut)
        goes = self._wasteful(self._joined(cuts), _lost_items(old.streams, self._streams))
        for cut in cuts:
            for i, data in cut.read(cut.is_stored & np.isin(cut.records["segment"], goes)):
                self._append(cut.records, i, data)
        self._blocks = self._joined(cuts)

    def _width(self, piece: Piece) -> int:
        return ceil_div(self._block_bytes, piece.row_bytes)

    def _cut(self, local: "_Local", array: int, old: np.ndarray) -> _Cut:
        """Gives each block the record that the old index has of the same rows, if it has one."""
        piece = local.pieces[array]
        whole = Runs(np.zeros(1, int), np.full(1, len(piece.members) * piece.rows))
        blocks = piece.cut(local.in_use if piece.field else whole, self._width(piece))
        order = np.argsort(blocks.start % self._slots, kind="stable")
        blocks = Runs(blocks.start[order], blocks.stop[order])
        start, rows = piece.numbered(blocks.start), blocks.stop - blocks.start

        records, is_stored = np.zeros(len(start), BLOCK), np.zeros(len(start), bool)
        if len(old):
            by_start = np.argsort(old["start"])
            nearest = np.searchsorted(old["start"][by_start], start).clip(max=len(old) - 1)
            records = old[by_start[nearest]]
            is_stored = (records["start"] == start) & (records["rows"] == rows)
        records["array"], records["start"], records["rows"] = array, start, rows
        return _Cut(piece, blocks, records, is_stored)

    def _write_changed(self, cut: _Cut, may_differ: np.ndarray, local: "_Local") -> None:
        """Reads those blocks, and writes the ones that are new. Blank bookkeeping is left out."""
        piece, digests, was_stored = (
            cut.piece,
            cut.records["digest"].tolist(),
            cut.is_stored.tolist(),
        )
        may_be_blank = not piece.field and piece.name not in local.counters
        blank = _blank_block(piece, self._width(piece)) if may_be_blank else None
        for i, data in cut.read(may_differ):
            if (digest := digest_of(data)) == digests[i] and was_stored[i]:
                continue
            cut.is_stored[i] = blank is None or digest != digest_of(blank[: len(data)])
            if cut.is_stored[i]:
                cut.records["digest"][i] = digest
                self._append(cut.records, i, data)

    def _append(self, records: np.ndarray, i: int, data: memoryview) -> None:
        """New segments are numbered after the old ones."""
        number, records["offset"][i] = self.writer.append(data)
        records["segment"][i] = len(self._old_segments) + number

    def _joined(self, cuts: list[_Cut]) -> np.ndarray:
        return np.concatenate([Index.empty().blocks, *(x.records[x.is_stored] for x in cuts)])

    def _wasteful(self, blocks: np.ndarray, must_forget: bool) -> np.ndarray:
        """Returns the old segments whose blocks should move."""
        old, size = self._old_segments, blocks["rows"] * self._arrays["row_bytes"][blocks["array"]]
        live = np.bincount(blocks["segment"], size, len(old))[: len(old)]
        goes = live < old["filled"] * (1 if must_forget else 0.5)
        is_small = ~goes & (live < self._segment_bytes / 4)
        if is_small.sum() > _MOST_SMALL_SEGMENTS:
            goes |= is_small
        return np.flatnonzero(goes)

    def finish(self) -> None:
        """Writes the rest of the segments, and then the index."""
        self.writer.finish()
        process, filled = jax.process_index(), self.writer.filled
        new = [
            (self._token, process, i, n, *index.stamp_of(self._folder, i))
            for i, n in enumerate(filled)
        ]
        segments = np.concatenate([self._old_segments, np.array(new, index.SEGMENT)])
        in_use, self._blocks["segment"] = np.unique(self._blocks["segment"], return_inverse=True)
        if (segments["size"][in_use] < 0).any():
            raise OSError(f"Could not read back {self._folder}, so nothing was saved.")
        written = Index(self._arrays, self._blocks, segments[in_use], self._streams)
        written.write(path := index.index_file(self._folder.parent, process))
        folder.sync(path)


class _Local:
    """What one device holds."""

    def __init__(
        self, shard: Shard, members: np.ndarray, pooled: Mapping[str, tuple[Field, Fetch]]
    ) -> None:
        ring, lead = shard.store.ring, shard.max_priority.ndim
        self.counters = shard.stream_arrays()
        self.pieces = [
            Piece(name, x, members, lead, ring.streams) for name, x in self.counters.items()
        ]
        for name, (array, field) in shard.slot_columns().items():
            field, fetch = pooled.get(name, (field, None))
            self.pieces.append(Piece(name, array, members, lead, ring.positions, field, fetch))
        store = shard.store.with_stream_arrays(jax.tree.map(np.array, shard.store.stream_arrays()))
        self._oldest, self._count = (x.ravel().astype(int) for x in store.rows_in_use())
        self._slots, self.keeps_order = ring.slots, store.rule.keeps_order
        self.in_use = self.newest(ring.slots)
        self.streams = np.zeros(self._count.size, index.STREAM)
        self.streams["oldest_serial"] = store.ring.serial.ravel()
        self.streams["entries"] = store.ring.held.ravel()
        self.streams["is_full"] = self._count == ring.slots

    def newest(self, rows: int) -> Runs:
        """Returns up to so many of each stream's rows in use."""
        count = np.minimum(self._count, min(rows, self._slots))
        return Runs.in_rings((self._oldest + self._count - count) % self._slots, count, self._slots)


def _may_differ(cut: _Cut, local: _Local, since: Since | None) -> np.ndarray:
    """Flags the blocks that must be read in order to tell."""
    if since and cut.piece.field and cut.piece.name not in since.arrays and local.keeps_order:
        return ~cut.is_stored | cut.blocks.meet(local.newest(since.newest_rows))
    return np.ones_like(cut.is_stored)


def _blank_block(piece: Piece, width: int) -> memoryview:
    return np.full(width, blank_of(piece.name), piece.array.dtype).view(np.uint8).data


def _lost_items(before: np.ndarray, now: np.ndarray) -> bool:
    """Whether entries were cleared, popped or removed, and so must stay in no file."""
    if len(before) != len(now):
        return True
    left = now["oldest_serial"] - before["oldest_serial"]
    return bool(((left > 0) & (~now["is_full"] | (left >= before["entries"]))).any())
