"""The properties of a `Buffer`, and the types that name its settings."""

import pickle

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jreplay
from tests.helpers.devices import over
from tests.helpers.setups import constant_steps


def make(alpha=0.5, **options):
    view, sampler = jreplay.Transitions(n=2, gamma=0.25), jreplay.Prioritized(alpha=alpha)
    return jreplay.init(
        constant_steps(0.0), 21, streams=(2, 2), view=view, sampler=sampler, **options
    )


@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit], ids=str)
def test_the_properties_make_the_same_buffer_again(axis_type):
    sharding = None if axis_type is None else over(2, axis_type)
    buffer = make(sharding=sharding)
    assert (buffer.capacity, buffer.streams, buffer.view.n) == (24, (2, 2), 2)
    assert (buffer.view.gamma.tolist(), buffer.sampler.alpha.tolist()) == (0.25, 0.5)
    assert jax.jit(lambda buffer: buffer.sampler.alpha)(buffer).tolist() == 0.5
    assert jax.eval_shape(lambda buffer: buffer, buffer).view.gamma.shape == ()
    options = {"streams": buffer.streams, "view": buffer.view, "sampler": buffer.sampler}
    again = jreplay.init(constant_steps(0.0), buffer.capacity, **options, sharding=sharding)
    jax.tree.map(np.testing.assert_array_equal, again, buffer)


def test_a_stack_has_stacked_settings():
    stack = jax.vmap(make)(np.array([0.0, 1.0]))
    assert (stack.capacity, stack.sampler.alpha.tolist()) == (24, [0, 1])


def test_a_setting_can_be_changed_through_its_property():
    buffer = make()
    changed = jreplay.with_sampler(buffer, buffer.sampler.replace(beta=1.0)).sampler
    assert (changed.alpha.tolist(), changed.beta.tolist()) == (0.5, 1)


def test_the_replace_of_uniform_is_both_its_argument_and_the_method():
    buffer = jreplay.extend(jreplay.init(0, 10), np.arange(3))
    for sampler in (jreplay.Uniform(), buffer.sampler, pickle.loads(pickle.dumps(buffer.sampler))):
        distinct = sampler.replace(replace=False)
        assert sampler.replace and not distinct.replace
        assert distinct == distinct.replace() == jreplay.Uniform(replace=False) != sampler
        assert repr(distinct) == "Uniform(replace=False)"
    batch = jreplay.sample(jreplay.with_sampler(buffer, distinct), jax.random.key(0), 5)
    assert sorted(batch.data[batch.valid].tolist()) == [0, 1, 2]
    with pytest.raises(TypeError, match="alpha"):
        distinct.replace(alpha=1.0)


@pytest.mark.parametrize(
    ("argument", "kind"),
    [("view", jreplay.View), ("sampler", jreplay.Sampler), ("when_full", jreplay.WhenFull)],
)
def test_a_type_for_annotations_is_refused_as_a_setting(argument, kind):
    for value in [kind] if kind is jreplay.Sampler else [kind, kind()]:  # That one is abstract.
        with pytest.raises(TypeError, match=f"{argument} must be .*(Items|Uniform|Overwrite)"):
            jreplay.init(0, 10, **{argument: value})
