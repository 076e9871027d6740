"""Samplers that users write, and the `SumTree` that they build on."""

import copy
import dataclasses
import pickle
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jreplay
from jreplay import Memory, Sampler, SumTree
from jreplay._core.access import chances
from tests.helpers.devices import over
from tests.helpers.laws import assert_follows, draws
from tests.helpers.own_samplers import Clipped
from tests.helpers.setups import KEY

PRIORITIES = np.float32([0.1, -3, 2, 0, 7, 0.9])
LAW = np.array([1, 3, 2, 1, 7, 1]) / 15


def filled(sampler, **options):
    buffer = jreplay.init(0, 8, sampler=sampler, **options)
    return jreplay.extend(buffer, np.arange(6), priority=PRIORITIES)


@pytest.mark.parametrize("stratified", [True, False])
def test_a_sum_tree_draws_in_proportion(layout, rng, stratified):
    values = np.zeros(70)
    tree = SumTree.empty(70)
    for _ in range(5):
        index, new = rng.choice(70, 40, replace=False), rng.random(40, np.float32) + 0.1
        tree, values[index] = tree.set(index.reshape(4, 10), new.reshape(4, 10)), new
    np.testing.assert_allclose(tree.total, values.sum(), rtol=1e-6)
    index, probability = jax.device_get(tree.draw(KEY, 20_000, stratified=stratified))
    np.testing.assert_allclose(probability, values[index] / values.sum(), rtol=1e-5)
    assert_follows(np.cumsum(values > 0)[index] - 1, values[values > 0] / values.sum())


def test_a_sum_tree_survives_any_index_and_value(layout):
    tree = SumTree.empty(5)
    assert not tree.draw(KEY, 3)[1].any()
    index = jnp.array([0, 1, 2, 5, 15, -1, 2**31 - 1])
    tree = tree.set(index, jnp.array([jnp.nan, -4, 2, 9, 9, 9, 9]))
    assert tree.total == 2 and tree.draw(KEY, 3)[0].tolist() == [2, 2, 2]
    tree = tree.set(jnp.arange(5), jnp.inf)
    np.testing.assert_allclose(tree.draw(KEY, 3)[1], 0.2, rtol=1e-6)
    assert tree.set(jnp.arange(5), 1).set(3, 4.0).total == 8


def test_a_sum_tree_refuses_what_it_would_misread():
    tree = SumTree.empty(5)
    with pytest.raises(TypeError, match="index must hold integers"):
        tree.set(jnp.ones(2), 1.0)
    with pytest.raises(ValueError, match=r"shape of index, \(2,\), got \(2, 1\)"):
        tree.set(jnp.arange(2), jnp.ones((2, 1)))
    stack = jax.vmap(lambda value: tree.set(0, value))(jnp.arange(3.0))
    assert jax.vmap(lambda tree: tree.total)(stack).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="a stack of SumTrees"):
        stack.draw(KEY, 1)


def test_draws_follow_the_law_and_get_their_weights(layout):
    buffer = filled(Clipped(stratified=False))
    batch = draws(buffer, 50, 100)
    assert_follows(batch.data, LAW)
    np.testing.assert_allclose(batch.weight, (15 * LAW[batch.data]) ** -0.5, rtol=1e-5)
    batch = jreplay.sample(buffer, KEY, 100, beta=1.0)
    np.testing.assert_allclose(batch.weight, 1 / (15 * LAW[batch.data]), rtol=1e-5)
    np.testing.assert_allclose(chances(buffer)[:6], LAW, atol=0.005)


def test_a_setting_may_be_swept():
    batch = jax.vmap(lambda x: jreplay.sample(filled(Clipped(floor=x)), KEY, 4))(jnp.array([1, 7]))
    np.testing.assert_allclose(batch.probability, [LAW[batch.data[0]], [1 / 6] * 4], rtol=1e-6)


class Careless(Sampler):
    """Draws every position in turn, empty or not, and keeps a state of Python numbers."""

    def init(self, size):
        return {"calls": 0}

    def refresh(self, state, position, entries):
        return state

    def draw(self, state, key, count):
        return jnp.arange(count) - 1, 0.1


def test_a_draw_of_an_empty_position_is_not_valid_and_weights_are_1_without_beta():
    batch = jreplay.sample(filled(Careless()), KEY, 10)
    assert batch.valid.tolist() == batch.weight.tolist() == [0] + [1] * 6 + [0] * 3
    assert batch.data.tolist() == [0, 0, 1, 2, 3, 4, 5, 0, 0, 0]


def test_a_memory_cuts_no_batch_of_a_sampler_whose_rows_may_have_an_order():
    class Backwards(Careless):
        def draw(self, state, key, count):
            return count - 1 - jnp.arange(count), 1 / count

    memory = Memory(50, sampler=Backwards())
    memory.extend(np.arange(50))
    for size in (3, 5, 6, 7, 9, 10):
        assert memory.sample(size).data.tolist() == list(range(size))[::-1]


class Shaped(Clipped):
    """Has a field of every kind."""

    by_stream: jax.Array = (1, 1)
    shape: Callable = jnp.square
    powers: tuple[int, ...] = (1,)
    copies: int = 2

    def refresh(self, state, position, entries):
        mass = self.shape(entries.priority) ** self.powers[0] * self.by_stream[entries.stream]
        return state.set(position, mass * jnp.ones(self.copies).sum())


def shaped(sharding=None, **fields):
    return jreplay.init(0, 4, streams=2, sampler=Shaped(**fields), sharding=sharding)


