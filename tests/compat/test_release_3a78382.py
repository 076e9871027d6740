"""Pickles and train states that commit 3a78382 wrote must open, and go on working, for good."""

import functools
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import jreplay
from jreplay._kernels import platforms
from tests.compat import stored
from tests.data.release_3a78382 import recipes
from tests.helpers.pytrees import assert_same
from tests.helpers.scenario import check_batch

FOLDER = Path(recipes.__file__).parent
FACTS = json.loads((FOLDER / "facts.json").read_text())
KEY = jax.random.key(1)
unpickled = functools.partial(stored.unpickle, FOLDER)


@functools.cache
def train_state(device, source):
    is_cpu = device == "cpu"
    buffers = (*recipes.BUFFERS, "reservoir") if is_cpu else recipes.ON_A_GPU
    drop_ins = recipes.drop_ins()
    with platforms.forced(device):
        target = {
            "buffers": {name: recipes.empty(name) for name in buffers},
            "drop_ins": {
                name: drop_ins[name].init(0) for name in (drop_ins if is_cpu else ["prioritised"])
            },
        }
    if is_cpu:
        target["learners"] = {name: recipes.learner(name) for name in recipes.LEARNERS}
    return stored.restore(FOLDER, device, source, target)


@pytest.fixture(params=["pickle", "flax", "orbax"])
def source(request):
    return request.param


@pytest.mark.parametrize(
    ("name", "device"),
    [*((name, "cpu") for name in recipes.BUFFERS), *((name, "gpu") for name in recipes.ON_A_GPU)],
)
def test_a_buffer_holds_what_was_put_in_and_goes_on(name, device, source):
    buffer, batch = (
        train_state(device, source)["buffers"][name],
        unpickled("records")["batches"][name],
    )
    scenario, reference = stored.replayed(recipes.CAPACITY, recipes.STEPS, recipes.BUFFERS[name])
    stored.check_goes_on(buffer, scenario, reference, batch.id, check_batch(reference, batch))


def test_a_reservoir_goes_on_as_the_release_did(source):
    """It was offered 1 to 20, each at its own value as priority."""
    buffer, records = train_state("cpu", source)["buffers"]["reservoir"], unpickled("records")
    entries = records["entries"]
    assert jreplay.stats(buffer) == records["stats"]
    assert jreplay.read(buffer, entries.id).data.tolist() == entries.priority.tolist()
    offers = np.arange(21, 41)
    later = jreplay.extend(buffer, offers, priority=offers)
    assert [sorted(jreplay.contents(x).tolist()) for x in (buffer, later)] == FACTS["kept"]


@pytest.mark.parametrize("name", recipes.LEARNERS)
def test_a_learner_goes_on_as_the_release_did(name, source):
    learner = train_state("cpu", source)["learners"][name]
    kernels = [x.params["kernel"][0, 1] for x in (learner, recipes.learn(learner, name))]
    np.testing.assert_allclose(kernels, FACTS["kernels"][name], rtol=1e-5)


def test_the_drop_ins_hold_their_steps(source):
    states, functions = train_state("cpu", source)["drop_ins"], unpickled("drop_in_functions")
    assert states["item"].experience.tolist() == [[13, 14, 3, 4, 11, 12]]
    assert states["flat"].experience[:, :4].tolist() == recipes.ADDED.tolist()
    drawn = functions["flat"].sample(states["flat"], jax.random.key(1))
    for pair in (drawn.experience, unpickled("records")["samples"]["flat"].experience):
        assert set(pair.first.tolist()) <= {1, 2, 3, 11, 12, 13}
        assert (pair.second == pair.first + 1).all()
    assert functions["queue"].sample(states["queue"])[1].experience.tolist() == [[3, 4], [13, 14]]


@pytest.mark.parametrize("name", recipes.drop_ins())
def test_the_pickled_functions_of_a_drop_in_do_what_new_ones_do(name):
    def run(functions):
        steps = recipes.ADDED[0] if name == "item" else recipes.ADDED
        state = functions.add(functions.init(0), steps)
        if name == "prioritised":
            state = functions.set_priorities(state, np.arange(3), np.arange(3.0))
        drawn = functions.sample(state, *[jax.random.key(1)] * (name != "queue"))
        return state, functions.can_sample(state), drawn

    old, new = run(unpickled("drop_in_functions")[name]), run(recipes.drop_ins()[name])
    jax.tree.map(np.testing.assert_array_equal, old, new)


