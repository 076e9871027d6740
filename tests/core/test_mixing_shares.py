"""Mixed batches whose sizes change from call to call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from jreplay import Memory, Prioritized
from tests.helpers.compilations import compilations
from tests.helpers.devices import PREFERRED, over
from tests.helpers.laws import assert_follows
from tests.helpers.setups import KEY

pytestmark = pytest.mark.usefixtures("cpu_by_default")
PRIORITY = np.float32([[1, 4], [2, 3], [7, 3]])


class InOrder(jreplay.Sampler):
    """Its first rows are no fair sample."""

    def init(self, size):
        return jnp.zeros(size)

    def refresh(self, state, position, entries):
        return state

    def draw(self, state, key, count):
        return jnp.arange(count) * len(state) // count, 1 / len(state)


def three_buffers(sharding=None):
    """Item `10 * i + j` is in buffer i, with the priority `PRIORITY.flat[j]`."""
    samplers = Prioritized(alpha=1.0, beta=1.0, eps=0.0), jreplay.Uniform(), InOrder()
    empty = [jreplay.init(0, 6, streams=2, sampler=x, sharding=sharding) for x in samplers]
    items = np.arange(6).reshape(3, 2)
    return [jreplay.extend(x, 10 * i + items, priority=PRIORITY) for i, x in enumerate(empty)]


@jax.jit
def mixed(buffers, sizes):
    return jreplay.sample_mixed(buffers, KEY, sizes, total=12, batches=500)


@pytest.mark.parametrize("shards", [None, 2])
def test_traced_sizes_give_fair_rows_with_their_own_weights(shards):
    buffers = three_buffers(shards and over(shards, PREFERRED))
    for sizes in ([1, 8, 3], [7, 0, 5], [12, 0, 0]):
        batch = jax.device_get(mixed(buffers, np.array(sizes)))
        owner, item = np.divmod(batch.data, 10)
        assert batch.valid.all() and (batch.id[..., 2] == owner).all()
        assert all(np.bincount(row, minlength=3).tolist() == sizes for row in owner)
        laws = PRIORITY.ravel() / 20, np.ones(6) / 6, np.ones(6) / 6
        for number in np.flatnonzero(sizes):
            assert_follows(
                item[owner == number], np.float64(laws[number]) / np.sum(laws[number], dtype=float)
            )
        weight = np.where(owner == 0, 1 / PRIORITY.ravel()[item], 0)
        weight = np.where(owner == 0, weight / weight.max(axis=1, keepdims=True), 1)
        np.testing.assert_allclose(batch.weight, weight, rtol=1e-5)
    for sizes in ([1, 1, 1], [13, -1, 0]):
        assert not any(leaf.any() for leaf in jax.tree.leaves(mixed(buffers, np.array(sizes))))


def test_the_rows_are_interleaved_as_with_static_sizes():
    buffers = three_buffers()
    static = jreplay.sample_mixed(buffers, KEY, (2, 6, 4))
    assert (mixed(buffers, np.array([2, 6, 4])).id[..., 2] == static.id[:, 2]).all()


def test_memories_change_their_shares_without_compiling():
    memories = [Memory.from_buffer(buffer) for buffer in three_buffers()[:2]]
    Memory.sample_mixed(memories, (4, 4), total=8)
    with compilations() as compiled:
        batches = [Memory.sample_mixed(memories, (n, 8 - n), total=8) for n in (0, 2, 8)]
    assert not compiled
    assert [np.sum(np.asarray(batch.data) < 10) for batch in batches] == [0, 2, 8]
    assert (Memory.sample_mixed([memories[1], Memory(5)], (8, 0), total=8).data >= 10).all()


@pytest.mark.parametrize(
    ("message", "sizes", "total"),
    [
        ("Pass the sum of the sizes as total=", lambda n: (n, 4 - n, 0), None),
        ("must be one integer, got float32", lambda n: (n / 2, 3, 0), 4),
        ("must add up to total=4", lambda n: (1, 1, 1), 4),
    ],
)
def test_sizes_that_cannot_work_are_refused(message, sizes, total):
    buffers = three_buffers()
    with pytest.raises((TypeError, ValueError), match=message):
        jax.jit(lambda n: jreplay.sample_mixed(buffers, KEY, sizes(n), total=total))(2)
