"""Saving again to the same folder: all that changed is written, and little else."""

import jax
import numpy as np
import pytest

import jreplay
from jreplay import Memory, Prioritized
from jreplay._memory import codec
from jreplay._memory.storage import Compression
from jreplay._saving import blocks, delta
from tests.helpers.checkpoints import bytes_written, stored_bytes
from tests.helpers.devices import over
from tests.helpers.pytrees import assert_same
from tests.helpers.scenario import BATCH, Scenario, as_item
from tests.helpers.seeded import pick

ROW, SLOTS, STREAMS = 4096, 1024, 4


@pytest.fixture
def tiny_blocks(monkeypatch):
    """A few rows make a block, and a few blocks a segment."""
    monkeypatch.setattr(delta, "_LEAST_BLOCK_BYTES", 12)
    monkeypatch.setattr(delta, "_LEAST_SEGMENT_BYTES", 400)
    monkeypatch.setattr(delta, "_MOST_SMALL_SEGMENTS", 3)
    monkeypatch.setattr(blocks, "_FETCHED_BYTES", 100)
    monkeypatch.setattr(Compression, "least_bytes", 1)
    monkeypatch.setattr(codec, "_LEAST_BETWEEN_SWEEPS", 4)


def change_at_random(rng, scenario, memory):
    verbs = ["write"] * 5 + ["update", "rewrite"] * 2 + ["truncate", "rare"]
    verb, view = rng.choice(verbs) if len(memory) else "write", scenario.view
    if verb == "write":
        mask = scenario.mask(4, rates=(0.2, 1.0))
        priority = scenario.priorities(4, *scenario.streams)
        memory.extend(as_item(scenario.steps(4, mask=mask), view), mask=mask, priority=priority)
    elif verb == "update":
        memory.update(memory.sample(BATCH).id, scenario.priorities(BATCH))
    elif verb == "rewrite":
        values, mask = scenario.rewriting()[0]
        name = pick(rng, *values)
        memory.rewrite(memory.sample(BATCH).id, {name: values[name]}, mask=mask)
    elif verb == "truncate":
        memory.truncate(mask=scenario.mask())
    elif isinstance(view, jreplay.Windows) or rng.random() < 0.2:
        memory.clear()
    elif scenario.reject:
        memory.pop(7)
    else:
        memory.remove(np.asarray(memory.sample(BATCH).id)[:1])


@pytest.mark.filterwarnings("ignore:In .* steps, obs is not the next_obs")
@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize(
    ("layout", "view", "rule", "compress"),
    [
        ("cpu", jreplay.Transitions(n=2), {}, False),
        ("gpu", jreplay.Items(), {"reject": True}, False),
        pytest.param("cpu", jreplay.Sequences(2), {}, True, marks=pytest.mark.long),
        pytest.param("cpu", jreplay.Windows(2, stride=2), {}, False, marks=pytest.mark.long),
        pytest.param("cpu", jreplay.Items(), {"keep_best": "error"}, True, marks=pytest.mark.long),
        pytest.param("cpu", jreplay.Items(), {"keep_best": "score"}, True, marks=pytest.mark.long),
    ],
    indirect=["layout"],
    ids=["transitions", "queue", "compressed", "windows", "errors", "scores"],
)
def test_random_writes_and_saves_load_what_was_saved(rng, layout, view, rule, compress, tmp_path):
    sampler = jreplay.Ranked() if rule.get("keep_best") == "score" else Prioritized()
    scenario = Scenario(rng, view, sampler, 3 * 37, (3,), **rule)
    memory, saved = Memory.from_buffer(scenario.buffer(), compress=compress), {}
    for _ in range(30):
        path, how = tmp_path / pick(rng, "a", "a", "b"), pick(rng, "wait", "go on", "go on", "pure")
        saved[path] = memory.to_buffer()
        if how == "pure":
            jreplay.save(path, saved[path])
        else:
            memory.save(path, wait=how == "wait")
        for _ in range(rng.integers(5)):
            change_at_random(rng, scenario, memory)
        path = pick(rng, *saved)
        loaded = jreplay.load(path)
        for look in (jreplay.contents, jreplay.entries, jreplay.stats):
            assert_same(look(loaded), look(saved[path]))
    memory.close()


def frames(rng, steps):
    shape = steps, STREAMS
    return {"frame": rng.integers(256, size=(*shape, ROW), dtype="u1"), "value": rng.random(shape)}


