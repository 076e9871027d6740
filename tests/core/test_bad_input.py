"""What is accepted, what is refused, and what the message says."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from jreplay import Hindsight, Prioritized, Ranked, Sequences, Transitions, Uniform

KEY = jax.random.key(0)
ITEM = {"x": np.zeros(3, np.float32), "n": np.int8(0), "ok": False}
STEP = jreplay.Step(
    obs=np.zeros(3), action=0, reward=0, next_obs=np.ones(3), terminated=False, truncated=False
)


@pytest.fixture(scope="module")
def items():
    return jreplay.init(ITEM, 4, sampler=Prioritized())


@pytest.fixture(scope="module")
def steps():
    return jreplay.init(STEP, 8, view=Transitions())


@pytest.fixture(scope="module")
def pair():
    return jreplay.init({"x": np.zeros(3)}, 8, streams=2)


def refused(message, error=ValueError):
    return pytest.raises(error, match=message)


def last(buffer):
    return jax.tree.map(lambda leaf: leaf[-1].tolist(), jreplay.contents(buffer))


@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [
        ("x", [1.0, 2, 3], [1, 2, 3]),
        ("x", np.array([0.1, 2, 3]), [np.float32(0.1), 2, 3]),
        ("x", np.array([1, 2, 3], ">f4"), [1, 2, 3]),
        ("x", np.array([1, 2, 2**40]), [1, 2, 2**40]),
        ("x", np.array([True, False, True]), [1, 0, 1]),
        ("x", np.array([1, 2, 3], jnp.bfloat16), [1, 2, 3]),
        ("n", 127, 127),
        ("n", np.int64(-128), -128),
        ("n", np.uint64(5), 5),
        ("n", True, 1),
        ("ok", np.True_, True),
        ("ok", 1, True),
    ],
)
def test_values_that_fit_are_stored(items, name, value, stored):
    assert last(jreplay.add(items, ITEM | {name: value}))[name] == stored


def test_any_float_goes_into_a_narrower_one():
    buffer = jreplay.init(jax.ShapeDtypeStruct((), jnp.bfloat16), 2)
    assert last(jreplay.add(buffer, 1.001)) == last(jax.jit(jreplay.add)(buffer, 1.001)) == 1


@pytest.mark.parametrize("yes", [1, 1.0, np.uint8(1), np.float16(1)])
def test_numbers_serve_as_flags(steps, yes):
    step = last(jreplay.add(steps, STEP.replace(terminated=yes, truncated=yes - yes), mask=yes))
    assert (step.terminated, step.truncated) == (True, False)
    assert jreplay.size(jreplay.add(steps, STEP, mask=yes - yes)) == 0


@pytest.mark.parametrize("value", [2, -1, 0.5, np.nan])
def test_other_numbers_are_no_flags(steps, value):
    with refused(rf"item\.truncated .* 0 to 1, got {value}. Pass bools"):
        jreplay.add(steps, STEP.replace(truncated=value))
    with refused(f"mask .* got {value}"):
        jreplay.add(steps, STEP, mask=value)
    with refused(f"mask .* got {value}"):
        jreplay.truncate(steps, mask=value)


def test_a_first_reward_of_zero_makes_a_float_field(steps):
    assert last(jreplay.add(steps, STEP.replace(reward=0.5))).reward == 0.5


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize(
    ("name", "value", "dtype"),
    [("n", 1.0, "int8"), ("ok", 1.0, "bool"), ("x", [1j] * 3, "float32")],
)
def test_a_lossy_kind_is_refused(items, transform, name, value, dtype):
    with refused(rf"item\['{name}'\] is stored as {dtype}, got (float|complex).*Cast", TypeError):
        transform(jreplay.add)(items, ITEM | {name: value})


@pytest.mark.parametrize("value", [128, -129, np.uint8(200), np.uint64(2**63), 2**32])
def test_a_concrete_integer_must_fit(items, value):
    with refused(rf"item\['n'\] is stored as int8, which holds -128 to 127, got {value}.*wider"):
        jreplay.add(items, ITEM | {"n": value})
    with refused("holds -128 to 127"):
        jax.jit(lambda buffer: jreplay.add(buffer, ITEM | {"n": value}))(items)


def test_other_integers_that_do_not_fit(items, steps):
    with refused("got 300"):
        jreplay.add(items, ITEM | {"n": jnp.int32(300)})
    with refused(r"item\.action .* got 2147483648. .* jax_enable_x64"):
        jreplay.add(steps, STEP.replace(action=2**31))
    with refused("fits no integer dtype"):
        jreplay.add(steps, STEP.replace(action=2**70))


def test_traced_integers_that_do_not_fit_are_left_out_and_counted_unless_masked():
    buffer, values = jreplay.init(np.uint8(0), 8), np.array([255, 256, -1, 999])
    mask = np.array([True, True, True, False])
    after = jax.jit(jreplay.extend)(buffer, values, mask=mask)
    assert jreplay.contents(after).tolist() == [255]
    assert jreplay.stats(after).misfits == 2
    assert jreplay.contents(jreplay.extend(buffer, values, mask=values == 255)).tolist() == [255]


def test_traced_flags_that_are_neither_0_nor_1_leave_their_step_out(steps):
    for step, mask in ((STEP.replace(terminated=0.5), 1), (STEP, 2)):
        after = jax.jit(jreplay.add)(steps, step, mask=mask)
        assert jreplay.stats(after).misfits == 1 and jreplay.space(after) == jreplay.space(steps)


@pytest.mark.parametrize(
    ("verb", "shape", "message"),
    [
        (jreplay.add, (2, 1), r"item\['x'\] must have shape \(2, 3\), got \(2, 1\).*broadcast"),
        (jreplay.add, (), "Nothing is broadcast"),
        (jreplay.add, (3,), r"stream axis is missing: this buffer has streams=\(2,\)"),
        (jreplay.add, (5, 2, 3), "use extend"),
        (jreplay.extend, (2, 3), r"items\['x'\] must have shape \(T, 2, 3\).*use add"),
        (jreplay.extend, (5, 3), "stream axis is missing"),
        (jreplay.extend, (2, 5, 3), "Time comes first"),
    ],
)
def test_a_wrong_shape_names_the_likely_fix(pair, verb, shape, message):
    with refused(message):
        verb(pair, {"x": np.zeros(shape)})


def test_masks_and_priorities_are_not_broadcast(pair):
    for name in ("mask", "priority"):
        with refused(rf"{name} must have shape \(2,\), got \(\)"):
            jreplay.add(pair, {"x": np.zeros((2, 3))}, **{name: 1})
    with refused(r"priority must have shape \(5, 2\), got \(4, 2\).*same number of steps"):
        jreplay.extend(pair, {"x": np.zeros((5, 2, 3))}, priority=np.ones((4, 2)))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"x": ITEM["x"], "n": 0}, r"item\['ok'\] is missing"),
        (ITEM | {"y": 0}, r"item\['y'\] is surplus"),
        (ITEM | {"n": None}, r"item\['n'\] is missing"),
        (ITEM | {"n": {"m": 0}}, r"item\['n'\]\['m'\] is surplus"),
        (tuple(ITEM.values()), "must have the structure of the example"),
    ],
)
def test_missing_and_surplus_fields(items, item, message):
    with refused(message):
        jreplay.add(items, item)


def test_extras_that_the_example_lacked_are_not_dropped(steps):
    with refused(r"item\.extras is surplus"):
        jreplay.add(steps, STEP.replace(extras=1.0))


@pytest.mark.parametrize("value", ["left", object(), [[1], [1, 2]], np.array([None])])
def test_what_is_no_number(items, value):
    with refused(r"item\['n'\] must be an array or a number", TypeError):
        jreplay.add(items, ITEM | {"n": value})


def test_the_other_kind_of_key():
    with refused("is stored as key<fry>, got uint32.*wrap_key_data", TypeError):
        jreplay.add(jreplay.init(KEY, 2), np.uint32(0))


@pytest.mark.parametrize("capacity", [1e3, np.int16(1000), np.array(1000.0), 999])
def test_spellings_of_capacity(capacity):
    assert jreplay.space(jreplay.init(0, capacity, streams=2)).tolist() == [500, 500]


@pytest.mark.parametrize(
    "capacity", [0, -1, 2.5, 2**30 + 1, 10**400, np.inf, np.nan], ids=lambda x: str(x)[:10]
)
def test_capacity_out_of_range(items, capacity):
    for verb, first in ((jreplay.init, 0), (jreplay.resize, items)):
        with refused("capacity must be a whole number from 1 to 1,073,741,824"):
            verb(first, capacity)


def test_the_largest_capacity_is_accepted():
    assert "capacity=1073741824" in repr(jax.eval_shape(lambda: jreplay.init(False, 2**30)))


@pytest.mark.parametrize(
    ("view", "least"),
    [(Transitions(n=3, stack=2), 5), (Sequences(4, burn_in=2), 7), (Hindsight(5), 6)],
)
def test_capacity_too_small_for_a_window(view, least):
    with refused(f"Use a capacity of at least {2 * least}"):
        jreplay.init(STEP, 2 * least - 2, streams=2, view=view)
    buffer = jax.eval_shape(lambda: jreplay.init(STEP, 2 * least, streams=2, view=view))
    with refused(f"needs {least}"):
        jax.eval_shape(lambda buffer: jreplay.resize(buffer, 2), buffer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": Prioritized(alpha=-0.1)}, "alpha must be finite and at least 0, got -0.1"),
        ({"sampler": Ranked(alpha=np.nan)}, "alpha must be finite"),
        ({"sampler": Prioritized(eps=-1e-6)}, "eps must be finite"),
        ({"sampler": Prioritized(eps=1e300)}, "eps must be finite"),
        ({"sampler": Prioritized(beta=np.inf)}, "beta must be finite"),
        ({"sampler": Prioritized(alpha=np.ones(2))}, "alpha must be a scalar.*vmap"),
        ({"sampler": Prioritized(beta=lambda t: t)}, "Call the schedule"),
        ({"sampler": Prioritized(alpha="0.6")}, "alpha must be a number"),
        ({"sampler": Prioritized(normalize="max")}, "normalize must be one of 'batch'"),
        ({"sampler": Ranked(stratified="no")}, "stratified must be True or False"),
        ({"sampler": Uniform(replace=0)}, "replace must be True or False"),
        ({"sampler": Prioritized}, r"write Prioritized\(\.\.\.\), with brackets"),
        ({"sampler": "prioritized"}, r"sampler must be Uniform\(\), Prioritized"),
        ({"view": Uniform()}, r"view must be Items\(\).*got a Uniform"),
        ({"view": Transitions(gamma=1.01)}, "gamma must be from 0 to 1"),
        ({"view": Hindsight(3, gamma=-1)}, "gamma must be from 0 to 1"),
        ({"view": Transitions(n=0)}, "n must be a whole number from 1"),
        ({"view": Transitions(stack=True)}, "stack must be a whole number"),
        ({"view": Sequences(3, burn_in=-1)}, "burn_in must be a whole number from 0"),
        ({"view": Sequences(3, stride=0)}, "stride must be"),
        ({"view": Hindsight(0)}, "horizon must be"),
        ({"streams": 0}, "streams must be a whole number from 1"),
        ({"streams": None}, "streams must be a whole number"),
        ({"when_full": jreplay.Reservoir(0)}, "Reservoir's key must be one PRNG key"),
        ({"when_full": jreplay.Reject(), "view": Transitions()}, "Reject needs the Items view"),
        ({"when_full": jreplay.Reservoir(KEY), "view": Sequences(2)}, "needs the Items view"),
    ],
)
def test_settings_that_cannot_work(options, message):
    with refused(message, (TypeError, ValueError)):
        jreplay.init(STEP, 100, **options)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({}, "example holds no arrays"),
        ({"name": "a"}, r"example\['name'\] must be an array"),
        (ITEM, "example must be a jreplay.Step for the Transitions view"),
        (STEP.replace(terminated=np.zeros(4, bool)), r"example\.terminated must be one flag"),
        (STEP.replace(next_obs=np.zeros(4)), r"example\.next_obs must have the structure"),
    ],
)
def test_examples_that_cannot_work(example, message):
    with refused(message, (TypeError, ValueError)):
        jreplay.init(example, 100, view=Transitions())


@pytest.mark.parametrize(
    "key", [0, None, np.zeros((2, 2), np.uint32), np.zeros(3, np.uint32), np.zeros(2, np.int32)]
)
def test_what_is_no_key(items, key):
    with refused("key must be one PRNG key", TypeError):
        jreplay.sample(items, key, 2)


def test_bad_arguments_of_sample_and_update(items):
    with refused("For a batch of keys, use jax.vmap", TypeError):
        jreplay.sample(items, jax.random.split(KEY), 2)
    with refused("batch_size must be a whole number from 1"):
        jreplay.sample(items, KEY, 0)
    with refused("batch_size sets array shapes.*static_argnames", TypeError):
        jax.jit(jreplay.sample)(items, KEY, 2)
    with refused("beta must be finite and at least 0"):
        jreplay.sample(items, KEY, 2, beta=-1)
    batch = jreplay.sample(items, KEY, 2)
    for id in (batch, np.arange(2), batch.stream):
        with refused(r"id must be batch\.id", TypeError):
            jreplay.update(items, id, np.ones(2))
    for errors in (1.0, np.ones((2, 1)), np.ones((2, 5))):
        with refused(r"priority must have shape \(2,\)"):
            jreplay.update(items, batch.id, errors)
    with refused("priority must be real numbers", TypeError):
        jreplay.update(items, batch.id, np.ones(2, complex))


@pytest.mark.parametrize(
    ("verb", "args"),
    [
        (jreplay.add, (ITEM,)),
        (jreplay.extend, (ITEM,)),
        (jreplay.sample, (KEY, 2)),
        (jreplay.update, (None, None)),
        (jreplay.resize, (8,)),
        (jreplay.with_sampler, (Uniform(),)),
        (jreplay.pop, (1,)),
        *[(verb, ()) for verb in (jreplay.size, jreplay.is_full, jreplay.space, jreplay.stats)],
        *[(verb, ()) for verb in (jreplay.clear, jreplay.truncate, jreplay.contents)],
    ],
)
def test_every_verb_wants_one_buffer(items, verb, args):
    with refused(r"stack of buffers with leading shape \(2,\).*jax\.vmap"):
        verb(jax.tree.map(lambda leaf: np.stack([leaf, leaf]), items), *args)
    with refused("buffer must be a Buffer from jreplay.init, got a tuple", TypeError):
        verb((items, None), *args)


def test_verbs_that_do_not_go_with_a_buffer(items, steps):
    with refused("pop needs the Items view"):
        jreplay.pop(steps, 1)
    with refused("pop would break a Reservoir's law"):
        jreplay.pop(jreplay.init(0, 4, when_full=jreplay.Reservoir(KEY)), 1)
    with refused("cannot run under jit", TypeError):
        jax.jit(jreplay.contents)(items)


def test_a_queue_shrinks_only_if_nothing_is_lost():
    queue = jreplay.extend(jreplay.init(0, 4, when_full=jreplay.Reject()), np.arange(3))
    with refused("holds 3 items.*Pop them first"):
        jreplay.resize(queue, 2)
    with refused("Call resize outside"):
        jax.jit(lambda queue: jreplay.resize(queue, 3))(queue)
    assert jreplay.contents(jreplay.resize(queue, 3)).tolist() == [0, 1, 2]


def test_a_reservoir_resizes_only_while_it_holds_all_offers():
    buffer = jreplay.extend(jreplay.init(0, 4, when_full=jreplay.Reservoir(KEY)), np.arange(3))
    assert jreplay.contents(jreplay.resize(buffer, 3)).tolist() == [0, 1, 2]
    for offered, capacity in ((buffer, 2), (jreplay.extend(buffer, np.arange(3)), 100)):
        with refused("no longer be equally likely"):
            jreplay.resize(offered, capacity)


def test_a_refused_donating_call_loses_nothing(items):
    buffer = jreplay.add(items, ITEM | {"n": 7})
    add = jax.jit(jreplay.add, donate_argnums=0)
    for bad in ({"x": np.zeros(4)}, {"n": 0.5}, {"y": 0}):
        with contextlib.suppress(TypeError, ValueError):
            buffer = add(buffer, ITEM | bad)
    assert jreplay.contents(add(buffer, ITEM | {"n": 8}))["n"].tolist() == [7, 8]


def test_nothing_to_write_changes_nothing(items):
    buffer = jreplay.add(items, ITEM)
    after = jreplay.extend(buffer, jax.tree.map(lambda x: np.asarray(x)[None][:0], ITEM))
    after = jreplay.update(after, jreplay.sample(buffer, KEY, 2).id[:0], np.zeros(0))
    jax.tree.map(np.testing.assert_array_equal, after, buffer)


def test_a_subclass_of_step_is_refused_before_it_loses_a_field():
    class GoalStep(jreplay.Step):
        goal: float

    fields = {"obs": 0.0, "action": 0, "reward": 0.0, "next_obs": 0.0, "goal": 1.0}
    example = GoalStep(**fields, terminated=False, truncated=False)
    with pytest.raises(TypeError, match=r"GoalStep.*extras"):
        jreplay.init(example, 10, view=jreplay.Transitions())


def test_arguments_in_the_wrong_place_are_named():
    with pytest.raises(TypeError, match="batch_size must be a whole number, got a PRNG key"):
        jreplay.sample(jreplay.init(0, 3), 4, jax.random.key(0))
    with pytest.raises(TypeError, match="Transitions takes its options by keyword: n=, gamma="):
        jreplay.Transitions(3)
    with pytest.raises(TypeError, match="by keyword: burn_in="):
        jreplay.Sequences(80, 40)
