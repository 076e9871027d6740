"""A buffer behaves as a value, and as a good citizen of `jit`, `scan` and `vmap`."""

import copy
import dataclasses
import itertools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from tests.helpers.pytrees import pointers, types
from tests.helpers.setups import KEY, SETUPS, constant_steps, every_verb

EXAMPLE, STEP, STEPS = (constant_steps(np.float32(1), *lead) for lead in ((), (2,), (5, 2)))
each_setup = pytest.mark.parametrize("options", SETUPS.values(), ids=SETUPS)


def cycle(buffer, key, beta):
    buffer = jreplay.add(buffer, STEP)
    batch = jreplay.sample(buffer, key, 4, beta=beta)
    return jreplay.update(buffer, batch.id, batch.weight + 1)


@each_setup
def test_every_verb_keeps_structure_dtypes_and_weak_types(options, layout):
    buffer = jax.eval_shape(lambda: jreplay.init(EXAMPLE, 16, streams=2, **options))
    weak = jnp.full(2, 1.0)
    changes = [
        lambda buffer: cycle(buffer, KEY, 1),
        lambda buffer: jreplay.add(buffer, STEP.replace(reward=weak), mask=weak, priority=weak),
        lambda buffer: jreplay.extend(buffer, STEPS),
        lambda buffer: jreplay.with_sampler(buffer, options.get("sampler", jreplay.Uniform())),
        lambda buffer: jreplay.resize(buffer, 16),
        jreplay.truncate,
        jreplay.clear,
    ]
    for change in changes:
        assert types(jax.eval_shape(change, buffer)) == types(buffer)
    assert all(leaf.size and not leaf.weak_type for leaf in jax.tree.leaves(buffer))


@pytest.mark.parametrize("name", ["items", "reservoir", "transitions"])
@pytest.mark.long_in_other_layouts
def test_a_donating_loop_traces_once(name, layout):
    traces = []

    def counted(*args):
        traces.append(None)
        return cycle(*args)

    step = jax.jit(counted, donate_argnums=0)
    buffer = jreplay.init(EXAMPLE, 16, streams=2, **SETUPS[name])
    for turn in range(12):
        assert len(set(pointers(buffer))) == len(pointers(buffer))
        buffer = step(jreplay.clear(buffer) if turn == 9 else buffer, KEY, turn / 12)
    assert (len(traces), jreplay.size(buffer)) == (1, 4 if name == "transitions" else 6)


def test_other_numbers_in_the_settings_do_not_retrace():
    def start(alpha, gamma):
        view, sampler = jreplay.Transitions(gamma=gamma), jreplay.Prioritized(alpha=alpha)
        return jax.eval_shape(lambda: jreplay.init(EXAMPLE, 16, view=view, sampler=sampler))

    assert types(start(1, 1)) == types(start(np.float64(0.5), jnp.bfloat16(0.5)))


def test_arguments_are_neither_deleted_nor_changed_nor_shared(layout):
    alpha, step = jnp.float32(0.5), jax.device_put(STEP)
    sampler = jreplay.Prioritized(alpha=alpha, beta=alpha)
    buffer = jreplay.add(jreplay.init(EXAMPLE, 2, streams=2, sampler=sampler), step)
    before, batch = jax.tree.map(np.array, buffer), jreplay.sample(buffer, KEY, 4)
    results = [
        jreplay.add(buffer, step),
        jreplay.update(buffer, batch.id, batch.weight),
        jreplay.with_sampler(buffer, sampler),
        jreplay.resize(buffer, 2),
        jreplay.pop(buffer, 1)[0],
        jreplay.truncate(buffer),
        jreplay.clear(buffer),
    ]
    everything = pointers((buffer, results, alpha))
    assert len(set(everything)) == len(everything)
    assert not set(everything) & set(pointers(step))
    for leaf in jax.tree.leaves(results):
        leaf.delete()
    jax.tree.map(np.testing.assert_array_equal, (buffer, step), (before, STEP))


