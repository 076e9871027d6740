"""Functions of action values that need no network."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jreplay import Transition
from jreplay._base import checks


def epsilon_greedy(key: jax.Array, q: ArrayLike, epsilon: ArrayLike) -> jax.Array:
    """Returns the best action or, with chance `epsilon`, a uniformly random one.

    Args:
        key: A PRNG key. Each row of `q` explores independently.
        q: `[..., actions]`. An action valued `-inf` is illegal, and never chosen while
            another is legal. Among equal best values the first wins.
        epsilon: From 0 to 1: a scalar, or one for each row. Use an Optax schedule to anneal it.

    Returns:
        `int32[...]`.

    Examples:
        >>> print(dqn.epsilon_greedy(key, jnp.array([[0.0, 1.0], [5.0, 1.0]]), 0.0))
        [1 0]
    """
    q = jnp.asarray(q)
    if not q.ndim:
        raise ValueError("q must have shape [..., actions], got a scalar.")
    epsilon = checks.real_number("epsilon", epsilon, most=1, rows=q.shape[:-1])
    return _epsilon_greedy(checks.random_key("key", key), q, epsilon)


@jax.jit
def _epsilon_greedy(key: jax.Array, q: jax.Array, epsilon: jax.Array) -> jax.Array:
    coin, choice = jax.random.split(key)
    explores = jax.random.uniform(coin, q.shape[:-1], jnp.float32) < epsilon
    noise = jnp.where(jnp.isneginf(q), -1, jax.random.uniform(choice, q.shape, jnp.float32))
    best, anything = q.argmax(axis=-1), noise.argmax(axis=-1)
    # Not `where`: on an explicit mesh it refuses a condition that is not split as `q` is.
    return (best + explores.astype(best.dtype) * (anything - best)).astype(jnp.int32)


def check_transition(transition: Transition, q: jax.Array, *, team: bool = False) -> None:
    """Refuses a transition that does not fit values `[B, actions]` or `[B, agents, actions]`."""
    if q.ndim != 2 + team:
        raise ValueError(f"The action values must have shape [B, actions], got {q.shape}.")
    for name in ("action", "reward", "discount"):
        leaf = getattr(transition, name)
        shape = q.shape[:-1] if name == "action" else q.shape[:1]
        if getattr(leaf, "shape", None) != shape:
            fix = "one action per agent, and one reward for the team" if team else "one scalar"
            raise ValueError(
                f"The transition's {name} must have shape {shape} to go with action values "
                f"{q.shape}, got {jax.tree.map(jnp.shape, leaf)}. Store {fix} per step."
            )
    if not jnp.issubdtype(transition.action.dtype, jnp.integer):
        raise TypeError(
            f"The transition's action must be an integer, got {transition.action.dtype}. "
            "Give the example an integer action."
        )


def outcome_of(output: jax.Array, action: jax.Array) -> jax.Array:
    """Returns `output[i, action[i]]`, under any leading axes; NaN for an action out of range."""
    axis = action.ndim
    index = jnp.expand_dims(action.astype(jnp.int32), range(axis, output.ndim))
    index = jnp.where(index < 0, output.shape[axis], index)
    return jnp.take_along_axis(output, index, axis=axis).squeeze(axis)


def wide_enough(*values: jax.Array) -> type:
    """Integers and 16-bit floats would round a discount away."""
    return np.float64 if any(x.dtype == np.float64 for x in values) else np.float32


def backup(reward: jax.Array, discount: jax.Array, future: jax.Array) -> jax.Array:
    """Returns `reward + discount * future`. Where the discount is 0, the future may be anything."""
    return reward + jnp.where(discount == 0, 0, discount * future)


def q_targets(
    q: ArrayLike,
    transition: Transition,
    next_q: ArrayLike,
    *,
    next_q_online: ArrayLike | None = None,
) -> jax.Array:
    """Returns targets for a learner that regresses the whole matrix of action values.

    They equal `q` except at the action taken, where they hold `reward + discount * next_q[best]`.
    No gradient flows through them. Multiply each row's loss by `batch.weight`, which is 0 in rows
    that are not valid. Square `targets - q` before you sum over the actions, or the gradient
    reaches the other actions too; its plain sum is the TD error.

    Args:
        q: `[B, actions]`, the current prediction for `transition.obs`.
        transition: `batch.data` from the `Transitions` view.
        next_q: `[B, actions]`, the target network's values of `transition.next_obs`. An action
            valued `-inf` is illegal, and a row with none legal has value 0.
        next_q_online: The online network's values of it. If given, these choose the best action,
            as in double Q-learning (van Hasselt et al., 2016).

    Returns:
        `[B, actions]`, in float32 or wider. An action out of range is refused or, when it is
        traced, gives a row of NaN.

    Examples:
        >>> buffer = jreplay.init(step, 10, view=jreplay.Transitions(gamma=0.5))
        >>> data = jreplay.sample(jreplay.add(buffer, step), key, 1).data
        >>> print(dqn.q_targets(jnp.array([[7.0, 8.0]]), data, jnp.array([[2.0, 4.0]])))
        [[3. 8.]]
    """
    checks.instance("transition", transition, Transition, "batch.data from the Transitions view")
    q, next_q = jnp.asarray(q), jnp.asarray(next_q)
    chooser = None if next_q_online is None else jnp.asarray(next_q_online)
    check_transition(transition, q)
    for name, values in (("next_q", next_q), ("next_q_online", chooser)):
        if values is not None and values.shape != q.shape:
            raise ValueError(f"{name} must have the shape of q, {q.shape}, got {values.shape}.")
    if not checks.is_traced(transition.action):
        action = np.asarray(transition.action)
        if (outside := (action < 0) | (action >= q.shape[1])).any():
            raise ValueError(
                f"The transition's action must be from 0 to {q.shape[1] - 1} to go with action "
                f"values {q.shape}, got {action[outside][0]}."
            )
    return _q_targets(q, transition.replace(obs=None, next_obs=None, extras=None), next_q, chooser)


@jax.jit
def _q_targets(
    q: jax.Array, transition: Transition, next_q: jax.Array, chooser: jax.Array | None
) -> jax.Array:
    dtype = wide_enough(q, next_q)
    next_q = next_q.astype(dtype)
    future = outcome_of(next_q, jnp.argmax(next_q if chooser is None else chooser, axis=1))
    future = jnp.where(jnp.isneginf(next_q).all(axis=1), 0, future)
    reward, discount = (jnp.asarray(x, dtype) for x in (transition.reward, transition.discount))
    target = backup(reward, discount, future)
    taken = (
        lax.broadcasted_iota(jnp.int32, q.shape, 1) == transition.action.astype(jnp.int32)[:, None]
    )
    others = jnp.where(taken.any(axis=1, keepdims=True), q.astype(dtype), jnp.nan)
    return lax.stop_gradient(jnp.where(taken, target[:, None], others))
