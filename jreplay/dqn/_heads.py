"""What a network says about an action: its value, or the distribution of its return.

A head works on *outcomes*: the network's output for one action, `[...]` or `[..., atoms]`. All
heads have the methods that `Scalar` describes.
"""

import dataclasses
import math
import numbers
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jreplay._base import checks
from jreplay.dqn._values import backup, wide_enough

LOSSES = {"huber": optax.huber_loss, "squared": optax.l2_loss}
_SLOPE = 1e-3


@dataclasses.dataclass(frozen=True)
class Scalar:
    """One value for each action. The priority is the TD error."""

    loss: str

    @property
    def _shape(self) -> tuple[int, ...]:
        """The shape of one outcome."""
        return ()

    def _mean(self, outcome: jax.Array) -> jax.Array:
        """The expected return, or `-inf` for an illegal action."""
        return outcome

    def _target(self, reward: jax.Array, discount: jax.Array, outcome: jax.Array) -> jax.Array:
        """What each row should predict, given the outcome of its next observation."""
        return backup(reward, discount, outcome)

    def _loss(self, outcome: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each row's loss and priority."""
        error = target - outcome
        return LOSSES[self.loss](error), error


@dataclasses.dataclass(frozen=True)
class Categorical:
    """The head of C51 (Bellemare et al., 2017): logits over evenly spaced returns.

    The target moves each atom `z` to `reward + discount * z`, and shares its probability between
    the two nearest atoms. The loss is the cross-entropy, and the priority the KL divergence.

    Args:
        atoms: How many returns. The network gives logits `[B, actions, atoms]`.
        low: The smallest return. A smaller target counts as this one.
        high: The largest return. A larger target counts as this one.

    Examples:
        >>> logits = nnx.LinearGeneral(4, (2, 51), rngs=nnx.Rngs(0))
        >>> learner = dqn.init(logits, optax.adam(1e-3), head=dqn.Categorical(51, 0, 10))
        >>> print(dqn.q_values(learner, jnp.zeros((1, 4))).round(3))
        [[5. 5.]]
    """

    atoms: int
    low: float
    high: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "atoms", checks.whole_number("atoms", self.atoms, least=2))
        for name in ("low", "high"):
            value = getattr(self, name)
            if not isinstance(value, numbers.Real):
                raise TypeError(f"{name} must be a Python number, got {value!r}.")
            object.__setattr__(self, name, float(value))
        if not -math.inf < self.low < self.high < math.inf:
            raise ValueError(
                f"low must be below high, and both finite, got {self.low} and {self.high}."
            )

    @property
    def _shape(self) -> tuple[int, ...]:
        return (self.atoms,)

    def _returns(self, like: jax.Array) -> jax.Array:
        returns = jnp.linspace(self.low, self.high, self.atoms, dtype=like.dtype)
        return jnp.expand_dims(returns, range(like.ndim - 1))

    def _mean(self, outcome: jax.Array) -> jax.Array:
        logits = outcome.astype(wide_enough(outcome))
        mean = jnp.sum(jax.nn.softmax(logits) * self._returns(logits), axis=-1)
        return jnp.where(jnp.isneginf(logits.max(axis=-1)), -jnp.inf, mean)

    def _target(self, reward: jax.Array, discount: jax.Array, outcome: jax.Array) -> jax.Array:
        moved = backup(reward[:, None], discount[:, None], self._returns(outcome))
        spacing = (self.high - self.low) / (self.atoms - 1)
        position = jnp.clip((moved - self.low) / spacing, 0, self.atoms - 1)
        # A dense `[B, from, to]` table of shares needs no scatter, and no special case for a return
        # that falls exactly on an atom.
        to = lax.broadcasted_iota(position.dtype, (1, 1, self.atoms), 2)
        share = jnp.maximum(1 - jnp.abs(position[:, :, None] - to), 0)
        # By default, accelerators would round the factors, and the shares would not sum to 1.
        return jnp.einsum("bf,bft->bt", jax.nn.softmax(outcome), share, precision="highest")

    def _loss(self, outcome: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_p = jnp.where(target > 0, jax.nn.log_softmax(outcome), 0)
        cross_entropy = -jnp.sum(target * log_p, axis=-1)
        entropy = -jnp.sum(target * jnp.log(jnp.where(target > 0, target, 1)), axis=-1)
        return cross_entropy, jnp.maximum(cross_entropy - entropy, 0)


@dataclasses.dataclass(frozen=True)
class Quantiles:
    """The head of QR-DQN (Dabney et al., 2018): the return's quantiles at `(i + 0.5) / number`.

    The loss is `|level - (error < 0)| * huber(error)`, averaged over the target's quantiles and
    summed over the predicted ones. It is also the priority.

    Args:
        number: How many quantiles. The network gives `[B, actions, number]`.

    Examples:
        >>> quantiles = nnx.LinearGeneral(4, (2, 32), rngs=nnx.Rngs(0))
        >>> learner = dqn.init(quantiles, optax.adam(1e-3), head=dqn.Quantiles(32))
        >>> dqn.q_values(learner, jnp.zeros((16, 4))).shape
        (16, 2)
    """

    number: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "number", checks.whole_number("number", self.number))

    @property
    def _shape(self) -> tuple[int, ...]:
        return (self.number,)

    def _mean(self, outcome: jax.Array) -> jax.Array:
        return jnp.mean(outcome.astype(wide_enough(outcome)), axis=-1)

    def _target(self, reward: jax.Array, discount: jax.Array, outcome: jax.Array) -> jax.Array:
        return backup(reward[:, None], discount[:, None], outcome)

    def _loss(self, outcome: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        error = target[:, None, :] - outcome[:, :, None]
        level = (lax.broadcasted_iota(error.dtype, (1, self.number, 1), 1) + 0.5) / self.number
        pairs = jnp.where(error < 0, 1 - level, level) * optax.huber_loss(error)
        loss = pairs.mean(axis=2).sum(axis=1)
        return loss, loss


@dataclasses.dataclass(frozen=True)
class Rescaled:
    """A head that predicts `h(x) = sign(x) * (sqrt(|x| + 1) - 1) + x / 1000` of each return x.

    This is the value rescaling of Pohlen et al. (2018), as R2D2 uses it.
    """

    head: Scalar | Quantiles

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.head._shape

    def _mean(self, outcome: jax.Array) -> jax.Array:
        return self.head._mean(_unscaled(outcome))

    def _target(self, reward: jax.Array, discount: jax.Array, outcome: jax.Array) -> jax.Array:
        target = self.head._target(reward, discount, _unscaled(outcome))
        return target / (jnp.sqrt(jnp.abs(target) + 1) + 1) + _SLOPE * target

    def _loss(self, outcome: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.head._loss(outcome, target)


def _unscaled(value: jax.Array) -> jax.Array:
    """The inverse of h. The usual formula subtracts near equals, and so loses digits."""
    value = value.astype(wide_enough(value))
    linear = 1 + 2 * _SLOPE
    # This solves `slope * d**2 + linear * d = |value|` for `d = sqrt(|x| + 1) - 1`.
    ratio = 2 / (linear + jnp.sqrt(linear**2 + 4 * _SLOPE * jnp.abs(value)))
    return jnp.where(jnp.isinf(value), value, value * ratio * (jnp.abs(value) * ratio + 2))


Head: TypeAlias = Scalar | Categorical | Quantiles | Rescaled
