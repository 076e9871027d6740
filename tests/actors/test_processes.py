"""Writers in real processes, which may die at any moment, as may the learner."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import jreplay
from jreplay._memory.actors import hub
from tests.actors.cast import (
    KEY,
    PROCESSES,
    act,
    counts_in,
    finish,
    started,
    steps_of,
    wait_until,
)

ROOT = Path(__file__).parents[2]


def run(code, *arguments, **options):
    command = [sys.executable, "-c", code, *arguments]
    done = subprocess.run(command, capture_output=True, cwd=ROOT, timeout=120, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().split()


def act_from_afar(address, stream, *args):
    act(jreplay.connect(address, key=KEY, stream=stream), *args)


@pytest.mark.parametrize("streams", ["shared", "own"])
@pytest.mark.parametrize("where", ["device", "directory", "compress", "tcp"])
def test_eight_writers_of_which_half_are_killed(new_memory, where, streams, rng, tmp_path):
    options = {"directory": {"directory": tmp_path}, "compress": {"compress": True}}.get(where, {})
    memory = new_memory(40_000, streams=8 if streams == "own" else (), **options)
    address = memory.serve("127.0.0.1", 0, key=KEY).address if where == "tcp" else None
    taken = PROCESSES.RawArray("q", 12)

    def start(actor, count):
        stream, job = actor % 8 if streams == "own" else None, (actor, count, 0.001, taken)
        if address:
            return started(act_from_afar, address, stream, *job)
        return started(act, memory.writer(stream), *job)

    actors = [start(actor, 2000 if actor < 4 else 300) for actor in range(8)]
    for actor in rng.permutation(4).tolist():
        wait_until(lambda actor=actor: taken[actor] > 100 and len(memory))
        memory.sample(4)
        time.sleep(rng.uniform(0, 0.05))
        actors[actor].kill()
        actors[actor].join()
        actors.append(start(actor + 8, 50))
    finish(*actors[4:])
    counts = counts_in(memory)
    assert [counts[actor] for actor in range(4, 12)] == [300] * 4 + [50] * 4
    assert all(counts[actor] - taken[actor] in (0, 1) for actor in range(4))


def test_spawned_actors_that_never_close_lose_nothing(new_memory):
    memory = new_memory()
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # It ends by killing its workers.
        pool.starmap(forgetful, [(memory.writer(), actor) for actor in range(2)])
    assert counts_in(memory) == {0: 30, 1: 30}


def forgetful(writer, actor):
    for step in steps_of(actor, 30):
        writer.add(step)


FROM_A_PICKLE = """
import pickle, sys
import gymnasium as gym, jax
from tests.actors import cast
jax.config.update("jax_platforms", "none at all")
first, second = pickle.load(sys.stdin.buffer)
first.extend(cast.stacked(cast.steps_of(2, 5)), priority=[1, 2, 3, 4, 5])
first.close()
with second, second.record(gym.make("CartPole-v1"), extras=lambda info: 1) as env:
    env.reset()
    env.step(0)
"""


def test_a_plain_pickle_works_and_opens_no_device(new_memory):
    pytest.importorskip("gymnasium")
    first, second = new_memory(), new_memory()
    run(FROM_A_PICKLE, input=pickle.dumps([first.writer(), second.writer()]))
    assert counts_in(first) == {2: 5} and second.contents().extras.tolist() == [1]


FORKED = """
import multiprocessing, jreplay
from tests.actors import cast
memory = jreplay.Memory(1000, view=jreplay.Transitions())
with memory.writer() as writer:
    for step in cast.steps_of(9, 4):
        writer.add(step)
    fork = multiprocessing.get_context("fork")
    cast.finish(*[cast.started(cast.act, writer, i, 20, context=fork) for i in range(3)])
print(cast.counts_in(memory) == {0: 20, 1: 20, 2: 20, 9: 4})
"""
ORPHANS = """
import multiprocessing, os, time, jreplay
from tests.actors import cast

def act(writer, actor):
    cast.act(writer, actor, pause=0.001)
    os.write(1, b"closed ")

memory, fork = jreplay.Memory(1000, streams=2), multiprocessing.get_context("fork")
for actor in range(2):
    cast.started(act, memory.writer(actor), actor, context=fork)
    cast.wait_until(lambda: len(memory) and actor in memory.contents().action)
