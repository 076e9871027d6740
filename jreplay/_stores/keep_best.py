"""Eviction by priority."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base import checks
from jreplay._base.peers import mark_varying
from jreplay._base.pytree import static
from jreplay._kernels import NOWHERE, Tournament, count, iota
from jreplay._stores.eviction import NO_SCORE, Rule, UnorderedRule, WhenFull
from jreplay._stores.ring import Ring, WriteResult
from jreplay._stores.saved import elsewhere, per_slot


class KeepBest(WhenFull):
    """Each stream keeps its items of highest priority. Needs the `Items` view.

    In a full stream, a new item replaces the lowest if its own priority is higher. Otherwise
    `stats` counts it as rejected. `update` changes an item's priority, under every sampler. A new
    item whose priority is NaN or infinite stands lowest.

    Args:
        by: What your priorities are, which you must say. With `"error"`, they count by their
            absolute values, as everywhere else. With `"score"`, such as a return or a regret,
            -10 beats -200, also in the ranks of `Ranked`. Every new item then needs its score, and
            `Prioritized` is refused. `update` writes new scores; `dqn.update` leaves them alone.

    Examples:
        >>> priority = jnp.array([5.0, -2, -9, 0])
        >>> for by in ("score", "error"):
        ...     buffer = jreplay.init(0, 2, when_full=jreplay.KeepBest(by=by))
        ...     print(jreplay.contents(jreplay.extend(buffer, jnp.arange(4), priority=priority)))
        [0 3]
        [0 2]
    """

    by: str | None = static(default=None)

    _has_look_alike: ClassVar[bool] = True

    @property
    def _name(self) -> str:
        return repr(self)

    def _checked(self) -> Self:
        if self.by is None:
            raise ValueError(
                "KeepBest cannot tell whether a priority of -9 is better or worse than 1. Write "
                'KeepBest(by="score") to keep the highest, as for returns, or KeepBest(by="error") '
                "to keep the largest in absolute value, as for TD errors."
            )
        return self.replace(by=str(checks.one_of("by", self.by, "score", "error")))

    def _rule(self, stream: jax.Array, slots: int) -> Rule:
        return KeepBestRule(
            writes=jnp.zeros(len(stream) * slots, jnp.uint32),
            standing=Tournament.of(jnp.full((len(stream), slots), NO_SCORE, jnp.float32)),
            is_by_score=self.by == "score",
        )


BY_SCORE, BY_ERROR = KeepBest(by="score")._name, KeepBest(by="error")._name


class KeepBestRule(UnorderedRule):
    """The rule of `KeepBest`."""

    writes: jax.Array = per_slot("writes")
    standing: Tournament = elsewhere()
    is_by_score: bool = static()

    uses_priorities: ClassVar[bool] = True

    @property
    def has_scores(self) -> bool:
        return self.is_by_score

    def admit(
        self, ring: Ring, mask: jax.Array, priority: jax.Array | None
    ) -> tuple[Self, Ring, WriteResult]:
        assert priority is not None
        stream = ring.stream_of(ring.starts())

        def offer(carry: Any, item: Any) -> Any:
            (standing, held), (is_offered, priority) = carry, item
            lowest_slot, lowest = standing.least(stream)
            has_room = held < ring.slots
            wins = is_offered & (has_room | (priority > lowest))
            slot = jnp.where(wins, jnp.where(has_room, held, lowest_slot), NOWHERE)
            held += (wins & has_room).astype(jnp.int32)
            return (standing.set(stream, slot, priority), held), slot

        start = mark_varying((self.standing, ring.held), like=mask)
        (standing, held), slot = lax.scan(offer, start, (mask, priority))
        rule, written = self.replace(standing=standing).placed(ring, slot)
        return (
            rule,
            ring.replace(held=held),
            written._replace(rejected=count(mask & ~written.admitted)),
        )

    def reprioritized(self, ring: Ring, position: jax.Array, priority: jax.Array) -> Self:
        stream = ring.stream_of(position)
        slot = jnp.where(position == NOWHERE, NOWHERE, position - stream * ring.slots)
        return self.replace(standing=self.standing.set(stream, slot, priority))

    def reindexed(self, ring: Ring, priority: jax.Array | None) -> Self:
        assert priority is not None
        return self.replace(standing=Tournament.of(_standing(ring, priority)))

    def survivors(self, ring: Ring, priority: jax.Array | None, slots: int) -> jax.Array | None:
        assert priority is not None
        if slots >= ring.slots:
            return None
        # Empty slots come last, so a tie goes to one that is held.
        best_first = jnp.argsort(-_standing(ring, priority), axis=1, stable=True)
        return jnp.argsort(best_first, axis=1) < slots

    def check_deal(self, dropped: int) -> None:
        raise ValueError(
            "Each stream of a KeepBest buffer holds the best of its own items, so they cannot move "
            "to other streams. Make a new buffer, and extend it with the contents and priorities "
            "of this one."
        )

    def check_pop(self) -> None:
        raise ValueError(
            "pop takes the oldest items, but KeepBest keeps no order. Use remove, or "
            "when_full=Reject() for a queue."
        )


def _standing(ring: Ring, priority: jax.Array) -> jax.Array:
    is_held = iota(ring.slots)[None] < ring.held[:, None]
    return jnp.where(is_held, priority.reshape(is_held.shape), NO_SCORE)
