"""The buffer of consecutive steps, whose state and functions also serve item and flat buffers."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax

import jreplay
from jreplay._base import checks
from jreplay._base.pytree import PyTree
from jreplay._core.rows import marks
from jreplay.flashbax._adding import AddedAxes
from jreplay.flashbax._plan import Plan, plan_windows, window_of
from jreplay.flashbax._record import bound, record
from jreplay.flashbax._state import Experience, State, shared_index
from jreplay.flashbax._time_axis import append, draw, extent, steps_held

__all__ = [
    "BufferSample",
    "BufferState",
    "Experience",
    "TrajectoryBuffer",
    "TrajectoryBufferSample",
    "TrajectoryBufferState",
    "add",
    "can_sample",
    "init",
    "make_trajectory_buffer",
    "sample",
]


class TrajectoryBufferState(State[Experience]):
    """What `init` returns for an item, flat or trajectory buffer.

    Attributes:
        buffer: The jreplay `Buffer`, and the only field. To use one of jreplay's functions, pass
            it this, and put a changed buffer back with `state.replace(buffer=...)`.
        experience: Leaves `[add_batch_size, max_length_time_axis, ...]`, laid out as in flashbax.
            Outside `jit`, each read copies all the data.
        current_index: The index along time that is written next.
        is_full: Whether the time axis has been filled.

    Examples:
        >>> buffer = fbx.make_item_buffer(3, 1, 2, add_batches=True)
        >>> state = buffer.add(buffer.init(0), jnp.array([1, 2]))
        >>> state = state.replace(buffer=jreplay.extend(state.buffer, jnp.array([3, 4])))
        >>> print(state.experience, state.current_index, state.is_full)
        [[4 2 3]] 1 True
    """

    @property
    def current_index(self) -> jax.Array:
        return shared_index(marks(self.buffer).next_row)


@record
class TrajectoryBufferSample(Generic[Experience]):
    """Leaves `[B, time, ...]`, or `[B, ...]` from an item buffer."""

    experience: Experience


BufferState = TypeVar("BufferState", bound=TrajectoryBufferState[Any])
BufferSample = TypeVar("BufferSample")


@record
class TrajectoryBuffer(Generic[Experience, BufferState, BufferSample]):
    """The pure functions of one buffer. `replace` swaps some, for jitted ones for example."""

    init: Callable[..., BufferState]
    add: Callable[[BufferState, Experience], BufferState]
    sample: Callable[[BufferState, jax.Array], BufferSample]
    can_sample: Callable[[BufferState], jax.Array]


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
    return _uniform(plan_windows(*sizes, max_size, max_length_time_axis, whole_periods=False))


def init(
    experience: PyTree, add_batch_size: int, max_length_time_axis: int
) -> TrajectoryBufferState[Any]:
    """Returns an empty state, whose `Buffer` has the view `Windows(1)`."""
    buffer = make_trajectory_buffer(add_batch_size, 1, 1, 1, 1, None, max_length_time_axis)
    return buffer.init(experience)


def add(state: Any, batch: PyTree) -> Any:
    """Appends leaves `[add_batch_size, time, ...]`."""
    return _add(AddedAxes(), state, batch)


def sample(
    state: Any, rng_key: jax.Array, batch_size: int, sequence_length: int, period: int
) -> TrajectoryBufferSample[Any]:
    """Draws leaves `[batch_size, sequence_length, ...]`, uniformly."""
    named = {"batch_size": batch_size, "sequence_length": sequence_length, "period": period}
    sizes = map(checks.whole_number, named, named.values())
    windows = draw(_check_state(state), checks.random_key("rng_key", rng_key), *sizes)
    return TrajectoryBufferSample(experience=windows)


def can_sample(state: Any, min_length_time_axis: int) -> jax.Array:
    """Whether each stream holds so many steps, or is full."""
    held = steps_held(_check_state(state)).min(axis=-1)
    return (held >= min_length_time_axis) | state.is_full


def _uniform(plan: Plan) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns the functions of any buffer without priorities."""
    return TrajectoryBuffer(
        init=bound(TrajectoryBufferState._empty, plan.streams, plan.rows, {"view": plan.view}),
        add=bound(_add, plan.added),
        sample=bound(_sample, plan),
        can_sample=bound(_can_sample, plan),
    )


def _check_state(state: Any) -> Any:
    """Accepts the state of any item, flat or trajectory buffer, ours or flashbax's."""
    names = "experience", "current_index", "is_full"
    if not isinstance(state, State) and all(hasattr(state, name) for name in names):
        return state
    return TrajectoryBufferState._checked(state)


def _add(axes: AddedAxes, state: Any, batch: PyTree) -> Any:
    return append(_check_state(state), batch, axes)


def _sample(plan: Plan, state: Any, rng_key: jax.Array) -> TrajectoryBufferSample[Any]:
    state, key = _check_state(state), checks.random_key("rng_key", rng_key)
    if type(state) is TrajectoryBufferState and state.buffer.view == plan.view:
        data = jreplay.sample(state.buffer, key, plan.batch_size).data
    else:  # The state has priorities, another view, or no `Buffer` at all.
        data = draw(state, key, plan.batch_size, *window_of(plan.view))
        if isinstance(plan.view, jreplay.Items):
            data = jax.tree.map(lambda x: x[:, 0], data)
    return TrajectoryBufferSample(experience=data)


def _can_sample(plan: Plan, state: Any) -> jax.Array:
    _, rows = extent(_check_state(state))
    length, period = window_of(plan.view)
    enough = steps_held(state).min(axis=-1) >= max(min(plan.least_rows, rows), length)
    if isinstance(state, State) and state.buffer.view == plan.view and rows < length + period - 1:
        # So short a ring can be full and yet hold no whole window.
        return enough & marks(state.buffer).drawable.any(axis=-1)
    return enough
