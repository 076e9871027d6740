"""The verbs of a memory whose large leaves are on disk or compressed.

Rows go into their pools before the buffer hears of them. So a call that fails halfway leaves only
rows that nothing names, which the next sweep frees.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jreplay._base.joins import differs
from jreplay._base.pytree import PyTree
from jreplay._base.records import Batch
from jreplay._base.schema import Shape
from jreplay._base.signals import Deferred
from jreplay._core import access, verbs
from jreplay._core.buffer import Buffer, config_of, static_view
from jreplay._core.config import Config
from jreplay._memory import placement
from jreplay._memory.continuity import latest_steps
from jreplay._memory.inputs import read_on_host, to_host
from jreplay._memory.offload import Offload, Offloaded
from jreplay._memory.state import State
from jreplay._memory.storage import Storage
from jreplay._saving import verbs as checkpoint

_SWEEPS_PER_LAP = 16
"""A sweep visits every slot. Between two, a pool may outgrow the capacity by this share of it."""
_LEAST_BETWEEN_SWEEPS = 256


class Newest(NamedTuple):
    """One leaf of each stream's last `next_obs`, whose row the next step's `obs` can share."""

    rows: np.ndarray
    numbers: np.ndarray


class OffloadedState(State):
    """`buffer` holds what `offload` keeps."""

    offload: Offload

    def __init__(
        self, buffer: Buffer, device: Any, offload: Offload, *, is_new: bool = False
    ) -> None:
        super().__init__(buffer, device, is_new=is_new)
        self.offload = offload
        self._newest: dict[int, Newest] = {}
        if offload.next_of:
            nodes = jax.tree.leaves(verbs.census(buffer).newest_obs, lambda x: type(x) is Offloaded)
            for node in (x for x in nodes if isinstance(x, Offloaded)):
                numbers = to_host(node.number).copy()
                self._newest[node.pool] = Newest(offload.pools[node.pool].read(numbers), numbers)

    @property
    def config(self) -> Config:
        return self.offload.outer(self.stage.config)

    def _with_buffer(self, buffer: Buffer) -> State:
        return OffloadedState(buffer, self._device, self.offload)

    def write(self, items: PyTree, mask: Any, priority: Any, *, timed: bool, grows: bool) -> int:
        offload, config = self.offload, self.config
        leaves, mask, priority = verbs.check_write(
            config, items, mask, priority, timed=timed, read=read_on_host
        )
        lead = leaves[0].shape[:timed] + config.streams
        taken = np.ones(lead, bool) if mask is None else mask
        with Deferred():
            self._sweep_if_due()
            newest, given, rounded = {}, list(leaves), {}
            for leaf, pool in offload.pool_of.items():
                if (later := offload.next_of.get(leaf)) is not None:
                    leaves[leaf], leaves[later], rounded[leaf], newest[pool] = self._stow_once(
                        pool, leaves[leaf], leaves[later], taken
                    )
                elif leaf not in offload.next_of.values():
                    leaves[leaf] = offload.stow(pool, leaves[leaf], taken)
            if any(flags.any() for flags in rounded.values()):
                begins = ~self._joined(leaves, taken)  # Such an obs must stay exactly as it is.
                for leaf, flags in rounded.items():
                    own = offload.stow(offload.pool_of[leaf], given[leaf], flags & begins)
                    leaves[leaf] = np.where(flags & begins, own, leaves[leaf])
            items = offload.kept.structure.unflatten(leaves)
            count = super().write(items, mask, priority, timed=timed, grows=grows)
            self._newest = newest
            return count

    def _joined(self, leaves: list[Any], mask: np.ndarray) -> np.ndarray:
        stage = self.stage
        assert stage.joins is not None
        stage.count()
        if not stage.joins.is_known:
            self._resume_joins(stage.joins)
        return stage.joins.joined(leaves, stage.packer.flags(1, leaves, mask)).reshape(mask.shape)

    def _stow_once(
        self, pool: int, obs: np.ndarray, next_obs: np.ndarray, mask: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Newest]:
        """Returns the numbers of both. An `obs` that repeats the last `next_obs` gets its row.

        The buffer can compare only these numbers, so one that differs by rounding gets it too.
        The third result flags those.
        """
        rows, before, stream = (
            self.offload.pools[pool],
            self._newest[pool],
            np.arange(self._streams),
        )
        taken = mask.reshape(-1, self._streams)
        obs, next_obs = (
            self.offload.as_rows(pool, x).reshape(*taken.shape, rows.row_bytes)
            for x in (obs, next_obs)
        )
        later = rows.add(next_obs, taken)
        latest = latest_steps(taken)
        known = np.concatenate([before.rows[None], next_obs])[latest, stream]
        numbers = np.concatenate([before.numbers[None], later])[latest, stream]
        repeats = (obs == known[:-1]).all(axis=-1)
        rounded = np.zeros_like(taken)
        if self.stage.joins and not repeats.all():
            given, expected = (self.offload.as_values(pool, x) for x in (obs, known[:-1]))
            rounded = taken & ~repeats & ~differs(given, expected, leading=2)
            repeats |= rounded
        own = np.where(repeats, numbers[:-1], rows.add(obs, taken & ~repeats))
        newest = Newest(known[-1].copy(), numbers[-1].copy())
        return (
            own.reshape(mask.shape),
            later.reshape(mask.shape),
            rounded.reshape(mask.shape),
            newest,
        )

    def _sweep_if_due(self) -> None:
        most = max(self.stage.config.capacity // _SWEEPS_PER_LAP, _LEAST_BETWEEN_SWEEPS)
        if any(pool.added >= most for pool in self.offload.pools):
            self._sweep()

    def _sweep(self) -> None:
        pinned = {pool: newest.numbers for pool, newest in self._newest.items()}
        with self.stage.own_settings():
            self.offload.sweep(self.stage.buffer(), pinned)

    def _fetched(self, batch: Batch) -> Batch:
        with self.stage.shielded():  # Or 64-bit leaves could be cut to 32 bits.
            return batch.replace(data=self.offload.fetch(batch.data, jax.device_put))

    def draw(self, shape: Shape, key: int, beta: Any, overrides: dict[str, Any]) -> Batch:
        return self._fetched(super().draw(shape, key, beta, overrides))

    def read(self, id: Any, key: int) -> Batch:
        return self._fetched(super().read(id, key))

    def pop(self, count: int) -> Batch:
        return self._fetched(super().pop(count))

    def rewrite(self, id: Any, values: PyTree, mask: Any) -> None:
        id, leaves, mask = access.check_rewrite(self.config, self.view, id, values, mask)
        self._sweep_if_due()
        for leaf, pool in self.offload.pool_of.items():
            if leaves[leaf] is not None:
                with np.errstate(over="ignore", invalid="ignore"):  # Only under the mask.
                    value = to_host(leaves[leaf]).astype(self.config.schema.fields[leaf].dtype)
                leaves[leaf] = self.offload.stow(pool, value)
        self._overwrite(id, leaves, mask)

    def clear(self) -> None:
        super().clear()
        self._sweep()

    def resize(self, capacity: int) -> None:
        self._check_storage(capacity)
        super().resize(capacity)
        self._sweep()

    def restreamed(self, capacity: int | None, streams: Any) -> State:
        self._check_storage(capacity or 0)
        return super().restreamed(capacity, streams)

    def _check_storage(self, capacity: int) -> None:
        if capacity > self.stage.config.capacity:
            pools = self.offload.pools
            row_bytes, held = sum(x.row_bytes for x in pools), sum(x.nbytes for x in pools)
            self.offload.storage.check_room(row_bytes, capacity, held)

    def contents(self) -> PyTree:
        return self.offload.fetch(super().contents())

    def whole_buffer(self) -> Buffer:
        config = self.config
        self._check_room(config.capacity * sum(pool.row_bytes for pool in self.offload.pools))
        with self.stage.shielded():
            return checkpoint.converted(self.stage.buffer(), config, self.offload.fetched)

    def describe(self) -> str:
        nbytes = sum(pool.nbytes for pool in self.offload.pools)
        return f"{super().describe()} and {self.offload.storage.describe(nbytes)}"


def state_from(buffer: Buffer, device: Any, storage: Storage | None) -> State:
    """Returns the state of a memory that holds a copy of the buffer."""
    if storage is None:
        return State(placement.copied(buffer, device), device)
    offload = Offload(config := config_of(buffer), static_view(buffer), storage)
    kept = checkpoint.converted(buffer, offload.inner(config), offload.stowed)
    return OffloadedState(placement.moved(kept, device), device, offload)
