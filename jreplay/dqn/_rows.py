"""The target and the loss of each row of a batch. Nothing here sums over rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base.records import Transition
from jreplay.dqn._finite import finite_rows, made_finite, only_rows, refilled
from jreplay.dqn._mixers import mix
from jreplay.dqn._model import Model, Parts, Statistics
from jreplay.dqn._values import backup, check_transition, outcome_of, wide_enough


class Targets(NamedTuple):
    outcome: jax.Array
    """What the network should predict: `[B]`, or `[B, atoms]`."""
    value: jax.Array
    """`[B]`, the expected return."""
    finite: jax.Array
    """`bool[B]`: the row's data and its target are finite."""
    q_shape: tuple[int, ...]


class Rows(NamedTuple):
    """Arrays `[B]`. The numbers are 0 in the rows that are not used."""

    used: jax.Array
    loss: jax.Array
    priority: jax.Array
    q: jax.Array
    td_error: jax.Array


def split_key(key: jax.Array | None, number: int) -> list[jax.Array | None]:
    """Returns so many keys, or as many Nones."""
    return [None] * number if key is None else list(jax.random.split(key, number))


def targets_of(
    model: Model, target: Parts, chooser: Parts | None, data: Transition, key: jax.Array | None
) -> Targets:
    """Values each next observation by the `target`, at the action that the `chooser` likes best."""
    head, (target_key, chooser_key, mixer_key) = model.head, split_key(key, 3)
    output, _ = model.output(target, data.next_obs, target_key)
    q = head._mean(output)
    _check_shapes(model, data, output, q)
    if chooser is not None:
        q = head._mean(model.output(chooser, data.next_obs, chooser_key)[0])
    dtype = wide_enough(output)
    future = outcome_of(output, jnp.argmax(q, axis=-1)).astype(dtype)
    # The best action is illegal only if all are.
    can_act = ~jnp.isneginf(head._mean(future))
    if model.mixer is not None:
        future, _ = mix(model, target, only_rows(can_act, future), data.next_obs, mixer_key)
        can_act = can_act.any(axis=1)

    reward = data.reward.astype(dtype)
    discount = jnp.where(can_act, data.discount.astype(dtype), 0)
    future = only_rows(discount != 0, future)
    value = backup(reward, discount, head._mean(future))
    finite = jnp.isfinite(value) & finite_rows(data.obs, q.shape, head._shape)
    # Nothing is read from the observation after a terminal step.
    finite &= finite_rows(data.next_obs, q.shape, head._shape) | (data.discount == 0)
    outcome, value = lax.stop_gradient((head._target(reward, discount, future), value))
    return Targets(outcome, value, finite, q.shape)


def _check_shapes(model: Model, data: Transition, output: jax.Array, q: jax.Array) -> None:
    team = model.mixer is not None
    if team and q.ndim != 3:
        raise ValueError(
            f"With a mixer, the network must return [B, agents, actions], got {output.shape}."
        )
    if model.head._shape and q.ndim != 2:
        raise ValueError(
            f"With {model.head}, the network must return [B, actions, {output.shape[-1]}], got "
            f"{output.shape}. Reshape its last layer."
        )
    if not team and q.ndim == 3:
        raise ValueError(
            f"The action values must have shape [B, actions], got {q.shape}. For an axis of atoms, "
            "pass head= to dqn.init, and for an axis of agents, mixer=."
        )
    check_transition(data, q, team=team)


def losses_of(
    model: Model,
    online: Parts,
    data: Transition,
    targets: Targets,
    valid: jax.Array,
    key: jax.Array | None,
) -> tuple[Rows, Statistics]:
    """The pass that learns. A row is used if it is valid, and its data and loss are finite."""
    head, (network_key, mixer_key) = model.head, split_key(key, 2)
    used, obs = valid & targets.finite, made_finite(data.obs, targets.q_shape, head._shape)
    if model.has_statistics:
        obs = refilled(used, obs)
    output, statistics = model.output(online, obs, network_key, training=True)
    outcome = outcome_of(output, data.action).astype(targets.value.dtype)
    if model.mixer is not None:
        # An agent with no legal action, such as a fallen one, adds nothing, here as in the target.
        outcome = only_rows(~jnp.isneginf(output).all(axis=-1), outcome)
        used &= jnp.isfinite(outcome).all(axis=1)
        each = refilled(used, outcome) if model.has_statistics else only_rows(used, outcome)
        outcome, mixers = mix(model, online, each, obs, mixer_key, training=True)
        statistics |= mixers

    q = head._mean(lax.stop_gradient(outcome))
    td_error = targets.value - q
    used &= jnp.isfinite(td_error)
    loss, priority = head._loss(only_rows(used, outcome), only_rows(used, targets.outcome))
    # A finite error may still overflow when squared. Its priority would then crowd out all others.
    used &= jnp.isfinite(loss)
    return Rows(used, *(only_rows(used, x) for x in (loss, priority, q, td_error))), statistics
