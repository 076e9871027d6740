"""Programs that meet real signals and limits, each run as a process of its own."""

import atexit
import copy
import os
import random
import signal
import sys
import threading
import time

import jax
import numpy as np
import pytest

import jreplay


def counting(**storage):
    """Returns a memory, and a cycle that adds the next number to it."""
    memory = jreplay.Memory(64, sampler=jreplay.Prioritized(), **storage)
    shape = (128,) if storage else ()
    memory.add(np.full(shape, 0))
    added = [0]

    def cycle():
        memory.add(np.full(shape, added[0] + 1) if storage else added[0] + 1)
        added[0] += 1
        batch = memory.sample(8)
        memory.update(batch.id, np.ones(8))

    return memory, cycle, added


def assert_counts_up_to(memory, *allowed):
    rows = memory.contents().reshape(len(memory), -1)
    held = rows[:, 0].tolist()
    assert (rows == rows[:, :1]).all()
    assert held[-1] in allowed and held == list(range(max(held[-1] - 63, 0), held[-1] + 1))
    assert len(memory) == memory.stats().size == len(held)
    return held[-1]


def send_soon(number, seconds):
    sender = threading.Timer(seconds, os.kill, (os.getpid(), number))
    sender.start()
    return sender


def interrupts(path, **storage):
    """Ctrl-C, while programs compile and then at random moments of the loop."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setswitchinterval(1e-5)  # The sender can then get in between any two bytecodes.
    (memory, cycle, added), moments, caught = counting(**storage), random.Random(0), 0
    while caught < 200:
        seconds = moments.uniform(0.001, 0.3 if caught < 3 else 0.02)
        try:
            sender = send_soon(signal.SIGINT, seconds)
            # Python drops an exception that is raised inside the garbage collector.
            while sender.is_alive():
                cycle()
            time.sleep(0.01)
        except KeyboardInterrupt:
            caught += 1
        added[0] = assert_counts_up_to(memory, added[0], added[0] + 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    preemptions(path, memory, cycle, added)


def interrupts_on_disk(path):
    interrupts(os.path.join(path, "saved"), directory=os.path.join(path, "work"))


def interrupts_compressed(path):
    interrupts(path, compress=True)


def preemptions(path, memory, cycle, added):
    """A handler saves while its thread is in the loop, or is itself saving to the same folder."""
    saves = []

    def save(*_):
        memory.save(path)
        saves.append(assert_counts_up_to(jreplay.Memory.load(path), added[0], added[0] + 1))

    signal.signal(signal.SIGTERM, save)
    for turn in range(20):
        send_soon(signal.SIGTERM, 0.001 * (turn + 1))
        while len(saves) == turn:
            cycle()
            if turn % 4 == 3:
                memory.save(path)
    assert_counts_up_to(memory, added[0])
    assert signal.getsignal(signal.SIGTERM) is save


def at_exit(path):
    """Nothing has been saved before, so whatever saving imports is imported at exit too."""
    memory = jreplay.Memory(8)
    memory.add(1)

    def outlive():
        threading.main_thread().join()
        memory.add(2)
        memory.save(os.path.join(path, "thread"))

    threading.Thread(target=outlive).start()
    large = jreplay.Memory(8, compress=True)
    large.extend(np.ones((8, 2**18), np.uint8))  # Enough to be read by several threads.
    atexit.register(large.save, os.path.join(path, "large"))
    atexit.register(lambda: memory.add(3) or memory.save(os.path.join(path, "atexit")))


def bytes_of(name):
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith(name))


def frames(start, number):
    values = (np.arange(start, start + number) % 251).astype(np.uint8)
    return np.broadcast_to(values[:, None, None, None], (number, 84, 84, 4))


def out_of_memory(path):
    import resource

    def assert_whole(memory, number):
        assert len(memory) == memory.stats().size == number
        assert (np.asarray(memory.pop(10).data) == frames(0, 10)).all()
        memory.extend(frames(0, 10))

    memory = jreplay.Memory(3600)  # 100 MB
    memory.extend(frames(0, 10))
    jax.block_until_ready(memory.stats())
    jreplay.Memory(1, example=0).contents()  # The compiler takes its memory now.
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Resets the peak.
    before = bytes_of("VmHWM")
    assert (memory.contents() == frames(0, 10)).all()
    assert bytes_of("VmHWM") - before < 40e6

    growing = jreplay.Memory(None)
    growing.extend(frames(0, 10))
    assert_whole(growing, 10)
    # Threads reserve addresses that they never use, so the limit counts from what is in use.
    resource.setrlimit(resource.RLIMIT_AS, (bytes_of("VmSize") + 600 * 2**20, -1))
    for call in (memory.resize, memory.pop, memory.sample):
        with pytest.raises(MemoryError, match=r"28\.2 GB"):
            call(10**6)
        assert_whole(memory, 10)
    with pytest.raises(MemoryError, match=r"28\.2 GB"):
        jreplay.Memory(10**6, example=frames(0, 1)[0])

    number = 10
    with pytest.raises(MemoryError, match="still holds all its data"):
        while True:
            growing.extend(frames(number, 256))
            number += 256
    assert number > 2000
    assert_whole(growing, number)

    kept = []
    with pytest.raises(MemoryError, match="still holds all its data"):
        while True:
            kept.append(copy.copy(memory))
    del kept
    assert_whole(memory, 10)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    globals()[sys.argv[1]](sys.argv[2])
