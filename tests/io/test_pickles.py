"""A pickle holds a buffer's saved form, and names nothing private. A copy is no pickle."""

import collections
import copy
import dataclasses
import io
import json
import pickle
import subprocess
import sys

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from jreplay._kernels import platforms
from jreplay._saving import pickles
from tests.data.release_3a78382 import recipes
from tests.helpers.devices import cpus, over
from tests.helpers.pytrees import assert_same, pointers, types
from tests.helpers.setups import KEY, SETUPS, constant_steps
from tests.helpers.versions import enable_x64, set_mesh

Pair = collections.namedtuple("Pair", ["left", "right"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Length:
    value: float
    unit: type = dataclasses.field(metadata={"static": True})


class Tempered(jreplay.Prioritized):
    schedule: jax.Array


class MyView(jreplay.Items):
    pass


class MyQueue(jreplay.Reject):
    pass


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        is_private = module.startswith("jreplay") and "._" in f"{module}.{name}"
        assert not is_private or (module, name) == ("jreplay", "_unpickle")
        return super().find_class(module, name)


def reopened(value):
    """Pickles and opens a value, and sees that it names no private module of jreplay."""
    return PublicOnly(io.BytesIO(pickle.dumps(value))).load()


def numbers(**options):
    return jreplay.extend(jreplay.init(0, 4, **options), np.arange(1, 7), priority=np.arange(1, 7))


@pytest.mark.parametrize("name", SETUPS)
def test_a_buffer_keeps_its_ids_priorities_and_counters(name):
    def steps(start):
        rewards = np.arange(start, start + 10, dtype=np.float32).reshape(5, 2)
        return constant_steps(1.0, 5, 2).replace(reward=rewards)

    def facts(buffer):
        listed = jreplay.contents(buffer), jreplay.entries(buffer), jreplay.stats(buffer)
        return listed, jreplay.sample(buffer, KEY, 8)

    buffer = jreplay.init(constant_steps(np.float32(1)), 12, streams=2, **SETUPS[name])
    buffer = jreplay.extend(buffer, steps(0))
    ids = jreplay.sample(buffer, KEY, 8).id
    buffer = jreplay.update(jreplay.extend(buffer, steps(10)), ids, np.arange(8.0))
    again = reopened(buffer)
    assert types(again) == types(buffer)
    assert_same(reopened(jax.device_get(buffer)), again)
    assert_same(facts(again), facts(buffer))
    assert_same(*(facts(jreplay.extend(x, steps(20))) for x in (again, buffer)))


each_place = pytest.mark.parametrize("move", [jax.device_put, jax.device_get])


@each_place
@pytest.mark.parametrize(("writer", "reader"), [("gpu", "cpu"), ("cpu", "tpu")])
def test_a_buffer_takes_the_layout_of_the_device_that_opens_it(writer, reader, move):
    def made():
        buffer = jreplay.init(np.zeros((9, 15)), 40, sampler=jreplay.Prioritized())
        return jreplay.add(buffer, np.arange(135.0).reshape(9, 15), priority=3.0)

    with platforms.forced(writer):
        data = pickle.dumps(move(made()))
    with platforms.forced(reader):
        assert_same(pickle.loads(data), made())


@each_place
def test_what_was_cleared_or_popped_is_not_in_the_bytes(move):
    gone, kept = (np.frombuffer(text, np.uint8) for text in (b"a private note", b"a public entry"))
    queue = jreplay.extend(jreplay.init(gone, 4), np.stack([gone, kept]))
    assert gone.tobytes() in pickle.dumps(queue)
    popped = pickle.dumps(move(jreplay.pop(queue, 1)[0]))
    assert gone.tobytes() not in popped and kept.tobytes() in popped

    step = constant_steps(1.0).replace(obs=gone, next_obs=gone, extras=gone)
    episodes = jreplay.add(jreplay.init(step, 4, view=jreplay.Transitions()), step)
    assert gone.tobytes() in pickle.dumps(episodes)
    assert gone.tobytes() not in pickle.dumps(move(jreplay.clear(episodes)))


def test_stacks_keep_the_settings_of_each_member():
    def made(alpha):
        return numbers(sampler=jreplay.Prioritized(alpha=alpha))

    alphas = jnp.array([[0.1, 0.2], [0.3, 0.4]])
    for stack in (jax.vmap(jax.vmap(made))(alphas), jax.pmap(made, devices=cpus()[:2])(alphas[0])):
        assert_same(reopened(stack), stack)
        assert_same(reopened(jax.device_get(stack)), stack)


def test_items_of_any_type():
    item = {
        "own": Pair(constant_steps(1.0), Length(jnp.bfloat16(2), unit=float)),
        "keys": [jax.random.key(1), jax.random.key(2, impl="rbg")],
        "ordered": collections.OrderedDict({("b", 1): np.int8(1), "a": None}),
        "empty": np.zeros((0, 3)),
    }
    buffer = jreplay.add(jreplay.init(item, 2), item)
    assert_same(reopened(buffer), buffer)


@each_place
def test_subclasses_of_a_view_and_a_sampler_keep_their_own_fields(move):
    buffer = numbers(view=MyView(), sampler=Tempered(alpha=0.3, schedule=np.arange(3)))
    again = reopened(move(buffer))
    assert_same(again, buffer)
    assert (type(again.view), type(again.sampler)) == (MyView, Tempered)


def test_cloudpickle_takes_classes_that_have_no_name_to_import():
    class Local(jreplay.Prioritized):
        pass

    item = collections.namedtuple("Item", ["x"])(1)
    buffer = jreplay.add(jreplay.init(item, 2, sampler=Local()), item)
    assert_same(pickle.loads(cloudpickle.dumps(lambda: buffer))(), buffer)


def test_numpy_leaves_stay_on_the_host():
    buffer = jax.device_get(numbers(sampler=jreplay.Prioritized()))
    again = reopened(buffer)
    assert_same(again, buffer)
    assert {type(leaf) for leaf in jax.tree.leaves(again)} == {np.ndarray}


@pytest.mark.parametrize(
    "change",
    [
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype),
        lambda leaf: None,
        lambda leaf: "label",
        lambda leaf: np.bool_(True),
        lambda leaf: leaf.astype(np.float16),
        lambda leaf: leaf if leaf.dtype == np.float32 else None,
        lambda leaf: None if leaf.dtype == np.float32 else leaf,
    ],
    ids=["shapes", "None", "strings", "flags", "cast", "only floats", "no floats"],
)
def test_a_buffer_that_has_no_saved_form_is_pickled_as_it_is(change):
    buffer = jax.tree.map(change, numbers())
    again = pickle.loads(pickle.dumps(buffer))
    assert str(jax.tree.flatten(again)) == str(jax.tree.flatten(buffer))


def test_a_subclass_of_a_rule_is_pickled_as_it_is():
    buffer = numbers(when_full=MyQueue())
    assert_same(pickle.loads(pickle.dumps(buffer)), buffer)


def test_a_pickle_works_under_a_mesh_and_while_tracing():
    buffer = numbers()
    with set_mesh(over(2).mesh):
        again = reopened(buffer)
    assert_same(again, buffer)
    assert jax.jit(lambda: jreplay.size(reopened(buffer)))() == 4


def test_what_cannot_be_opened_as_it_was_is_refused():
    with pytest.raises(TypeError, match=r"sharded buffer cannot be pickled.*Use save"):
        pickle.dumps(jreplay.init(0, 4, streams=2, sharding=over(2)))
    with enable_x64():
        data = pickle.dumps(jreplay.init({"t": 0.0}, 4))
    with pytest.raises(ValueError, match=r"item\['t'\] was saved as float64.*jax_enable_x64"):
        pickle.loads(data)
    rebuild, (name, content) = pickle.dispatch_table[jreplay.Buffer](numbers())
    with pytest.raises(ValueError, match="format version 2, so it needs a newer jreplay"):
        rebuild(name, content | {"version": 2})


def test_settings_records_and_limits():
    buffer = numbers(sampler=jreplay.Prioritized())
    records = jreplay.sample(buffer, KEY, 2), jreplay.entries(buffer), jreplay.stats(buffer)
    values = [constant_steps(1.0), *records, *(x for s in SETUPS.values() for x in s.values())]
    assert repr(reopened(values)) == repr(values)
    assert jax.tree.structure(reopened(values)) == jax.tree.structure(values)
    limit = jreplay.RateLimit(2, min_size=3)
    assert reopened(limit) == limit


def test_a_memory():
    memory = jreplay.Memory(4, sampler=jreplay.Prioritized())
    memory.extend(np.arange(3), priority=np.arange(3))
    assert_same(reopened(memory).sample(8), memory.sample(8))


@pytest.mark.parametrize("name", recipes.LEARNERS)
def test_a_learner(name):
    learner = recipes.learner(name)
    assert_same(reopened(learner), learner)


def test_the_states_and_samples_of_the_drop_in():
    for functions in recipes.drop_ins().values():
        state = functions.init(0)
        values = state, functions.sample(state, KEY) if hasattr(functions, "set_priorities") else ()
        assert_same(reopened(values), values)


def test_a_copy_shares_the_arrays_and_a_deep_copy_has_its_own():
    for buffer in (numbers(), jreplay.init(0, 4, streams=2, sharding=over(2))):
        shallow, deep = (jax.tree.leaves(clone(buffer)) for clone in (copy.copy, copy.deepcopy))
        for leaf, same, other in zip(jax.tree.leaves(buffer), shallow, deep, strict=True):
            assert same is leaf and other is not leaf and other.sharding == leaf.sharding
        assert_same(copy.deepcopy(buffer), buffer)
    buffer = numbers()
    assert not set(pointers(copy.deepcopy(buffer))) & set(pointers(buffer))
    assert_same(jax.jit(lambda x: copy.copy(copy.deepcopy(x)))(buffer), buffer)


def test_a_stored_nan_is_saved_under_the_checks_for_debugging(tmp_path):
    buffer = jreplay.add(jreplay.init(0.0, 4), np.nan)
    with jax.debug_nans(True), jax.transfer_guard("disallow"):
        jreplay.save(tmp_path, buffer)
        copies = reopened(buffer), jreplay.load(tmp_path)
    assert all(np.isnan(jreplay.contents(x)).tolist() == [True] for x in copies)


def test_an_empty_stack():
    stack = jax.tree.map(lambda x: x[None][:0], numbers())
    assert_same(pickle.loads(pickle.dumps(stack)), stack)


IN_A_FORK = """
import multiprocessing, pickle, jax, jreplay
buffer = jax.device_get(jreplay.add(jreplay.init(0.0, 2**20, sampler=jreplay.Ranked()), 1.0))
with multiprocessing.get_context("fork").Pool(1) as pool:
    data = pool.apply_async(pickle.dumps, (buffer,)).get(timeout=60)
    opened = pool.apply_async(pickle.loads, (pickle.dumps(buffer),)).get(timeout=60)
print(jreplay.contents(pickle.loads(data)), jreplay.contents(opened), b"jreplay._" in data)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_takes_pickles_and_opens_a_buffer_of_numpy_arrays():
    done = subprocess.run([sys.executable, "-c", IN_A_FORK], capture_output=True, text=True)
    assert done.stdout == "[1.] [1.] False\n", done.stderr


def test_numpy_leaves_come_back_writable():
    leaves = jax.tree.leaves(reopened(jax.tree.map(np.array, numbers())))
    assert all(leaf.flags.writeable for leaf in leaves)


def test_the_arguments_of_uniform_copy_as_plain_values():
    assert json.dumps(dataclasses.asdict(jreplay.Uniform(replace=False))) == '{"replace": false}'


@pytest.mark.parametrize("view", [jreplay.Items(), jreplay.Windows(2), jreplay.Transitions()])
def test_a_forked_child_leaves_out_what_was_cleared_too(view, monkeypatch):
    gone, kept = (np.frombuffer(text, np.uint8) for text in (b"a private note", b"a public entry"))

    def steps(text, count):
        texts = np.broadcast_to(text, (count, 2, len(text)))
        plain = constant_steps(np.ones((count, 2)), count, 2)
        return plain.replace(obs=texts, next_obs=texts, extras=texts)

    example = jax.tree.map(lambda x: x[0, 0], steps(gone, 1))
    full = jreplay.extend(jreplay.init(example, 12, streams=2, view=view), steps(gone, 8))
    buffer = jreplay.extend(jreplay.clear(full), steps(kept, 2))
    stack = jax.device_get(jax.tree.map(lambda x: jnp.stack([x, x]), buffer))
    assert any(gone.tobytes() in leaf.tobytes() for leaf in jax.tree.leaves(stack))
    monkeypatch.setattr(pickles, "_FIRST_PROCESS", None)
    data = pickle.dumps(stack)
    assert gone.tobytes() not in data
    second = jax.tree.map(lambda x: x[1], pickle.loads(data))
    assert_same(jreplay.contents(second), jreplay.contents(buffer))