@pytest.mark.parametrize(
    "name",
    [
        "Mixer",
        "PrioritisedTrajectoryBufferSample",
        "PrioritisedTransitionSample",
        "TrajectoryQueueSample",
    ],
)
def test_the_records_of_the_drop_in_that_no_fixture_holds_are_found(name):
    assert pickle.loads(f"cjreplay._dropin.records\n{name}\n.".encode()).__name__ == name


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_prioritised_drop_in_keeps_its_priorities(device, source):
    """Each window's priority is its first step."""
    state = train_state(device, source)["drop_ins"]["prioritised"]
    drawn = recipes.drop_ins()["prioritised"].sample(state, jax.random.key(1))
    starts = drawn.experience[:, 0]
    np.testing.assert_allclose(drawn.probabilities, starts / recipes.ADDED[:, :3].sum(), rtol=1e-5)


def test_settings_keep_their_values():
    assert unpickled("settings") == recipes.SETTINGS


@pytest.mark.parametrize(
    ("name", "held"),
    [
        ("plain", [2, 3]),
        ("growing", [1, 2, 3]),
        ("unused", []),
        ("limited", [2, 3]),
        ("gpu", [2, 3]),
    ],
)
def test_a_memory_goes_on(name, held):
    """Each item's priority is its value. All but the one that grows have two slots."""
    memory = unpickled("gpu_memory") if name == "gpu" else unpickled("memories")[name]
    assert len(memory) == len(held)
    if name == "limited":  # It holds its minimum, and lets no more in before a draw.
        memory.sample(1)
    memory.add(4, priority=4)
    held = [*held, 4] if name == "growing" else [*held, 4][-2:]
    assert memory.contents().tolist() == held
    batch = jax.device_get(memory.sample(2))
    np.testing.assert_allclose(batch.probability, batch.data / sum(held), rtol=1e-6)


def test_a_memory_keeps_its_rate_limit():
    memory = unpickled("memories")["limited"]
    memory.sample(8)
    with pytest.raises(TimeoutError, match="for add"):
        memory.sample(8, timeout=0)


def test_a_memory_goes_on_with_its_open_episode():
    memory = unpickled("memories")["episodes"]
    assert len(memory) == 2
    memory.add(recipes.step(3))
    rows = jax.device_get(memory.sample(64).data)
    assert set(rows.obs.tolist()) == {0, 1, 2} and (rows.next_obs == rows.obs + 2).all()


def test_a_compressed_memory_holds_its_frames():
    memory = unpickled("compressed_memory")
    memory.add(recipes.frame(4))
    np.testing.assert_array_equal(memory.contents(), [recipes.frame(3), recipes.frame(4)])


def test_ordered_dicts_load_without_a_target():
    held = jreplay.contents(jreplay.load(FOLDER / "ordered_dict"))
    wanted = recipes.in_order(np.arange(3))
    assert jax.tree.structure(held) == jax.tree.structure(wanted)
    np.testing.assert_array_equal(jax.tree.leaves(held), jax.tree.leaves(wanted))


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 cannot open these arrays of NumPy 2")
def test_the_drop_ins_functions_open_from_cloudpickle():
    saved = unpickled("cloudpickled")
    items, pairs, queue = (saved[name] for name in ("item", "prioritised", "queue"))
    assert items.sample(items.add(items.init(0), 7), KEY).experience.tolist() == [7, 7]
    state = pairs.add(pairs.add(pairs.init(0), 1), 2)
    state = pairs.set_priorities(state, pairs.sample(state, KEY).indices, np.ones(2))
    assert pairs.can_sample(state) and pairs.sample(state, KEY).experience.second.tolist() == [2, 2]
    state = queue.add(queue.init(0), np.array([[3, 4]]))
    assert queue.can_add(state) and queue.sample(state)[1].experience.tolist() == [[3, 4]]


def test_leaves_and_their_structure_give_what_the_whole_pickle_does():
    leaves, structure = unpickled("flattened")
    ours, whole = structure.unflatten(leaves), train_state("cpu", "pickle")
    for kind in ("buffers", "drop_ins"):
        assert_same(ours[kind], whole[kind])
    for name in recipes.LEARNERS:
        after = (recipes.learn(x["learners"][name], name) for x in (ours, whole))
        assert_same(*map(jax.tree.leaves, after))
