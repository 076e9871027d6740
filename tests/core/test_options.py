"""The options of views, samplers and `sample`: refusals, and their way through checkpoints."""

import pickle

import flax.serialization
import jax
import numpy as np
import pytest

import jreplay
from jreplay import Hindsight, Memory, Prioritized, Recent, Sequences, Transitions, Windows
from tests.helpers.pytrees import assert_same
from tests.helpers.runs import STEP, play, random_turn, turn
from tests.helpers.setups import KEY, constant_steps

RESERVOIR = jreplay.Reservoir(KEY)


@pytest.mark.parametrize(
    ("view", "sampler"),
    [
        (Windows(3, stride=2), Prioritized(initial="max_stored")),
        (Hindsight(4, future_discount=0.25), Recent(3, beta=0.5)),
        pytest.param(Transitions(stack=3, pad="reset"), jreplay.Uniform(), marks=pytest.mark.long),
    ],
    ids=lambda x: type(x).__name__,
)
def test_a_saved_buffer_goes_on_exactly(rng, view, sampler, tmp_path):
    empty, step = jreplay.init(STEP, 20, streams=2, view=view, sampler=sampler), jax.jit(turn)
    inputs = [random_turn(rng, 5, (2,)) for _ in range(6)]
    buffer, id, _ = play(step, empty, np.zeros((32, 2), np.uint32), inputs[:3])
    jreplay.save(tmp_path, buffer)
    from_flax = flax.serialization.from_bytes(empty, flax.serialization.to_bytes(buffer))
    for again in (jreplay.load(tmp_path), pickle.loads(pickle.dumps(buffer)), from_flax):
        assert_same(play(step, again, id, inputs[3:])[2], play(step, buffer, id, inputs[3:])[2])
    assert len(Memory.load(tmp_path)) == jreplay.size(buffer)


def test_like_must_share_a_new_option(tmp_path):
    jreplay.save(tmp_path, jreplay.init(STEP, 8, view=Transitions(stack=2, pad="reset")))
    with pytest.raises(ValueError, match=r"saved as Transitions.*pad='reset'"):
        jreplay.load(tmp_path, like=jreplay.init(STEP, 8, view=Transitions(stack=2)))


def test_flax_names_an_option_that_only_one_side_has():
    buffers = [jreplay.init(STEP, 8, view=Hindsight(2, future_discount=x)) for x in (None, 0.5)]
    for saved, target in (buffers, reversed(buffers)):
        with pytest.raises(ValueError, match="only one of their views has a future_discount"):
            flax.serialization.from_bytes(target, flax.serialization.to_bytes(saved))


def test_an_optional_setting_is_a_leaf_only_when_it_is_given():
    assert jax.tree.leaves(Hindsight(2, gamma=0.5), is_leaf=lambda x: x is None) == [0.5]
    view = Hindsight(2, gamma=0.5, future_discount=0.25)
    blanked = jax.tree.map(lambda _: None, view)
    assert jax.tree.map(lambda x, _: x, view, blanked) == view


def test_an_evicted_outlier_is_forgotten_under_max_stored():
    shares = {}
    for initial in ("max_ever", "max_stored"):
        buffer = jreplay.init(0, 100, sampler=Prioritized(initial=initial))
        priority = np.where(np.arange(101) == 0, 1e4, 1.0)
        buffer = jreplay.add(jreplay.extend(buffer, np.zeros(101, int), priority=priority), 1)
        shares[initial] = np.mean(jreplay.sample(buffer, KEY, 1000).data)
    assert shares == pytest.approx({"max_ever": 0.717, "max_stored": 0.01}, abs=0.002)


def test_max_stored_gives_1_when_priorities_of_0_leave_nothing_to_draw():
    def after_zeros(eps):
        buffer = jreplay.init(0, 4, sampler=Prioritized(eps=eps, initial="max_stored"))
        buffer = jreplay.extend(buffer, np.arange(2), priority=np.zeros(2))
        buffer = jreplay.extend(buffer, np.arange(2))
        return jreplay.entries(buffer).priority, jreplay.sample(buffer, KEY, 4).valid

    priority, valid = jax.jit(jax.vmap(after_zeros))(np.float32([0, 0.1]))
    assert priority.tolist() == [[0, 0, 1, 1], [0, 0, 0, 0]] and valid.all()


def test_a_memory_anneals_n_and_gamma_in_one_program():
    memory = Memory(10, view=Transitions(n=3, gamma=0.5))
    memory.extend(constant_steps(np.float32(1), 3))
    for n, gamma, reward in [(3, 0.5, 1.75), (2, 0.25, 1.25), (1.0, 1, 1)]:
        data = memory.sample(1, n=n, gamma=gamma).data
        assert (data.steps, data.reward, data.discount) == (n, reward, gamma**n)
    assert sum(not plan[-1].changes for plan in memory._state.stage._programs) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"view": Windows(0)}, "length must be"),
        ({"view": Windows(9)}, "needs 9"),
        ({"view": Windows(2), "when_full": jreplay.Reject()}, "needs the Items view"),
        ({"view": Transitions(stack=2, pad="edge")}, "pad must be one of 'zero', 'reset'"),
        ({"view": Sequences(2, pad="reset")}, "Set stack too"),
        ({"view": Hindsight(2, future_discount=1.5)}, "future_discount must be from 0 to 1"),
        ({"sampler": Recent(0)}, "half_life must be above 0"),
        ({"sampler": Recent(5), "when_full": RESERVOIR}, "Reservoir buffer keeps no order"),
        ({"sampler": Prioritized(initial="max")}, "initial must be one of"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jreplay.init(STEP, 8, **options)
    with pytest.raises(ValueError, match=message):
        Memory(8, example=STEP, **options)


def test_a_reservoir_cannot_change_to_recent():
    with pytest.raises(ValueError, match="Reservoir buffer keeps no order"):
        jreplay.with_sampler(jreplay.init(0, 4, when_full=RESERVOIR), Recent(5))
    with pytest.raises(ValueError, match="Reservoir buffer keeps no order"):
        Memory(4, when_full=RESERVOIR).set_sampler(Recent(5))


@pytest.mark.parametrize(
    ("view", "overrides", "message"),
    [
        (Transitions(n=2), {"n": 3}, "at most the view's n=2"),
        (Transitions(n=2), {"n": 0}, "n must be a whole number from 1"),
        (Transitions(n=2), {"gamma": 2}, "gamma must be from 0 to 1"),
        (Hindsight(2), {"n": 2}, "at most the view's n=1"),
        (Sequences(2), {"gamma": 0.5}, "this buffer's view is Sequences"),
    ],
)
def test_bad_overrides_are_refused(view, overrides, message):
    with pytest.raises(ValueError, match=message):
        jreplay.sample(
            jax.eval_shape(lambda: jreplay.init(STEP, 8, view=view)), KEY, 1, **overrides
        )


def test_a_traced_n_must_be_an_integer():
    buffer = jax.eval_shape(lambda: jreplay.init(STEP, 8, view=Transitions(n=2)))
    with pytest.raises(TypeError, match="Round a schedule's value"):
        jax.eval_shape(lambda buffer, n: jreplay.sample(buffer, KEY, 1, n=n), buffer, 1.5)
