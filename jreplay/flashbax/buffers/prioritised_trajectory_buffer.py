"""The trajectory buffer with priorities, whose state and functions serve the other two as well."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jreplay
from jreplay._base import checks
from jreplay._base.pytree import PyTree
from jreplay._base.schema import as_array, check_priority
from jreplay.flashbax._indices import ids_of, indices_of
from jreplay.flashbax._plan import Plan, plan_windows
from jreplay.flashbax._record import bound, record
from jreplay.flashbax._state import HOW_TO_FILL, Experience
from jreplay.flashbax._time_axis import append
from jreplay.flashbax.buffers.trajectory_buffer import (
    BufferSample,
    BufferState,
    TrajectoryBuffer,
    TrajectoryBufferSample,
    TrajectoryBufferState,
    _can_sample,
    can_sample,
)

__all__ = [
    "BufferSample",
    "BufferState",
    "Experience",
    "Indices",
    "Priorities",
    "PrioritisedTrajectoryBuffer",
    "PrioritisedTrajectoryBufferSample",
    "PrioritisedTrajectoryBufferState",
    "Probabilities",
    "TrajectoryBuffer",
    "TrajectoryBufferSample",
    "TrajectoryBufferState",
    "can_sample",
    "make_prioritised_trajectory_buffer",
]

Indices: TypeAlias = jax.Array
Priorities: TypeAlias = jax.Array
Probabilities: TypeAlias = jax.Array


class PrioritisedTrajectoryBufferState(TrajectoryBufferState[Experience]):
    """What `init` returns for a prioritised buffer. `jreplay.entries` shows its priorities."""


@record
class PrioritisedTrajectoryBufferSample(TrajectoryBufferSample[Experience]):
    """A sample with each row's index for `set_priorities`, and its chance of being drawn."""

    indices: Indices
    probabilities: Probabilities


@record
class PrioritisedTrajectoryBuffer(TrajectoryBuffer[Experience, BufferState, BufferSample]):
    """The pure functions of one prioritised buffer."""

    set_priorities: Callable[[BufferState, Indices, Priorities], BufferState]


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
    plan = plan_windows(*sizes, max_size, max_length_time_axis, whole_periods=True)
    return _prioritised(plan, priority_exponent)


def _prioritised(plan: Plan, exponent: ArrayLike) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Returns the functions of any buffer with priorities."""
    exponent = checks.real_number("priority_exponent", exponent, most=1)
    settings = {"view": plan.view, "sampler": jreplay.Prioritized(alpha=exponent, eps=0.0)}
    return PrioritisedTrajectoryBuffer(
        init=bound(PrioritisedTrajectoryBufferState._empty, plan.streams, plan.rows, settings),
        add=bound(_add, plan),
        sample=bound(_sample, plan),
        can_sample=bound(_can_sample, plan),
        set_priorities=bound(_set_priorities, plan, exponent),
    )


def _check_state(plan: Plan, state: Any) -> Any:
    """Accepts a state whose priorities are those of the windows that the plan draws."""
    if (view := PrioritisedTrajectoryBufferState._checked(state).buffer.view) != plan.view:
        raise ValueError(
            f"state has priorities for {view}, but this buffer draws {plan.view}. A state "
            f"keeps the sequence length and period of the buffer that made it. {HOW_TO_FILL}"
        )
    return state


def _add(plan: Plan, state: Any, batch: PyTree) -> Any:
    return append(_check_state(plan, state), batch, plan.added)


def _sample(plan: Plan, state: Any, rng_key: jax.Array) -> PrioritisedTrajectoryBufferSample[Any]:
    buffer = _check_state(plan, state).buffer
    batch = jreplay.sample(buffer, checks.random_key("rng_key", rng_key), plan.batch_size)
    return PrioritisedTrajectoryBufferSample(
        experience=batch.data, indices=indices_of(buffer, batch.id), probabilities=batch.probability
    )


def _set_priorities(
    plan: Plan, exponent: ArrayLike, state: Any, indices: ArrayLike, priorities: ArrayLike
) -> Any:
    buffer = _check_state(plan, state).buffer
    named, priority = as_array("indices", indices), as_array("priorities", priorities)
    if isinstance(sampler := buffer.sampler, jreplay.Prioritized):
        priority = _for_alpha(check_priority(priority), exponent, sampler.alpha)
    if named.dtype == jnp.uint32 and named.shape == (*priority.shape, 2):  # It is `batch.id`.
        return state.replace(buffer=jreplay.update(buffer, named, priority))
    if not jnp.issubdtype(named.dtype, jnp.integer):
        raise TypeError(
            f"indices must be integers, as sample gives them, got {named.dtype}. The order is "
            "set_priorities(state, indices, priorities)."
        )
    if priority.shape != named.shape:
        raise ValueError(
            f"priorities must have shape {named.shape}, one number for each index, got "
            f"{priority.shape}. Reduce the errors to one per row."
        )
    id = ids_of(buffer, named.reshape(-1).astype(jnp.int32))
    return state.replace(buffer=jreplay.update(buffer, id, priority.reshape(-1)))


@jax.jit
def _for_alpha(priority: jax.Array, exponent: jax.Array, alpha: jax.Array) -> jax.Array:
    """Returns what a sampler with this `alpha` weighs as `priority ** exponent`.

    In flashbax the exponent belongs to `set_priorities`, so a script may change it during a run.
    """
    size = jnp.abs(priority.astype(jnp.float32))
    converted = jnp.minimum(size ** (exponent / alpha), jnp.finfo(jnp.float32).max)
    stays = (exponent == alpha) | (alpha == 0) | (size == 0) | ~jnp.isfinite(size)
    return jnp.where(stays, size, converted)
