"""`resize` with new streams, held to the reference buffer and to what was drawable before."""

import copy
import math
import re

import jax
import numpy as np
import pytest

import jreplay
from jreplay import Memory, Prioritized, Sequences, Transitions
from tests.helpers import scenario as checks
from tests.helpers.devices import PREFERRED, cpus, over
from tests.helpers.scenario import BATCH, Scenario, as_item, extend_to
from tests.helpers.setups import KEY

pytestmark = pytest.mark.usefixtures("cpu_by_default")


@jax.jit
def look(buffer):
    entries = jreplay.entries(buffer)
    counts = {
        name: getattr(jreplay, name)(buffer) for name in ("stats", "size", "is_full", "space")
    }
    return counts, entries, jreplay.read(buffer, entries.id, key=KEY)


def check(reference, buffer):
    (counts, entries, rows), shards = look(buffer), buffer._config.peers.count
    checks.check_counts(reference, counts)
    checks.check_contents(reference, buffer)
    return np.asarray(entries.id), checks.check_all_entries(reference, entries, rows, shards)


def write_some(scenario, buffer, reference):
    for _ in range(scenario.rng.integers(4)):
        mask = scenario.mask(9, rates=(0.5, 1.0))
        steps = scenario.steps(9, mask=mask)
        priorities = scenario.priorities(9, *scenario.streams)
        extend_to(reference, steps, mask, priorities)
        buffer = jreplay.extend(
            buffer, as_item(steps, scenario.view), mask=mask, priority=priorities
        )
    return buffer


@pytest.mark.parametrize(
    ("view", "sampler", "shards"),
    [
        (jreplay.Items(), Prioritized(), None),
        (Sequences(2, burn_in=1, stride=3, stack=2), Prioritized(), None),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                (Transitions(n=3), Prioritized(initial="max_stored"), None),
                (Sequences(2, burn_in=2, stride=2, cross_episodes=True), jreplay.Ranked(), None),
                (Sequences(2, burn_in=1, stride=2, full=True), Prioritized(), None),
                (jreplay.Hindsight(3), jreplay.Recent(5), None),
                (Transitions(n=2, stack=3, pad="reset"), Prioritized(), 2),
            ]
        ),
    ],
    ids=lambda x: type(x).__name__,
)
def test_random_programs_that_change_their_streams(rng, view, sampler, shards):
    scenario = Scenario(rng, view, sampler, 40, (2,))
    buffer, reference = scenario.buffer(shards and over(shards, PREFERRED)), scenario.reference()
    resized = 0
    for _ in range(40):
        buffer = write_some(scenario, buffer, reference)
        id, uids = check(reference, buffer)
        streams, capacity = ((2, 3), 42) if scenario.streams == (2,) else ((2,), 40)
        dealt = copy.deepcopy(reference)
        dealt.restream(capacity, math.prod(streams))
        try:
            buffer = jreplay.resize(buffer, capacity, streams=streams)
        except ValueError:
            # Under `full`, many steps belong to no window.
            before, after = (
                {step["uid"] for step in x.contents()} if x.full else set(x.drawable())
                for x in (reference, dealt)
            )
            assert before - after
            buffer = jreplay.clear(buffer)
            reference.clear()
            continue
        scenario.streams, reference, resized = streams, dealt, resized + 1
        check(reference, buffer)
        id, uids = np.resize(id, (1, BATCH, 2)), np.resize(uids, BATCH)
        buffer = jreplay.update(buffer, id, np.full((1, BATCH), 50.0))
        reference.update((-uids).tolist(), [50.0] * BATCH)
    assert resized >= 15


def episodes(*lengths, last_is_open=True):
    """Steps of one stream whose observations join up. Each action is its step's number."""
    number = np.arange(sum(lengths), dtype=np.int32)
    obs = np.float32(1 + number + np.repeat(np.arange(len(lengths)), lengths))
    ends = np.isin(number, np.cumsum(lengths)[: -1 if last_is_open else None] - 1)
    return jreplay.Step(
        obs=obs,
        action=number,
        reward=obs,
        next_obs=obs + 1,
        terminated=ends,
        truncated=ends & False,
    )


def drawable_rows(memory):
    entries = jax.device_get(memory.entries())
    data = jax.device_get(memory.read(entries.id).data)
    return {
        int(data.action[i]): [x[i].tolist() for x in (entries.priority, *jax.tree.leaves(data))]
        for i in np.flatnonzero(entries.valid)
    }


