"""The DQN learner: its state and its update."""

import functools
import math
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.peers import Peers, mark_varying
from jreplay._base.pytree import Node, PyTree, static
from jreplay._base.records import Batch, Transition
from jreplay._core import verbs
from jreplay._core.buffer import Buffer, check_buffer, config_of, static_view
from jreplay._learning.networks import Blueprint, take_apart
from jreplay._learning.values import check_transition, target_of, value_of

_LOSSES = {"huber": optax.huber_loss, "squared": optax.l2_loss}


class Learner(Node):
    """The state of a DQN: an immutable pytree that `dqn.init` makes.

    What is inside the first three fields is up to Flax and Optax.

    Attributes:
        params: The online network's parameters.
        target_params: The target network's, in at least 32 bits.
        opt_state: The optimizer's state.
        updates: `int32[]`, the optimizer steps taken, which stops at `2**31 - 1`.

    Examples:
        >>> learner = dqn.init(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), optax.adam(1e-3))
        >>> learner.params["kernel"].shape
        (4, 2)
    """

    params: PyTree
    target_params: PyTree
    opt_state: PyTree
    updates: jax.Array
    _others: PyTree
    _tau: jax.Array
    _since_move: jax.Array
    _blueprint: Blueprint = static()
    _optimizer: optax.GradientTransformation = static()
    _double: bool = static()
    _loss: str = static()
    _target_period: int = static()

    def __repr__(self) -> str:
        number = sum(jnp.size(leaf) for leaf in jax.tree.leaves(self.params))
        return f"Learner({number} parameters, double={self._double}, loss={self._loss!r})"


class Metrics(Node):
    """What `dqn.update` reports, as scalars. Means are over the batch's valid rows.

    Attributes:
        loss: The importance-weighted loss.
        q: The mean value of the actions taken.
        td_error: The mean absolute TD error.
        grad_norm: The gradient's global norm, before the optimizer.
        learned: False while the buffer was too small, and nothing changed.

    Examples:
        >>> learner = dqn.init(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), optax.adam(1e-3))
        >>> empty = jreplay.init(step, 100, view=jreplay.Transitions())
        >>> print(dqn.update(learner, empty, key, 32)[2].learned)
        False
    """

    loss: jax.Array
    q: jax.Array
    td_error: jax.Array
    grad_norm: jax.Array
    learned: jax.Array


def init(
    network: Any,
    optimizer: optax.GradientTransformation | optax.MultiSteps,
    *,
    variables: Any = None,
    double: bool = True,
    loss: str = "huber",
    tau: ArrayLike | None = None,
    target_period: int | None = None,
) -> Learner:
    """Returns a learner for your network, whose arrays it copies.

    Args:
        network: An NNX or Linen module from observations `[B, ...]` to values `[B, actions]`.
            Only its parameters learn. Other variables stay fixed, and NNX runs in `eval` mode.
        optimizer: Any Optax optimizer. Its schedules count the updates that learned.
        variables: For Linen only: the result of `network.init`.
        double: Let the online network choose the next action (van Hasselt et al., 2016).
        loss: `"huber"` with threshold 1, or `"squared"`, which is `error**2 / 2`.
        tau: Move the target network this fraction of the way at every update. May be traced.
            The default is 0.005.
        target_period: In place of `tau`: copy the online network every so many updates.

    Examples:
        >>> dqn.init(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), optax.adam(1e-3), target_period=500)
        Learner(10 parameters, double=True, loss='huber')
    """
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optimizer.gradient_transformation()
    example = "an Optax optimizer such as optax.adam(1e-3)"
    checks.instance("optimizer", optimizer, optax.GradientTransformation, example)
    if tau is not None and target_period is not None:
        raise ValueError("Pass tau for Polyak averaging or target_period for copies, not both.")
    if tau is None:
        tau = 0.005 if target_period is None else 1.0
    blueprint, params, others = take_apart(network, variables)
    learner = Learner(
        params=params,
        # In 16 bits, the small steps of Polyak averaging would round to nothing.
        target_params=jax.tree.map(
            lambda x: x.astype(jnp.float32) if x.itemsize < 4 else x, params
        ),
        opt_state=optimizer.init(params),
        updates=jnp.int32(0),
        _others=others,
        _tau=jnp.asarray(checks.real_number("tau", tau, most=1)),
        _since_move=jnp.int32(0),
        _blueprint=blueprint,
        _optimizer=optimizer,
        _double=checks.switch("double", double),
        _loss=checks.one_of("loss", loss, *_LOSSES),
        _target_period=1
        if target_period is None
        else checks.whole_number("target_period", target_period),
    )
    # Donation needs leaves that share no memory.
    return mark_varying(jax.tree.map(jnp.copy, learner))


