"""The search for values that are not finite."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jreplay._base.warn import warn


def first_non_finite(values: np.ndarray) -> tuple[int, Any] | None:
    """Returns the row and the value of the first NaN or infinity in values `[n, ...]`."""
    if not jnp.issubdtype(values.dtype, jnp.inexact) or (finite := np.isfinite(values)).all():
        return None
    first = np.unravel_index(finite.argmin(), finite.shape)
    return int(first[0]), values[first]


def check_rewards(name: str, values: np.ndarray, where: Callable[[int], str]) -> None:
    """Refuses rewards that are not finite. `where` says in words where the i-th is from."""
    if found := first_non_finite(values):
        raise ValueError(
            f"{name} has {found[1]} in {where(found[0])}, which would spoil every return that "
            "includes it. Replace it, as np.nan_to_num does, or leave that episode out."
        )


class NonFinite:
    """Collects the fields that hold NaN or infinity, for one warning about all of them.

    Unlike a reward, an observation may mean such a value, as for a sensor that saw nothing.
    """

    def __init__(self) -> None:
        self._found: dict[str, str] = {}

    def check(self, name: str, values: np.ndarray, where: Callable[[int], str]) -> None:
        """Looks at values `[n, ...]`. `where` says in words where the i-th of them is from."""
        if name not in self._found and (found := first_non_finite(values)):
            self._found[name] = f"{name} has {found[1]} in {where(found[0])}"

    def warn(self) -> None:
        if self._found:
            warn(
                f"The data has values that are not finite: {'; '.join(self._found.values())}. "
                "There may be more. They are stored as they are. Unless your network expects "
                "them, replace them, as np.nan_to_num does, or leave those episodes out."
            )