def test_a_memory_resumes_with_more_environments(tmp_path):
    view, device = Transitions(n=2, stack=3), cpus()[1]
    memory, steps = Memory(30, view=view, sampler=Prioritized()), episodes(9, 5, 6, 4, 7, 3)
    memory.extend(steps, priority=steps.obs)
    memory.save(tmp_path)
    memory.truncate()
    before = drawable_rows(memory)

    memory = Memory.load(tmp_path, device=device)
    memory.resize(None, streams=4)
    assert drawable_rows(memory) == before and len(memory) == len(before)
    assert memory._state.stage.devices == {device}
    # The new environments start episodes of their own.
    memory.add(jax.tree.map(lambda x: np.repeat(x, 4), episodes(1, last_is_open=False)))
    assert len(memory) == len(before) + 4


def test_the_same_number_of_streams_only_ends_the_episodes():
    steps = jax.tree.map(lambda x: np.stack([x, x], 1), episodes(3))
    example = jax.tree.map(lambda x: x[0, 0], steps)
    buffer = jreplay.extend(jreplay.init(example, 8, streams=2, view=Transitions(n=2)), steps)
    buffer = jax.jit(lambda x: jreplay.resize(x, 10, streams=(1, 2)))(buffer)
    assert buffer.streams == (1, 2) and jreplay.size(buffer) == 6
    assert jreplay.contents(buffer).truncated.tolist() == [False, False, True] * 2


def test_losing_whole_streams_of_an_endless_task_is_refused_with_a_way_on():
    steps = jax.tree.map(lambda x: np.stack([x, x], 1), episodes(9))
    example = jax.tree.map(lambda x: x[0, 0], steps)
    buffer = jreplay.extend(jreplay.init(example, 10, streams=2, view=Transitions(stack=2)), steps)
    with pytest.raises(ValueError, match="has room for more") as caught:
        jreplay.resize(buffer, 100, streams=())
    capacity = int(re.search(r"capacity=(\d+)", str(caught.value))[1])
    buffer = jreplay.resize(buffer, capacity, streams=())
    assert jreplay.contents(buffer).action.tolist() == [5, 6, 7, 8]


def test_splits_that_would_push_out_steps_are_refused_with_a_capacity_that_keeps_all():
    memory = Memory(1000, view=Transitions(stack=4))
    memory.extend(episodes(900))
    with pytest.raises(ValueError, match="all fit") as caught:
        memory.resize(1000, streams=100)
    memory.resize(int(re.search(r"capacity=(\d+)", str(caught.value))[1]), streams=100)
    assert len(memory) == 900


@pytest.mark.parametrize("lengths", [[900], [100] * 9], ids=["one episode", "nine episodes"])
@pytest.mark.parametrize("stack", [None, 4])
def test_the_same_capacity_keeps_every_step_as_it_was(lengths, stack):
    memory = Memory(1000, view=Transitions(stack=stack), sampler=Prioritized())
    memory.extend(steps := episodes(*lengths), priority=steps.obs)
    before = drawable_rows(memory)
    memory.resize(1000, streams=8)
    assert len(memory) == 900 and drawable_rows(memory) == before
    assert memory.stats().misfits == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"view": jreplay.Windows(2)}, "Windows knows nothing of episodes"),
        ({"when_full": jreplay.Reservoir(KEY)}, "Each stream of a Reservoir"),
        ({"when_full": jreplay.Reject()}, "would drop 2 items"),
    ],
)
def test_what_cannot_be_dealt_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jreplay.resize(jreplay.extend(jreplay.init(0, 8, **options), np.arange(6)), 4, streams=2)


def test_a_queue_stays_a_queue():
    queue = jreplay.extend(jreplay.init(0, 8, when_full=jreplay.Reject()), np.arange(6))
    queue = jreplay.add(jreplay.resize(queue, 6, streams=2), np.array([8, 9]))
    assert jreplay.contents(queue).tolist() == [0, 2, 4, 1, 3, 5]
    assert jreplay.stats(queue).rejected == 2


def test_dealing_needs_the_host_and_whole_shards():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: jreplay.resize(x, 8, streams=2))(jreplay.init(0, 8))
    with pytest.raises(ValueError, match="multiple of the 2 shards"):
        jreplay.resize(jreplay.init(0, 8, streams=2, sharding=over(2)), 9, streams=3)
