"""The `make_*` functions of buffers and queues, which check and translate flashbax's arguments."""

import math
import numbers
from collections.abc import Callable
from typing import Any

from jreplay._base import checks
from jreplay._views.items import Items
from jreplay._views.windows import Windows
from jreplay.flashbax._adding import AddedAxes
from jreplay.flashbax._records import PrioritisedTrajectoryBuffer, TrajectoryBuffer, TrajectoryQueue
from jreplay.flashbax._verbs import BufferVerbs, PrioritisedVerbs, QueueVerbs


def _at_most(name: str, value: Any, limit_name: str, limit: int, least: int = 1) -> int:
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
    return _at_most(name, value, limit_name, limit, least=0)


def _exponent(value: Any) -> Any:
    return checks.real_number("priority_exponent", value, most=1)


def _of_items(
    max_length: int, min_length: int, batch_size: int, add_sequences: bool, add_batches: bool
) -> dict[str, Any]:
    rows = checks.whole_number("max_length", max_length)
    return {
        "streams": (),
        "rows": rows,
        "view": Items(),
        "added": AddedAxes(
            has_batch=bool(add_batches), has_time=bool(add_sequences), by_stream=False
        ),
        "batch_size": _at_most("sample_batch_size", batch_size, "max_length", rows),
        "least_rows": max(_threshold("min_length", min_length, "max_length", rows), 1),
    }