os._exit(0)
"""


ALONE = """
import threading, jreplay
memory = jreplay.Memory(100, samples_per_insert=jreplay.RateLimit(1, tolerance=0))
try:
    with memory.writer() as writer:
        while True:
            writer.add(0)
except RuntimeError as error:
    print("for ever" in str(error), len(memory))

def act(writer):
    while True:
        writer.add(0)

threading.Thread(target=act, args=[memory.writer()], daemon=True).start()
memory.sample(8), memory.sample(8)
"""
INTERRUPTED = """
import signal, numpy as np, jreplay
memory, is_adding = jreplay.Memory(400, example=np.zeros(2**17, np.int32)), False

def interrupt(*_):
    global is_adding
    if is_adding:
        is_adding = False
        raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
with memory.writer() as writer:
    writer.add(np.zeros(2**17, np.int32))
    signal.setitimer(signal.ITIMER_REAL, 1e-4, 3e-4)
    done = [0]
    for n in range(1, 400):
        item = np.full(2**17, n, np.int32)
        try:
            is_adding = True
            writer.add(item)
            is_adding = False
            done.append(n)
        except KeyboardInterrupt:
            pass
signal.setitimer(signal.ITIMER_REAL, 0)
stored = memory.contents()
first = stored[:, 0]
print(len(done) < 400, (stored.T == first).all())
print((np.diff(first) > 0).all(), set(done) <= set(first))
"""


def test_a_lone_writer_raises_at_the_limit_and_a_daemon_lets_the_process_end():
    assert run(ALONE) == ["True", "2"]


def test_ctrl_c_tears_no_step():
    assert run(INTERRUPTED) == ["True"] * 4


def test_each_forked_copy_is_a_writer_of_its_own():
    assert run(FORKED) == ["True"]


def test_writers_raise_when_the_learner_dies(tmp_path):
    assert run(ORPHANS, env=os.environ | {"TMPDIR": str(tmp_path)}) == ["closed"] * 2


def test_the_rate_limit_counts_across_processes(new_memory):
    limit = jreplay.RateLimit(4, min_size=20, tolerance=16)
    memory = new_memory(view=jreplay.Items(), samples_per_insert=limit)
    taken = PROCESSES.RawArray("q", 3)
    actors = [started(act, memory.writer(), actor, None, 0, taken) for actor in range(3)]
    for draws in range(1, 41):
        memory.sample(8, timeout=60)
        # Each writer may hold a grant of the room that there was, which is at most two tolerances.
        assert -16 - 8 <= 4 * (len(memory) - 20) - 8 * draws <= 16 + 3 * (32 + 4)
    time.sleep(0.3)
    wait_until(lambda: len(memory) == sum(taken))
    assert sum(taken) <= 20 + (8 * 40 + 16) // 4 + 3 * 9
    memory.close()
    finish(*actors)


@pytest.mark.parametrize("fate", ["closes", "is killed", "never writes"])
def test_a_waiting_sample_raises_once_every_writer_is_gone(new_memory, fate, monkeypatch):
    monkeypatch.setattr(hub, "_GRACE", 0.0)
    memory = new_memory(samples_per_insert=jreplay.RateLimit(1, min_size=10_000))
    bystander = threading.Timer(60, print)
    bystander.start()
    if fate == "never writes":
        actor = started(id, memory.writer())
    else:
        actor = started(act, memory.writer(), 0, 20 if fate == "closes" else None, 0.01)
    if fate == "is killed":
        wait_until(lambda: len(memory))
        threading.Timer(0.3, actor.kill).start()
    with pytest.raises(RuntimeError, match="every writer has closed or died"):
        memory.sample(1)
    bystander.cancel()
    assert fate != "closes" or counts_in(memory) == {0: 20}


def act_late(writer):
    time.sleep(1)
    act(writer, 0, 5)


def test_sample_waits_for_an_actor_that_is_slow_to_start(new_memory, monkeypatch):
    monkeypatch.setattr(hub, "_GRACE", 0.0)
    memory = new_memory(samples_per_insert=1)
    actor = started(act_late, memory.writer())
    assert memory.sample(1).valid.all()
    finish(actor)
