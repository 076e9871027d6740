"""What is saved comes back, and a resumed run is the uninterrupted one."""

import collections
import dataclasses
import enum
import functools
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jreplay
import jreplay.dqn
from jreplay._kernels import platforms
from jreplay._saving import description, form
from tests.helpers.checkpoints import manifest_of, stored_array
from tests.helpers.devices import cpus
from tests.helpers.pytrees import assert_same
from tests.helpers.runs import STEP, play, random_turn, turn
from tests.helpers.setups import LAYOUTS
from tests.helpers.versions import (
    enable_x64,
)


@pytest.fixture
def three_parts(monkeypatch):
    monkeypatch.setattr(form, "_LEAST_BYTES", 1)
    monkeypatch.setattr(form, "_PARTS", 3)


def reservoir(alpha, seed):
    sampler = jreplay.Prioritized(alpha=alpha, normalize="buffer")
    rule = jreplay.Reservoir(jax.random.key(seed))
    return jreplay.init(STEP, 40, streams=2, sampler=sampler, when_full=rule)


def on(view, sampler, capacity, streams=(), **options):
    return lambda: jreplay.init(
        STEP, capacity, streams=streams, view=view, sampler=sampler, **options
    )


# Each has a buffer, the steps of a turn, and the turns before the checkpoint.
RUNS = {
    "reject": (
        on(jreplay.Items(), jreplay.Uniform(replace=False), 60, when_full=jreplay.Reject()),
        10,
        5,
    ),
    "stacked reservoirs": (
        lambda: jax.vmap(reservoir)(jnp.array([0.3, 0.9]), jnp.arange(2)),
        10,
        5,
    ),
    "hindsight": (on(jreplay.Hindsight(4, gamma=0.7), jreplay.Uniform(), 50, 2), 10, 5),
    # Deep trees, and both of the rank order's logs in use, after the ring has wrapped.
    "transitions": (
        on(jreplay.Transitions(n=3, gamma=0.9, stack=2), jreplay.Prioritized(), 70_000, (2, 2)),
        250,
        100,
    ),
    "sequences": (
        on(jreplay.Sequences(4, burn_in=2, stride=2), jreplay.Ranked(), 40_000, 2),
        250,
        110,
    ),
}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.long_in_other_layouts
def test_a_resumed_run_is_the_uninterrupted_one(name, layout, tmp_path, three_parts):
    make, steps, turns = RUNS[name]
    buffer, rng, traces = make(), np.random.default_rng(0), []
    streams, stacked = buffer._config.streams, buffer._stacked

    @functools.partial(jax.jit, donate_argnums=0)
    def step(*args):
        traces.append(None)
        return (jax.vmap(turn) if stacked else turn)(*args)

    inputs = [random_turn(rng, steps, streams, stacked) for _ in range(turns + 20)]
    buffer, id, _ = play(step, buffer, np.zeros((*stacked, 32, 2), np.uint32), inputs[:turns])
    jreplay.save(tmp_path, buffer)
    loaded = jreplay.load(tmp_path)
    assert len(form.parts_in(manifest_of(tmp_path))) > 3
    if name != "sequences":  # A rank order has many forms, depending on when its logs merged.
        assert_same(loaded, buffer)
    assert_same(
        play(step, loaded, id, inputs[turns:])[2], play(step, buffer, id, inputs[turns:])[2]
    )
    assert len(traces) == 1


def test_priorities_that_a_uniform_sampler_keeps_survive(layout, tmp_path):
    sampler = jreplay.Prioritized(alpha=1.0, eps=0.0)
    buffer = jreplay.extend(jreplay.init(0, 4, sampler=sampler), np.arange(2), priority=[1.0, 3.0])
    jreplay.save(tmp_path, jreplay.with_sampler(buffer, jreplay.Uniform()))
    loaded = jreplay.load(tmp_path, like=jreplay.init(0, 4))
    assert_same(jreplay.with_sampler(loaded, sampler), buffer)


@pytest.mark.parametrize("layout", LAYOUTS, indirect=True)
def test_containers_and_dtypes_come_back_bit_for_bit(layout, tmp_path):
    every = np.arange(2**16, dtype=np.uint16).reshape(2, -1)  # With every kind of NaN.
    items = {
        "floats": [every.view(jnp.bfloat16), every.astype(np.uint8).view(jnp.float8_e4m3fn)],
        "a.b/c": (np.array([0x7FC00123, 0x80000000], np.uint32).view(np.float32), None, (), {}),
        "numbered": {3: np.array([-8, 7], jnp.int4), 10: np.array([1j, 2], np.complex64)},
        "paired": {("agent", 0): np.array([0.5, -6], jnp.float4_e2m1fn)},
        "empty": np.zeros((2, 0, 3)),
        "keys": [jax.random.split(jax.random.key(0, impl=i)) for i in ("threefry2x32", "rbg")],
        "record": jax.tree.map(lambda x: np.stack([x, x]), STEP.replace(action=None)),
    }
    example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), items)
    buffer = jreplay.extend(jreplay.init(example, 3), items)
    jreplay.save(tmp_path, buffer)
    assert_same(jreplay.load(tmp_path), buffer)


