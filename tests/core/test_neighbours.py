"""`newest`, `shift` and `remove` at their edges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from jreplay import KeepBest, Memory, Reservoir, Sequences, Transitions, Windows
from tests.helpers.compilations import compilations
from tests.helpers.laws import with_leaves
from tests.helpers.setups import KEY, constant_steps


def long_episodes(view):
    """Episodes of 700, 1 and 900 steps. Each action is the number of its step."""
    steps = constant_steps(0.0, 1601).replace(action=np.arange(1601))
    steps = steps.replace(terminated=np.isin(steps.action, [699, 700, 1600]))
    return jreplay.extend(jreplay.init(constant_steps(0.0), 2000, view=view), steps)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("view", "reached"),
    [
        (Transitions(), [0, 1, 3, 302, 699]),
        (Sequences(1, stride=2), [0, 2, 6, 604, 698]),
        (Sequences(2, burn_in=1, stride=2, full=True), [2, 4, 8, 606, 698]),
    ],
    ids=["transitions", "stride", "full"],
)
def test_shift_goes_far_but_stops_at_the_ends_of_the_episode(layout, view, reached, traced):
    buffer = long_episodes(view)
    entries = jreplay.entries(buffer)
    shift = jax.jit(jreplay.shift) if traced else jreplay.shift
    by = np.array([-(2**31), -1, 1, 300, 2**31 - 1], np.int32)
    id, steps = shift(buffer, entries.id[entries.valid][2], by)
    action = jreplay.read(buffer, id).data.action.reshape(5, -1)[:, -1]
    assert (action - getattr(view, "full", 0)).tolist() == reached
    assert steps.tolist()[:4] == [-2, -1, 1, 300]


def test_shift_broadcasts_and_takes_any_integers():
    buffer = jreplay.extend(jreplay.init(0, 10, streams=2), np.arange(8).reshape(4, 2))
    newest = jreplay.newest(buffer)[0]
    id, steps = jreplay.shift(buffer, newest, -np.arange(3)[:, None])
    assert jreplay.read(buffer, id).data.tolist() == [[6, 7], [4, 5], [2, 3]]
    assert steps.tolist() == [[0, 0], [-1, -1], [-2, -2]]
    assert jreplay.shift(buffer, id[2], -(10**12))[1].tolist() == [-1, -1]
    for far in (jnp.uint32(2**32 - 1), jnp.uint8(200), jnp.int8(127)):
        assert jreplay.shift(buffer, id[2], far)[1].tolist() == [2, 2]
    assert jreplay.shift(buffer, id[:0], 1)[0].shape == (0, 2, 2)


def test_shift_counts_on_where_serial_numbers_wrap():
    buffer = jreplay.extend(with_leaves(jreplay.init(0, 10), serial=2**32 - 2), np.arange(5))
    id, _ = jreplay.shift(buffer, jreplay.newest(buffer), -4)
    assert jreplay.read(buffer, id).valid.all() and jreplay.read(buffer, id).data == 0


def test_a_memory_compiles_nothing_for_another_distance():
    memory = Memory(100)
    memory.extend(np.arange(50))
    id = np.asarray(memory.newest())
    memory.shift(id, -9)
    with compilations() as compiled:
        went = [memory.shift(id, -k)[1].item() for k in (2, 3, 7)]
    assert went == [-2, -3, -7] and not compiled


def test_remove_frees_the_slots_and_leaves_other_streams_their_ids():
    queue = jreplay.init(0, 6, streams=2, when_full=jreplay.Reject())
    queue = jreplay.extend(queue, np.arange(6).reshape(3, 2))
    id = jreplay.entries(queue).id
    queue = jreplay.add(jreplay.remove(queue, id[1]), np.array([8, 9]))
    assert jreplay.contents(queue).tolist() == [0, 4, 8, 1, 3, 5]
    assert jreplay.read(queue, id).valid.tolist() == [False] * 3 + [True] * 3
    assert jreplay.stats(jreplay.remove(queue, id[:2])).stale_ids == 2


def test_a_removed_item_is_not_in_a_memory_on_disk(tmp_path):
    with Memory(8, directory=tmp_path) as memory:
        memory.extend(np.arange(5)[:, None] * np.ones(64, np.int32))
        memory.remove(memory.newest(2))
        assert len(memory) == 3 and memory.contents()[:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        (
            {"when_full": KeepBest(by="error")},
            lambda x, id: x.newest(),
            r"KeepBest\(by='error'\) buffer keeps no order",
        ),
        ({"when_full": Reservoir(KEY)}, lambda x, id: x.shift(id, 1), "keeps no order"),
        ({"when_full": Reservoir(KEY)}, lambda x, id: x.remove(id), "Reservoir's law"),
        ({"view": Windows(2)}, lambda x, id: x.remove(id), "do not follow each other"),
        ({}, lambda x, id: x.newest(0), "count must be a whole number from 1"),
        ({}, lambda x, id: x.shift(id, 1.0), "steps must be integers"),
        ({}, lambda x, id: x.shift(id, np.arange(3)), r"broadcast with the shape \(4,\)"),
        ({}, lambda x, id: x.remove(np.arange(2)), "id must be batch.id"),
    ],
)
def test_what_cannot_work_is_refused_and_nothing_is_lost(options, call, message):
    memory = Memory(8, **options)
    memory.extend(np.arange(3))
    buffer, id = memory.to_buffer(), np.zeros((4, 2), np.uint32)

    class Pure:
        def __getattr__(self, name):
            return lambda *args: getattr(jreplay, name)(buffer, *args)

    for target in (memory, Pure()):
        with pytest.raises((TypeError, ValueError), match=message):
            call(target, id)
    assert memory.contents().tolist() == [0, 1, 2]
