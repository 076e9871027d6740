"""The states, which wrap a `Buffer` and show it under flashbax's names."""

from typing import Any, Generic, Self, TypeVar

import jax

from jreplay._base.checks import is_traced
from jreplay._base.pytree import Node
from jreplay._core.buffer import Buffer, config_of, static_view
from jreplay._core.rows import all_rows, marks
from jreplay._views.items import Items
from jreplay._views.windows import Windows

Experience = TypeVar("Experience")

HOW_TO_FILL = (
    "To start from stored data, use buffer.add(buffer.init(example), experience), or read a Vault "
    "with jreplay.from_vault."
)


class State(Generic[Experience], Node):
    """What the states of buffers and queues share."""

    buffer: Buffer

    def __new__(cls, *args: Any, **fields: Any) -> Self:
        if others := sorted(set(fields) - {"buffer"}):
            raise TypeError(
                f"{cls.__name__} cannot be given {', '.join(others)}: its only field is buffer, "
                f"and the rest is worked out from that. {HOW_TO_FILL} To empty it, use "
                "state.replace(buffer=jreplay.clear(state.buffer))."
            )
        return super().__new__(cls, *args, **fields)

    @property
    def experience(self) -> Experience:
        return all_rows(self.buffer)

    @property
    def is_full(self) -> jax.Array:
        return rows_in_use(self).min(axis=-1) == config_of(self.buffer).slots


def rows_in_use(state: State[Any]) -> jax.Array:
    """Returns the steps in each stream, which jreplay's own functions can leave uneven."""
    return marks(state.buffer).rows_in_use


def _shared_index(rows: jax.Array) -> jax.Array:
    if not is_traced(differ := (rows != rows[..., :1]).any()) and differ:
        raise ValueError(
            "The streams of state.buffer have not advanced together, so they share no index along "
            "time. Read them with jreplay.contents, or store them with jreplay.save."
        )
    return rows[..., 0]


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
        return _shared_index(marks(self.buffer).next_row)


class PrioritisedTrajectoryBufferState(TrajectoryBufferState[Experience]):
    """What `init` returns for a prioritised buffer. `jreplay.entries` shows its priorities."""


class TrajectoryQueueState(State[Experience]):
    """What `init` returns for a queue. It has two indices along time, and no `current_index`."""

    @property
    def write_index(self) -> jax.Array:
        return _shared_index(marks(self.buffer).next_row)

    @property
    def read_index(self) -> jax.Array:
        return _shared_index(marks(self.buffer).oldest_entry_row)


def check_state(state: Any, kind: type[State[Any]]) -> Any:
    """Accepts a state of this kind, or a stack of them."""
    if not isinstance(state, kind):
        got = type(state)
        raise TypeError(
            f"state must be a {kind.__name__} from jreplay.flashbax, as init returns it, got a "
            f"{got.__module__}.{got.__name__}. {HOW_TO_FILL}"
        )
    if config_of(state.buffer).mesh is not None:
        raise ValueError(
            "state.buffer is sharded. Use jreplay's own functions on it, or keep one state on "
            "each device with pmap."
        )
    if not isinstance(view := static_view(state.buffer), Items | Windows):
        raise ValueError(
            f"state.buffer has the view {view}, but flashbax's functions need Items or Windows. "
            "Use jreplay's own functions on it."
        )
    return state


def check_buffer_state(state: Any) -> Any:
    """Accepts the state of any item, flat or trajectory buffer, ours or flashbax's."""
    names = "experience", "current_index", "is_full"
    if not isinstance(state, State) and all(hasattr(state, name) for name in names):
        return state
    return check_state(state, TrajectoryBufferState)
