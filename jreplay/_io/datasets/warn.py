"""Warnings about a dataset."""

import inspect
import warnings
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np


def warn(message: str) -> None:
    """Warns at the line that called the reader, however deep in it the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


class NonFinite:
    """Collects the fields that hold NaN or infinity, for one warning about all of them."""

    def __init__(self) -> None:
        self._found: dict[str, str] = {}

    def check(self, name: str, values: np.ndarray, where: Callable[[int], str]) -> None:
        """Looks at values `[n, ...]`. `where` says in words where the i-th of them is from."""
        if name in self._found or not jnp.issubdtype(values.dtype, jnp.inexact):
            return
        if not (finite := np.isfinite(values)).all():
            first = np.unravel_index(finite.argmin(), finite.shape)
            self._found[name] = f"{name} has {values[first]} in {where(int(first[0]))}"

    def warn(self) -> None:
        if self._found:
            warn(
                f"The data has values that are not finite: {'; '.join(self._found.values())}. "
                "There may be more. They are stored as they are, and spoil any loss computed from "
                "them. Replace them, as np.nan_to_num does, or leave those episodes out."
            )
