"""Finds where a write ends an episode that no flag has ended."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base.joins import differs
from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._kernels import NOWHERE, both, count, first_true, iota, put_distinct, running_max


class Cuts(NamedTuple):
    """The episodes that a write of steps `[T, streams]` truncates."""

    before: jax.Array
    """`bool[T, streams]`: the step finds an episode open, and does not continue it."""
    after: jax.Array
    """`bool[T, streams]`: the step is the last before such a one."""
    stored: jax.Array
    """`bool[streams]`: the newest stored step is."""
    breaks: jax.Array
    """How many steps did not join the episode that was open, apart from those that are lost."""


def find_cuts(
    steps: Step, mask: jax.Array, lost: jax.Array | None, is_open: jax.Array, newest: PyTree | None
) -> Cuts:
    """A step that is `lost` continues nothing. Nor does one whose obs is not the one before it.

    `is_open` and the `newest` observations are `[streams]`. Without those, nothing is compared.
    """
    length, streams = mask.shape
    lost = jnp.zeros_like(mask) if lost is None else lost
    # The time of the step before: -1 for a stored one whose episode is open, and else -2.
    time = jnp.where(mask, iota(length)[:, None], -2)
    previous, _ = running_max(is_open.astype(jnp.int32) - 2, time)
    is_first = previous < 0
    fails = lost
    if newest is not None:
        # The mask alone would do, but XLA would spend seconds searching a long constant one.
        first_obs = _at(steps.obs, first_true((mask & is_first).T))
        jumps = _differ(first_obs, newest, 1)[None]
        if length > 1:
            jumps = jnp.where(is_first, jumps, _differ(steps.obs, _at(steps.next_obs, previous), 2))
        fails |= jumps
    has_ended = _at(steps.terminated | steps.truncated | lost, previous)
    finds_open = jnp.where(is_first, previous == -1, ~has_ended)
    before = both(mask & fails, finds_open)
    breaks = count(before & ~lost)
    if length == 1:
        return Cuts(before, jnp.zeros_like(before), before[0], breaks)
    last = jnp.where(before & ~is_first, previous * streams + iota(streams)[None], NOWHERE)
    after = put_distinct(jnp.zeros_like(before).ravel(), last.ravel(), before.ravel())
    return Cuts(before, after.reshape(mask.shape), (before & is_first).any(axis=0), breaks)


def _at(steps: PyTree, time: jax.Array) -> PyTree:
    """Returns each stream's leaves at the times `[..., streams]`, clipped to those there are."""

    def at(leaf: jax.Array) -> jax.Array:
        if len(leaf) == 1:
            return lax.reshape(leaf, time.shape + leaf.shape[2:])
        stream = lax.broadcasted_iota(jnp.int32, time.shape, time.ndim - 1)
        row = jnp.clip(time, 0, len(leaf) - 1) * leaf.shape[1] + stream
        return leaf.reshape(len(leaf) * leaf.shape[1], *leaf.shape[2:])[row]

    return jax.tree.map(at, steps)


def _differ(a: PyTree, b: PyTree, leading: int) -> jax.Array:
    flags = map(functools.partial(differs, leading=leading), jax.tree.leaves(a), jax.tree.leaves(b))
    return functools.reduce(jnp.logical_or, flags, jnp.zeros((1,) * leading, bool))