Pair = collections.namedtuple("Pair", ["left", "right"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Length:
    value: float
    unit: str = dataclasses.field(metadata={"static": True})


def test_other_node_types_ask_for_like(tmp_path):
    item = {"x": Pair(1, Length(2.0, "m"))}
    buffer = jreplay.add(jreplay.init(item, 4), item)
    jreplay.save(tmp_path, buffer)
    with pytest.raises(ValueError, match=r"item\['x'\] was saved as a Pair.*Pass like="):
        jreplay.load(tmp_path)
    assert_same(jreplay.load(tmp_path, like=jax.eval_shape(lambda: jreplay.init(item, 4))), buffer)
    for other, message in [
        (Pair(1, Length(2.0, "ft")), r"item\['x'\].right .*\['m'\], but like .*\['ft'\]"),
        ((1, Length(2.0, "m")), "saved as a Pair .* but like has a tuple"),
    ]:
        with pytest.raises(ValueError, match=message):
            jreplay.load(tmp_path, like=jax.eval_shape(lambda x=other: jreplay.init({"x": x}, 4)))


def test_classes_may_be_renamed_but_static_enums_must_match():
    def difference(*items):
        buffers = (jax.eval_shape(lambda item=item: jreplay.init(item, 4)) for item in items)
        return description.difference(*map(description.describe, buffers))

    unit, renamed = (enum.Enum(name, ["m", "ft"]) for name in ("Unit", "Renamed"))
    couple = collections.namedtuple("Couple", Pair._fields)
    saved = Pair({unit.m: 1}, Length(2.0, unit.m))
    assert difference(saved, couple({renamed.m: 1}, Length(2.0, renamed.m))) is None
    assert "['ft']" in difference(saved, saved._replace(right=Length(2.0, unit.ft)))
    assert "['ft']" in difference(saved, saved._replace(left={unit.ft: 1}))
    assert "['right', 'left']" in difference(
        saved, collections.namedtuple("Pair", ["right", "left"])(*saved)
    )


def small(example=STEP, capacity=8, **options):
    defaults = {"view": jreplay.Transitions(n=2), "sampler": jreplay.Prioritized()}
    return jreplay.init(example, capacity, **defaults | options)


@pytest.fixture(scope="module")
def filled():
    step = STEP.replace(extras=jax.random.key(1))
    buffer = small(step, view=jreplay.Transitions(n=2, gamma=0.5))
    for priority in (2.0, 3.0, 4.0):
        buffer = jreplay.add(buffer, step.replace(reward=priority), priority=priority)
    return buffer, functools.partial(small, step)


@pytest.fixture(scope="module")
def saved(filled, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    jreplay.save(path, filled[0])
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"capacity": 9}, "capacity was saved as 8, but like has 9"),
        ({"streams": 2}, r"streams was saved as \(\), but like has \(2,\)"),
        ({"view": jreplay.Transitions(n=3)}, r"Transitions\(n=2, .* has Transitions\(n=3"),
        ({"view": jreplay.Items()}, r"view was saved as Transitions.* has Items\(\)"),
        ({"sampler": jreplay.Ranked()}, "sampler was saved as Prioritized.* has Ranked"),
        ({"sampler": jreplay.Prioritized(normalize="none")}, "'batch'.* has .*'none'"),
        ({"action": 0.0}, r"item.action was saved as int32\[\], but like has float32\[\]"),
        ({"reward": np.zeros(2)}, r"item.reward was saved as float32\[\], .* float32\[2\]"),
        ({"extras": None}, "item was saved as a Step with entries .*'extras'"),
        ({"extras": np.zeros(2, np.uint32)}, "item.extras was saved as threefry2x32 key"),
    ],
)
def test_a_like_that_differs_is_refused(change, message, saved):
    fields = {name: value for name, value in change.items() if hasattr(STEP, name)}
    options = {name: value for name, value in change.items() if name not in fields}
    example = STEP.replace(**{"extras": jax.random.key(0)} | fields)
    with pytest.raises(ValueError, match=message):
        jreplay.load(saved, like=jax.eval_shape(lambda: small(example, **options)))


def test_a_like_of_another_rule_or_stack_is_refused(tmp_path):
    jreplay.save(tmp_path, jreplay.init(0, 4))
    with pytest.raises(ValueError, match="when_full was saved as Overwrite, but like has Reject"):
        jreplay.load(tmp_path, like=jreplay.init(0, 4, when_full=jreplay.Reject()))
    with pytest.raises(ValueError, match=r"stack was saved as \(\), but like has \(2,\)"):
        jreplay.load(tmp_path, like=jax.vmap(lambda: jreplay.init(0, 4), axis_size=2)())


