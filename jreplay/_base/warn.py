"""Warnings, which point at the user's own line."""

import inspect
import warnings


def warn(message: str) -> None:
    """Warns at the nearest caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("jreplay."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
