"""Actors for tests. Each step says who took it and when, so a memory can be checked alone."""

import contextlib
import itertools
import multiprocessing
import time

import jax
import numpy as np

import jreplay

KEY = "a secret of the tests"
# Its children start at once, and inherit nothing from a process in which JAX runs.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__])


def frame(actor, episode, time):
    return np.resize(np.array([actor, episode, time], np.int32), 150)


def script(actor):
    """Yields an actor's steps, in episodes of 1 to 9 that end in either way."""
    for episode in itertools.count():
        length = 1 + (5 * episode + actor) % 9
        for t in range(length):
            is_last = t == length - 1
            yield jreplay.Step(
                obs=frame(actor, episode, t),
                action=actor,
                reward=float(t),
                next_obs=frame(actor, episode, t + 1),
                terminated=is_last and episode % 2 == 0,
                truncated=is_last and episode % 2 == 1,
            )


def steps_of(actor, count):
    return list(itertools.islice(script(actor), count))


def stacked(steps):
    return jax.tree.map(lambda *leaves: np.array(leaves), *steps)


def act(writer, actor, count=None, pause=0.0, taken=None):
    """Adds so many steps, or goes on until the memory closes."""
    with contextlib.suppress(jreplay.ClosedError), writer:
        for step in itertools.islice(script(actor), count):
            writer.add(step)
            if taken is not None:
                taken[actor] += 1
            time.sleep(pause)


def started(target, *args, context=PROCESSES):
    process = context.Process(target=target, args=args, daemon=True)
    process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join(60)
        assert process.exitcode == 0


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def counts_in(memory):
    """Returns how many steps each actor has stored, once sure that they begin its script.

    They must come in order, each episode in one piece, and end with the end of an episode.
    """
    stored, counts = memory.contents(), {}
    ended = stored.terminated | stored.truncated
    assert ended[:-1][np.diff(stored.action) != 0].all()
    for actor in np.unique(stored.action).tolist():
        own = jax.tree.map(lambda leaf, actor=actor: leaf[stored.action == actor], stored)
        if memory.streams:  # Shared streams keep no order among episodes.
            order = np.argsort(own.obs[:, 1], kind="stable")
            own = jax.tree.map(lambda leaf, order=order: leaf[order], own)
        wanted = stacked(steps_of(actor, len(own.action)))
        wanted.truncated[-1] = not wanted.terminated[-1]
        jax.tree.map(np.testing.assert_array_equal, own, wanted)
        counts[actor] = len(own.action)
    assert memory.stats().misfits == 0 and len(memory) == sum(counts.values())
    return counts
