"""Checks the arguments of flashbax's makers, and translates them into jreplay's terms."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from jreplay import Items, Windows
from jreplay._base import checks
from jreplay._base.schema import Shape
from jreplay.flashbax._adding import AddedAxes


class Plan(NamedTuple):
    """What an item, flat or trajectory buffer was asked for, with or without priorities."""

    streams: Shape
    rows: int
    """With `streams`, the size of a new state. The functions also take states of other sizes."""
    view: Items | Windows
    added: AddedAxes
    batch_size: int
    least_rows: int
    """The steps in each stream that `can_sample` waits for, besides one whole window."""


def plan_items(
    max_length: int, min_length: int, batch_size: int, add_sequences: bool, add_batches: bool
) -> Plan:
    """Takes the arguments of `make_item_buffer`."""
    rows = checks.whole_number("max_length", max_length)
    added = AddedAxes(has_batch=bool(add_batches), has_time=bool(add_sequences), by_stream=False)
    batch_size = at_most("sample_batch_size", batch_size, "max_length", rows)
    least_rows = _threshold("min_length", min_length, "max_length", rows)
    return Plan((), rows, Items(), added, batch_size, least_rows)


def plan_pairs(
    max_length: int, min_length: int, batch_size: int, add_sequences: bool, add_size: int | None
) -> Plan:
    """Takes the arguments of `make_flat_buffer`."""
    capacity = checks.whole_number("max_length", max_length, least=2)
    streams, has_batch = 1, add_size is not None
    if has_batch:
        streams = at_most("add_batch_size", add_size, "half of max_length", capacity // 2)
    rows = capacity // streams
    added = AddedAxes(has_batch=has_batch, has_time=bool(add_sequences), by_stream=has_batch)
    batch_size = at_most("sample_batch_size", batch_size, "max_length", capacity)
    usable = "the steps that can be stored, less one", rows * streams - 1
    least_rows = _threshold("min_length", min_length, *usable, math.floor) // streams + 1
    return Plan((streams,) if has_batch else (), rows, Windows(2), added, batch_size, least_rows)


def plan_windows(
    add_size: int,
    batch_size: int,
    length: int,
    period: int,
    min_length: int,
    max_size: int | None,
    max_length: int | None,
    *,
    whole_periods: bool,
) -> Plan:
    """Takes the arguments of `make_trajectory_buffer`."""
    if (max_size is None) == (max_length is None):
        raise ValueError("Pass exactly one of max_size and max_length_time_axis.")
    streams = checks.whole_number("add_batch_size", add_size)
    period = checks.whole_number("period", period, most=2**28)
    name, rows = rows_per_stream(streams, max_size, max_length)
    least_rows = _threshold("min_length_time_axis", min_length, name, rows)
    if whole_periods and rows % period:
        name, rows = f"{name} rounded down to whole periods", rows - rows % period
    view = Windows(at_most("sample_sequence_length", length, name, rows), stride=period)
    batch_size = checks.whole_number("sample_batch_size", batch_size)
    return Plan((streams,), rows, view, AddedAxes(), batch_size, least_rows)


def window_of(view: Any) -> tuple[int, int]:
    """Returns flashbax's sequence length and period for `Windows` or `Items`."""
    return (view.length, view.stride) if isinstance(view, Windows) else (1, 1)


def rows_per_stream(streams: int, max_size: int | None, max_length: int | None) -> tuple[str, int]:
    """Returns what an error should call the length of the time axis, and that length."""
    if max_size is None:
        return "max_length_time_axis", checks.whole_number("max_length_time_axis", max_length)
    return "max_size // add_batch_size", checks.whole_number("max_size", max_size) // streams


def at_most(name: str, value: Any, limit_name: str, limit: int, least: int = 1) -> int:
    """Accepts a whole number up to a limit that follows from other arguments."""
    number = checks.whole_number(name, value, least=least)
    if number > limit:
        raise ValueError(f"{name} is {number}, but must be at most {limit_name}, which is {limit}.")
    return number


def _threshold(
    name: str, value: Any, limit_name: str, limit: int, rounded: Callable[[Any], int] = math.ceil
) -> int:
    """flashbax only compares with a minimum length, so a script may give it a fraction."""
    if isinstance(value, numbers.Real) and 0 < float(value) < math.inf:
        value = rounded(value)
    return at_most(name, value, limit_name, limit, least=0)
