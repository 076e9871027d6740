"""`samples_per_insert`, and `close`."""

import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jreplay
from jreplay import ClosedError, Memory, RateLimit
from jreplay._memory import gate
from jreplay._memory.state import State

BATCH = 8


def allows(call, *args, **options):
    try:
        call(*args, **options, timeout=0)
    except TimeoutError:
        return False
    return True


def test_a_call_goes_on_exactly_when_the_formula_says(rng):
    memory = Memory(64, samples_per_insert=RateLimit(2.5, min_size=5, tolerance=10))
    added = drawn = 0
    for _ in range(400):
        debt, kind = 2.5 * (added - 5) - drawn, rng.integers(3)
        may_add, may_draw = debt <= 10, added >= 5 and debt >= -10
        if kind == 0:
            assert allows(memory.sample, BATCH) == may_draw
            drawn += BATCH * may_draw
        else:
            assert allows(memory.add, 1, mask=kind == 1) == may_add
            added += int(kind == 1 and may_add)
        assert len(memory) == min(added, 64)
    assert added > 64


def test_three_actors_and_a_learner_keep_the_ratio():
    ratio, warm_up, tolerance = 4, 20, 16
    memory = Memory(64, samples_per_insert=RateLimit(ratio, min_size=warm_up, tolerance=tolerance))
    added = [0, 0, 0]

    def act(actor):
        with pytest.raises(ClosedError):
            while True:
                memory.add(1)
                added[actor] += 1

    with ThreadPoolExecutor(3) as pool, memory:
        actors = [pool.submit(act, actor) for actor in range(3)]
        for turn in range(1, 301):
            memory.sample(BATCH, timeout=120)
            debt = ratio * (sum(added) - warm_up) - turn * BATCH
            # Each actor may have added one item that it has not counted yet.
            assert -tolerance - BATCH - 3 * ratio <= debt <= tolerance + ratio
    assert [actor.result() for actor in actors] == [None] * 3


def test_adds_go_on_until_there_is_something_to_draw():
    step = jreplay.Step(obs=0.0, action=0, reward=0.0, next_obs=0.0, terminated=0, truncated=0)
    limit = RateLimit(8, tolerance=0)
    memory = Memory(64, view=jreplay.Transitions(n=3), samples_per_insert=limit)
    for _ in range(3):
        assert not allows(memory.sample, BATCH) and allows(memory.add, step)
    assert not allows(memory.add, step)


HOPELESS = """
import _thread, threading, time, jreplay
memory = jreplay.Memory(64, samples_per_insert=jreplay.RateLimit(1, tolerance=0))
def until_refused(call):
    try:
        while True:
            call(1)
    except RuntimeError as error:
        print(str(error).partition(":")[0], flush=True)
until_refused(memory.add)
until_refused(memory.sample)
started = threading.Event()
_thread.start_new_thread(lambda: (started.set(), time.sleep(0.3), memory.add(1)), ())
started.wait()
memory.sample(1)
until_refused(memory.sample)
threading.Thread(target=until_refused, args=(memory.sample,)).start()
until_refused(memory.sample)
"""


def test_a_wait_raises_once_no_thread_is_left_that_could_end_it():
    """Alone; only after another thread, of any kind, has ended; and when all threads wait."""
    command = [sys.executable, "-c", HOPELESS]
    ran = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    assert ran.stdout.splitlines() == [f"{x} would wait for ever" for x in ["add", *["sample"] * 4]]


def test_a_wait_outlasts_a_slow_thread_and_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(gate, "_LONG_WAIT", 0.02)
    monkeypatch.setattr(gate, "_POLL", 0.005)
    memory = Memory(64, samples_per_insert=RateLimit(1, tolerance=0))
    (earlier := threading.Thread(target=memory.add, args=(1,))).start()
    earlier.join()
    memory.sample(1)
    for _ in range(2):
        threading.Timer(0.5, memory.add, (1,)).start()
        memory.sample(1)
    (message,) = [record.message for record in caplog.records if record.name == "jreplay"]
    assert message.startswith("Memory.sample has waited") and "call of add: 1 items" in message


def test_a_write_that_ctrl_c_interrupts_is_counted(monkeypatch):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("Only the main thread gets signals.")
    memory, write = Memory(64, example=0, samples_per_insert=1), State.write

    def interrupted(*args, **options):
        count = write(*args, **options)
        signal.raise_signal(signal.SIGINT)
        return count

    monkeypatch.setattr(State, "write", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            memory.add(1)
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(memory) == 1 and allows(memory.sample, BATCH)


def test_ctrl_c_ends_a_wait():
    memory, main = Memory(64, samples_per_insert=1), threading.main_thread()
    if threading.current_thread() is not main:
        pytest.skip("Only the main thread gets signals.")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.pthread_kill, (main.ident, signal.SIGINT)).start()
            memory.sample(BATCH, timeout=120)
    finally:
        signal.signal(signal.SIGINT, before)
    with ThreadPoolExecutor(1) as pool:  # The lock is free again.
        pool.submit(memory.add, 1).result(120)
    assert len(memory) == 1


def test_a_loaded_or_copied_memory_starts_without_debt(tmp_path):
    limit, memory = RateLimit(100, min_size=3, tolerance=0), Memory(64)
    memory.extend(np.arange(50))
    memory.save(tmp_path)
    loaded = Memory.load(tmp_path, samples_per_insert=limit)
    made = Memory.from_buffer(memory.to_buffer(), samples_per_insert=limit)
    for memory in (pickle.loads(pickle.dumps(loaded)), loaded, made):
        assert [allows(memory.sample, BATCH) for _ in range(2)] == [True, False]
    made.clear()
    assert [allows(made.add, 1) for _ in range(5)] == [True] * 4 + [False]


def test_a_mixed_draw_waits_and_counts():
    offline, online = Memory(64), Memory(64, samples_per_insert=RateLimit(1, tolerance=0))
    offline.add(1)
    assert not allows(Memory.sample_mixed, (offline, online), (BATCH, BATCH))
    online.add(2)
    with pytest.raises(ValueError, match="empty"):  # A refused draw does not count.
        Memory.sample_mixed((online, Memory(64)), (BATCH, BATCH))
    assert allows(Memory.sample_mixed, (offline, online), (BATCH, BATCH))
    assert not allows(online.sample, BATCH)


def test_a_closed_memory_refuses_every_call(tmp_path):
    with Memory(64) as memory:
        memory.add(1)
        id = memory.sample(BATCH).id
    memory.close()
    for call in (
        lambda: memory.add(1),
        lambda: memory.sample(BATCH),
        lambda: memory.update(id, np.ones(BATCH)),
        lambda: memory.save(tmp_path),
        lambda: len(memory),
        memory.contents,
        memory.clear,
        memory.__enter__,
    ):
        with pytest.raises(ClosedError):
            call()
    assert repr(memory) == "Memory(closed)"


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        (0, "above 0"),
        (float("nan"), "samples_per_insert must be finite"),
        ("8", "samples_per_insert must be a number"),
        (RateLimit(1, min_size=0), "min_size"),
        (RateLimit(1, tolerance=-1), "tolerance"),
    ],
)
def test_a_bad_limit(limit, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Memory(64, samples_per_insert=limit)


def test_a_timeout_needs_a_limit():
    with pytest.raises(ValueError, match="samples_per_insert, which this memory has not"):
        Memory(64).add(1, timeout=1)
    with pytest.raises(ValueError, match="samples_per_insert, which this memory has not"):
        Memory.sample_mixed((Memory(64), Memory(64)), (1, 1), timeout=1)
