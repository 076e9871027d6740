"""The view of n-step transitions."""

from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.pytree import static
from jreplay._base.records import Transition
from jreplay._kernels import Cursor
from jreplay._stores.base import Store
from jreplay._stores.tape import TERMINATED, Extent, Tape, has
from jreplay._views.base import EpisodeView, check_discount, check_stack, check_window


class NStepView(EpisodeView):
    """What `Transitions` and `Hindsight` share."""

    if TYPE_CHECKING:  # Each view declares them, so that its fields keep their order.
        n: int = 1
        gamma: ArrayLike = 0.99
        stack: int | None = None
        pad: str = "zero"

    def _checked(self) -> Self:
        if checks.is_traced(self.n):
            raise TypeError(
                f"The n of {type(self).__name__} sets array shapes, so it cannot be traced. To "
                "sweep n, give the view the largest, and pass the traced one to sample(..., n=n)."
            )
        view = super()._checked()
        return view.replace(
            n=check_window("n", self.n),
            gamma=check_discount("gamma", self.gamma),
            **check_stack(self.stack, self.pad),
        )

    def _check_overrides(self, n: Any, gamma: Any) -> dict[str, Any]:
        overrides = {} if gamma is None else {"gamma": check_discount("gamma", gamma)}
        if checks.is_traced(n):
            overrides["n"] = checks.traced_integer("n", n)
        elif n is not None:
            if (number := checks.whole_number("n", n)) > self.n:
                raise ValueError(
                    f"n must be at most the view's n={self.n}, got {n}: a step waits only for so "
                    "many more. Give the view the largest n that you will use, or give it to "
                    "dqn.init if the learner has a carry."
                )
            overrides["n"] = np.int32(number)
        return overrides

    def _can_read(self, **overrides: Any) -> jax.Array | None:
        if (n := overrides.get("n")) is None:
            return None
        return (n >= 1) & (n <= min(self.n, jnp.iinfo(n.dtype).max))

    def _extent(self) -> Extent:
        return Extent(ahead=self.n, frames=self.stack or 1)


class Transitions(NStepView):
    """Stores `Step`s and reads n-step `Transition`s.

    A window of `k <= n` steps stops at its episode's end. Its reward is
    `r[0] + gamma * r[1] + ... + gamma**(k - 1) * r[k - 1]`, and its discount is `gamma**k`, or 0 if
    it terminated. A step can be drawn once its window is complete.

    Args:
        n: The steps in a window.
        gamma: The discount, from 0 to 1. May be traced.
        stack: If set, observations come as `[B, stack, ...]`: the oldest frame first. Add
            single frames; each is stored once.
        pad: What a stack holds before the episode's start: `"zero"`, or with `"reset"` the
            episode's first frame, as Gymnasium's `FrameStackObservation` gives by default.
        check_joins: A step whose `obs` is not the `next_obs` before it starts a new episode, and
            the earlier one is truncated. With False, that `obs` replaces the `next_obs`.

    Examples:
        >>> buffer = jreplay.init(step, 100, view=jreplay.Transitions(n=3, gamma=0.5, stack=2))
        >>> buffer = jreplay.add(buffer, step.replace(truncated=True))
        >>> transition = jreplay.sample(buffer, key, 1).data
        >>> print(transition.obs.shape, transition.steps, transition.discount)
        (1, 2, 4) [1] [0.5]
    """

    n: int = static(default=1)
    gamma: ArrayLike = 0.99
    stack: int | None = static(default=None)
    pad: str = static(default="zero")
    check_joins: bool = static(default=True)

    def _read(
        self, store: Store, position: jax.Array, key: jax.Array, n: Any = None, gamma: Any = None
    ) -> Transition:
        assert isinstance(store, Tape)
        view = self if gamma is None else self.replace(gamma=gamma)
        return read_transition(store, store.cursor(position), view, n)


def read_transition(
    tape: Tape, cursor: Cursor, view: NStepView, most_steps: jax.Array | None = None
) -> Transition:
    """Reads the windows that start at rows `[B]`."""
    n, gamma = view.n, jnp.asarray(view.gamma)
    if n == 1:
        steps, last = cursor.valid.astype(jnp.int32), cursor
        reward, discount = tape.reward.read(cursor.flat()), gamma
    else:
        steps = tape.steps_from(cursor, n)
        if most_steps is not None:
            steps = jnp.minimum(steps, most_steps.astype(jnp.int32))
        last = cursor.moved(steps - 1)
        window, distance = cursor.span(0, n)
        rewards = tape.reward.read(window.only(distance < steps[:, None]).flat())
        # The gradient of `0 ** 0` is NaN, so the first power is written out.
        powers = jnp.pad(
            gamma ** jnp.arange(1, n + 1, dtype=gamma.dtype), (1, 0), constant_values=1
        )
        reward = jax.tree.map(lambda leaf: _discounted_sum(leaf, powers[:n]), rewards)
        discount = powers[steps]
    continues = cursor.valid & ~has(tape.marks_at(last), TERMINATED)
    precise = any(leaf.dtype == jnp.float64 for leaf in jax.tree.leaves(reward))
    action, extras = tape.other.read(cursor.flat())
    return Transition(
        obs=tape.observe(cursor, view.stack, view.pad),
        action=action,
        reward=reward,
        discount=jnp.where(continues, discount, 0).astype(gamma.dtype if precise else jnp.float32),
        next_obs=tape.observe(last.moved(1), view.stack, view.pad),
        steps=steps,
        extras=extras,
    )


def _discounted_sum(rewards: jax.Array, powers: jax.Array) -> jax.Array:
    """Sums `[B, n, ...]` over n. Integers, and floats that might overflow, become float32."""
    has_range = jnp.issubdtype(rewards.dtype, jnp.inexact) and jnp.finfo(rewards.dtype).maxexp > 100
    result = rewards.dtype if has_range else jnp.dtype("float32")
    working = result if result.itemsize >= 4 else jnp.float32
    weights = powers.astype(working).reshape(1, -1, *(1,) * (rewards.ndim - 2))
    return jnp.sum(rewards.astype(working) * weights, axis=1).astype(result)
