"""What users write to a buffer, and what they read from one."""

from typing import ClassVar

import jax

from jreplay._base.pytree import Node, PyTree


class Step(Node):
    """One step of an environment: what the views of episodes, such as `Transitions`, store.

    Leaves are `[*streams, ...]` for `add` and `[T, *streams, ...]` for `extend`.

    Attributes:
        obs: The observation that the action was chosen from. Any pytree.
        action: The action taken. Any pytree.
        reward: The reward received. Any pytree.
        next_obs: The true next observation. At an episode's end this is the final observation,
            not the one after the reset.
        terminated: The episode reached a terminal state. One flag per stream.
        truncated: The episode was cut short, as by a time limit. One flag per stream.
        extras: Anything else that belongs to `obs`, such as a recurrent state.

    Examples:
        >>> step = jreplay.Step(
        ...     obs=jnp.zeros(4), action=0, reward=1.0, next_obs=jnp.ones(4),
        ...     terminated=False, truncated=False,
        ... )
        >>> step.replace(reward=0.5).reward
        0.5
    """

    obs: PyTree
    action: PyTree
    reward: PyTree
    next_obs: PyTree
    terminated: PyTree
    truncated: PyTree
    extras: PyTree = None


class Transition(Node):
    """What `Transitions` reads. The target is always `reward + discount * value(next_obs)`.

    Attributes:
        obs: `[B, ...]`, or `[B, stack, ...]` with stacked frames.
        action: `[B, ...]`, of the window's first step.
        reward: `[B, ...]`, the discounted sum over the window.
        discount: `[B]`, `gamma**steps`, or 0 if the episode terminated in the window.
        next_obs: The observation after the window, shaped like `obs`.
        steps: `int32[B]`, the length of the window: `n`, or less at an episode's end.
        extras: `[B, ...]`, of the window's first step.

    Examples:
        >>> buffer = jreplay.init(step, 100, view=jreplay.Transitions(n=2, gamma=0.5))
        >>> buffer = jreplay.add(jreplay.add(buffer, step), step.replace(obs=step.next_obs))
        >>> transition = jreplay.sample(buffer, key, 1).data
        >>> print(transition.reward, transition.discount, transition.steps)
        [1.5] [0.25] [2]
    """

    obs: PyTree
    action: PyTree
    reward: PyTree
    discount: jax.Array
    next_obs: PyTree
    steps: jax.Array
    extras: PyTree = None


class HindsightTransition(Transition):
    """What `Hindsight` reads: a `Transition` and a later observation of its episode.

    Attributes:
        future_obs: `[B, ...]`, shaped like `obs`.
        future_steps: `int32[B]`, the steps from `obs` to `future_obs`, at least 1.

    Examples:
        >>> buffer = jreplay.add(jreplay.init(step, 100, view=jreplay.Hindsight(10)), step)
        >>> print(jreplay.sample(buffer, key, 1).data.future_steps)
        [1]
    """

    future_obs: PyTree
    future_steps: jax.Array


class Sequence(Node):
    """What `Sequences` reads: windows of `T = burn_in + length` steps, padded with zeros.

    Attributes:
        obs: `[B, T + 1, ...]`, or `[B, T + 1, stack, ...]`. Step `t` leads from `obs[:, t]` to
            `obs[:, t + 1]`.
        action: `[B, T, ...]`.
        reward: `[B, T, ...]`.
        terminated: `bool[B, T]`.
        truncated: `bool[B, T]`.
        first: `bool[B, T]`, true at an episode's first step: reset recurrent state there.
        mask: `bool[B, T]`, true for real steps, those of the burn-in included.
        extras: `[B, T, ...]`.

    Examples:
        >>> buffer = jreplay.init(step, 100, view=jreplay.Sequences(3))
        >>> buffer = jreplay.add(buffer, step.replace(terminated=True))
        >>> window = jreplay.sample(buffer, key, 1).data
        >>> print(window.obs.shape, window.mask)
        (1, 4, 4) [[ True False False]]
    """

    obs: PyTree
    action: PyTree
    reward: PyTree
    terminated: jax.Array
    truncated: jax.Array
    first: jax.Array
    mask: jax.Array
    extras: PyTree = None


