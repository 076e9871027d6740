"""Every leaf keeps its dtype and its bits, under each of JAX's numerical modes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from tests.helpers.pytrees import assert_same, is_key
from tests.helpers.setups import KEY, SETUPS, constant_steps, every_verb, strict
from tests.helpers.versions import (
    enable_x64,
)

ROWS = 6
NARROW = ["bool", "int8", "uint8", "int16", "uint32", "int32", "float16", "bfloat16", "float32"]
NARROW += ["float8_e4m3fn", "float8_e5m2", "complex64"]
WIDE = ["int64", "uint64", "float64", "complex128"]
LARGE = ["bool", "uint8", "bfloat16"]
# A TPU's layout has all the kernels of a GPU's, and stores rows in its own way too.
on_cpu_and_tpu = pytest.mark.parametrize("layout", ["cpu", "tpu"], indirect=True)


def noise(dtype, width=8):
    """Random bits `[ROWS, width]`. Floats also get NaNs of both kinds, -0.0 and a denormal."""
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    if dtype == np.bool_:
        return rng.random((ROWS, width)) < 0.5
    values = rng.integers(256, size=(ROWS, width * dtype.itemsize), dtype=np.uint8).view(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        words = values.view(f"u{dtype.itemsize}")
        infinity = np.array(np.inf, dtype).view(words.dtype).item()
        special = [infinity | 1, np.iinfo(words.dtype).max, 1 << (8 * dtype.itemsize - 1), 1]
        words[:, :4] = np.array(special, words.dtype)
    return values


def on_host(tree):
    """Indexing a NumPy array compiles nothing. Keys have no such form."""
    return jax.tree.map(lambda leaf: leaf if is_key(leaf) else np.asarray(leaf), tree)


def rows(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def everything(dtypes):
    return {name: noise(name) for name in dtypes} | {
        # A TPU's layout stores large rows flat, and pads them to a multiple of 128 elements.
        "large": {name: noise(name, 135).reshape(ROWS, 9, 3, 5) for name in LARGE},
        "aligned": noise("float32", 256).reshape(ROWS, 2, 128),
        "key": jax.random.split(KEY, ROWS),
        "rbg": jax.random.split(jax.random.key(0, impl="rbg"), (ROWS, 2)),
        "empty": np.zeros((ROWS, 0, 3), np.float32),
        "nothing": None,
    }


@on_cpu_and_tpu
@pytest.mark.parametrize("x64", [False, True])
def test_items_come_back_bit_for_bit(x64, layout):
    with enable_x64(x64):
        data = everything(NARROW + WIDE * x64) | {"row": np.arange(ROWS, dtype=np.int32)}
        buffer = jreplay.add(jreplay.init(rows(data, 0), ROWS), rows(data, 3))
        buffer = jreplay.resize(jreplay.extend(buffer, data), ROWS + 1)
        assert_same(jreplay.contents(buffer), data)
        drawn = on_host(jreplay.sample(buffer, KEY, ROWS).data)
        assert_same(drawn, rows(data, np.asarray(drawn["row"])))


@pytest.mark.parametrize("x64, frames", [(False, 0), (False, 10_000), (True, 0)])
def test_a_memory_brings_items_to_its_buffer_bit_for_bit(x64, frames):
    """It sends them as words of four bytes, or as single bytes if most of an item is bytes."""
    with enable_x64(x64):
        data = everything(WIDE if x64 else NARROW) | {"frames": noise("uint8", frames)}
        memory = jreplay.Memory(ROWS)
        memory.add(rows(data, 0))
        memory.extend(rows(data, slice(1, None)))
        assert_same(memory.contents(), data)


def test_a_memory_takes_numbers_of_less_than_a_byte():
    numbers, memory = np.arange(-8, 8).astype(jnp.int4), jreplay.Memory(16)
    memory.extend(numbers)
    assert memory.contents().tolist() == list(range(-8, 8))


@on_cpu_and_tpu
@pytest.mark.parametrize("view", [jreplay.Transitions(stack=2), jreplay.Sequences(1)])
@pytest.mark.long_in_other_layouts
def test_steps_come_back_bit_for_bit(view, layout):
    data = everything(["bool", "uint8", "bfloat16", "float32"])
    now, later, flags = rows(data, slice(-1)), rows(data, slice(1, None)), np.zeros(ROWS - 1, bool)
    steps = jreplay.Step(
        obs=now,
        action=np.arange(ROWS - 1, dtype=np.uint8),
        reward=noise("bfloat16")[1:],
        next_obs=later,
        terminated=flags,
        truncated=np.arange(ROWS - 1) == ROWS - 2,
        extras=later,
    )
    buffer = jreplay.extend(jreplay.init(rows(steps, 0), 8, view=view), steps)
    assert_same(jreplay.contents(buffer), steps)
    drawn = on_host(jreplay.sample(buffer, KEY, ROWS - 1).data)
    expected = rows(steps, np.asarray(drawn.action).reshape(-1))
    if isinstance(view, jreplay.Sequences):
        assert_same(rows(drawn.obs, np.s_[:, 1]), expected.next_obs)
        assert_same(drawn.reward[:, 0], expected.reward)
    else:
        assert_same(rows(drawn.obs, np.s_[:, 1]), expected.obs)
        assert_same((drawn.extras, drawn.reward), (expected.extras, expected.reward))


def test_without_x64_wide_fields_take_32_bits():
    example = (0, 0.0, np.uint64(0), np.longdouble(0), np.zeros((), ">i2"), 0j)
    stored = jreplay.contents(jreplay.add(jreplay.init(example, 1), example))
    names = ["int32", "float32", "uint32", "float32", "int16", "complex64"]
    assert [leaf.dtype.name for leaf in stored] == names


@pytest.mark.parametrize(
    ("reward", "gamma", "dtype", "tolerance"),
    [
        (np.int8(100), 0.5, "float32", 1e-6),
        (np.array(1, jnp.bfloat16), 0.997, "bfloat16", 2**-8),
        (np.float64(0.1), 0.997, "float64", 1e-14),
    ],
)
def test_returns_are_summed_in_enough_precision(reward, gamma, dtype, tolerance):
    with enable_x64(dtype == "float64"):
        view = jreplay.Transitions(n=300, gamma=gamma)
        buffer = jreplay.init(constant_steps(reward), 301, view=view)
        data = jreplay.sample(jreplay.extend(buffer, constant_steps(reward, 300)), KEY, 1).data
        assert data.reward.dtype == dtype
        expected = float(reward) * (1 - gamma**300) / (1 - gamma)
        assert float(data.reward[0]) == pytest.approx(expected, rel=tolerance)


@on_cpu_and_tpu
@pytest.mark.parametrize("options", SETUPS.values(), ids=SETUPS)
@pytest.mark.long_in_other_layouts
def test_strict_promotion_and_x64_change_no_dtype(options, layout):
    results = []
    for x64 in (False, True):
        with strict(x64):
            results.append(jax.eval_shape(lambda key: every_verb(options, key), KEY))
    assert results[0] == results[1]
    batch, (stats, space, full) = results[0]
    dtypes = [x.dtype for x in (batch.probability, batch.weight, batch.stream, stats.size, space)]
    assert [*dtypes, full.dtype] == ["float32", "float32", "int32", "int32", "int32", "bool"]


@pytest.mark.long_in_other_layouts
def test_x64_and_the_kind_of_key_change_no_draw(layout):
    def draw(key, other):
        reservoir = jreplay.Reservoir(other)
        buffer = jreplay.init(np.int32(0), 9, when_full=reservoir, sampler=jreplay.Prioritized())
        buffer = jreplay.extend(buffer, np.arange(50), priority=np.arange(50.0))
        return jreplay.sample(buffer, key, 16)

    expected = draw(jax.random.key(1), jax.random.key(2))
    assert_same(draw(jax.random.PRNGKey(1), np.asarray(jax.random.PRNGKey(2))), expected)
    with enable_x64():
        assert_same(draw(jax.random.key(1), jax.random.key(2)), expected)
    assert draw(jax.random.key(1, impl="rbg"), jax.random.key(2, impl="rbg")).valid.all()
