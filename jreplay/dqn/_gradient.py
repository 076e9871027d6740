"""From the losses of rows to one gradient, over all shards. It knows nothing of their data."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jreplay import Batch
from jreplay._base.peers import Peers
from jreplay._base.pytree import PyTree
from jreplay.dqn._learner import Learner, Metrics
from jreplay.dqn._model import Statistics
from jreplay.dqn._rows import Rows, rows_of
from jreplay.dqn._sequences import Windows, rows_of_windows
from jreplay.dqn._values import wide_enough

# `sample` gets the same key, and folds only small numbers into it.
_FOR_THE_NETWORK = 2**31 - 1


class Gradient(NamedTuple):
    """What all shards agree on. `metrics.learned` says whether it is fit to be applied."""

    grads: PyTree
    statistics: Statistics
    metrics: Metrics


def gradient(
    peers: Peers, learner: Learner, batch: Batch, key: jax.Array
) -> tuple[Gradient, jax.Array]:
    """From one shard's rows, returns the gradient of all rows, and these rows' priorities."""
    key = jax.random.fold_in(jax.random.fold_in(key, _FOR_THE_NETWORK), peers.index())
    find_rows = rows_of_windows if isinstance(batch.data, Windows) else rows_of

    def objective(params: PyTree) -> tuple[jax.Array, tuple[Rows, Statistics]]:
        rows, statistics = find_rows(params, learner, batch, key)
        weight = rows.weight.astype(rows.loss.dtype)
        # The weights allow for uneven shards, so each has an equal say, and an empty one adds 0.
        loss = _total(weight * rows.loss) / (jnp.maximum(_total(rows.used), 1) * peers.count)
        return loss, (rows, statistics)

    (loss, (rows, statistics)), grads = jax.value_and_grad(objective, has_aux=True)(learner.params)
    statistics = _mean_over_shards(peers, statistics, jnp.any(rows.used))
    # An action out of range is a mistake in the program, not an accident of the data, so it shows.
    loss = jnp.where(jnp.any(rows.has_wrong_action), jnp.nan, loss)
    grads, loss, q_sum, error_sum, used = peers.sum(
        (grads, loss, _total(rows.q), _total(jnp.abs(rows.td_error)), _total(rows.used))
    )
    leaves = jax.tree.leaves(grads)
    # The squares of a sound float16 gradient may overflow.
    wide = [x.astype(wide_enough(x)) if x.itemsize < 4 else x for x in leaves]
    fit = (used > 0) & jnp.isfinite(_norm(wide))
    for leaf in jax.tree.leaves(statistics):
        fit &= jnp.isfinite(leaf).all()
    metrics = Metrics(
        loss=loss,
        q=q_sum / jnp.maximum(used, 1),
        td_error=error_sum / jnp.maximum(used, 1),
        grad_norm=_norm(leaves),
        learned=fit,
    )
    return Gradient(grads, statistics, metrics), rows.priority


def _total(rows: jax.Array) -> jax.Array:
    return jnp.sum(rows.astype(jnp.float32))


def _norm(leaves: list[jax.Array]) -> jax.Array:
    """Spelled as Optax spells it, so that XLA computes it once if the optimizer clips by it."""
    return jnp.sqrt(sum(jnp.sum((leaf.conj() * leaf).real) for leaf in leaves))


def _mean_over_shards(peers: Peers, statistics: Statistics, has_rows: jax.Array) -> Statistics:
    """Averages over the shards that used a row. Of a count, it takes the largest."""
    if not peers.axes:
        return statistics

    def mean(leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return peers.max(leaf)
        total, shards = peers.sum((jnp.where(has_rows, leaf, 0), has_rows.astype(leaf.dtype)))
        return total / jnp.maximum(shards, 1)

    return jax.tree.map(mean, statistics)
