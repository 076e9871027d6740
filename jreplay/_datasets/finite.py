"""The search for values that are not finite."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jreplay._base.warn import warn
from jreplay._datasets.columns import Column

Where = Callable[[int], str]
"""Says in words where the value with this index is from."""


def _find(name: str, values: np.ndarray, where: Where) -> str | None:
    """Describes the first NaN or infinity in values `[n, ...]`."""
    if not jnp.issubdtype(values.dtype, jnp.inexact) or (finite := np.isfinite(values)).all():
        return None
    first = np.unravel_index(finite.argmin(), finite.shape)
    return f"{name} has {values[first]} in {where(int(first[0]))}"


def check_rewards(name: str, values: np.ndarray, where: Where) -> None:
    """Refuses rewards that are not finite."""
    if found := _find(name, values, where):
        raise ValueError(
            f"{found}, which would spoil every return that includes it. Replace it, as "
            "np.nan_to_num does, or leave that episode out."
        )


class NonFinite:
    """Collects the fields that hold NaN or infinity, for one warning about all of them.

    Unlike a reward, an observation may mean such a value, as for a sensor that saw nothing.
    """

    def __init__(self) -> None:
        self._found: dict[str, str] = {}

    def check(self, name: str, values: np.ndarray, where: Where) -> None:
        if name not in self._found and (found := _find(name, values, where)):
            self._found[name] = found

    def watch(self, column: Column, where: Where) -> Column:
        """Returns a column whose rows are checked as they are read."""

        def take(rows: np.ndarray) -> np.ndarray:
            values = column.take(rows)
            self.check(column.name, values, lambda i: where(rows[i]))
            return values

        return dataclasses.replace(column, take=take)

    def warn(self) -> None:
        if self._found:
            warn(
                f"The data has values that are not finite: {'; '.join(self._found.values())}. "
                "There may be more. They are stored as they are. Unless your network expects "
                "them, replace them, as np.nan_to_num does, or leave those episodes out."
            )