def _check_learner(learner: Learner) -> None:
    checks.instance("learner", learner, Learner, "a Learner from jreplay.dqn.init")
    if learner.updates.ndim:
        raise ValueError(
            f"learner is a stack of learners with leading shape {learner.updates.shape}. "
            "Call this under jax.vmap."
        )


def q_values(learner: Learner, obs: PyTree) -> jax.Array:
    """Returns the online network's values `[B, actions]` for observations `[B, ...]`.

    Examples:
        >>> learner = dqn.init(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), optax.adam(1e-3))
        >>> dqn.q_values(learner, jnp.zeros((16, 4))).shape
        (16, 2)
    """
    _check_learner(learner)
    return _q_values(learner, obs)


@jax.jit
def _q_values(learner: Learner, obs: PyTree) -> jax.Array:
    return learner._blueprint.apply(learner.params, learner._others, obs)


def network(learner: Learner) -> Any:
    """Returns a copy of the online network: an NNX module, or the variables of a Linen one.

    Examples:
        >>> learner = dqn.init(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), optax.adam(1e-3))
        >>> dqn.network(learner)(jnp.zeros(4)).shape
        (2,)
    """
    _check_learner(learner)
    return learner._blueprint.build(*jax.tree.map(jnp.copy, (learner.params, learner._others)))


def update(
    learner: Learner,
    buffer: Buffer,
    key: jax.Array,
    batch_size: int,
    *,
    beta: ArrayLike | None = None,
    min_size: ArrayLike | None = None,
    transform: Callable[[Any], Transition] | None = None,
) -> tuple[Learner, Buffer, Metrics]:
    """Samples a batch, steps the optimizer and the target network, and writes priorities back.

    The loss is the mean of `weight * loss(reward + discount * value(next_obs) - Q(obs, action))`.
    With a sharded buffer, each device takes the gradient of its own rows, and they are averaged.

    Args:
        learner: The learner.
        buffer: A buffer with any sampler, whose batches are `Transition`s.
        key: A PRNG key.
        batch_size: Static.
        beta: As in `jreplay.sample`.
        min_size: Until the buffer has so many positions to draw, the learner and the buffer come
            back as they were. The default is `batch_size`.
        transform: Turns `batch.data` into the `Transition` to learn from: to clip rewards, or to
            relabel goals. Outside `jit`, pass the same function each time to compile once.

    Returns:
        The new learner, the new buffer and `Metrics`.

    Examples:
        >>> learner = dqn.init(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), optax.adam(1e-3))
        >>> buffer = jreplay.add(jreplay.init(step, 100, view=jreplay.Transitions()), step)
        >>> learner, buffer, metrics = dqn.update(learner, buffer, key, 32, min_size=1)
        >>> print(metrics.learned, learner.updates)
        True 1
    """
    _check_learner(learner)
    check_buffer(buffer)
    # Under a view of episodes, each stream's newest observation starts no step.
    most = buffer.capacity - math.prod(buffer.streams) * (static_view(buffer)._slots_per_step - 1)
    batch_size = checks.whole_number("batch_size", batch_size)
    beta = None if beta is None else checks.real_number("beta", beta)
    if min_size is None:
        min_size = batch_size
    if not checks.is_traced(min_size):
        min_size = checks.whole_number("min_size", min_size, least=0)
        if min_size > most:
            raise ValueError(
                f"min_size is {min_size} (by default, batch_size), but the buffer's size is at "
                f"most {most}, so learning would never start. Pass a smaller min_size."
            )
    return _update(learner, buffer, key, beta, min_size, batch_size=batch_size, transform=transform)