@pytest.mark.usefixtures("cpu_by_default")
def test_it_goes_through_checkpoints_pickles_and_train_states(tmp_path):
    buffer = shaped(by_stream=jnp.array([1.0, 3.0]), beta=0.25)
    buffer = jreplay.extend(buffer, np.arange(4).reshape(2, 2), priority=np.array([[1, 1], [2, 2]]))
    jreplay.save(tmp_path, buffer)
    target = shaped(by_stream=jnp.zeros(2))
    for loaded in (
        jreplay.load(tmp_path, like=jax.eval_shape(lambda: target)),
        Memory.load(tmp_path, like=target).to_buffer(),
        serialization.from_bytes(target, serialization.to_bytes(buffer)),
        copy.deepcopy(Memory.from_buffer(buffer)).to_buffer(),
    ):
        batch = jreplay.sample(loaded, KEY, 20)
        np.testing.assert_allclose(
            batch.probability, np.array([1, 3, 4, 12])[batch.data] / 20, 1e-6
        )
        assert loaded.sampler.beta == 0.25
    sharded = jreplay.load(tmp_path, like=shaped(over(2), by_stream=jnp.zeros(2)))
    assert sharded.sampler.by_stream.tolist() == [1, 3] and "by_stream=[1, 3]" in repr(sharded)
    batch = jreplay.sample(sharded, KEY, 20)
    np.testing.assert_allclose(batch.probability, np.array([1, 1, 4, 4])[batch.data] / 10, 1e-6)
    batch = jreplay.sample(pickle.loads(pickle.dumps(filled(Clipped()))), KEY, 20)
    np.testing.assert_allclose(batch.probability, LAW[batch.data], rtol=1e-6)


def test_load_never_puts_one_class_in_place_of_another(tmp_path):
    class Prioritized(jreplay.Prioritized):
        pass

    own, ours = filled(Prioritized()), filled(jreplay.Prioritized())
    jreplay.save(tmp_path, own)
    with pytest.raises(ValueError, match=r"your own Prioritized\(.*Pass like="):
        jreplay.load(tmp_path)
    for saved, like in [(own, ours), (own, filled(Clipped())), (ours, own)]:
        jreplay.save(tmp_path, saved)
        with pytest.raises(ValueError, match="like does not match"):
            jreplay.load(tmp_path, like=like)


def test_prioritized_can_be_extended_and_the_others_say_that_they_cannot():
    class Floored(jreplay.Prioritized):
        def refresh(self, state, position, entries):
            floored = entries.replace(priority=jnp.maximum(entries.priority, 1))
            return super().refresh(state, position, floored)

    batch = jreplay.sample(filled(Floored(alpha=1.0, eps=0.0)), KEY, 20)
    np.testing.assert_allclose(batch.probability, LAW[batch.data], rtol=1e-6)
    with pytest.raises(TypeError, match=r"Mine\.draw would never be called"):
        type("Mine", (jreplay.Uniform,), {"draw": Clipped.draw})


def test_fields_may_be_declared_in_any_usual_way():
    class Child(Clipped):
        floor = 7.0
        width: int = dataclasses.field(default=3)
        depth: int | None = 2

        def init(self, size):
            return SumTree.empty(size + self.width * self.depth)

    class Flat(jreplay.Prioritized):
        alpha, stratified = 0.0, False

    for sampler in (Child(), Flat()):
        np.testing.assert_allclose(jreplay.sample(filled(sampler), KEY, 4).probability, 1 / 6, 1e-6)
    assert not Flat().stratified


def test_a_law_that_forgets_valid_draws_no_empty_position_after_a_resize():
    class Forgetful(Clipped):
        def refresh(self, state, position, entries):
            return state.set(position, entries.priority + 1)

    assert jreplay.sample(jreplay.resize(filled(Forgetful()), 100), KEY, 20).valid.all()


def test_its_tree_has_the_layout_of_the_buffer():
    def shapes(sampler):
        buffer = jax.eval_shape(lambda: jreplay.init(0, 2**16, sampler=sampler, layout="gpu"))
        return [leaf.shape for leaf in jax.tree.leaves(buffer) if leaf.ndim]

    assert shapes(Clipped()) == shapes(jreplay.Prioritized())


@pytest.mark.parametrize("name", ["init", "refresh", "draw"])
def test_a_missing_method_is_named(name):
    methods = {x: getattr(Careless, x) for x in ("init", "refresh", "draw") if x != name}
    with pytest.raises(TypeError, match=f"Half.*{name}"):
        type("Half", (Sampler,), methods)()


@pytest.mark.parametrize(
    ("message", "attributes"),
    [
        (r"Slip\.replace hides", {"__annotations__": {"replace": bool}}),
        ("must fit an int32", {"__annotations__": {"n": jax.Array}, "n": np.uint32(2**31)}),
        ("defines __init__", {"__init__": lambda self: None}),
        (r"Slip\.init must return a pytree of arrays", {"init": lambda self, size: "tree"}),
        (r"Slip\.refresh must return a state like", {"refresh": lambda *_: None}),
        ("gets no entries.age", {"refresh": lambda self, state, _, entries: entries.age < 9}),
        (r"Slip\.draw must return integer positions", {"draw": lambda *_: jnp.zeros(4, int)}),
        (r"Slip\.draw must return integer", {"draw": lambda *_: (jnp.ones(4), jnp.ones(4))}),
        (r"Slip\.mode must be a number", {"__annotations__": {"mode": object}, "mode": "x"}),
        (r"Slip\.size is static", {"__annotations__": {"size": "int"}, "size": (1, [])}),
    ],
)
def test_a_slip_is_named(message, attributes):
    with pytest.raises((TypeError, ValueError), match=message):
        kind = type("Slip", (Careless,), attributes)
        jreplay.sample(filled(kind()), KEY, 4)
