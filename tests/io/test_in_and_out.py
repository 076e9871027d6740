"""Loading into a memory, and taking episodes out again."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from jreplay import Memory, Transitions
from jreplay._core import contents
from jreplay._datasets import loader, records, sources
from tests.helpers.datasets import ENDINGS, assert_holds, closed, columns
from tests.helpers.devices import over
from tests.helpers.pytrees import assert_same
from tests.helpers.scenario import Scenario, as_item, extend_to


@pytest.mark.parametrize("capacity", [None, 28])
def test_a_loader_fills_a_memory_and_closes_its_episodes(capacity, monkeypatch):
    monkeypatch.setattr("jreplay._memory.options._FIRST_CAPACITY", 4)
    monkeypatch.setattr(loader, "_CHUNK_STEPS", 3)
    memory = Memory(capacity, streams=2, samples_per_insert=1)
    assert jreplay.from_arrays(columns(), into=memory) is memory
    assert_holds(memory.to_buffer(), closed())
    assert isinstance(memory.view, Transitions) and len(memory) == 20
    assert memory.sample(4, timeout=0).valid.all()


def test_a_memory_keeps_what_it_holds_or_refuses():
    memory = Memory(30, view=Transitions(n=3))
    first = jax.tree.map(lambda x: x[0], jreplay.contents(jreplay.from_arrays(columns())))
    memory.add(first.replace(next_obs=first.obs))  # The data's first step would join it.
    jreplay.from_arrays(columns(), into=memory)
    assert [len(x.action) for x in memory.episodes()] == [1, *(n for n, _ in ENDINGS)]
    with pytest.raises(ValueError, match="capacity 30, but needs 54"):
        jreplay.from_arrays(columns(), into=memory)
    with pytest.raises(ValueError, match="view is not an option of this loader with into"):
        jreplay.from_arrays(columns(), into=memory, view=Transitions())
    with pytest.raises(TypeError, match="into must be a Memory"):
        jreplay.from_arrays(columns(), into=memory.to_buffer())
    assert len(memory) == 21


def test_a_load_that_fails_leaves_an_empty_memory_empty_and_tells_of_any_other(monkeypatch):
    monkeypatch.setattr(loader, "_CHUNK_STEPS", 3)
    data, memory = columns(), Memory(None)
    data["actions"] = np.where(np.arange(20) == 19, 2**40, 0)
    with pytest.raises(ValueError, match="actions"):
        jreplay.from_arrays(data, into=memory)
    assert len(memory) == 0
    jreplay.from_arrays(columns(), into=memory)
    with pytest.raises(ValueError, match="into has already taken 18 steps"):
        jreplay.from_arrays(data, into=memory)


def test_episodes_from_an_iterator_go_into_a_memory_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(records, "_GROUP_BYTES", 100)
    memory, sizes = Memory(None), []
    episodes = jreplay.episodes(jreplay.from_arrays(columns()))
    jreplay.from_arrays((sizes.append(len(memory)) or x for x in episodes), into=memory)
    assert_holds(memory.to_buffer(), closed())
    assert sizes[-1] >= 9


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_memory_on_disk_is_filled_in_little_ram(save, tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "_CHUNK_BYTES", 2**18)
    monkeypatch.setattr(sources, "_LARGE_BYTES", 2**20)
    time = np.arange(4000)
    obs = np.broadcast_to(time[:, None], (4000, 2000)).astype(np.int32)
    flags = {"terminals": time % 100 == 99, "timeouts": time < 0}
    save(tmp_path / "data.npz", observations=obs, actions=time, rewards=time, **flags)
    for name in ("compiles", "measured"):
        tracemalloc.start()
        memory = jreplay.from_arrays(
            tmp_path / "data.npz", into=Memory(None, directory=tmp_path / name)
        )
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < obs.nbytes / 4 and (memory.contents().obs == obs).all()


@pytest.mark.usefixtures("cpu_by_default")
@pytest.mark.parametrize("where", ["buffer", "sharded", "compressed"])
def test_episodes_are_those_of_the_reference_and_load_again(rng, where, monkeypatch):
    monkeypatch.setattr(contents, "_LISTED_BYTES", 150)
    monkeypatch.setattr("jreplay._memory.storage.Compression.least_bytes", 1)
    scenario = Scenario(rng, Transitions(n=2), jreplay.Uniform(), 80, (4,))
    scenario.endings, scenario.jumps = (0.1,), (0.0,)
    buffer, reference = (
        scenario.buffer(over(2) if where == "sharded" else None),
        scenario.reference(),
    )
    steps = scenario.steps(40, mask=(mask := scenario.mask(40, rates=(0.6,))))
    buffer = jreplay.extend(buffer, as_item(steps, scenario.view), mask=mask)
    extend_to(reference, steps, mask, [None] * 40)
    expected = [[]]
    for step in reference.contents():
        expected[-1].append(step["uid"])
        if step["terminated"] or step["truncated"]:
            expected.append([])
    memory = Memory.from_buffer(buffer, compress=where == "compressed")
    episodes = list(memory.episodes() if where == "compressed" else jreplay.episodes(buffer))
    assert [x.action.tolist() for x in episodes] == expected[:-1]
    whole = jreplay.contents(buffer)
    assert_same(jax.tree.map(lambda *x: np.concatenate(x), *episodes), whole)
    for source in (whole, episodes, memory.episodes()):
        assert_same(jreplay.contents(jreplay.from_arrays(source)), whole)


def test_episodes_refuses_items_and_a_memory_that_changes():
    with pytest.raises(ValueError, match="knows nothing of episodes"):
        jreplay.episodes(jreplay.init(0, 4))
    memory = jreplay.from_arrays(columns(), into=Memory(None))
    episodes = memory.episodes()
    memory.clear()
    with pytest.raises(RuntimeError, match="has changed"):
        next(episodes)
    assert not list(memory.episodes())


def rich_steps(rng):
    pixels = rng.integers(256, size=(6, 40, 40, 3), dtype=np.uint8)
    obs = {"pixels": pixels, "pair": (np.arange(6, dtype=np.int32), np.ones((6, 2), jnp.bfloat16))}
    return jreplay.Step(
        obs=jax.tree.map(lambda x: x[:-1], obs),
        action=np.arange(5, dtype=np.int32)[:, None],
        reward=np.arange(5, dtype=np.float32),
        next_obs=jax.tree.map(lambda x: x[1:], obs),
        terminated=np.arange(5) == 2,
        truncated=np.arange(5) == 4,
        extras={"value": np.float32([5, 6, 7, 8, 9])},
    )


def test_steps_keep_their_structure_and_shapes(rng):
    assert_same(jreplay.contents(jreplay.from_arrays(steps := rich_steps(rng))), steps)
    with pytest.raises(TypeError, match="one row per step"):
        jreplay.from_arrays(jax.tree.map(lambda x: x[0], steps))


@pytest.fixture
def minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return pytest.importorskip("minari", "0.5.4")


@pytest.mark.filterwarnings("ignore::UserWarning:minari")  # It asks for an author and a link.
def test_minari_reads_what_was_written(minari, rng):
    steps = rich_steps(rng)
    jreplay.to_minari(
        jreplay.from_arrays(steps, into=Memory(None)), "test/rich-v0", author="a model"
    )
    dataset = minari.load_dataset("test/rich-v0")
    assert (dataset.total_episodes, dataset.total_steps) == (2, 5)
    for episode, (start, stop) in zip(dataset, [(0, 3), (3, 5)], strict=True):
        assert (episode.observations["pixels"][:-1] == steps.obs["pixels"][start:stop]).all()
        assert (episode.observations["pixels"][-1] == steps.next_obs["pixels"][stop - 1]).all()
        assert episode.observations["pair"][0].tolist() == list(range(start, stop + 1))
        assert episode.infos["value"].tolist() == [*range(5 + start, 5 + stop), 0]
        assert episode.actions[0] in dataset.action_space
    loaded = jreplay.contents(jreplay.from_minari(dataset))
    jax.tree.map(np.testing.assert_array_equal, loaded, steps.replace(extras=None))

    buffer = jreplay.from_arrays(columns())
    with pytest.raises(ValueError, match="already exists"):
        jreplay.to_minari(buffer, "test/rich-v0")
    with pytest.raises(ValueError, match="obs does not fit"):
        jreplay.to_minari(buffer, "test/plain-v0", env="CartPole-v1")
    with pytest.raises(ValueError, match="end in a version"):
        jreplay.to_minari(buffer, "test/plain")
    dataset = jreplay.to_minari(buffer, "test/plain-v0")
    assert_holds(jreplay.from_minari(dataset, into=Memory(None)).to_buffer(), closed())
    assert len(minari.load_dataset("test/rich-v0")) == 2