@functools.partial(jax.jit, static_argnames=("batch_size", "transform"))
def _update(
    learner: Learner,
    buffer: Buffer,
    key: jax.Array,
    beta: Any,
    min_size: jax.Array,
    *,
    batch_size: int,
    transform: Callable[[Any], Transition] | None,
) -> tuple[Learner, Buffer, Metrics]:
    batch = verbs.sample(buffer, key, batch_size, beta=beta)
    data = batch.data if transform is None else transform(batch.data)
    if not isinstance(data, Transition):
        raise TypeError(
            f"dqn.update learns from Transitions, got a {type(data).__name__}. Give the buffer "
            "view=jreplay.Transitions(), or pass a transform that returns a jreplay.Transition."
        )
    # Inside the user's `shard_map`, JAX would sum the gradients of a learner that devices share.
    learner, config = mark_varying(learner, like=batch.valid), config_of(buffer)
    grads, errors, metrics = config.run(
        functools.partial(_gradient, config.peers),
        (learner.replace(opt_state=None), batch.replace(data=data)),
        splits=(None, 0),
        results=(None, 0, None),
    )
    stepped = _step(learner, grads)
    ready = (verbs.size(buffer) >= min_size) & jnp.any(batch.valid)
    learner = jax.tree.map(lambda new, old: jnp.where(ready, new, old), stepped, learner)
    # A `cond` around the write would copy the buffer under `vmap`.
    buffer = verbs.update(buffer, batch.id, errors, mask=ready)
    return learner, buffer, metrics.replace(learned=ready)


def _gradient(peers: Peers, learner: Learner, batch: Batch) -> tuple[PyTree, jax.Array, Metrics]:
    """From one shard's rows, returns the gradient and metrics of all, and these rows' errors."""
    data: Transition = batch.data

    def values(params: PyTree, obs: PyTree) -> jax.Array:
        return learner._blueprint.apply(params, learner._others, obs)

    def total(rows: jax.Array) -> jax.Array:
        return jnp.sum(jnp.where(batch.valid, rows.astype(jnp.float32), 0))

    valid = total(batch.valid)

    target_params = jax.tree.map(
        lambda x, like: x.astype(like.dtype), learner.target_params, learner.params
    )
    next_q = values(target_params, data.next_obs)
    check_transition(data, next_q)
    chooser = values(learner.params, data.next_obs) if learner._double else None
    target = target_of(data, next_q, chooser)

    def objective(params: PyTree) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        q = value_of(values(params, data.obs), data.action).astype(target.dtype)
        chex.assert_equal_shape([q, target, batch.weight])
        errors = target - q
        loss = total(batch.weight.astype(q.dtype) * _LOSSES[learner._loss](errors))
        # The weights allow for uneven shards, so each has an equal say, and an empty one adds 0.
        return loss / (jnp.maximum(valid, 1) * peers.count), (q, errors)

    (loss, (q, errors)), grads = jax.value_and_grad(objective, has_aux=True)(learner.params)
    grads, loss, q_sum, error_sum, valid = peers.sum(
        (grads, loss, total(q), total(jnp.abs(errors)), valid)
    )
    metrics = Metrics(
        loss=loss,
        q=q_sum / jnp.maximum(valid, 1),
        td_error=error_sum / jnp.maximum(valid, 1),
        grad_norm=jnp.sqrt(sum(jnp.sum(jnp.abs(leaf) ** 2) for leaf in jax.tree.leaves(grads))),
        learned=jnp.bool_(True),
    )
    return grads, errors, metrics


def _step(learner: Learner, grads: PyTree) -> Learner:
    changes, opt_state = learner._optimizer.update(grads, learner.opt_state, learner.params)
    params = optax.apply_updates(learner.params, changes)
    since_move = (learner._since_move + 1) % learner._target_period

    def move(target: jax.Array, online: jax.Array) -> jax.Array:
        tau = learner._tau.astype(target.dtype)
        moved = tau * online.astype(target.dtype) + (1 - tau) * target
        return jnp.where(since_move == 0, moved, target)

    return learner.replace(
        params=params,
        target_params=jax.tree.map(move, learner.target_params, params),
        opt_state=opt_state,
        updates=optax.safe_increment(learner.updates),
        _since_move=since_move,
    )
