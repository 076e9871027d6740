"""`KeepBest`, against sorting."""

import functools
import pickle

import gymnasium as gym
import jax
import numpy as np
import optax
import pytest

import jreplay
from jreplay import KeepBest, Memory, dqn
from tests.helpers.laws import assert_follows, draws
from tests.helpers.networks import nnx
from tests.helpers.setups import constant_steps

SCORES, ERRORS = KeepBest(by="score"), KeepBest(by="error")
STEPS = constant_steps(np.float32(0), 3)


def test_each_stream_holds_the_best_that_it_was_offered(layout, rng):
    scores = (rng.permutation(10_000) - 9000).reshape(5000, 2).astype(np.float32)
    buffer = jreplay.init(0.0, 2200, streams=2, when_full=SCORES)  # That takes three levels.
    buffer = jreplay.extend(buffer, scores, priority=scores)
    for slots in (1100, 70):
        held = jreplay.contents(jreplay.resize(buffer, 2 * slots)).reshape(2, slots)
        assert (np.sort(held) == np.sort(scores.T)[:, -slots:]).all()


def test_with_ranked_it_draws_the_best_by_their_ranks(rng):
    levels = rng.permutation(100).astype(np.int32)
    buffer = jreplay.init(0, 10, when_full=SCORES, sampler=jreplay.Ranked(alpha=1.0))
    buffer = jreplay.extend(buffer, levels, priority=levels - 96.0)
    law = 1 / np.arange(1, 11)
    assert_follows(99 - draws(buffer, 100, 50).data, law / law.sum())


def test_the_standing_survives_a_checkpoint_and_the_id_of_a_replaced_item_is_stale(tmp_path):
    memory = Memory(3, when_full=SCORES)
    memory.extend(np.arange(3), priority=np.array([-5.0, -4.0, -3.0]))
    id = memory.entries().id
    memory.update(id[2:], np.array([-9.0]))
    memory.save(tmp_path)
    memory = Memory.load(tmp_path)
    memory.extend(np.array([3, 4]), priority=np.array([-8.0, -8.0]))
    assert memory.contents().tolist() == [0, 1, 3] and memory.stats().rejected == 1
    assert memory.read(id).valid.tolist() == [True, True, False]


def test_a_writer_reaches_the_standing_of_its_own_stream():
    memory = Memory(4, streams=2, example=0, when_full=SCORES)
    with memory.writer(stream=1) as writer:
        writer.extend(np.arange(4), priority=np.array([5.0, 2.0, 1.0, 3.0]))
    assert memory.contents().tolist() == [0, 3] and memory.space().tolist() == [2, 0]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (
            "needs the Items view",
            lambda x: jreplay.init(0, 9, view=jreplay.Windows(2), when_full=x),
        ),
        ("keeps no order", lambda x: jreplay.init(0, 9, sampler=jreplay.Recent(1), when_full=x)),
        ("keeps no order", lambda x: jreplay.pop(jreplay.init(0, 9, when_full=x), 1)),
        ("other streams", lambda x: jreplay.resize(jreplay.init(0, 9, when_full=x), 9, streams=3)),
        ("needs a capacity", lambda x: Memory(None, when_full=x)),
    ],
)
@pytest.mark.parametrize("rule", [SCORES, ERRORS], ids=repr)
def test_what_cannot_work_is_refused(message, call, rule):
    with pytest.raises(ValueError, match=message):
        call(rule)


@pytest.mark.parametrize("make", [lambda **x: jreplay.init(0, 9, **x), lambda **x: Memory(9, **x)])
@pytest.mark.parametrize("options", [{}, {"by": "return"}, {"by": True}])
def test_it_must_be_told_what_the_priorities_are(make, options):
    with pytest.raises(ValueError, match=r"score.*error"):
        make(when_full=KeepBest(**options))


def test_any_kind_of_string_will_do():
    with pytest.raises(ValueError, match="needs the score"):
        jreplay.add(jreplay.init(0, 9, when_full=KeepBest(by=np.str_("score"))), 1)


@pytest.mark.parametrize("sampler", [jreplay.Uniform(), jreplay.Prioritized(), jreplay.Ranked()])
def test_raw_errors_keep_the_largest_in_absolute_value(sampler):
    buffer = jreplay.init(0, 3, when_full=ERRORS, sampler=sampler)
    buffer = jreplay.extend(buffer, np.arange(5), priority=np.array([-9, 1, 2, -3, np.nan]))
    assert jreplay.contents(buffer).tolist() == [0, 3, 2]
    buffer = jreplay.update(buffer, jreplay.entries(buffer).id, np.array([0.5, 4, -8]))
    buffer = jreplay.add(buffer, 5, priority=-1.0)
    assert jreplay.contents(buffer).tolist() == [5, 3, 2]
    assert jreplay.entries(buffer).priority.tolist() == [1, 4, 8]


@pytest.mark.parametrize(("rule", "other", "kept"), [(SCORES, ERRORS, 0), (ERRORS, SCORES, 1)])
def test_a_copy_knows_what_its_priorities_are(rule, other, kept, tmp_path):
    buffer = jreplay.add(jreplay.init(0, 1, when_full=rule), 0, priority=1.0)
    jreplay.save(tmp_path, buffer)
    for copy in (jreplay.load(tmp_path), pickle.loads(pickle.dumps(buffer))):
        assert jreplay.contents(jreplay.add(copy, 1, priority=-9.0)).tolist() == [kept]
    with pytest.raises(ValueError, match=r"when_full .*by='error'"):
        jreplay.load(tmp_path, like=jreplay.init(0, 1, when_full=other))


