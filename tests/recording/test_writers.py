"""`Writer.record` stores what `Memory.record` does."""

import jax
import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import jreplay
from tests.recording.witness import (
    MODES,
    Witness,
    assert_holds,
    cartpole,
    play,
    play_vector,
    stacked,
    two_steps,
    witnessed,
)


@pytest.mark.parametrize("stream", [None, 0])
def test_stacks_and_resets_in_mid_episode(stream):
    with jreplay.Memory(1000, view=two_steps(stack=3)) as memory:
        with memory.writer(stream) as writer:
            play(writer.record(seen := Witness(stacked())))
        assert_holds(memory, seen.episodes)


@pytest.mark.parametrize("mode", MODES)
def test_a_vector_on_some_of_the_streams(mode):
    envs, episodes = witnessed(cartpole, mode)
    with jreplay.Memory(2000, streams=5, view=two_steps()) as memory:
        with memory.writer(1) as writer:
            play_vector(writer.record(envs), mode)
        assert_holds(memory, *episodes)


def test_a_vector_that_shares_one_stream():
    envs, episodes = witnessed(cartpole, "NextStep")
    with jreplay.Memory(1000, view=two_steps()) as memory:
        with memory.writer() as writer:
            play_vector(writer.record(envs), "NextStep")
        stored = memory.contents().obs.tolist()
        episodes = [episode for own in episodes for episode in own if episode]
        assert_holds(memory, sorted(episodes, key=lambda x: stored.index(x[0][0].tolist())))


def test_an_unused_memory_gets_its_view_and_the_extras():
    with jreplay.Memory(1000) as memory, jreplay.Memory(1000) as twin:
        with memory.writer() as writer:
            for target in (writer, twin):
                with target.record(cartpole(), extras=lambda info: {"cost": 0.5}) as env:
                    play(env)
        assert isinstance(memory.view, jreplay.Transitions)
        jax.tree.map(np.testing.assert_array_equal, memory.contents(), twin.contents())


def test_two_environments_take_turns_only_between_episodes():
    with jreplay.Memory(1000) as memory, memory.writer() as writer:
        first, second, own = (x.record(cartpole()) for x in (writer, writer, memory))
        for env in (own, first, second):
            env.reset()
            env.step(0)
        with pytest.raises(RuntimeError, match="a writer of its own"):
            first.step(0)
        with pytest.raises(RuntimeError, match="Another recorder"):
            own.step(0)
        own.reset()
        with pytest.raises(RuntimeError, match=r"through a memory\.writer"):
            own.step(0)
        first.reset()
        first.step(0)
        first.close()
        assert memory.contents().truncated.tolist() == [True] * 4


def test_stacks_need_a_reset_after_the_writer_truncates():
    with jreplay.Memory(1000, view=two_steps(stack=3)) as memory, memory.writer() as writer:
        env = writer.record(stacked())
        env.reset()
        env.step(0)
        writer.truncate()
        with pytest.raises(ResetNeeded):
            env.step(0)
