"""Memories are independent of each other, and stay in the process that made them."""

import copy
import multiprocessing
import pickle
import subprocess
import sys

import numpy as np
import pytest

from jreplay import Memory

DRAWS = """
import numpy as np, jreplay
for _ in range(2):
    memory = jreplay.Memory(1000)
    memory.extend(np.arange(1000))
    print(memory.sample(8).data, flush=True)
"""
FORK = """
import os, sys
memory = jreplay.Memory(4, directory=sys.argv[1])
memory.extend(np.ones((4, 64), np.uint8))
if not os.fork():
    for call in (lambda: memory.add(np.zeros(64, np.uint8)), memory.close):
        try:
            call()
        except RuntimeError as error:
            print("forked from" in str(error), flush=True)
    os._exit(0)
os.wait()
memory.add(np.ones(64, np.uint8))
print(memory.contents().all(), len(os.listdir(sys.argv[1])))
"""


def run(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def filled(**options):
    memory = Memory(1000, **options)
    memory.extend(np.arange(1000))
    return memory


def test_unseeded_memories_draw_apart_and_seeded_ones_alike():
    first, second = Memory.sample_mixed((filled(), filled()), (64, 64)).data.reshape(64, 2).T
    assert np.sum(first == second) < 4
    buffer = filled().to_buffer()
    assert len({str(Memory.from_buffer(buffer).sample(8).data) for _ in range(3)}) == 3
    assert len({str(filled(seed=0).sample(8).data) for _ in range(3)}) == 1


def test_copies_of_a_template_and_twins_in_one_batch_draw_apart():
    template, draws = Memory(1000), set()
    for memory in (copy.deepcopy(template), pickle.loads(pickle.dumps(template)), template):
        memory.extend(np.arange(1000))
        draws.add(str(memory.sample(8).data))
    assert len(draws) == 3
    rows = Memory.sample_mixed((template, copy.copy(template)), (64, 64)).data.reshape(64, 2)
    assert np.sum(rows[:, 0] == rows[:, 1]) < 4


@pytest.mark.long
@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork.")
def test_a_script_repeats_and_a_forked_child_cannot_touch_its_memory(tmp_path):
    draws, with_fork = run(DRAWS), run(DRAWS + FORK, tmp_path)
    assert draws == with_fork[:2] and draws[0] != draws[1]
    assert with_fork[2:] == ["True", "True", "True 2"]


def test_only_an_explicit_copy_leaves_the_process():
    memory = filled()
    for twin in (memory, copy.copy(memory), pickle.loads(pickle.dumps(memory))):
        assert len(twin) == 1000
        with pytest.raises(TypeError, match="would change only a copy"):
            multiprocessing.get_context("spawn").Process(target=len, args=(twin,)).start()
