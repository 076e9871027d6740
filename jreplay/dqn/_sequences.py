"""Turns windows into rows for `_rows`: one n-step transition for each step after the burn-in.

The network is unrolled over each window, and its outputs stand in for those of separate passes.
Here time comes first, so arrays are `[T, B, ...]`, and the rows are those two axes flattened.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jreplay
from jreplay import Batch, Sequence, Transition
from jreplay._base import checks
from jreplay._base.peers import mark_varying
from jreplay._base.pytree import Node, PyTree, static
from jreplay.dqn._finite import refilled, screened
from jreplay.dqn._learner import Learner
from jreplay.dqn._model import Model, Statistics
from jreplay.dqn._rows import Passes, Rows, rows_of
from jreplay.dqn._values import wide_enough


class Windows(Node):
    """The data of a batch for a recurrent learner. Its rows come first, for the shards to split."""

    steps: Sequence
    carry: PyTree
    """What was stored at each window's first step, if anything."""
    overrides: dict[str, jax.Array]
    """This update's `n` and `gamma`, if given. Every row has the same."""
    burn_in: int = static()


def as_windows(data: Any, initial: PyTree, burn_in: Any, overrides: dict[str, Any]) -> Windows:
    """Accepts what a view or a transform gave."""
    if not isinstance(data, Sequence):
        raise TypeError(
            f"A learner with a carry learns from Sequences, got a {type(data).__name__}. Give the "
            "buffer view=jreplay.Sequences(...), and let any transform return a jreplay.Sequence."
        )
    stored = _stored_carry(data.extras, initial)
    steps, shape = data.replace(extras=None), jnp.shape(data.mask)
    # Only the axis of time has one more observation than steps.
    leads = {jnp.shape(leaf)[:2] for leaf in jax.tree.leaves(data.obs)}
    if len(shape) == 2 and leads == {(shape[0] + 1, shape[1])}:
        steps, stored = jax.tree.map(lambda x: x.swapaxes(0, 1), (steps, stored))
    elif len(shape) != 2 or leads != {(shape[0], shape[1] + 1)}:
        raise ValueError(
            f"Every leaf of obs must have one more step than mask, which has shape {shape}, but "
            f"they lead with {sorted(leads)}."
        )
    burn_in = checks.whole_number("burn_in", burn_in, least=0, most=steps.mask.shape[1] - 1)
    carry = jax.tree.map(lambda x: x[:, 0], stored)
    overrides = jax.tree.map(lambda x: jnp.broadcast_to(x, len(steps.mask)), overrides)
    return Windows(steps=steps, carry=carry, overrides=overrides, burn_in=burn_in)


def _stored_carry(extras: PyTree, initial: PyTree) -> PyTree:
    """Returns the field `carry`. Without one, refuses what may be the state under another name."""
    if isinstance(extras, Mapping) and "carry" in extras:
        return extras["carry"]
    if hasattr(extras, "carry"):
        return extras.carry
    leaves, structure = jax.tree.leaves(initial), jax.tree.structure(initial)

    def is_like_carry(node: PyTree) -> bool:
        shapes = [jnp.shape(x)[2:] for x in jax.tree.leaves(node)]
        return (jax.tree.structure(node), shapes) == (structure, [x.shape for x in leaves])

    for path, node in jax.tree.leaves_with_path(extras, is_like_carry):
        if leaves and is_like_carry(node):
            raise ValueError(
                f"extras{jax.tree_util.keystr(path)} has the shape of the network's state. If it "
                "is that, store it as extras['carry']. If not, let extras['carry'] be None."
            )
    return None


class _Inputs(NamedTuple):
    """What the network gets at each of the `T + 1` observations."""

    obs: PyTree
    first: jax.Array
    key: jax.Array


def rows_of_windows(
    params: PyTree, learner: Learner, batch: Batch, key: jax.Array
) -> tuple[Rows, Statistics]:
    """`rows_of`, for a batch of `Windows`. There is one priority for each window."""
    windows: Windows = batch.data
    steps, burn_in = jax.tree.map(lambda x: x.swapaxes(0, 1), windows.steps), windows.burn_in
    model, keys = learner.replace(params=params)._online, jax.random.split(key, 3)
    initial, size = learner._initial_carry, len(batch.valid)
    start = model.carries("extras['carry']", initial, windows.carry, size)
    first = jnp.pad(steps.first.astype(bool), ((0, 1), (0, 0)))
    obs = _without_padding(steps, burn_in)

    def inputs(obs: PyTree, key: jax.Array) -> _Inputs:
        return _Inputs(obs, first, jax.random.split(key, len(first)))

    _, target, _ = _unroll(learner._target, initial, start, inputs(obs, keys[0]), learns=False)
    is_sound, start, obs = _screened(model, start, obs, target)
    valid = batch.valid & is_sound
    if model.has_statistics:
        start, obs = refilled(valid, start), jax.vmap(refilled, (None, 0))(valid, obs)
    online = inputs(obs, keys[1])
    if burn_in:  # With no parameter that is being differentiated, it stores nothing for a gradient.
        warm_up = jax.tree.map(lambda x: x[:burn_in], online)
        start, _, _ = _unroll(learner._online, initial, start, warm_up, learns=True)
    online = jax.tree.map(lambda x: x[burn_in:], online)
    _, output, statistics = _unroll(model, initial, lax.stop_gradient(start), online, learns=True)

    steps = jax.tree.map(lambda x: x[burn_in:], steps.replace(obs=obs))
    overrides = jax.tree.map(lambda x: x[0], windows.overrides)
    data, is_possible = _transitions(learner, steps, overrides)
    ahead = jnp.arange(len(steps.mask), dtype=jnp.int32)[:, None] + data.steps

    def later(leaf: jax.Array) -> jax.Array:
        return jax.vmap(lambda times, at: times[at], 1, 1)(leaf, ahead)

    if "mixer" in model.parts:
        obs = steps.obs
        data = data.replace(
            obs=jax.tree.map(lambda x: x[:-1], obs), next_obs=jax.tree.map(later, obs)
        )
    mask = steps.mask.astype(bool) & (valid & is_possible)[None]
    outputs = output[:-1], later(target[burn_in:]), later(lax.stop_gradient(output))
    data, mask, weight, outputs = _flat(
        (data, mask, jnp.broadcast_to(batch.weight, mask.shape), outputs)
    )
    flat = batch.replace(data=data, valid=mask, weight=weight)
    rows, of_mixer = rows_of(params, learner, flat, keys[2], Passes(*outputs))
    errors, used = (x.reshape(-1, size) for x in (rows.priority, rows.used))
    priority = jreplay.sequence_priority(errors, used, axis=0)
    return rows._replace(priority=priority), statistics | of_mixer


