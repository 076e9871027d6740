"""One batch from several memories."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jreplay._base.records import Batch
from jreplay._core import interleaving, mixing, verbs
from jreplay._memory.drawing import Request
from jreplay._memory.gate import Gate, check_timeout
from jreplay._memory.inputs import to_host
from jreplay._memory.keys import typed
from jreplay._memory.options import Options
from jreplay._memory.state import State


class Source(Protocol):
    """What mixing needs of a `Memory`."""

    _gate: Gate
    _options: Options
    _state: State | None

    def _existing(self, method: str) -> State: ...
    def _is_empty(self) -> bool: ...
    def _request(self, batch_size: Any, beta: Any, *, place: int) -> tuple[State, Request]: ...
    def _drew(self, request: Request) -> None: ...


def sample(
    memories: Sequence[Source], sizes: Any, beta: Any, batches: Any, total: Any, timeout: Any
) -> Batch:
    """`Memory.sample_mixed`."""
    if timeout is not None:
        check_timeout(timeout, has_limit=any(memory._gate.limit for memory in memories))
    # A wait must hold no other memory's lock. Sizes that are wrong are refused below.
    for memory, size in zip(memories, np.ravel(sizes), strict=False):
        if memory._gate.limit and size:
            with memory._gate.lock:
                memory._gate.wait("sample", timeout, memory._is_empty)
    with _all_alone(memories):
        # A memory without an example gives no rows, so any other can stand in for it.
        known = next((x for x in memories if x._state), memories[0])._existing("sample_mixed")
        states = [memory._state or known for memory in memories]
        configs, views = [x.stage.config for x in states], [x.view for x in states]
        mixing.check_alike(configs, views)
        sizes, to_draw = mixing.check_sizes(sizes, total, configs[0], len(configs))
        requests = {
            i: memories[i]._request(size, beta, place=i)[1]
            for i, size in mixing.batch_sizes(to_draw, batches)
            if sizes[i] or not memories[i]._is_empty()
        }
        drawn = {i: states[i].draw(request) for i, request in requests.items()}
        if total is None:
            batch = interleaving.interleaved(drawn, configs[0], views[0]._batch_axis)
        else:
            shares = {i: np.int32(sizes[i]) for i in drawn}
            samplers = {i: memories[i]._options.sampler for i in drawn}
            key = jax.random.fold_in(typed(requests[min(drawn)].key), 1)
            axis = views[0]._batch_axis
            batch = interleaving.shared_out(drawn, configs[0], axis, shares, samplers, key)
        for i, request in requests.items():
            memories[i]._drew(request._replace(shape=(*request.shape[:-1], sizes[i])))
        return batch


def update(memories: Sequence[Source], id: Any, priority: Any, mask: Any) -> None:
    """`Memory.update_mixed`."""
    with _all_alone(memories):
        ids = mixing.split_ids(to_host(verbs.check_id(id, is_mixed=True)), len(memories))
        takes = mixing.which_take([memory._options.rule for memory in memories])
        updates = [
            (memory._existing("update_mixed"), own)
            for memory, own, is_taken in zip(memories, ids, takes, strict=True)
            if is_taken and (memory._state or own.any())
        ]
        for state, own in updates:
            state.update(own, priority, mask)


@contextlib.contextmanager
def _all_alone(memories: Sequence[Source]) -> Iterator[None]:
    """All threads take the locks in one order, so that none deadlocks."""
    with contextlib.ExitStack() as stack:
        for memory in sorted(memories, key=id):
            stack.enter_context(memory._gate.alone())
        yield
