"""`sample(buffer, key, (K, B))`: K batches, each as if drawn alone."""

import jax
import numpy as np
import optax
import pytest

import jreplay
from jreplay import dqn
from tests.helpers.devices import PREFERRED, over
from tests.helpers.laws import assert_follows, law_of
from tests.helpers.networks import linear_learner
from tests.helpers.pytrees import assert_same
from tests.helpers.scenario import Scenario, as_item, check_batch, extend_to
from tests.helpers.setups import KEY, constant_steps

pytestmark = pytest.mark.usefixtures("cpu_by_default")
PRIORITY = np.random.default_rng(0).lognormal(size=40)


def each(batches):
    batches = jax.device_get(batches)
    return [jax.tree.map(lambda x, k=k: x[k], batches) for k in range(len(batches.valid))]


@pytest.mark.parametrize(
    ("layout", "view", "sampler"),
    [
        ("cpu", jreplay.Sequences(3, burn_in=1, time_major=True), jreplay.Prioritized(beta=1.0)),
        ("cpu", jreplay.Hindsight(3), jreplay.Uniform(replace=False)),
        ("cpu", jreplay.Transitions(n=2, stack=2), jreplay.Recent(5, beta=1.0)),
        ("gpu", jreplay.Windows(3, time_major=True), jreplay.Ranked()),
    ],
    indirect=["layout"],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_the_reference_could_have_drawn_each_batch_alone(rng, layout, view, sampler):
    scenario = Scenario(rng, view, sampler, 90, (3,))
    steps, mask, priority = scenario.steps(40), np.ones((40, 3), bool), scenario.priorities(40, 3)
    buffer = jreplay.extend(scenario.buffer(), as_item(steps, view), priority=priority)
    extend_to(reference := scenario.reference(), steps, mask, priority)
    batches = jreplay.sample(buffer, KEY, (5, 6))
    assert len({tuple(check_batch(reference, batch)) for batch in each(batches)}) == 5


def test_a_stack_of_time_major_batches_can_be_read_and_rewritten():
    """All three axes have one length, so no check of shapes could hide a mix-up."""
    buffer = jreplay.init(0.0, 20, view=jreplay.Windows(3, stride=3, time_major=True))
    buffer = jreplay.extend(buffer, np.arange(1.0, 19))
    batches = jreplay.sample(buffer, KEY, (3, 3))
    assert (np.diff(batches.data, axis=1) == 1).all()
    assert_same(jreplay.read(buffer, batches.id).data, batches.data)
    mask = np.arange(9).reshape(3, 3) < 2
    stored = jreplay.contents(jreplay.rewrite(buffer, batches.id, -batches.data, mask=mask))
    is_rewritten = np.isin(np.arange(1, 19), batches.data[0, :, :2])
    np.testing.assert_array_equal(stored, np.where(is_rewritten, -1, 1) * np.arange(1, 19))


def sharded(first):
    """Item `first + i` is in stream `i % 4`, which has a device to itself."""
    sampler, where = jreplay.Prioritized(beta=1.0), over(4, PREFERRED)
    buffer = jreplay.init(0, 40, streams=4, sampler=sampler, sharding=where)
    items = first + np.arange(40).reshape(10, 4)
    return jreplay.extend(buffer, items, priority=PRIORITY.reshape(10, 4))


def test_every_batch_is_fair_over_shards_and_normalized_alone():
    buffer = sharded(0)
    batches = jreplay.sample(buffer, KEY, (2000, 8))
    assert batches.data.addressable_shards[0].data.shape == (2000, 2)
    law = np.stack([law_of(jreplay.Prioritized(), PRIORITY[s::4]) / 4 for s in range(4)], axis=1)
    drawn = np.asarray(batches.data)
    assert (drawn % 4 == np.arange(8) // 2).all()
    assert_follows(drawn, law.ravel())
    chance = law.ravel()[drawn]
    np.testing.assert_allclose(batches.weight, chance.min(1, keepdims=True) / chance, rtol=1e-5)
    updated = jreplay.update(buffer, batches.id, batches.data + 1)
    assert sorted(np.asarray(jreplay.entries(updated).priority)) == list(range(1, 41))


def test_every_mixed_batch_has_the_shares():
    buffers = sharded(0), sharded(100)
    batches = jreplay.sample_mixed(buffers, KEY, (4, 8), batches=3)
    memories = [jreplay.Memory.from_buffer(buffer) for buffer in buffers]
    for batch in each(batches) + each(jreplay.Memory.sample_mixed(memories, (4, 8), batches=3)):
        for own, size in ((batch.data < 100, 1), (batch.data >= 100, 2)):
            assert np.bincount(batch.data[own] % 4).tolist() == [size] * 4
            assert batch.weight[own].max() == 1
    updated = jreplay.update_mixed(buffers, batches.id, batches.data + 1000)
    assert [jreplay.stats(x).max_priority // 100 for x in updated] == [10, 11]


def test_a_memory_draws_them_and_counts_every_row(tmp_path):
    limit = jreplay.RateLimit(6, tolerance=0)
    with jreplay.Memory(8, directory=tmp_path, samples_per_insert=limit) as memory:
        memory.extend(np.arange(2, dtype=np.int32)[:, None].repeat(16, axis=1))
        batches = memory.sample((2, 3))
        age = memory.entries(batches.id).age
        np.testing.assert_array_equal(batches.data, np.repeat(1 - age[..., None], 16, axis=2))
        memory.add(np.zeros(16, np.int32), timeout=0)  # Six rows paid for the second item.


def test_what_is_not_a_stack_of_batches_is_refused():
    buffer = jreplay.init(constant_steps(0.0), 8, view=jreplay.Transitions())
    for shape, message in [((2,), r"B, or \(K, B\)"), ((0, 2), r"batch_size\[0\] must be")]:
        with pytest.raises(ValueError, match=message):
            jreplay.sample(buffer, KEY, shape)
    batches = jax.eval_shape(lambda: jreplay.sample(buffer, KEY, (2, 3)))
    with pytest.raises(ValueError, match=r"stack of batches.*scan"):
        dqn.learn(linear_learner(KEY, 2, optax.sgd(0.1)), batches, KEY)
