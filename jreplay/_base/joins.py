"""Whether a step's `obs` is the `next_obs` of the step before it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jreplay._base.schema import is_key


def differs(a: Any, b: Any, leading: int) -> Any:
    """Flags the rows, under so many leading axes, that differ by more than rounding.

    The leaves have one shape and dtype. NaN equals NaN. NumPy and XLA give the same answer, because
    the tolerances are powers of 2 and so nothing depends on how a product rounds.
    """
    if is_key(a.dtype):
        a, b = jax.random.key_data(a), jax.random.key_data(b)
    xp = np if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else jnp
    if jnp.issubdtype(a.dtype, jnp.complexfloating):
        return differs(a.real, b.real, leading) | differs(a.imag, b.imag, leading)
    if jnp.issubdtype(a.dtype, jnp.floating):
        relative, absolute = _tolerances(a.dtype)
        a, b = (x.astype(np.float32) if x.dtype.itemsize < 4 else x for x in (a, b))
        with np.errstate(all="ignore"):
            gap, size = xp.abs(a - b), xp.maximum(xp.abs(a), xp.abs(b))
            is_close = xp.isfinite(gap) & (gap <= xp.maximum(relative * size, absolute))
        flags = ~(is_close | (a == b) | (xp.isnan(a) & xp.isnan(b)))
    else:
        flags = a != b
    return xp.any(flags, axis=tuple(range(leading, a.ndim)))


@functools.cache
def _tolerances(dtype: Any) -> tuple[float, float]:
    """About those of `isclose`, but at least two steps of a 16-bit float and one of a narrower."""
    info = jnp.finfo(dtype)
    steps = 2 if info.bits >= 16 else 1
    return max(steps * float(info.eps), 2.0**-16), max(float(info.smallest_subnormal), 2.0**-26)