def _flat(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def _where(flags: jax.Array, chosen: PyTree, other: PyTree) -> PyTree:
    """`jnp.where`, with flags for the leading axes of each leaf."""

    def where(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(flags, range(flags.ndim, b.ndim)), a, b)

    return jax.tree.map(where, chosen, other)


def _is_observed(steps: Sequence) -> jax.Array:
    """Flags the observations `[T + 1, B]` that a step starts at, or bootstraps from."""
    mask = steps.mask.astype(bool)
    goes_on = mask & ~steps.terminated.astype(bool)
    return jnp.pad(mask, ((0, 1), (0, 0))) | jnp.pad(goes_on, ((1, 0), (0, 0)))


def _without_padding(steps: Sequence, burn_in: int) -> PyTree:
    """Pads with a real observation. Zeros would count in batch statistics, or give NaN."""
    real = jax.tree.map(lambda x: x[burn_in : burn_in + 1], steps.obs)
    return _where(~_is_observed(steps), real, steps.obs)


def _screened(
    model: Model, carry: PyTree, obs: PyTree, output: jax.Array
) -> tuple[jax.Array, PyTree, PyTree]:
    """Flags the windows that are finite, and zeroes what is not. It would reach all later steps."""
    q_shape, atoms = model.head._mean(output[0]).shape, model.head._shape
    is_finite, obs = jax.vmap(lambda obs: screened(obs, q_shape, atoms))(obs)
    is_finite = is_finite.all(axis=0)
    for leaf in jax.tree.leaves(carry):
        is_finite &= jnp.isfinite(leaf).all(axis=tuple(range(1, leaf.ndim)))
    return is_finite, _where(is_finite, carry, jax.tree.map(jnp.zeros_like, carry)), obs


def _unroll(
    model: Model, initial: PyTree, carry: PyTree, inputs: _Inputs, *, learns: bool
) -> tuple[PyTree, jax.Array, Statistics]:
    """Returns the last carry, all outputs, and the statistics, averaged over the steps."""

    def step(carry: PyTree, x: _Inputs) -> tuple[PyTree, Any]:
        carry = _where(x.first, jax.tree.map(lambda leaf: leaf[None], initial), carry)
        carry, output, statistics = model.advance(carry, x.obs, x.key, learns)
        return carry, (output, statistics)

    def merged(leaf: jax.Array) -> jax.Array:
        return leaf.mean(axis=0) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf.max(axis=0)

    carry, (outputs, statistics) = lax.scan(step, mark_varying(carry, like=inputs.first), inputs)
    return carry, outputs, jax.tree.map(merged, statistics)


def _transitions(
    learner: Learner, steps: Sequence, overrides: dict[str, Any]
) -> tuple[Transition, Any]:
    """Returns n-step transitions without observations, and whether a traced `n` is in range.

    Each stops early at the end of its episode or its window.
    """
    returns, length = learner._returns, len(steps.mask)
    if getattr(steps.reward, "shape", None) != steps.mask.shape:
        raise ValueError(
            "The window's reward must be one number for each step, got the shape "
            f"{jax.tree.map(lambda x: x.shape[2:], steps.reward)}."
        )
    dtype = wide_enough(steps.reward)
    gamma = jnp.asarray(overrides.get("gamma", returns.gamma), dtype)
    n, most = overrides.get("n", returns.n), min(returns.n, length)
    ends = steps.terminated.astype(bool), steps.truncated.astype(bool)
    columns = steps.mask.astype(bool), steps.reward.astype(dtype), *ends
    mask, rewards, terminated, truncated = (jnp.pad(x, ((0, most), (0, 0))) for x in columns)

    reward, discount = jnp.zeros_like(rewards[:length]), jnp.ones_like(rewards[:length])
    taken, goes_on = jnp.zeros_like(reward, jnp.int32), mask[:length]
    for i in range(most):
        now = slice(i, i + length)
        counts = goes_on & mask[now] & (i < n)
        reward += jnp.where(counts, discount * rewards[now], 0)
        discount *= jnp.where(counts, jnp.where(terminated[now], 0, gamma), 1)
        taken += counts.astype(jnp.int32)
        goes_on = counts & ~terminated[now] & ~truncated[now]
    is_possible = returns._can_read(**overrides)
    data = Transition(
        obs=None, action=steps.action, reward=reward, discount=discount, next_obs=None, steps=taken
    )
    return data, True if is_possible is None else is_possible
