"""Uniform sampling, with or without replacement."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jreplay._base import checks, random_bits
from jreplay._base.peers import Peers
from jreplay._base.pytree import static
from jreplay._kernels import iota, shuffle_prefix
from jreplay._samplers.base import Draw, Stateless
from jreplay._stores.ring import Ring


class Uniform(Stateless):
    """Every drawable position is equally likely, and has weight 1. The default sampler.

    In a sharded buffer each shard draws an equal part of the batch, and the weights correct for
    shards of unequal size. It ignores priorities, so a training step written for `Prioritized`
    runs unchanged.

    Args:
        replace: If false, a batch holds distinct positions, every subset equally likely. Rows
            beyond the buffer's size are not valid.

    Examples:
        >>> buffer = jreplay.init(0, 10, sampler=jreplay.Uniform(replace=False))
        >>> batch = jreplay.sample(jreplay.extend(buffer, jnp.arange(3)), key, 4)
        >>> print(jnp.sort(batch.data[batch.valid]))
        [0 1 2]
    """

    replace: Any = static(default=True)

    def _checked(self) -> Self:
        flag = checks.switch("replace", vars(self)["replace"])
        return dataclasses.replace(self, replace=flag)

    def _arguments(self, *, static: bool) -> dict[str, Any]:
        arguments = super()._arguments(static=static)
        return arguments | {"replace": vars(self)["replace"]} if static else arguments

    @property
    def _normalizes_batch(self) -> bool:
        return False

    def _masses(self, state: Any, ring: Ring, priority: jax.Array | None) -> jax.Array:
        return jnp.ones(ring.positions, jnp.float32)

    def _draw(
        self, state: Any, ring: Ring, key: jax.Array, size: int, beta: Any, peers: Peers
    ) -> Draw:
        stored, words = ring.size(), random_bits.rows_of_words(key, 2, size)
        if self.replace:
            n, valid = random_bits.below(words, stored), jnp.full(size, stored > 0)
        else:
            n, valid = shuffle_prefix(words, stored), iota(size) < stored
        local = stored.astype(jnp.float32) * peers.count
        weight = local / peers.sum(stored).astype(jnp.float32) if peers.axes else jnp.float32(1)
        return Draw(ring.nth_ready(n), valid, 1 / local, weight)


class _Replace(int):
    """`Uniform.replace` names both an argument and the method of all settings, so this is both."""

    sampler: Uniform

    def __call__(self, **changes: Any) -> Uniform:
        return dataclasses.replace(self.sampler, **changes)

    def __repr__(self) -> str:
        return repr(bool(self))

    def __reduce__(self) -> Any:
        """Copies, as `dataclasses.asdict` makes for a log, are plain bools."""
        return bool, (int(self),)


def _get_replace(sampler: Uniform) -> Any:
    value = vars(sampler)["replace"]
    if isinstance(value, (bool, np.bool_)):  # `init` refuses anything else.
        value = _Replace(value)
        value.sampler = sampler
    return value


def _set_replace(sampler: Uniform, value: Any) -> None:
    vars(sampler)["replace"] = bool(value) if isinstance(value, _Replace) else value


Uniform.replace = property(_get_replace, _set_replace)
