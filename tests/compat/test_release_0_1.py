"""Pickles and train states that commit d90e89f wrote must open, and go on working, for good."""

import functools
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import jreplay
import jreplay.dqn
from jreplay._kernels import platforms
from tests.compat import stored
from tests.data.release_0_1 import recipes
from tests.helpers.networks import HAS_NNX
from tests.helpers.scenario import check, check_batch

FOLDER = Path(recipes.__file__).parent
# What the release's own reservoir held after 20 offers, and after 40.
KEPT_OF_20, KEPT_OF_40 = [4, 5, 11, 16], [16, 30, 33, 38]
unpickled = functools.partial(stored.unpickle, FOLDER)


@pytest.fixture(scope="module")
def train_states():
    # The release had only the CPU's layout, and a target must have the arrays that were saved.
    with platforms.forced("cpu"):
        buffers = {name: recipes.empty(name) for name in recipes.BUFFERS}
        buffers["reservoir"] = recipes.empty_reservoir(seed=99)
    # The two kinds of network have the same arrays.
    learner = recipes.nnx_learner() if HAS_NNX else recipes.linen_learner(recipes.MOMENTUM)
    target = {"learner": learner, "buffers": buffers}
    return functools.cache(lambda source: stored.restore(FOLDER, "train_state", source, target))


@pytest.fixture(params=["pickle", "flax", "orbax"])
def released(request, train_states):
    """Returns a function from a name to the buffer that the release saved under it."""
    if request.param == "pickle":
        return unpickled
    return train_states(request.param)["buffers"].get


@pytest.mark.parametrize("name", recipes.BUFFERS)
def test_a_buffer_holds_what_was_put_in_and_goes_on(name, released):
    buffer, batch = released(name), unpickled(f"{name}_batch")
    scenario, reference = stored.replayed(*recipes.BUFFERS[name])
    stored.check_goes_on(buffer, scenario, reference, batch.id, check_batch(reference, batch))


def test_a_reservoir_remembers_its_key_and_its_offers(released):
    """It was offered 1 to 20, each at its own value as priority."""
    buffer, batch = released("reservoir"), jax.device_get(unpickled("reservoir_batch"))
    held = jreplay.contents(buffer)
    assert sorted(held) == sorted(set(batch.data)) == KEPT_OF_20
    drawn = jax.device_get(jreplay.sample(buffer, jax.random.key(1), recipes.BATCH))
    np.testing.assert_allclose(drawn.probability, drawn.data / held.sum(), rtol=1e-6)

    offers = np.arange(21, 41)
    buffer = jreplay.extend(buffer, offers, priority=offers)
    assert sorted(jreplay.contents(buffer)) == KEPT_OF_40
    stats = jreplay.stats(jreplay.update(buffer, batch.id, np.full(recipes.BATCH, 99.0)))
    assert stats.stale_ids == np.isin(batch.data, KEPT_OF_40, invert=True).sum() > 0
    assert stats.max_priority == 99


def test_a_pickled_buffer_can_be_saved_and_pickled_again(tmp_path):
    buffer = unpickled("transitions")
    scenario, reference = stored.replayed(*recipes.BUFFERS["transitions"])
    jreplay.save(tmp_path, buffer)
    for again in (jreplay.load(tmp_path), pickle.loads(pickle.dumps(buffer))):
        check(reference, scenario.look(again, 0))


def test_a_memory_goes_on_drawing_and_growing():
    """It has no capacity, and took 1, 2 and 3, each at its own value as priority."""
    memory, batch, stats = unpickled("memory")
    assert memory.contents().tolist() == [1, 2, 3]
    assert memory.stats() == stats and (stats.size, stats.max_priority) == (3, 3)
    # The release drew with the second half of its key.
    key = jax.random.split(np.array(memory.__getstate__()["_key"], np.uint32))[1]
    with platforms.forced("cpu"):
        drawn = jreplay.sample(unpickled("memory")[0].to_buffer(), key, 8)
    assert drawn.data.tolist() == unpickled("memory_next_batch").data.tolist()
    drawn = jax.device_get(memory.sample(8))
    np.testing.assert_allclose(drawn.probability, drawn.data / 6, rtol=1e-6)

    more = np.arange(4, 6 + int(memory.space()))
    memory.extend(more, priority=np.zeros(len(more)))
    assert memory.contents().tolist() == [1, 2, 3, *more]
    memory.update(batch.id, np.where(np.asarray(batch.data) == 2, 5.0, 0.0))
    assert memory.sample(8).data.tolist() == [2] * 8


def test_a_memory_without_an_example_takes_its_first_item():
    memory = unpickled("unused_memory")
    assert len(memory) == 0
    for item in (1, 3):
        memory.add(item, priority=item)
    batch = jax.device_get(memory.sample(8))
    np.testing.assert_allclose(batch.probability, batch.data / 4, rtol=1e-6)


def test_settings_keep_their_values():
    assert unpickled("settings") == recipes.SETTINGS


def test_a_reservoir_setting_keeps_its_key():
    rule = unpickled("reservoir_setting")
    assert isinstance(rule, jreplay.Reservoir)
    assert jax.random.key_data(rule.key).tolist() == [0, 1]


def progress(learner):
    online, target = learner.params["kernel"], learner.target_params["kernel"]
    return learner.updates, online[0, 1], target[0, 1]


def test_a_pickled_learner_goes_on_learning():
    """Each update halves the way to 3, and the target network goes half the way after it."""
    learner = unpickled("learner")
    assert progress(learner) == (1, 1.5, 0.75)
    assert progress(recipes.learn(learner)) == (2, 2.25, 1.5)


@pytest.mark.parametrize("source", ["flax", "orbax"])
def test_the_learner_of_a_train_state_keeps_its_momentum(source, train_states):
    learner = train_states(source)["learner"]
    assert progress(learner) == (1, 1.5, 0.75)
    # Half the first gradient of 3 joins the second of 1.5.
    assert progress(recipes.learn(learner)) == (2, 3, 1.875)


@pytest.mark.parametrize("source", ["pickle", "flax", "orbax"])
def test_a_column_of_packed_integers(source):
    """The release stored int4 as it is, and not in a byte each."""
    numbers = np.arange(-8, 8).astype(jax.numpy.int4)
    with platforms.forced("cpu"):
        target = jreplay.init(numbers[0], 20)
    buffer = stored.restore(FOLDER, "int4", source, target)
    held = jreplay.contents(jreplay.extend(buffer, numbers[:6]))
    assert held.dtype == numbers.dtype
    assert held.tolist() == [*range(-6, 8), *range(-8, -2)]


def test_a_column_of_packed_integers_can_be_saved(tmp_path):
    jreplay.save(tmp_path, unpickled("int4"))
    assert jreplay.contents(jreplay.load(tmp_path)).tolist() == [*range(-8, 8)]


def test_the_function_update_is_found_under_the_name_that_a_pickle_has_for_it():
    assert pickle.loads(b"cjreplay._learning.learner\nupdate\n.") is jreplay.dqn.update
