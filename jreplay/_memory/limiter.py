"""The rate limit that users set, and the error that ends its waits."""

import dataclasses
import math
import numbers
from typing import Any

from jreplay._base import checks


@dataclasses.dataclass(frozen=True)
class RateLimit:
    """A `samples_per_insert` for `Memory`, with its warm-up and its tolerance.

    The learner's *debt* is `ratio * (items added - min_size) - rows drawn`. `add` waits while the
    debt is above `tolerance`. `sample` waits while it is below `-tolerance`, and during the
    warm-up. So the debt stays within the tolerance, give or take one call.

    Args:
        ratio: The rows to draw for each item that is added.
        min_size: The items to add before the first draw.
        tolerance: In drawn rows. More of it lets the threads wait for each other less often.

    Examples:
        >>> limit = jreplay.RateLimit(4, min_size=2, tolerance=0)
        >>> memory = jreplay.Memory(100, samples_per_insert=limit)
        >>> memory.extend(np.arange(3))
        >>> memory.add(3, timeout=0)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        TimeoutError: add waited 0 s for sample: ...
        >>> batch = memory.sample(4)
        >>> memory.add(3, timeout=0)
    """

    ratio: float
    _: dataclasses.KW_ONLY
    min_size: int = 1
    tolerance: float = 1000


class ClosedError(ValueError):
    """A `Memory` was used after `close`, or was closed while the call waited.

    Examples:
        >>> memory = jreplay.Memory(10)
        >>> memory.close()
        >>> memory.add(1)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        jreplay...ClosedError: The memory is closed...
    """


def check_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, got {value!r}.")
    return float(value)


def check_limit(limit: Any) -> RateLimit | None:
    """Accepts None, a ratio or a `RateLimit`."""
    if limit is None:
        return None
    limit = limit if isinstance(limit, RateLimit) else RateLimit(limit)
    if not (ratio := check_number("samples_per_insert", limit.ratio)):
        raise ValueError("samples_per_insert must be above 0. Use None for no limit.")
    return RateLimit(
        ratio,
        min_size=checks.whole_number("min_size", limit.min_size),
        tolerance=check_number("tolerance", limit.tolerance),
    )
