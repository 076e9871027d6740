"""Numbers too large for a float field, against what NumPy's cast makes of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from jreplay._base.schema import Field
from tests.helpers.versions import enable_x64

NARROW = ["float16", "bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e3m4"]


def edges(target, source):
    """Numbers at and around the largest of the target, and those that are not finite."""
    largest, eps = float(jnp.finfo(target).max), float(jnp.finfo(target).eps)
    tie = largest + 2.0 ** np.floor(np.log2(largest)) * eps / 2
    with np.errstate(over="ignore"):
        near = np.array([1, largest, tie, 2 * largest, np.inf, np.nan]).astype(source)
    near = np.append(near, np.nextafter(near[2], np.array([0, np.inf], source)))
    return np.append(near, -near)


def spoiled(values, target):
    with np.errstate(over="ignore", invalid="ignore"):
        stored = values.astype(target).astype(values.dtype)
    return np.where(np.isfinite(values), ~np.isfinite(stored), np.isinf(values) & np.isnan(stored))


def is_refused(value, target):
    try:
        Field((), np.dtype(target)).check("x", np.asarray(value))
    except ValueError:
        return True
    return False


@pytest.mark.parametrize(
    ("target", "source"),
    [*((name, "float32") for name in NARROW), ("float16", ">f8"), ("float32", "float64")],
)
def test_exactly_what_a_cast_spoils_is_refused_or_counted(target, source):
    target = np.dtype(getattr(jnp, target))
    values = edges(target, source)
    expected = spoiled(values, target)
    assert 0 < expected.sum() < len(values)
    assert [is_refused(value, target) for value in values] == expected.tolist()
    with enable_x64(values.itemsize == 8):
        assert jax.jit(Field((), target).misfits)(values).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("target", "fits", "misfit"),
    [
        ("float16", 65519, 65520),
        ("float16", np.uint16(65504), np.uint16(65535)),
        ("float16", np.array(6e4, jnp.bfloat16), np.array(-1e5, jnp.bfloat16)),
        ("float16", -np.inf, np.int32(-(2**31))),
        ("float32", np.longdouble(1e38), np.longdouble(1e39)),
        ("complex64", complex(3e38, -3e38), complex(1, 1e39)),
        ("complex64", complex(np.inf, np.nan), complex(-1e39, np.inf)),
        ("complex64", 3e38, 1e39),
        ("float8_e4m3fn", np.array(1, jnp.float8_e3m4), np.array(np.inf, jnp.float8_e3m4)),
        ("float4_e2m1fn", 6.0, 8.0),
        ("float4_e2m1fn", 0.0, np.nan),
        ("float8_e8m0fnu", 4.0, -4.0),
    ],
)
def test_other_kinds_of_number(target, fits, misfit):
    assert not is_refused(fits, getattr(jnp, target))
    assert is_refused(misfit, getattr(jnp, target))


def test_add_refuses_a_concrete_overflow_and_counts_a_traced_one():
    buffer = jreplay.init({"x": np.float16(0)}, 4, streams=2)
    values, mask = np.float32([1e5, 2]), np.array([False, True])
    for x in (values, values.tolist(), jnp.asarray(values)):
        with pytest.raises(ValueError, match=r"\['x'\] .* -65504 to 65504, got 100000.*wider"):
            jreplay.add(buffer, {"x": x})
    assert jreplay.contents(jreplay.add(buffer, {"x": values}, mask=mask))["x"].tolist() == [2]
    add = jax.jit(jreplay.add)
    assert jreplay.stats(add(buffer, {"x": values}, mask=mask)).misfits == 0
    assert jreplay.stats(add(buffer, {"x": values}, mask=~mask)).misfits == 1


def test_memory_refuses_an_overflow_and_keeps_what_it_had():
    memory = jreplay.Memory(4, example=np.float16(0))
    memory.add(1.0)
    for write in (lambda: memory.add(1e5), lambda: memory.extend(jnp.full(2**17, 1e5))):
        with pytest.raises(ValueError, match="stored as float16"):
            write()
    assert memory.contents().tolist() == [1]
    with pytest.raises(ValueError, match="64-bit floats only with jax_enable_x64"):
        jreplay.Memory(4).add(1e39)
