"""What a writer stores, and what it refuses."""

import collections
import copy
import gc
import tempfile
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from jreplay._memory import pools
from jreplay._memory.actors import episodes, hub, rows
from tests.actors.cast import act, counts_in, frame, stacked, steps_of, wait_until
from tests.helpers.devices import over
from tests.helpers.pytrees import assert_same
from tests.helpers.setups import KEY, SETUPS

Pair = collections.namedtuple("Pair", ["left", "right"])
STEP = steps_of(4, 1)[0]


def long_unless(name, *quick):
    return pytest.param(name, marks=() if name in quick else pytest.mark.long)


def check_against_masked_writes(make, rng):
    """Writers with streams must give what masked writes do, past a wrap and with breaks."""
    memory, twin = make(), make()
    writers = [memory.writer(stream) for stream in range(4)]
    scripts = [iter(steps_of(stream + 3, 200)) for stream in range(4)]
    for _ in range(24):
        stream, priority = rng.integers(4), rng.uniform(1, 2, 3).astype(np.float32)
        mask = np.arange(4) == stream
        if rng.random() < 0.3:
            next(scripts[stream])
        for own in priority:
            step = next(scripts[stream])
            twin.add(stacked([step] * 4), mask=mask, priority=np.full(4, own))
            writers[stream].add(step, priority=own)
        settle(writers[stream])
        assert len(memory) == len(twin)
    listed = [(x.contents(), x.entries(), x.stats(), x.sample(16)) for x in (memory, twin)]
    assert_same(*listed)
    assert memory.stats().size == len(memory)


def settle(writer):
    """Returns once all is stored, and ends no episode."""
    writer._link.tell(rows.TRUNCATE, np.array(False))


@pytest.mark.parametrize("name", [long_unless(x, "reservoir", "transitions") for x in SETUPS])
def test_a_stream_gets_what_a_masked_write_would_give(new_memory, name, rng):
    options = {"view": jreplay.Items()} | SETUPS[name]
    check_against_masked_writes(lambda: new_memory(48, streams=4, seed=0, **options), rng)


@pytest.mark.long
@pytest.mark.parametrize("layout", ["gpu"], indirect=True)
def test_so_it_does_on_shards_and_in_another_layout(new_memory, layout, rng):
    options = SETUPS["transitions"] | {"streams": 4, "sharding": over(2)}
    check_against_masked_writes(lambda: new_memory(48, seed=0, **options), rng)


@pytest.mark.parametrize("options", [{"streams": 3}, {"capacity": None}], ids=str)
def test_threads_share_the_streams_and_their_capacity(new_memory, options):
    memory = new_memory(**{"capacity": 1500} | options)
    counts = {0: 1000, 1: 30, 2: 1}
    threads = [threading.Thread(target=act, args=(memory.writer(), *x)) for x in counts.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counts_in(memory) == counts


def test_items_fill_all_streams(new_memory):
    memory = new_memory(640, streams=4, view=jreplay.Items())
    with memory.writer() as writer:
        writer.extend(np.arange(600))
    assert sorted(memory.contents().tolist()) == list(range(600))


def test_an_episode_is_handed_over_when_it_ends_breaks_or_is_cut(new_memory):
    memory = new_memory()
    with memory.writer() as writer:
        writer.extend(stacked(steps_of(2, 5)))  # The first episode has three steps.
        settle(writer)
        assert len(memory) == 3
        writer.add(STEP)
        settle(writer)
        assert len(memory) == 5
        writer.truncate()
        assert memory.contents().truncated.tolist() == [0, 0, 0, 0, 1, 1]


def test_an_episode_without_an_end_is_refused_and_kept(new_memory, monkeypatch):
    monkeypatch.setattr(episodes, "_MOST_STEPS", 10)
    memory = new_memory(20)
    steps = [STEP.replace(obs=frame(0, 0, t), next_obs=frame(0, 0, t + 1)) for t in range(21)]
    with pytest.raises(ValueError, match=r"21 steps.*stream=i"), memory.writer() as writer:
        writer.extend(stacked(steps))
    wait_until(lambda: len(memory) == 19)


def test_every_kind_of_leaf_arrives_as_memory_add_stores_it(new_memory):
    def item(n):
        return {
            "own": Pair(jnp.bfloat16(n), collections.OrderedDict(z=n, a=[True, n / 3])),
            "key": jax.random.key(n),
            "strided": np.arange(12.0).reshape(3, 4).T[::2] * n,
            "empty": np.zeros((0, 2)),
            "narrow": np.array([n, 1], jnp.int4),
        }

    memory, twin = (new_memory(8, view=jreplay.Items(), example=item(0)) for _ in range(2))
    with memory.writer() as writer:
        for n in range(3):
            writer.add(item(n))
            twin.add(item(n))
    assert_same(memory.contents(), twin.contents())


def test_numbers_and_arrays_are_copied_as_numpy_would_cast_them(new_memory):
    memory, array = new_memory(8, view=jreplay.Items()), np.zeros((2, 2), np.float32)
    values = [0.1, 3, np.float64(1 / 3), np.int64(2**24 + 1), -np.inf]
    with memory.writer() as writer:
        for value in values:
            array[0, 1] = value
            writer.add((value, array, array.T))
    numbers, plain, transposed = memory.contents()
    assert numbers.tolist() == np.float32(values).tolist()
    assert plain[:, 0, 1].tolist() == transposed[:, 1, 0].tolist() == numbers.tolist()


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (STEP.replace(obs=np.zeros(3, np.int32)), {}, r"item.obs must have shape \(150,\)"),
        (STEP.replace(action=0.5), {}, "item.action is stored as int32"),
        (STEP.replace(action=2**40), {}, "item.action is stored as int32"),
        (STEP.replace(reward=1e39), {}, "item.reward is stored as float32"),
        (STEP.replace(terminated=2), {}, "item.terminated is stored as bool"),
        (STEP.replace(extras={"a": 1}), {}, "surplus"),
        (STEP, {"priority": [1, 2]}, r"priority must have shape \(\)"),
        (STEP, {"timeout": -1}, "timeout must be"),
    ],
)
def test_bad_input_raises_in_its_own_call(new_memory, step, options, message):
    memory = new_memory(example=STEP)
    with memory.writer() as writer:
        for good in steps_of(4, 2):
            with pytest.raises((TypeError, ValueError), match=message):
                writer.add(step, **options)
            writer.add(good)
    assert counts_in(memory) == {4: 2}


