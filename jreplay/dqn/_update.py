"""One step of learning, from a buffer or from a ready batch."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

import jreplay
from jreplay import Batch, Buffer, Transition
from jreplay._base import checks
from jreplay._base.meshes import split_by_compiler
from jreplay._base.peers import Peers, mark_varying
from jreplay._base.pytree import PyTree
from jreplay._core.buffer import check_buffer, config_of, static_view
from jreplay._core.sharding import on_shards
from jreplay.dqn._gradient import Gradient, gradient
from jreplay.dqn._learner import Learner, Metrics, check_learner
from jreplay.dqn._sequences import as_windows


def update(
    learner: Learner,
    buffer: Buffer,
    key: jax.Array,
    batch_size: int,
    *,
    beta: ArrayLike | None = None,
    n: ArrayLike | None = None,
    gamma: ArrayLike | None = None,
    min_size: ArrayLike | None = None,
    transform: Callable[..., Any] | None = None,
    transform_args: tuple[PyTree, ...] = (),
) -> tuple[Learner, Buffer, Metrics]:
    """Samples a batch, steps the optimizer and the target network, and writes priorities back.

    The loss is the mean of `weight * loss(reward + discount * value(next_obs) - Q(obs, action))`.
    With a sharded buffer, each device takes the gradient of its own rows, and they are averaged.
    A row whose data or target is not finite is left out, and its priority drops to 0. A gradient
    that is still not finite skips the step. The scores of `KeepBest` stay as they are.

    Args:
        learner: The learner.
        buffer: A buffer with any sampler, whose batches are `Transition`s or, if the learner has a
            carry, `Sequence`s.
        key: A PRNG key.
        batch_size: Static.
        beta: As in `jreplay.sample`.
        n: As in `jreplay.sample`: the steps of this update's returns, at most the view's
            or, with a carry, the learner's.
        gamma: As in `jreplay.sample`: this update's discount factor.
        min_size: Until the buffer has so many positions to draw, the learner and the buffer come
            back as they were. The default is `batch_size`.
        transform: Turns `batch.data` into a like record to learn from: to clip rewards,
            normalize or relabel goals. It runs where `update` is called, so outside `jit` it runs
            at every call, and reads the present values of its object or closure.
        transform_args: Further arguments of `transform`, as pytrees of arrays.

    Returns:
        The new learner, the new buffer and `Metrics`.

    Examples:
        >>> learner = dqn.init(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), optax.adam(1e-3))
        >>> buffer = jreplay.add(jreplay.init(step, 100, view=jreplay.Transitions()), step)
        >>> learner, buffer, metrics = dqn.update(learner, buffer, key, 32, min_size=1)
        >>> print(metrics.learned, learner.updates)
        True 1
    """
    check_learner(learner)
    check_buffer(buffer)
    # Under a view of episodes, each stream's newest observation starts no step.
    most = buffer.capacity - math.prod(buffer.streams) * (static_view(buffer)._slots_per_step - 1)
    batch_size = checks.whole_number("batch_size", batch_size)
    # Inside the compiled program these are traced, and their range could not be checked.
    is_recurrent = learner._initial_carry is not None
    returns = (learner._returns if is_recurrent else static_view(buffer))._check_overrides(n, gamma)
    overrides = {"beta": None if beta is None else checks.real_number("beta", beta)}
    overrides |= {} if is_recurrent else returns
    if min_size is None:
        min_size = batch_size
    if not checks.is_traced(min_size):
        min_size = checks.whole_number("min_size", min_size, least=0)
        if min_size > most:
            raise ValueError(
                f"min_size is {min_size} (by default, batch_size), but the buffer's size is at "
                f"most {most}, so learning would never start. Pass a smaller min_size."
            )
    if not isinstance(transform_args, tuple) or hasattr(transform_args, "_fields"):
        raise TypeError(
            f"transform_args must be a tuple of arguments, got a {type(transform_args).__name__}. "
            "For one argument, write transform_args=(value,)."
        )
    if transform_args and transform is None:
        raise ValueError("transform_args are the arguments of transform. Pass that too.")
    key = checks.random_key("key", key)
    if transform is None:
        return _sample_and_update(learner, buffer, key, min_size, batch_size, overrides, returns)
    # The transform runs between two compiled halves. Inside one, it would keep its first values.
    batch = jreplay.sample(buffer, key, batch_size, **overrides)
    data = transform(batch.data, *jax.tree.map(jnp.array, transform_args))
    data = _checked(data, learner, buffer, returns)
    # JAX may read a NumPy array in place and later, by when its owner may have changed it.
    data = jax.block_until_ready(jax.tree.map(_as_argument, data))
    return _update(learner, buffer, key, min_size, batch.replace(data=data))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Setting:
    """What a transform put into an observation that is not data: a size, or a fill of `-inf`."""

    value: Any


def _as_argument(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    is_data = hasattr(leaf, "dtype") or (isinstance(leaf, float) and not math.isinf(leaf))
    return leaf if is_data else _Setting(leaf)


def _with_settings(batch: Batch) -> Batch:
    return jax.tree.map(
        lambda x: x.value if isinstance(x, _Setting) else x,
        batch,
        is_leaf=lambda x: isinstance(x, _Setting),
    )


def _checked(data: Any, learner: Learner, buffer: Buffer, returns: dict[str, Any]) -> Any:
    if learner._initial_carry is not None:
        burn_in = getattr(static_view(buffer), "burn_in", 0)
        return as_windows(data, learner._initial_carry, burn_in, returns)
    if not isinstance(data, Transition):
        raise TypeError(
            f"dqn.update learns from Transitions, got a {type(data).__name__}. Give the buffer "
            "view=jreplay.Transitions(), or pass a transform that returns a jreplay.Transition. "
            "To learn from Sequences, pass carry= to dqn.init."
        )
    return data.replace(extras=None)


@functools.partial(jax.jit, static_argnames="batch_size")
def _sample_and_update(
    learner: Learner,
    buffer: Buffer,
    key: jax.Array,
    min_size: Any,
    batch_size: int,
    overrides: Any,
    returns: Any,
) -> tuple[Learner, Buffer, Metrics]:
    """Outside `jit`, one program is much cheaper to call than two."""
    batch = jreplay.sample(buffer, key, batch_size, **overrides)
    data = _checked(batch.data, learner, buffer, returns)
    return _update(learner, buffer, key, min_size, batch.replace(data=data))


@functools.partial(jax.jit, inline=True)
def _update(
    learner: Learner, buffer: Buffer, key: jax.Array, min_size: jax.Array, batch: Batch
) -> tuple[Learner, Buffer, Metrics]:
    # Inside the user's `shard_map`, JAX would sum the gradients of a learner that devices share.
    learner, config = mark_varying(learner, like=batch.valid), config_of(buffer)
    gradients = on_shards(
        config, functools.partial(gradient, config.peers), (None, 0, None), (None, 0)
    )
    found, errors = gradients(learner.replace(opt_state=None), _with_settings(batch), key)
    ready = jreplay.size(buffer) >= min_size
    learner, metrics = _step(learner, found, ready)
    if config.has_scores:  # They are the user's, and errors must not replace them.
        return learner, buffer, metrics
    # A `cond` around the write would copy the buffer under `vmap`.
    return learner, jreplay.update(buffer, batch.id, errors, mask=ready), metrics


def learn(
    learner: Learner, batch: Batch, key: jax.Array, *, burn_in: int | None = None
) -> tuple[Learner, jax.Array, Metrics]:
    """Does what `dqn.update` does, but on a batch that you drew, and writes no priorities.

    Args:
        learner: The learner.
        batch: A `Batch` of `Transition`s or, with a carry, of `Sequence`s, as from `sample_mixed`
            or `Memory.sample`. To transform it, pass `batch.replace(data=...)`.
        key: A PRNG key, for dropout and noisy layers.
        burn_in: With a carry, that of the view, which a batch does not show. `Memory.learn` passes
            it for you.

    Returns:
        The new learner, the errors `[B]` to write back as priorities, and `Metrics`. The errors
        are TD errors, or what the head defines; 0 in a row that is not valid or not finite.

    Examples:
        >>> learner = dqn.init(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), optax.adam(1e-3))
        >>> memory = jreplay.Memory(100, view=jreplay.Transitions(), sampler=jreplay.Prioritized())
        >>> memory.add(step)
        >>> batch = memory.sample(32)
        >>> learner, errors, metrics = dqn.learn(learner, batch, key)
        >>> memory.update(batch.id, errors)
        >>> print(errors.shape, metrics.learned)
        (32,) True
    """
    check_learner(learner)
    checks.instance("batch", batch, Batch, "the whole Batch that sample returns")
    is_recurrent = learner._initial_carry is not None
    if not is_recurrent and not isinstance(batch.data, Transition):
        raise TypeError(
            f"dqn.learn learns from Transitions, but batch.data is a {type(batch.data).__name__}. "
            "Give the buffer view=jreplay.Transitions(), or pass "
            "batch.replace(data=jreplay.Transition(...)). To learn from Sequences, pass carry= to "
            "dqn.init."
        )
    if np.ndim(batch.valid) > 1:
        raise ValueError(
            f"batch is a stack of batches with leading shape {np.shape(batch.valid)}, and "
            "dqn.learn takes one. Go through them with jax.lax.scan."
        )
    if is_recurrent and burn_in is None and isinstance(batch.data, jreplay.Sequence):
        raise TypeError(
            "dqn.learn cannot tell from a batch which steps are its burn-in. Pass burn_in=, as "
            "given to Sequences: 0 if there is none."
        )
    # The ids may be of any kind, and the extras need not travel to the device.
    if is_recurrent:
        data = as_windows(batch.data, learner._initial_carry, burn_in, {})
    else:
        data = batch.data.replace(extras=None)
    batch = batch.replace(id=None, data=data)
    return _learn(learner, batch, checks.random_key("key", key))


@jax.jit
def _learn(learner: Learner, batch: Batch, key: jax.Array) -> tuple[Learner, jax.Array, Metrics]:
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (learner, batch.valid))
    return split_by_compiler(_learn_from_all_rows, (*specs, PartitionSpec()))(learner, batch, key)


def _learn_from_all_rows(
    learner: Learner, batch: Batch, key: jax.Array
) -> tuple[Learner, jax.Array, Metrics]:
    learner = mark_varying(learner, like=batch.valid)
    found, errors = gradient(Peers(), learner, batch, key)
    learner, metrics = _step(learner, found, jnp.bool_(True))
    return learner, errors, metrics


def _step(learner: Learner, found: Gradient, ready: jax.Array) -> tuple[Learner, Metrics]:
    """Steps the optimizer and the target network, if `ready` and the gradient is fit for it."""
    changes, opt_state = learner._optimizer.update(found.grads, learner.opt_state, learner.params)
    params = optax.apply_updates(learner.params, changes)
    since_move = (learner._since_move + 1) % learner._period

    def move(target: jax.Array, online: jax.Array) -> jax.Array:
        moved = online.astype(target.dtype)
        if jnp.issubdtype(target.dtype, jnp.inexact):  # A count among the statistics is copied.
            tau = learner._tau.astype(target.dtype)
            moved = tau * moved + (1 - tau) * target
        return jnp.where(since_move == 0, moved, target)

    model = learner._online.with_statistics(found.statistics)
    if model.target_statistics:
        moved = jax.tree.map(move, model.target_statistics, found.statistics)
        model = model._replace(target_statistics=moved)
    _, others = model.pack()
    stepped = learner.replace(
        params=params,
        target_params=jax.tree.map(move, learner.target_params, params),
        opt_state=opt_state,
        updates=optax.safe_increment(learner.updates),
        _others=others,
        _since_move=since_move,
    )
    learned = ready & found.metrics.learned
    learner = jax.tree.map(lambda new, old: jnp.where(learned, new, old), stepped, learner)
    return learner, found.metrics.replace(learned=learned)
