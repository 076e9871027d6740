"""The loss of each row of a batch of transitions. Nothing here sums over rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jreplay import Batch, Transition
from jreplay._base.pytree import PyTree
from jreplay.dqn._finite import only_rows, refilled, screened
from jreplay.dqn._learner import Learner
from jreplay.dqn._model import Statistics
from jreplay.dqn._values import backup, check_transition, outcome_of, wide_enough


class Rows(NamedTuple):
    """Arrays `[B]`. The numbers are 0 in the rows that are not used."""

    used: jax.Array
    has_wrong_action: jax.Array
    """The row is valid, but its action is out of range."""
    weight: jax.Array
    loss: jax.Array
    priority: jax.Array
    q: jax.Array
    td_error: jax.Array


class Passes(NamedTuple):
    """The network's outputs for each row, if they are known already."""

    learning: jax.Array
    next_target: jax.Array
    next_online: jax.Array


def rows_of(
    params: PyTree, learner: Learner, batch: Batch, key: jax.Array, passes: Passes | None = None
) -> tuple[Rows, Statistics]:
    """The pass that learns, with these online parameters.

    A row is used if it is valid, and its data, target and loss are finite.
    """
    model, data = learner.replace(params=params)._online, batch.data
    target_key, online_key = jax.random.split(key)
    network_key, mixer_key = jax.random.split(online_key)
    target, value, q_shape = _targets(learner, data, target_key, passes)
    for name in ("weight", "valid"):
        if (shape := jnp.shape(getattr(batch, name))) != value.shape:
            raise ValueError(
                f"batch.{name} must have shape {value.shape}, one for each row of the "
                f"transitions, got {shape}."
            )
    head, valid = model.head, batch.valid & jnp.isfinite(batch.weight)
    is_finite, obs = screened(data.obs, q_shape, head._shape)
    is_next_finite, _ = screened(data.next_obs, q_shape, head._shape)
    # Nothing is read from the observation after a terminal step.
    used = valid & jnp.isfinite(value) & is_finite & (is_next_finite | (data.discount == 0))

    if has_statistics := model.has_statistics:
        obs = refilled(used, obs)
    output, statistics = (
        (passes.learning, {}) if passes else model.output(obs, network_key, learns=True)
    )
    outcome = outcome_of(output, data.action).astype(value.dtype)
    if model.is_team:
        # An agent with no legal action, such as a fallen one, adds nothing, here as in the target.
        outcome = only_rows(~jnp.isneginf(output).all(axis=-1), outcome)
        used &= jnp.isfinite(outcome).all(axis=1)
        each = refilled(used, outcome) if has_statistics else only_rows(used, outcome)
        outcome, of_mixer = model.mix(each, obs, mixer_key, learns=True)
        statistics |= of_mixer

    q = head._mean(lax.stop_gradient(outcome))
    td_error = value - q
    used &= jnp.isfinite(td_error)
    loss, priority = head._loss(only_rows(used, outcome), only_rows(used, target))
    # A finite error may still overflow when squared. Its priority would then crowd out all others.
    used &= jnp.isfinite(loss)
    outside = (data.action < 0) | (data.action.astype(jnp.int32) >= q_shape[-1])
    has_wrong_action = valid & outside.reshape(len(valid), -1).any(axis=1)
    numbers = (only_rows(used, x) for x in (batch.weight, loss, priority, q, td_error))
    return Rows(used, has_wrong_action, *numbers), statistics


def _targets(
    learner: Learner, data: Transition, key: jax.Array, passes: Passes | None
) -> tuple[jax.Array, jax.Array, tuple[int, ...]]:
    """Returns what each row should predict, its expected return, and the shape of action values."""
    model, (target_key, online_key, mixer_key) = learner._target, jax.random.split(key, 3)
    output = passes.next_target if passes else model.output(data.next_obs, target_key)[0]
    if output.ndim != len(model.axes):
        raise model.misshapen(output)
    head = model.head
    q = head._mean(output)
    check_transition(data, q, team=model.is_team)
    if learner._double:
        online = learner._online
        q = head._mean(
            passes.next_online if passes else online.output(data.next_obs, online_key)[0]
        )
    dtype = wide_enough(output)
    future = outcome_of(output, jnp.argmax(q, axis=-1)).astype(dtype)
    # The best action is illegal only if all are.
    can_act = ~jnp.isneginf(head._mean(future))
    if model.is_team:
        future, _ = model.mix(only_rows(can_act, future), data.next_obs, mixer_key)
        can_act = can_act.any(axis=1)

    reward = data.reward.astype(dtype)
    discount = jnp.where(can_act, data.discount.astype(dtype), 0)
    future = only_rows(discount != 0, future)
    target = head._target(reward, discount, future)
    value = backup(reward, discount, head._mean(future))
    return lax.stop_gradient(target), lax.stop_gradient(value), q.shape
