"""Nothing is lost to a signal, to the end of the program, or to a lack of memory."""

import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jreplay
from jreplay._base.signals import Deferred

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def run(accident, path):
    command = [sys.executable, "-m", "tests.memory.accidents", accident, path]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


@on_posix
def test_200_interrupts_and_20_saves_in_a_handler_lose_nothing(tmp_path):
    run("interrupts", tmp_path)


@on_posix
@pytest.mark.long
@pytest.mark.parametrize("accident", ["interrupts_on_disk", "interrupts_compressed"])
def test_interrupts_lose_nothing_outside_the_device(accident, tmp_path):
    run(accident, tmp_path)


def test_a_memory_saves_after_the_main_thread_has_ended(tmp_path):
    run("at_exit", tmp_path)
    assert jreplay.Memory.load(tmp_path / "thread").contents().tolist() == [1, 2]
    assert jreplay.Memory.load(tmp_path / "atexit").contents().tolist() == [1, 2, 3]
    assert jreplay.Memory.load(tmp_path / "large").contents().sum() == 2**21


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and limits the address space")
def test_a_memory_stays_whole_under_a_limit_and_lists_little_in_little_room(tmp_path):
    run("out_of_memory", tmp_path)


@on_posix
def test_a_handler_saves_while_jax_is_tracing(tmp_path):
    memory = jreplay.Memory(8)
    memory.add(1)
    before = signal.signal(signal.SIGUSR1, lambda *_: memory.save(tmp_path))
    try:
        interrupted = jax.vmap(lambda x: signal.raise_signal(signal.SIGUSR1) or x, axis_name="i")
        jax.jit(interrupted)(np.ones(2))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert jreplay.Memory.load(tmp_path).contents().tolist() == [1]


@on_posix
def test_every_waiting_handler_runs_even_if_the_first_raises():
    seen = []

    def note(number, frame):
        seen.append(number)
        if number == signal.SIGUSR1:
            raise TimeoutError

    before = {number: signal.signal(number, note) for number in (signal.SIGUSR1, signal.SIGUSR2)}
    try:
        with pytest.raises(TimeoutError), Deferred():
            with Deferred():
                for number in before:
                    signal.raise_signal(number)
            seen.append("done")
        assert seen == ["done", *before]
        assert all(signal.getsignal(number) is note for number in before)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