def test_a_first_item_that_cannot_be_the_example_leaves_the_writer_usable(new_memory):
    memory = new_memory()
    with memory.writer() as writer:
        for item, message in [
            (Pair(1, 2), "sends no classes. Make the memory with example="),
            ({"a": 1}, "must be a jreplay.Step"),
            (STEP.replace(action="left"), "item.action must be an array"),
            (STEP.replace(extras=np.zeros(2**26, np.uint8)), "the limit is"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                writer.add(item)
        with pytest.raises(ValueError, match="priority must have shape"):
            writer.add(STEP.replace(extras=1), priority=[1, 2])
        writer.add(STEP)
    assert counts_in(memory) == {4: 1}


def test_no_two_write_one_stream_at_a_time(new_memory, monkeypatch):
    monkeypatch.setattr(hub, "_TURNS", 1)
    memory, both = new_memory(streams=2), stacked([steps_of(0, 1)[0]] * 2)
    with pytest.raises(ValueError, match="needs a memory with at least streams=3"):
        memory.writer(2)
    with pytest.raises(ValueError, match="give each writer its stream"):
        new_memory(view=jreplay.Windows(2)).writer()
    with memory.writer(1) as first, memory.writer(1) as second, memory.writer() as shared:
        first.add(STEP)
        for call, message in [
            (lambda: second.add(STEP), "Another writer has stream=1"),
            (lambda: shared.add(STEP), "Give a stream to every writer"),
            (lambda: memory.add(both), "through a memory.writer"),
            (lambda: memory.resize(100, streams=3), "while a writer has one"),
        ]:
            with pytest.raises(RuntimeError, match=message):
                call()
        memory.add(both, mask=[True, False])
        first.close()
        second.add(steps_of(5, 1)[0])
    assert counts_in(memory) == {0: 1, 4: 1, 5: 1}


@pytest.mark.parametrize("stream", [None, 0])
def test_a_writer_never_continues_an_episode_that_it_finds_open(new_memory, stream):
    memory = new_memory(view=jreplay.Transitions(check_joins=False))
    memory.add(STEP)
    act(memory.writer(stream), 5, 2)
    assert counts_in(memory) == {4: 1, 5: 2}


def test_stacks_of_an_episode_that_the_memory_ended_are_refused(new_memory):
    memory, steps = new_memory(view=jreplay.Transitions(stack=2)), steps_of(4, 2)
    with (
        pytest.raises(RuntimeError, match="ended this writer's episode"),
        memory.writer(0) as writer,
    ):
        writer.add(steps[0])
        settle(writer)
        memory.clear()
        writer.add(steps[1])
    assert len(memory) == 0


def test_a_full_disk_reaches_the_actor(new_memory, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left")

    memory = new_memory(directory=tmp_path)
    act(memory.writer(), 0, 3)
    with monkeypatch.context() as patch:
        patch.setattr(pools.FilePool, "add", fail)
        with pytest.raises(OSError, match="No space left"), memory.writer() as writer:
            writer.add(STEP)
    assert counts_in(memory) == {0: 3}


def test_the_limit_holds_add_back_but_not_close(new_memory):
    limit = jreplay.RateLimit(4, min_size=2, tolerance=0)
    memory = new_memory(view=jreplay.Items(), samples_per_insert=limit)
    with memory.writer() as writer:
        for n in range(3):
            writer.add(n, timeout=60)
        with pytest.raises(TimeoutError):
            writer.add(3, timeout=0)
        memory.sample(4)
        writer.add(4, timeout=60)
    assert memory.contents().tolist() == [0, 1, 2, 4]


def test_a_stalled_learner_holds_an_actor_back(new_memory):
    memory, item = new_memory(8, view=jreplay.Items()), np.zeros(2**18, np.uint8)
    with memory.writer() as writer:
        writer.add(item)
        with memory._gate.lock, pytest.raises(TimeoutError):
            for _ in range(100):
                writer.add(item, timeout=0.3)


def test_closing_either_end(new_memory):
    memory = new_memory()
    closed, used, unused = (memory.writer() for _ in range(3))
    closed.close()
    used.add(STEP)
    used.truncate()
    with pytest.raises(jreplay.ClosedError, match="writer is closed"):
        closed.add(STEP)
    memory.close()
    for writer in (used, unused):
        with pytest.raises(jreplay.ClosedError, match="memory is closed"):
            writer.add(STEP)
        writer.close()


def test_writers_keep_no_memory_alive_and_no_copy_has_them():
    memory = jreplay.Memory(8, when_full=jreplay.Reservoir(KEY))
    writer, alive = memory.writer(), weakref.ref(memory)
    writer.add(1)
    writer.truncate()
    twin = memory.__copy__()
    del memory
    gc.collect()
    with pytest.raises(jreplay.ClosedError):
        writer.add(2)
    assert alive() is None and twin.contents().tolist() == [1]


def test_saves_and_copies_have_all_that_was_sent(new_memory, tmp_path):
    memory = new_memory(8, view=jreplay.Items())
    with memory.writer() as writer:
        writer.add(0)
        assert memory.sample(1).valid.all()
        writer.add(1)
        memory.save(tmp_path)
        writer.add(2)
        twin = copy.copy(memory)
        writer.add(3)
        assert memory.contents().tolist() == [0, 1, 2, 3]
        writer.add(4)
        memory.clear()
    assert len(memory) == 0
    assert (len(twin), len(jreplay.Memory.load(tmp_path))) == (3, 2)


def test_a_timeout_holds_while_the_learner_is_busy(new_memory):
    limit = jreplay.RateLimit(1, tolerance=0)
    memory = new_memory(8, view=jreplay.Items(), samples_per_insert=limit)
    with memory.writer() as writer:
        writer.extend(np.arange(2))
        writer.truncate()
        with memory._gate.lock, pytest.raises(TimeoutError):
            writer.add(2, timeout=0.1)
    assert memory.contents().tolist() == [0, 1]


def test_close_ends_the_wait_of_another_thread(new_memory):
    limit = jreplay.RateLimit(1, tolerance=0)
    memory = new_memory(8, view=jreplay.Items(), samples_per_insert=limit)
    (writer := memory.writer()).extend(np.arange(2))
    (closer := threading.Timer(0.3, writer.close)).start()
    with pytest.raises(jreplay.ClosedError):
        writer.add(2)
    closer.join()
    assert memory.contents().tolist() == [0, 1]


def test_a_closed_memory_hides_no_error_of_the_actor(new_memory):
    memory = new_memory()
    with pytest.raises(ZeroDivisionError), memory.writer() as writer:
        writer.add(STEP)
        memory.close()
        raise ZeroDivisionError


def test_a_long_temporary_folder_is_no_obstacle(new_memory, tmp_path, monkeypatch):
    (folder := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    act((memory := new_memory()).writer(), 0, 3)
    assert counts_in(memory) == {0: 3}


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_long_backlog_is_sent_despite_a_timeout_and_is_in_the_contents(new_memory, is_remote):
    memory = new_memory(2**19, view=jreplay.Items())
    address = memory.serve("127.0.0.1", 0, key="secret").address
    with jreplay.connect(address, key="secret") if is_remote else memory.writer() as writer:
        writer.extend(np.arange(400_000), timeout=0)
        np.testing.assert_array_equal(memory.contents(), np.arange(400_000))