def test_a_score_that_is_not_finite_evicts_nothing():
    buffer = jreplay.init(0, 2, when_full=SCORES)
    buffer = jreplay.extend(buffer, np.arange(4), priority=np.array([-5, -4, np.nan, -np.inf]))
    assert jreplay.contents(buffer).tolist() == [0, 1] and jreplay.stats(buffer).rejected == 2


def test_prioritized_refuses_scores():
    options = {"when_full": SCORES, "sampler": jreplay.Prioritized()}
    for call in (
        lambda: jreplay.init(0, 3, **options),
        lambda: Memory(3, **options),
        lambda: jreplay.with_sampler(jreplay.init(0, 3, when_full=SCORES), options["sampler"]),
    ):
        with pytest.raises(ValueError, match="a score may be negative"):
            call()


def test_prioritized_does_not_favour_an_error_that_was_not_finite():
    buffer = jreplay.init(0, 2, when_full=ERRORS, sampler=jreplay.Prioritized(eps=0.0))
    buffer = jreplay.extend(buffer, np.arange(2), priority=np.array([np.nan, -1.0]))
    assert (draws(buffer, 10, 10).data == 1).all()


def test_an_item_without_its_score_is_refused():
    buffer, memory = jreplay.init(0, 9, when_full=SCORES), Memory(9, when_full=SCORES)
    with memory.writer() as writer:
        for add in (functools.partial(jreplay.add, buffer), memory.add, writer.add):
            add(1, priority=-1.0)
            with pytest.raises(ValueError, match="needs the score"):
                add(np.array(2, np.int32))
    assert memory.contents().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("rule", "message", "call"),
    [
        (SCORES, "Pass priority=", lambda _, writer: writer.add(1)),
        (SCORES, "record has none", lambda x, _: x.record(gym.make("CartPole-v1"))),
        (SCORES, "record has none", lambda _, writer: writer.record(gym.make("CartPole-v1"))),
        (SCORES, "loader has none", lambda x, _: jreplay.from_arrays(STEPS, into=x)),
        (SCORES, "loader has none", lambda *_: jreplay.from_arrays(STEPS, when_full=SCORES)),
        (ERRORS, "needs the Items view", lambda x, _: jreplay.from_arrays(STEPS, into=x)),
    ],
)
def test_a_refusal_leaves_a_new_memory_open_to_any_item(rule, message, call):
    memory = Memory(9, when_full=rule)
    with memory.writer() as writer, pytest.raises(ValueError, match=message):
        call(memory, writer)
    memory.add(1.5, priority=-1.0)
    assert memory.contents().tolist() == [1.5]


@pytest.mark.parametrize(("other", "found"), [(ERRORS, [-7, 3]), (SCORES, [-3, -3])])
def test_a_mixed_update_writes_scores_only_if_all_buffers_hold_them(other, found):
    memories = [Memory(1, when_full=rule) for rule in (SCORES, other)]
    buffers = [
        jreplay.add(jreplay.init(0, 1, when_full=x), 0, priority=-7) for x in (SCORES, other)
    ]
    id = jreplay.sample_mixed(buffers, jax.random.key(0), (1, 1)).id
    buffers = jreplay.update_mixed(buffers, id, np.full(2, -3.0))
    for memory in memories:
        memory.add(0, priority=-7.0)
    Memory.update_mixed(memories, Memory.sample_mixed(memories, (1, 1)).id, np.full(2, -3.0))
    assert [jreplay.entries(x).priority.item() for x in buffers] == found
    assert [x.entries().priority.item() for x in memories] == found


def test_the_errors_of_learn_count_by_their_size_and_never_replace_scores():
    def step(state, batch, key):
        return state + 1, -3.0 * batch.valid, None

    errors, scores = Memory(1, when_full=ERRORS), Memory(1, when_full=SCORES)
    for memory in (errors, scores):
        memory.add(0, priority=-7.0)
    for _ in range(40):  # The later calls take another path, as one program.
        errors.learn(step, 0, 2)
        with pytest.raises(ValueError, match="returns None in their place"):
            scores.learn(step, 0, 2)
    assert scores.learn(lambda *args: (step(*args)[0], None, None), 0, 2)[0] == 1
    assert errors.entries().priority.tolist() == [3] and scores.entries().priority.tolist() == [-7]


@pytest.mark.parametrize(("rule", "priority"), [(ERRORS, 3), (SCORES, -7)])
def test_dqn_writes_its_errors_and_leaves_scores_alone(rule, priority):
    item = jreplay.Transition(
        obs=np.zeros(2), action=0, reward=-3.0, discount=0.0, next_obs=np.zeros(2), steps=1
    )
    buffer = jreplay.add(jreplay.init(item, 1, when_full=rule), item, priority=-7.0)
    learner = dqn.init(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), optax.sgd(0.1))
    learner, buffer, _ = dqn.update(learner, buffer, jax.random.key(0), 1)
    assert learner.updates == 1 and jreplay.entries(buffer).priority.tolist() == [priority]


def test_it_resizes_under_jit():
    buffer = jreplay.init(0, 4, when_full=SCORES)
    buffer = jreplay.extend(buffer, np.arange(4), priority=np.array([3.0, 1.0, 4.0, 2.0]))
    buffer = jax.jit(lambda x: jreplay.add(jreplay.resize(x, 2), 9, priority=3.5))(buffer)
    assert jreplay.contents(buffer).tolist() == [9, 2]