class Chunk(Node):
    """What `Chunks` reads. A critic's target is `reward + discount * value(next_obs)`.

    Attributes:
        obs: `[B, history, ...]`, oldest first. The episode's first one fills what came before it.
        action: `[B, length, ...]`. Past the episode's end, its last action repeats.
        reward: `[B, ...]`, the discounted sum over the chunk.
        discount: `[B]`, `gamma**steps`, or 0 if the episode terminated in the chunk.
        next_obs: The observations after the chunk, shaped like `obs`.
        mask: `bool[B, length]`, true for the actions that were taken.
        steps: `int32[B]`, how many those are.
        extras: `[B, ...]`, of the chunk's first step.

    Examples:
        >>> buffer = jreplay.init(step, 100, view=jreplay.Chunks(2, gamma=0.5))
        >>> buffer = jreplay.add(jreplay.add(buffer, step), step.replace(obs=step.next_obs))
        >>> chunk = jreplay.sample(buffer, key, 1).data
        >>> print(chunk.action.shape, chunk.reward, chunk.discount)
        (1, 2) [1.5] [0.25]
    """

    obs: PyTree
    action: PyTree
    reward: PyTree
    discount: jax.Array
    next_obs: PyTree
    mask: jax.Array
    steps: jax.Array
    extras: PyTree = None

    _has_look_alike: ClassVar[bool] = True


class Batch(Node):
    """What `sample`, `read` and `pop` return. Leaves lead with `[B]`, but for time-major `data`.

    Attributes:
        data: What the view read. All zeros in rows that are not valid.
        id: Opaque. Hand it, or any rows of it, to `update`, `read` or `rewrite`.
        stream: `int32[B]`, the flat index of the stream that wrote the row.
        probability: `float32[B]`, the chance of this draw.
        weight: `float32[B]`, the importance weight: multiply each row's loss by it.
        valid: `bool[B]`, false where there was nothing to draw. Weight and probability are 0 there.

    Examples:
        >>> batch = jreplay.sample(jreplay.init(0.0, 10), key, 2)
        >>> print(batch.valid, batch.weight)
        [False False] [0. 0.]
    """

    data: PyTree
    id: jax.Array
    stream: jax.Array
    probability: jax.Array
    weight: jax.Array
    valid: jax.Array


class Entries(Node):
    """What `entries` returns. Rows that are not valid hold zeros.

    Attributes:
        id: Opaque, like `Batch.id`. Hand any rows of it to `read`, `rewrite` or `update`.
        stream: `int32[N]`, the flat index of the stream that wrote the entry.
        age: `int32[N]`, the entries written to that stream since: 0 is the newest. None under a
            `Reservoir` or `KeepBest`, which keep no order.
        priority: `float32[N]`, the absolute error or `KeepBest`'s score; 1 if none is kept.
        valid: `bool[N]`, true for the entries that can be drawn now.

    Examples:
        >>> entries = jreplay.entries(jreplay.extend(jreplay.init(0, 3), jnp.arange(2)))
        >>> print(entries.valid, entries.age)
        [ True  True False] [1 0 0]
    """

    id: jax.Array
    stream: jax.Array
    age: jax.Array | None
    priority: jax.Array
    valid: jax.Array


class Stats(Node):
    """What `stats` returns. The counts run from `init` and stop at `2**31 - 1`.

    Attributes:
        size: `int32[]`, as `size` gives it.
        max_priority: `float32[]`, the priority that a new item gets by default. Scores have none.
        stale_ids: `int32[]`, rows of `update` or `rewrite` ignored because their item had left.
        nonfinite_priorities: `int32[]`, NaN or infinite priorities ignored.
        misfits: `int32[]`, steps that did not join the open episode and so began a new one, and
            items left out because a traced number did not fit its field.
        rejected: `int32[]`, items that a full `Reject` or `KeepBest` buffer refused.

    Examples:
        >>> buffer = jreplay.init(0.0, 10, sampler=jreplay.Prioritized())
        >>> buffer = jreplay.add(buffer, 1.0, priority=jnp.nan)
        >>> print(jreplay.stats(buffer).nonfinite_priorities)
        1
    """

    size: jax.Array
    max_priority: jax.Array
    stale_ids: jax.Array
    nonfinite_priorities: jax.Array
    misfits: jax.Array
    rejected: jax.Array
