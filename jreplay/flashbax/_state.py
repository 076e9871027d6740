"""What the states of buffers and queues share: each wraps a `Buffer`, under flashbax's names."""

import math
from typing import Any, Generic, Self, TypeVar

import jax

import jreplay
from jreplay._base.checks import is_traced
from jreplay._base.pytree import Node, PyTree
from jreplay._base.schema import Shape
from jreplay._core.buffer import config_of
from jreplay._core.rows import all_rows, marks

Experience = TypeVar("Experience")

HOW_TO_FILL = (
    "To start from stored data, use buffer.add(buffer.init(example), experience), or read a Vault "
    "with jreplay.from_vault."
)


class State(Generic[Experience], Node):
    """A `Buffer`, from which all of flashbax's fields are worked out."""

    buffer: jreplay.Buffer

    def __new__(cls, *args: Any, **fields: Any) -> Self:
        if others := sorted(set(fields) - {"buffer"}):
            raise TypeError(
                f"{cls.__name__} cannot be given {', '.join(others)}: its only field is buffer, "
                f"and the rest is worked out from that. {HOW_TO_FILL} To empty it, use "
                "state.replace(buffer=jreplay.clear(state.buffer))."
            )
        return super().__new__(cls, *args, **fields)

    @classmethod
    def _empty(
        cls,
        streams: Shape,
        rows: int,
        settings: dict[str, Any],
        experience: PyTree,
        *,
        layout: str | None = None,
    ) -> Self:
        """Every maker's `init` is this, with the first three arguments bound."""
        capacity = math.prod(streams) * rows
        buffer = jreplay.init(experience, capacity, streams=streams, layout=layout, **settings)
        return cls(buffer=buffer)

    @classmethod
    def _checked(cls, state: Any) -> Self:
        """Accepts a state of this class, or a stack of them."""
        if not isinstance(state, cls):
            got = type(state)
            raise TypeError(
                f"state must be a {cls.__name__} from jreplay.flashbax, as init returns it, got a "
                f"{got.__module__}.{got.__name__}. {HOW_TO_FILL}"
            )
        if config_of(state.buffer).mesh is not None:
            raise ValueError(
                "state.buffer is sharded. Use jreplay's own functions on it, or keep one state on "
                "each device with pmap."
            )
        if not isinstance(view := state.buffer.view, jreplay.Items | jreplay.Windows):
            raise ValueError(
                f"state.buffer has the view {view}, but flashbax's functions need Items or "
                "Windows. Use jreplay's own functions on it."
            )
        return state

    @property
    def experience(self) -> Experience:
        return all_rows(self.buffer)

    @property
    def is_full(self) -> jax.Array:
        return marks(self.buffer).rows_in_use.min(axis=-1) == config_of(self.buffer).slots


def shared_index(rows: jax.Array) -> jax.Array:
    """Returns the row that every stream is at. jreplay's own functions can leave them uneven."""
    if not is_traced(differ := (rows != rows[..., :1]).any()) and differ:
        raise ValueError(
            "The streams of state.buffer have not advanced together, so they share no index along "
            "time. Read them with jreplay.contents, or store them with jreplay.save."
        )
    return rows[..., 0]