def test_a_numpy_array_may_be_reused_at_once():
    frame = np.zeros(2**16, np.float32)
    buffer = jreplay.init(frame, 8)
    for i in range(8):
        frame[:] = i
        buffer = jreplay.add(buffer, frame)
    assert (jreplay.contents(buffer) == np.arange(8)[:, None]).all()


@each_setup
def test_no_host_callback(options, layout):
    program = jax.make_jaxpr(lambda key: every_verb(options, key))(KEY)
    assert not program.effects
    assert "callback" not in str(program)


def primitives(function, argument):
    return [equation.primitive for equation in jax.make_jaxpr(function)(argument).eqns]


def test_each_verb_is_one_compiled_call():
    buffer = jax.eval_shape(lambda: jreplay.init(EXAMPLE, 16, streams=2, **SETUPS["transitions"]))
    ids = np.zeros((4, 2), np.uint32)
    verbs = [
        lambda buffer: jreplay.add(buffer, STEP),
        lambda buffer: jreplay.extend(buffer, STEPS),
        lambda buffer: jreplay.sample(buffer, KEY, 4),
        lambda buffer: jreplay.update(buffer, ids, np.ones(4)),
        lambda buffer: jreplay.resize(buffer, 20),
        *(jreplay.size, jreplay.is_full, jreplay.stats, jreplay.clear, jreplay.truncate),
    ]
    for verb in verbs:
        assert primitives(verb, buffer) == primitives(jax.jit(jnp.sin), 0.0)


def test_importing_and_constructing_touch_no_device_and_no_learning_library():
    program = """
import sys, jax, jreplay
jreplay.Items(), jreplay.Transitions(), jreplay.Sequences(2), jreplay.Hindsight(2)
jreplay.Uniform(), jreplay.Prioritized(), jreplay.Ranked(), jreplay.Overwrite(), jreplay.Reject()
print(sorted({"flax.nnx", "optax", "orbax", "minari", "h5py"} & set(sys.modules)))
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
print(len(jax.devices("cpu")))
"""
    root = Path(jreplay.__file__).parent.parent
    result = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True)
    assert result.stdout.decode().split() == ["[]", "3"], result.stderr.decode()


@pytest.mark.parametrize("kind", [jreplay.Prioritized, jreplay.Ranked])
@pytest.mark.long_in_other_layouts
def test_one_vmap_sweeps_the_settings(kind, layout):
    priority = np.array([1.0, 4.0, 2.0, 3.0])
    steps = constant_steps(1.0, 4).replace(action=np.arange(4), truncated=np.arange(4) == 3)

    def run(alpha, beta, eps, gamma):
        own = {"eps": eps} if kind is jreplay.Prioritized else {}
        sampler = kind(alpha=alpha, beta=beta, normalize="none", **own)
        view = jreplay.Transitions(n=2, gamma=gamma)
        buffer = jreplay.init(EXAMPLE, 8, view=view, sampler=sampler)
        return jreplay.sample(jreplay.extend(buffer, steps, priority=priority), KEY, 8)

    grid = np.array([[0.0, 0.4, 0.0, 0.0], [0.5, 1.0, 2.0, 0.5], [2.0, 0.0, 0.1, 1.0]])
    batches = jax.device_get(jax.jit(jax.vmap(run))(*grid.T))
    for i, (alpha, beta, eps, gamma) in enumerate(grid):
        mass = (priority + eps if kind is jreplay.Prioritized else 1 / (5 - priority)) ** alpha
        action = batches.data.action[i]
        chance = (mass / mass.sum())[action]
        np.testing.assert_allclose(batches.probability[i], chance, rtol=1e-5)
        np.testing.assert_allclose(batches.weight[i], (4 * chance) ** -beta, rtol=1e-5)
        np.testing.assert_allclose(batches.data.reward[i], np.where(action == 3, 1, 1 + gamma))


def test_gradients_pass_a_buffer_by_its_priorities(layout):
    def loss(x):
        buffer = jreplay.init(0.0, 2, sampler=jreplay.Prioritized(normalize="none"))
        buffer = jreplay.extend(buffer, np.ones(2), priority=jnp.stack([x, 2 * x + 1]))
        return x * jreplay.sample(buffer, KEY, 2).weight.sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(1.0)
    assert gradient == pytest.approx(float(value))