def test_like_gives_the_device_but_no_value(filled, saved):
    buffer, make = filled
    like = jax.device_put(make(sampler=jreplay.Prioritized(alpha=0.1)), cpus()[2])
    with platforms.forced(platforms.platform_of()):  # The saved buffer has the default's layout.
        loaded = jreplay.load(saved, like=like)
    assert_same(loaded, buffer)
    assert all(leaf.devices() == {cpus()[2]} for leaf in jax.tree.leaves(loaded))
    assert jreplay.size(like) == 0
    assert not any(leaf.committed for leaf in jax.tree.leaves(jreplay.load(saved, like=make())))


def test_what_was_cleared_or_popped_is_not_written(filled, tmp_path):
    queue, _ = jreplay.pop(jreplay.extend(jreplay.init(0, 4), np.arange(1, 7)), 1)
    jreplay.save(tmp_path, queue)
    assert stored_array(tmp_path, "item_0", "i4")[:4, 0].tolist() == [5, 6, 0, 4]
    step = STEP.replace(extras=jax.random.key(1), reward=9.0)
    jreplay.save(tmp_path, jreplay.add(jreplay.clear(filled[0]), step, priority=1.0))
    assert stored_array(tmp_path, "reward_0", "f4")[:8, 0].tolist() == [0, 0, 0, 0, 9, 0, 0, 0]


def test_wide_fields_need_x64(tmp_path):
    with enable_x64():
        buffer = jreplay.add(jreplay.init({"t": 0.0}, 4), {"t": 0.1})
        jreplay.save(tmp_path, buffer)
        assert jreplay.contents(jreplay.load(tmp_path))["t"].tolist() == [0.1]
    with pytest.raises(ValueError, match=r"item\['t'\] was saved as float64.*jax_enable_x64"):
        jreplay.load(tmp_path)


def test_a_relative_path_with_odd_characters_can_be_moved(filled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jreplay.save("runs/../new/50% é #1", jax.device_get(filled[0]))
    Path("new/50% é #1").rename("moved?")
    assert_same(jreplay.load(Path("moved?")), filled[0])


def test_bad_arguments_are_refused_before_anything_is_written(filled, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    buffer, donated = filled[0], filled[1]()
    jax.jit(jreplay.clear, donate_argnums=0)(donated)
    for call, error, message in [
        (lambda: jreplay.save(buffer, "a"), TypeError, "path must be a str or a Path"),
        (lambda: jreplay.save("", buffer), ValueError, "path must name a folder"),
        (lambda: jreplay.save("file://a", buffer), ValueError, "local or mounted"),
        (lambda: jreplay.save("a", jreplay.Memory(4)), TypeError, "its own save method"),
        (lambda: jreplay.save("a", donated), ValueError, "was donated"),
        (lambda: jreplay.save("a", jax.eval_shape(filled[1])), TypeError, "must hold arrays"),
        (lambda: jax.jit(lambda b: jreplay.save("a", b))(buffer), TypeError, "under jit"),
        (lambda: jax.jit(lambda: jreplay.load(saved))(), TypeError, "under jit"),
        (lambda: jreplay.load(saved, like=STEP), TypeError, "like must be a Buffer"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not list(tmp_path.iterdir())


def test_a_train_state_round_trips_through_plain_orbax(filled, tmp_path):
    buffer, make = filled
    rest = {"other": reservoir(0.5, 0), "queue": RUNS["reject"][0](), "w": jnp.ones(3)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", {"buffer": buffer} | rest)
        checkpointer.wait_until_finished()
        target = {"buffer": make()} | jax.tree.map(np.zeros_like, rest)
        assert_same(checkpointer.restore(tmp_path / "state", target), {"buffer": buffer} | rest)


def test_a_train_state_round_trips_through_flax(filled):
    buffer, make = filled
    rest = {"other": reservoir(0.5, 0), "queue": RUNS["reject"][0](), "w": jnp.ones(3)}
    data = flax.serialization.to_bytes({"buffer": buffer} | rest)
    target = {"buffer": make()} | jax.tree.map(np.zeros_like, rest)
    restored = flax.serialization.from_bytes(target, data)
    assert_same(restored, {"buffer": buffer} | rest)
    assert jreplay.size(restored["buffer"]) == 2
    for other, message in [
        (functools.partial(make, capacity=9), "capacity was saved as 8"),
        (functools.partial(make, view=jreplay.Transitions(n=3)), r"has Transitions\(n=3"),
    ]:
        with pytest.raises(ValueError, match=message):
            flax.serialization.from_bytes(target | {"buffer": jax.eval_shape(other)}, data)
    with pytest.raises(ValueError, match="not a buffer"):
        flax.serialization.from_bytes(target | {"w": buffer}, data)
