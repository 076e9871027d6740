"""`entries`, `read` and `rewrite`: shapes, dtypes, refusals, and work in place."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict

import jreplay
from jreplay import Sequences, Transitions, Windows
from tests.helpers.devices import PREFERRED, over
from tests.helpers.pytrees import assert_same
from tests.helpers.setups import KEY, constant_steps

Pair = collections.namedtuple("Pair", "left right")
EXAMPLE = {"obs": np.zeros(2), "state": Pair(0.0, {"h": np.int8(0), "c": 0.0})}


@functools.cache
def filled(view=jreplay.Items()):
    """Holds the numbers 1 to 6 in every field."""
    items = jax.tree.map(
        lambda x: np.add.outer(np.arange(1, 7), x).astype(np.result_type(x)), EXAMPLE
    )
    return jreplay.extend(jreplay.init(EXAMPLE, 6, view=view), items)


def ids(buffer):
    return np.asarray(jreplay.entries(buffer).id)


@pytest.mark.parametrize("lead", [(), (0,), (2, 2)])
def test_ids_may_have_any_leading_axes(lead):
    buffer = filled(Windows(3, time_major=True))
    starts = np.arange(np.prod(lead, dtype=int)).reshape(lead)
    id = ids(buffer)[starts]
    batch = jreplay.read(buffer, id)
    assert batch.valid.shape == jreplay.entries(buffer, id).age.shape == lead
    windows = np.moveaxis(np.add.outer(np.arange(1, 4), starts), 0, max(len(lead) - 1, 0))
    np.testing.assert_array_equal(batch.data["state"].left, windows)
    buffer = jreplay.rewrite(buffer, id, {"obs": -batch.data["obs"]})
    np.testing.assert_array_equal(jreplay.read(buffer, id).data["obs"], -batch.data["obs"])


def test_a_nested_dict_reaches_into_records_and_leaves_the_rest():
    buffer = filled()
    changed = jreplay.rewrite(buffer, ids(buffer)[:2], {"state": {"right": {"c": [8.0, 9.0]}}})
    expected = jreplay.contents(buffer)
    expected["state"].right["c"][:2] = 8, 9
    assert_same(jreplay.contents(changed), expected)
    whole = jreplay.read(buffer, ids(buffer)[:2]).data
    assert_same(jreplay.rewrite(changed, ids(buffer)[:2], whole), buffer)


@pytest.mark.parametrize("time_major", [False, True])
def test_a_mask_may_have_one_flag_for_each_row(time_major):
    buffer = filled(Windows(3, time_major=time_major))
    values = {"state": {"left": np.zeros((3, 3))}}
    buffer = jreplay.rewrite(buffer, ids(buffer)[:3], values, mask=np.array([False, False, True]))
    assert jreplay.contents(buffer)["state"].left.tolist() == [1, 2, 0, 0, 0, 6]


def test_integers_that_do_not_fit_are_refused_or_counted():
    buffer = filled()
    values, mask = {"state": {"right": {"h": np.array([300, 1, 300])}}}, np.array([1, 1, 0])
    with pytest.raises(ValueError, match=r"values\['state'\].right\['h'\] is stored as int8"):
        jreplay.rewrite(buffer, ids(buffer)[:3], values, mask=mask)
    assert (
        jreplay.stats(jax.jit(jreplay.rewrite)(buffer, ids(buffer)[:3], values, mask=mask)).misfits
        == 1
    )


def test_a_reservoir_has_ids_but_no_ages():
    buffer = jreplay.extend(jreplay.init(0, 4, when_full=jreplay.Reservoir(KEY)), np.arange(1, 21))
    entries, held = jreplay.entries(buffer), jreplay.contents(buffer)
    assert entries.age is None and jreplay.read(buffer, entries.id).data.tolist() == held.tolist()
    later = jreplay.extend(jreplay.rewrite(buffer, entries.id, -held), np.arange(21, 41))
    survives = jreplay.contents(later) < 0
    assert 0 < survives.sum() < 4
    assert jreplay.read(later, entries.id).data.tolist() == np.where(survives, -held, 0).tolist()


@pytest.mark.usefixtures("cpu_by_default")
def test_shards_and_mixing_keep_every_bit_and_the_gradient():
    bits = np.array([0x8000_0000, 0x7FA0_0001, 1, 0x3F80_0000], np.uint32)
    items = {
        "float": bits.view(np.float32),
        "narrow": (bits >> 16).astype(np.uint16).view(jnp.bfloat16),
        "complex": np.complex64([1j, -2, 3, 4j]),
        "flag": np.array([True, False, True, True]),
        "nibble": np.array([-8, 7, 0, 1]).astype(jnp.int4),
        "key": jax.random.split(KEY, 4),
    }
    empty = jreplay.init(
        jax.tree.map(lambda x: x[0], items), 4, streams=4, sharding=over(2, PREFERRED)
    )
    buffer, order = jreplay.add(empty, items), np.array([3, 0, 2, 1, 0])
    id = ids(buffer)[order]
    assert_same(jreplay.read(buffer, id).data, jax.tree.map(lambda x: x[order], items))
    batch = jreplay.sample_mixed((buffer, buffer), KEY, (8, 4))
    assert_same(batch.data, jax.tree.map(lambda x: x[np.asarray(batch.stream)], items))

    def total(x):
        return jreplay.read(jreplay.rewrite(buffer, id[:4], {"float": x}), id).data["float"].sum()

    assert jax.jit(jax.grad(total))(np.ones(4, np.float32)).tolist() == [1, 2, 1, 1]


@pytest.mark.parametrize(
    ("values", "mask", "message"),
    [
        ({"obs": np.zeros((2, 2))}, None, r"values\['obs'\] must have shape \(2, 3, 2\)"),
        ({"ob": 0}, None, r"values\['ob'\] is surplus.*\['obs', 'state'\]"),
        ({"state": np.zeros((2, 3))}, None, r"values\['state'\] must be a Pair"),
        ({"obs": None}, None, r"values\['obs'\] must be an array"),
        ({"state": {}}, None, "values holds no arrays"),
        ({"obs": np.zeros((2, 3, 2))}, np.ones(3), r"shape \(2,\), or \(2, 3\) for each step"),
    ],
)
def test_bad_values_are_refused(values, mask, message):
    buffer = filled(Windows(3, time_major=False))
    with pytest.raises(ValueError, match=message):
        jreplay.rewrite(buffer, ids(buffer)[:2], values, mask=mask)


def test_what_steps_share_cannot_be_rewritten():
    buffer = jreplay.init(constant_steps(0.0), 8, view=jreplay.Hindsight(2))
    id = np.zeros((1, 2), np.uint32)
    for name in ("obs", "next_obs", "terminated"):
        with pytest.raises(ValueError, match=f"'{name}'. cannot be rewritten.*extras"):
            jreplay.rewrite(buffer, id, {name: np.zeros((1, 2))})
    with pytest.raises(TypeError, match="dict of any of action, reward and extras, got a Step"):
        jreplay.rewrite(buffer, id, constant_steps(0.0, 1))
    with pytest.raises(ValueError, match="key is needed"):
        jreplay.read(buffer, id)
    with pytest.raises(TypeError, match=r"id must be batch\.id"):
        jreplay.entries(buffer, np.arange(3))


@pytest.mark.parametrize("view", [Windows(8), Transitions(n=3), Sequences(8, stride=4)], ids=str)
def test_a_step_that_reads_and_rewrites_works_in_place(view):
    step = constant_steps(np.float32(0)).replace(extras={"latent": np.zeros(8, np.float32)})
    sampler = jreplay.Prioritized(initial="max_stored")
    buffer = jax.eval_shape(lambda: jreplay.init(step, 2**18, view=view, sampler=sampler))

    def train(buffer, key):
        buffer = jreplay.add(buffer, step)
        id = jreplay.sample(buffer, key, 16).id
        latent = jnp.tanh(jreplay.read(buffer, id).data.extras["latent"])
        buffer = jreplay.rewrite(buffer, id, {"extras": {"latent": latent}})
        error = latent.reshape(16, -1).sum(axis=1) + jreplay.entries(buffer, id).priority
        return jreplay.update(buffer, id, error), None

    loop = jax.jit(functools.partial(jax.lax.scan, train), donate_argnums=0)
    args = buffer, jax.random.split(KEY, 3)
    jreplay.assert_in_place(loop, *args)
    # The smallest array has one byte per slot.
    assert loop.lower(*args).compile().memory_analysis().temp_size_in_bytes < 2**18


@pytest.mark.parametrize(
    "kind",
    [dict, collections.OrderedDict, FrozenDict, collections.UserDict],
    ids=lambda x: x.__name__,
)
def test_mappings_match_by_key(kind):
    def step(obs, next_obs):
        return constant_steps(0.0).replace(obs=obs, next_obs=next_obs)

    example = step(collections.OrderedDict(b=0.0, a=0), {"a": 0, "b": 0.0})
    item = step(kind(a=1, b=2.5), kind(b=4.5, a=3))
    memory = jreplay.Memory(4, example=example, view=Transitions())
    memory.add(item)
    buffer = jreplay.add(jreplay.init(example, 4, view=Transitions()), item)
    for stored in (memory.contents(), jreplay.contents(buffer)):
        assert list(stored.obs.items()) == [("b", 2.5), ("a", 1)]
        assert list(stored.next_obs.items()) == [("b", 4.5), ("a", 3)]
    with pytest.raises(ValueError, match=r"item.obs\['b'\] is missing"):
        jreplay.add(buffer, item.replace(obs={"a": 1, "c": 2.5}))