def test_records_are_frozen_and_keyword_only():
    with pytest.raises(dataclasses.FrozenInstanceError):
        STEP.reward = 0
    with pytest.raises(TypeError, match="by keyword"):
        jreplay.Step(0, 0, 0, 0, False, False)


@pytest.fixture
def shown():
    return jreplay.init(EXAMPLE, 16, streams=2, **SETUPS["transitions"])


def test_repr_is_one_line_of_facts(shown):
    buffer = jreplay.extend(shown, STEPS)
    assert repr(buffer) == repr(copy.deepcopy(buffer)) == repr(jax.device_get(buffer))
    assert repr(buffer).startswith(
        "Buffer(size=8, capacity=16, streams=(2,), "
        "view=Transitions(n=2, gamma=0.99, stack=2, pad='zero', check_joins=True), "
        "sampler=Prioritized(alpha=0.6, beta=0.4, stratified=True, normalize='buffer', eps=1e-06, "
        "initial='max_ever'), "
    )
    number, unit = repr(buffer).removesuffix(")").split()[-2:]
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves(buffer))
    assert float(number) * {"B": 1, "kB": 1000}[unit] == pytest.approx(stored, abs=50)


def test_repr_never_raises(shown):
    traced = []
    jax.eval_shape(lambda buffer: traced.append(repr(buffer)), shown)
    assert "size=?" in traced[0]
    assert "size=[0, 0]" in repr(jax.tree.map(lambda leaf: np.stack([leaf, leaf]), shown))
    assert "capacity=16" in repr(jax.tree.map(lambda leaf: None, shown))
    assert "ShapeDtypeStruct" not in repr(jax.eval_shape(lambda: shown))
    assert repr(jreplay.Reservoir(KEY)).startswith("Reservoir(key=")
    for leaf in jax.tree.leaves(shown):
        leaf.delete()
    assert "gamma=<deleted>" in repr(shown)


def test_gradients_are_finite_at_the_edges():
    step = jreplay.Step(obs=0, action=0, reward=2.0, next_obs=0, terminated=False, truncated=False)

    def total(gamma, beta):
        empty = jreplay.init(
            step, 8, view=jreplay.Transitions(n=2, gamma=gamma), sampler=jreplay.Prioritized()
        )
        buffer, key = jreplay.add(jreplay.add(empty, step), step), jax.random.key(0)
        nothing = jreplay.sample(empty, key, 2, beta=beta).weight.sum()
        return jreplay.sample(buffer, key, 2).data.reward[0] + nothing

    assert jax.jit(jax.grad(total, (0, 1)))(0.0, 0.5) == (2.0, 0.0)


def test_no_cache_of_jax_can_take_a_setting_for_another():
    """Equal structures share a program whenever their hashes happen to collide."""
    settings = [x for setup in SETUPS.values() for x in setup.values()]
    settings += [jreplay.Items(), jreplay.Uniform(), jreplay.Overwrite(), jreplay.Reject()]
    own = [type(f"Own{type(x).__name__}", (type(x),), {}) for x in settings]
    settings += [copy_as(kind, x) for kind, x in zip(own, settings, strict=True)]
    for role in (jreplay.View, jreplay.Sampler, jreplay.WhenFull):
        for one, other in itertools.combinations([x for x in settings if isinstance(x, role)], 2):
            if type(one) is not type(other):
                assert jax.tree.structure(one) != jax.tree.structure(other)


def copy_as(kind, setting):
    twin = object.__new__(kind)
    vars(twin).update(vars(setting))
    return twin


def test_an_item_class_may_be_defined_again_as_in_a_notebook():
    for _ in range(2):

        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Item:
            x: float

        buffer, memory = jreplay.add(jreplay.init(Item(0.0), 4), Item(1.0)), jreplay.Memory(4)
        memory.add(Item(1.0))
        assert type(jreplay.sample(buffer, KEY, 1).data) is type(memory.sample(1).data) is Item