def _of_pairs(
    max_length: int, min_length: int, batch_size: int, add_sequences: bool, add_size: int | None
) -> dict[str, Any]:
    capacity = checks.whole_number("max_length", max_length, least=2)
    streams, has_batch = 1, add_size is not None
    if has_batch:
        streams = _at_most("add_batch_size", add_size, "half of max_length", capacity // 2)
    rows = capacity // streams
    usable = "the steps that can be stored, less one", rows * streams - 1
    return {
        "streams": (streams,) if has_batch else (),
        "rows": rows,
        "view": Windows(2),
        "added": AddedAxes(has_batch=has_batch, has_time=bool(add_sequences), by_stream=has_batch),
        "batch_size": _at_most("sample_batch_size", batch_size, "max_length", capacity),
        "least_rows": max(
            _threshold("min_length", min_length, *usable, math.floor) // streams + 1, 2
        ),
        "gives_pairs": True,
    }


def _time_axis(streams: int, max_size: int | None, max_length: int | None) -> tuple[str, int]:
    """Returns the rows of a stream, and what to call them in an error."""
    if max_size is None:
        return "max_length_time_axis", checks.whole_number("max_length_time_axis", max_length)
    return "max_size // add_batch_size", checks.whole_number("max_size", max_size) // streams


def _of_windows(
    add_size: int,
    batch_size: int,
    length: int,
    period: int,
    min_length: int,
    max_size: int | None,
    max_length: int | None,
    *,
    whole_periods: bool,
) -> dict[str, Any]:
    if (max_size is None) == (max_length is None):
        raise ValueError("Pass exactly one of max_size and max_length_time_axis.")
    streams = checks.whole_number("add_batch_size", add_size)
    period = checks.whole_number("period", period, most=2**28)
    name, rows = _time_axis(streams, max_size, max_length)
    least = _threshold("min_length_time_axis", min_length, name, rows)
    if whole_periods and rows % period:
        name, rows = f"{name} rounded down to whole periods", rows - rows % period
    length = _at_most("sample_sequence_length", length, name, rows)
    return {
        "streams": (streams,),
        "rows": rows,
        "view": Windows(length, stride=period),
        "added": AddedAxes(),
        "batch_size": checks.whole_number("sample_batch_size", batch_size),
        "least_rows": max(least, length),
    }


def make_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns the functions of a buffer of independent items. Its `Buffer` has the `Items` view.

    Args:
        max_length: The items that it holds.
        min_length: The items that `can_sample` waits for.
        sample_batch_size: The rows of a sample.
        add_sequences: The leaves given to `add` have an axis of time.
        add_batches: They have an axis of batch, of any length, before that of time.

    Examples:
        >>> buffer = fbx.make_item_buffer(max_length=100, min_length=2, sample_batch_size=3)
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": 7})
        >>> print(buffer.can_sample(state), buffer.sample(state, key).experience["x"])
        False [7 7 7]
    """
    plan = _of_items(max_length, min_length, sample_batch_size, add_sequences, add_batches)
    return BufferVerbs(**plan).functions()


def make_prioritised_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Like `make_item_buffer`, with draws in proportion to `priority ** priority_exponent`.

    `device` has no effect: the buffer is laid out for JAX's default device.

    Examples:
        >>> buffer = fbx.make_prioritised_item_buffer(9, 1, 2, True, priority_exponent=1.0)
        >>> state = buffer.add(buffer.init(0), jnp.array([7, 8]))
        >>> drawn = buffer.sample(state, key)
        >>> state = buffer.set_priorities(state, drawn.indices, drawn.experience - 7.0)
        >>> print(buffer.sample(state, key).experience)
        [8 8]
    """
    plan = _of_items(max_length, min_length, sample_batch_size, add_sequences, add_batches)
    return PrioritisedVerbs(**plan, exponent=_exponent(priority_exponent)).functions()


def make_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns the functions of a buffer that draws a step and the next. Its view is `Windows(2)`.

    Args:
        max_length: The steps that it holds in all streams together.
        min_length: `can_sample` waits for `min_length // add_batch_size + 1` steps in each stream.
        sample_batch_size: The rows of a sample.
        add_sequences: The leaves given to `add` have an axis of time.
        add_batch_size: The streams. If given, the leaves lead with an axis of this length.

    Examples:
        >>> buffer = fbx.make_flat_buffer(max_length=100, min_length=1, sample_batch_size=2)
        >>> state = buffer.add(buffer.add(buffer.init(0), 7), 8)
        >>> pair = buffer.sample(state, key).experience
        >>> print(pair.first, pair.second)
        [7 7] [8 8]
    """
    plan = _of_pairs(max_length, min_length, sample_batch_size, add_sequences, add_batch_size)
    return BufferVerbs(**plan).functions()


def make_prioritised_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Like `make_flat_buffer`, with the priorities of `make_prioritised_item_buffer`.

    Examples:
        >>> buffer = fbx.make_prioritised_flat_buffer(100, 1, 2, add_sequences=True)
        >>> state = buffer.add(buffer.init(0), jnp.arange(5))
        >>> print(buffer.sample(state, key).probabilities)
        [0.25 0.25]
    """
    plan = _of_pairs(max_length, min_length, sample_batch_size, add_sequences, add_batch_size)
    return PrioritisedVerbs(**plan, exponent=_exponent(priority_exponent)).functions()


def make_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns the functions of a buffer that draws consecutive steps. Its view is `Windows`.

    Args:
        add_batch_size: The streams. `add` takes leaves `[add_batch_size, time, ...]`.
        sample_batch_size: The rows of a sample.
        sample_sequence_length: The steps in each row.
        period: A window starts at every so many steps of a stream.
        min_length_time_axis: The steps in each stream that `can_sample` waits for. It also waits
            for one whole window.
        max_size: The steps that it holds in all streams together.
        max_length_time_axis: The steps that it holds in each stream. Pass this or `max_size`.

    Examples:
        >>> buffer = fbx.make_trajectory_buffer(1, 2, 3, 3, 3, max_length_time_axis=6)
        >>> state = buffer.add(buffer.init(0), jnp.arange(5)[None])
        >>> buffer.sample(state, key).experience.tolist()
        [[0, 1, 2], [0, 1, 2]]
    """
    sizes = add_batch_size, sample_batch_size, sample_sequence_length, period, min_length_time_axis
    plan = _of_windows(*sizes, max_size, max_length_time_axis, whole_periods=False)
    return BufferVerbs(**plan).functions()


def make_prioritised_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Like `make_trajectory_buffer`, with the priorities of `make_prioritised_item_buffer`.

    As in flashbax, the time axis is rounded down to a whole number of periods.

    Examples:
        >>> buffer = fbx.make_prioritised_trajectory_buffer(1, 2, 3, 3, 3, max_length_time_axis=7)
        >>> buffer.init(0).experience.shape
        (1, 6)
    """
    sizes = add_batch_size, sample_batch_size, sample_sequence_length, period, min_length_time_axis
    plan = _of_windows(*sizes, max_size, max_length_time_axis, whole_periods=True)
    return PrioritisedVerbs(**plan, exponent=_exponent(priority_exponent)).functions()


def make_trajectory_queue(
    max_length_time_axis: int,
    add_batch_size: int,
    add_sequence_length: int,
    sample_sequence_length: int,
    max_size: int | None = None,
) -> TrajectoryQueue[Any]:
    """Returns the functions of a queue. Its `Buffer` has `when_full=Reject()`.

    Args:
        max_length_time_axis: The steps that it holds in each stream.
        add_batch_size: The streams. `add` takes leaves `[add_batch_size, time, ...]`.
        add_sequence_length: The steps that `can_add` looks for room for.
        sample_sequence_length: The steps that `sample` takes from each stream.
        max_size: The steps in all streams together. It overrides `max_length_time_axis`.

    Examples:
        >>> queue = fbx.make_trajectory_queue(4, 1, add_sequence_length=3, sample_sequence_length=2)
        >>> state = queue.add(queue.init(0), jnp.array([[7, 8, 9]]))
        >>> rest, drawn = queue.sample(state)
        >>> print(drawn.experience, queue.can_add(state), queue.can_add(rest))
        [[7 8]] False True
    """
    streams = checks.whole_number("add_batch_size", add_batch_size)
    name, rows = _time_axis(streams, max_size, max_length_time_axis)
    return QueueVerbs(
        streams=(streams,),
        rows=rows,
        view=Items(),
        added=AddedAxes(),
        steps_in=_at_most("add_sequence_length", add_sequence_length, name, rows),
        steps_out=_at_most("sample_sequence_length", sample_sequence_length, name, rows),
    ).functions()