def memory_of(rng, steps):
    memory = Memory(SLOTS * STREAMS, streams=STREAMS, sampler=Prioritized())
    for _ in range(steps // 8):
        memory.extend(frames(rng, 8))
    return memory


@pytest.mark.parametrize("is_pure", [False, True])
def test_the_bytes_written_follow_what_is_held_and_what_has_changed(rng, is_pure, tmp_path):
    memory, whole = memory_of(rng, 8), ROW * SLOTS * STREAMS

    def share_written():
        with bytes_written(tmp_path) as written:
            jreplay.save(tmp_path, memory.to_buffer()) if is_pure else memory.save(tmp_path)
        assert_same(jreplay.contents(jreplay.load(tmp_path)), memory.contents())
        return written[0] / whole

    assert share_written() < 0.01
    for _ in range(SLOTS // 8):
        memory.extend(frames(rng, 8))
    assert 1 < share_written() < 1.01
    assert share_written() < 0.005
    memory.extend(frames(rng, 8))
    assert share_written() < 0.02
    id = memory.sample(32).id
    memory.set_sampler(jreplay.Ranked())
    memory.update(id, rng.random(32))
    memory.rewrite(id, {"frame": frames(rng, 8)["frame"].reshape(32, ROW)})
    assert share_written() < 0.03


def test_new_priorities_do_not_make_the_data_new(rng, tmp_path):
    buffer = jreplay.extend(jreplay.init(np.zeros(ROW, "u1"), 100), frames(rng, 100)["frame"][:, 0])
    jreplay.save(tmp_path, buffer)
    with bytes_written(tmp_path) as written:
        jreplay.save(tmp_path, buffer := jreplay.with_sampler(buffer, Prioritized()))
    assert_same(jreplay.load(tmp_path), buffer)
    assert written[0] < 5 * ROW


def test_a_folder_stays_small_however_often_it_is_saved_to(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(delta, "_MOST_SMALL_SEGMENTS", 8)
    memory = Memory(2**13)
    for turn in range(60):
        memory.extend(rng.integers(256, size=(8, 1024), dtype="u1"))
        memory.save(tmp_path)
        assert len(list(tmp_path.iterdir())) < 16
        assert len(stored_bytes(tmp_path).replace(b"\0", b"")) < 2 * (turn + 1) * 8 * 1024 + 4096


def test_a_memory_reads_only_the_new_rows(rng, tmp_path, monkeypatch):
    memory, read, digest_of = memory_of(rng, SLOTS), [], delta.digest_of
    memory.save(tmp_path)
    memory.extend(frames(rng, 8))
    memory.rewrite(memory.sample(32).id, {"value": np.ones(32)})
    monkeypatch.setattr(delta, "digest_of", lambda data: read.append(len(data)) or digest_of(data))
    memory.save(tmp_path)
    assert 8 * STREAMS * ROW < sum(read) < 20 * STREAMS * ROW


@pytest.mark.parametrize("verb", ["pop", "remove", "remove and refill", "clear"])
def test_what_was_taken_out_stays_in_no_file(rng, verb, tmp_path):
    items = rng.integers(256, size=(41, ROW), dtype="u1")
    memory = Memory(40)
    memory.extend(items[:40])
    memory.save(tmp_path)
    gone = items[0 if verb == "pop" else 39].tobytes()
    assert gone in stored_bytes(tmp_path)
    {"pop": lambda: memory.pop(1), "clear": memory.clear}.get(
        verb, lambda: memory.remove(memory.newest())
    )()
    if "refill" in verb:
        memory.add(items[40])
    memory.save(tmp_path)
    assert gone not in stored_bytes(tmp_path)


def test_the_checkpoint_of_another_buffer_is_replaced_whole(rng, tmp_path):
    ours, twin = memory_of(rng, 16), memory_of(rng, 16)  # Even their counters are equal.
    other = jreplay.extend(jreplay.init(0, 9), np.arange(3))
    ours.save(tmp_path)
    for save in (twin.save, lambda path: jreplay.save(path, other)):
        save(tmp_path)
        assert len(list(tmp_path.glob("jreplay-data-*"))) == 1
        ours.save(tmp_path)
        assert_same(Memory.load(tmp_path).contents(), ours.contents())


@pytest.mark.usefixtures("tiny_blocks", "cpu_by_default")
def test_a_stack_is_saved_again_under_another_sharding(tmp_path):
    def stack(sharding, steps):
        empty = jreplay.init(0, 28, streams=4, sampler=Prioritized(), sharding=sharding)
        items = np.arange(3 * 9 * 4).reshape(3, 9, 4)
        mask = np.broadcast_to(np.arange(9)[:, None] < steps, (9, 4))
        return jax.vmap(lambda x: jreplay.extend(empty, x, mask=mask, priority=x))(items)

    for sharding, steps in [(over(2), 4), (over(2), 5), (None, 8), (over(4), 9)]:
        jreplay.save(tmp_path, stack(sharding, steps))
        assert_same(jreplay.load(tmp_path), stack(None, steps))
