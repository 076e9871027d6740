"""Whatever `save` accepts must load. It refuses the rest before it touches the folder."""

import collections
import enum
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import serialization

import jreplay
from jreplay._saving import form
from jreplay._stores.eviction import Rule
from tests.helpers.checkpoints import manifest_of
from tests.helpers.versions import enable_x64


class MyView(jreplay.Items):
    pass


class MyQueue(jreplay.Reject):
    pass


class Reject(jreplay.Overwrite):
    """By its name alone, this would load as a queue."""


def changed(change):
    buffer = jax.device_get(jreplay.init(np.zeros(3, np.float32), 10))
    return jax.tree.map(lambda leaf: change(leaf) if leaf.ndim == 2 else leaf, buffer)


UNLOADABLE = {
    "view is your own class MyView": lambda: jreplay.init(0, 10, view=MyView()),
    "when_full is your own class MyQueue": lambda: jreplay.init(0, 10, when_full=MyQueue()),
    "when_full is your own class Reject": lambda: jreplay.init(0, 10, when_full=Reject()),
    "array float16.* where init made float32": lambda: changed(lambda x: x.astype(np.float16)),
    r"array float32\[11, 2\] where init made": lambda: changed(lambda x: x[:, :2]),
}


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    path = tmp_path_factory.mktemp("good")
    jreplay.save(path, jreplay.extend(jreplay.init(0, 10), np.arange(3)))
    return path


@pytest.mark.parametrize("message", UNLOADABLE)
def test_what_could_not_be_loaded_is_refused_and_nothing_is_touched(message, good, tmp_path):
    buffer, before = UNLOADABLE[message](), sorted(good.rglob("*"))
    for path in (good, tmp_path / "new"):
        with pytest.raises((TypeError, ValueError), match=message):
            jreplay.save(path, buffer)
    with pytest.raises((TypeError, ValueError), match=message):
        jreplay.Memory.from_buffer(buffer).save(good)
    assert sorted(good.rglob("*")) == before and not (tmp_path / "new").exists()
    assert jreplay.contents(jreplay.load(good)).tolist() == [0, 1, 2]


def test_save_stays_within_the_limit_on_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(form, "_LEAST_BYTES", 1)
    monkeypatch.setattr(form, "MAX_PARTS", 2)
    jreplay.save(tmp_path, jreplay.extend(jreplay.init(0, 10), np.arange(3)))
    assert manifest_of(tmp_path)["slots_per_part"] == 5
    assert jreplay.contents(jreplay.load(tmp_path)).tolist() == [0, 1, 2]


def test_an_item_at_the_limit_on_nesting_loads(tmp_path):
    item = 1.5
    for _ in range(64):
        item = [item]
    jreplay.save(tmp_path, jreplay.add(jreplay.init(item, 2), item))
    assert jax.tree.leaves(jreplay.contents(jreplay.load(tmp_path))) == [1.5]


def test_state_without_a_stored_name_cannot_be_declared():
    with pytest.raises(TypeError, match=r"Forgetful\.ages would be missing from checkpoints"):

        class Forgetful(Rule):
            ages: jax.Array


def test_wide_fields_are_refused_once_x64_is_off(tmp_path):
    with enable_x64(True):
        buffer = jreplay.init(np.float64(0), 10)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jreplay.save(tmp_path, buffer)


def test_flax_serializes_a_subclass_defined_after_the_first_buffer():
    jreplay.init(0, 10)

    class Late(jreplay.Prioritized):
        pass

    saved, target = (jreplay.init(0, 10, sampler=Late(alpha=alpha)) for alpha in (0.25, 1.0))
    assert serialization.from_bytes(target, serialization.to_bytes(saved)).sampler.alpha == 0.25


def test_flax_serializes_a_buffer_without_the_learner():
    program = """
import sys, numpy, jreplay
buffer = jreplay.extend(jreplay.init(0, 10), numpy.arange(3))
from flax import serialization
restored = serialization.from_bytes(jreplay.init(0, 10), serialization.to_bytes(buffer))
print(jreplay.contents(restored).tolist(), "jreplay.dqn" in sys.modules)
"""
    root = Path(jreplay.__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True)
    assert result.stdout.decode().strip() == "[0, 1, 2] False", result.stderr.decode()


@pytest.mark.parametrize("key", [enum.Enum("Unit", ["m"]).m, ("a", 1), None])
def test_an_ordered_dict_whose_keys_are_not_saved_needs_like(key, tmp_path):
    example = collections.OrderedDict({key: 0})
    jreplay.save(tmp_path, jreplay.add(jreplay.init(example, 2), example))
    with pytest.raises(ValueError, match="Pass like="):
        jreplay.load(tmp_path)
    assert list(jreplay.contents(jreplay.load(tmp_path, like=jreplay.init(example, 2)))) == [key]
