"""Checks of single arguments. Each returns the argument in the form that the package uses."""

import contextlib
import math
import numbers
import os
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_CAPACITY = 2**30
# These are far above real use. Beyond them, a slip would take minutes or all memory to show.
MAX_STREAMS = 2**22
MAX_BATCH = 2**24
MAX_WINDOW = 2**20
MAX_NESTING = 64
_URL = re.compile(r"[a-z][a-z0-9+]+:([/\\]|$)", re.IGNORECASE)


def is_traced(value: Any) -> bool:
    """Whether the value is unknown until the compiled program runs."""
    return isinstance(value, jax.core.Tracer)


def whole_number(name: str, value: Any, least: int = 1, most: int = MAX_CAPACITY) -> int:
    """Accepts a static integer in range, also when it is written as a float such as 1e6."""
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise TypeError(
            f"{name} must be a whole number, got a PRNG key. Check the arguments' order."
        )
    if is_traced(value):
        raise TypeError(
            f"{name} sets array shapes, so it must be a Python number, but it is traced. "
            "Close over it, or list it in jit's static_argnames."
        )
    if isinstance(value, jax.Array | np.ndarray) and value.shape == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    number: Any = value
    if not (least <= number <= most and number == math.floor(number)):
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, got {value!r}.")
    return int(number)


def real_number(
    name: str,
    value: Any,
    most: float = math.inf,
    dtype: Any = jnp.float32,
    rows: tuple[int, ...] = (),
) -> jax.Array | np.ndarray:
    """Accepts a scalar, or an array shaped `rows`, from 0 to `most`. Traced ones are trusted."""
    if isinstance(value, float) and dtype is jnp.float32 and 0 <= value <= min(most, 1):
        return np.array(value, np.float32)  # The usual case, quickly.
    number = value if is_traced(value) else np.asarray(value)
    if not any(jnp.issubdtype(number.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        hint = " Call the schedule with the step count." if callable(value) else ""
        raise TypeError(f"{name} must be a number, got {value!r}.{hint}")
    if number.shape not in ((), rows):
        wanted = f"a scalar or have shape {rows}" if rows else "a scalar"
        fix = "Use jnp.broadcast_to." if rows else "To sweep it, use jax.vmap."
        raise ValueError(f"{name} must be {wanted}, got shape {number.shape}. {fix}")
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if not is_traced(number):
        top = min(most, float(np.finfo(dtype).max))
        if not all(0 <= float(x) <= top for x in number.flat):
            span = "finite and at least 0" if most == math.inf else f"from 0 to {most:g}"
            raise ValueError(f"{name} must be {span}, got {value}.")
    return number.astype(dtype)


def setting(name: str, value: Any, base: type, choices: str) -> None:
    """Accepts an instance of a subclass of `base`, which itself serves only for annotations."""
    if value is base or type(value) is base:
        raise TypeError(f"{name} must be {choices}. {base.__name__} is only for annotations.")
    instance(name, value, base, choices)


def traced_integer(name: str, value: jax.Array) -> jax.Array:
    """Accepts one traced integer, whose range cannot be checked."""
    if value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(
            f"{name} must be one integer, got {value.dtype}{list(value.shape)}. Round a schedule's "
            f"value, as in jnp.round({name}).astype(int)."
        )
    return value


def switch(name: str, value: Any) -> bool:
    """Accepts a static bool."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def one_of(name: str, value: Any, *choices: str) -> str:
    """Accepts one of a few strings."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def instance(name: str, value: Any, base: Any, example: str) -> None:
    """Accepts an instance of `base`, and notices a class that was not called."""
    if isinstance(value, type) and issubclass(value, base):
        raise TypeError(f"{name} must be an instance: write {value.__name__}(...), with brackets.")
    if not isinstance(value, base):
        got = repr(value) if isinstance(value, str | None) else f"a {type(value).__name__}"
        raise TypeError(f"{name} must be {example}, got {got}.")


def random_key(name: str, key: Any) -> jax.Array:
    """Accepts one typed or legacy PRNG key, and returns it typed."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if key.shape == ():
            return key
    elif dtype == jnp.uint32 and key.ndim == 1:
        with contextlib.suppress(TypeError):  # The length is not that of a key.
            return jax.random.wrap_key_data(
                jnp.asarray(key.copy()) if isinstance(key, np.ndarray) else key
            )
    got = repr(key) if dtype is None else f"{dtype}{list(key.shape)}"
    raise TypeError(
        f"{name} must be one PRNG key, such as jax.random.key(0), got {got}. "
        "For a batch of keys, use jax.vmap."
    )


def local_path(name: str, path: Any) -> Path:
    """Accepts a path of the file system, and makes it absolute."""
    instance(name, path, str | os.PathLike, "a str or a Path")
    text = os.fsdecode(path)
    if not text or _URL.match(text):
        raise ValueError(
            f"{name} must name a folder on a local or mounted file system, got {text!r}."
        )
    return Path(text).expanduser().resolve()
