"""The protocol of samplers, and what the verbs add to it.

A sampler's *state* is any pytree that helps it to draw. Checkpoints hold the sampler's own fields
and the raw priorities, so the state must follow from those.
"""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jreplay._base.peers import Peers, mark_varying
from jreplay._base.pytree import PyTree, Setting
from jreplay._base.records import Entries
from jreplay._kernels import Layout, put
from jreplay._samplers import subclasses
from jreplay._stores.ring import Ring

_TRIAL_BATCHES, _TRIAL_SIZE = 64, 4096
"""The draws from which `plot` estimates a law that only the user knows."""


class Draw(NamedTuple):
    """Arrays `[B]`, or scalars for all rows. A row that is not valid may hold anything else."""

    position: jax.Array
    valid: jax.Array
    probability: jax.Array
    weight: jax.Array


class Sampler(Setting, abc.ABC):
    """Decides which entries are drawn. For a law of your own, subclass it and write three methods.

    They are pure, and run under `jit`. They name entries by their *positions*: with `slots` in each
    stream, stream s has those from `s * slots` on. Each shard of a buffer numbers its own. The
    buffer adds the ids, marks any draw of an empty position as not valid, and works out the
    weights `(size * probability) ** -beta`, divided by the largest in the batch.

    Declare settings as annotated fields, as in a dataclass but with no decorator. Those of type
    `int`, `bool`, `str`, `tuple` or `Callable` are static, and the others may be traced. `beta` is
    0 unless you declare it, or pass it to `sample`. You can also extend `Prioritized`, and override
    its `refresh` or `draw`; every field that you add to it is traced.

    Examples:
        >>> class Clipped(jreplay.Sampler):
        ...     floor: float = 1.0
        ...
        ...     def init(self, size):
        ...         return jreplay.SumTree.empty(size)
        ...
        ...     def refresh(self, state, position, entries):
        ...         mass = jnp.maximum(entries.priority, self.floor)
        ...         return state.set(position, jnp.where(entries.valid, mass, 0))
        ...
        ...     def draw(self, state, key, count):
        ...         return state.draw(key, count)
        >>> buffer = jreplay.init(0, 10, sampler=Clipped())
        >>> buffer = jreplay.extend(buffer, jnp.arange(2), priority=jnp.array([0.1, 3.0]))
        >>> print(jnp.sort(jreplay.sample(buffer, key, 4).probability))
        [0.25 0.75 0.75 0.75]
    """

    _uses_priorities: ClassVar[bool] = True
    _uses_ages: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if cls._is_user_written():
            subclasses.declare_overrides(cls)
            cls._check_subclass()
        super().__init_subclass__()

    @abc.abstractmethod
    def init(self, size: int) -> PyTree:
        """Returns the state for so many positions, of which none can be drawn yet."""

    @abc.abstractmethod
    def refresh(self, state: PyTree, position: jax.Array, entries: Entries) -> PyTree:
        """Returns the state after it has taken note of what some positions hold now.

        It hears of each entry that becomes drawable, gets a priority or leaves. `load`, `resize`
        and `remove` build the state anew in one call, so it must depend on nothing else.

        Args:
            state: What `init` or the last call returned.
            position: `int32[K]`. Some may repeat, or lie past the end, so write to them with `set`.
            entries: One row for each position, without `age`. Give no chance to those that are not
                `valid`. Only the scores of `KeepBest` may be negative.
        """

    @abc.abstractmethod
    def draw(self, state: PyTree, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """Returns positions `[count]`, and the probability of each: 0 if there is none to draw."""

    @classmethod
    def _is_user_written(cls) -> bool:
        """Nothing is known of the order in which such a sampler draws its rows."""
        return not cls.__module__.startswith("jreplay.")

    @classmethod
    def _check_subclass(cls) -> None:
        """Runs before a user's class becomes a dataclass."""
        subclasses.declare_fields(cls, Sampler)

    @property
    def _normalizes_batch(self) -> bool:
        """Whether the largest weight in a batch is made 1."""
        return True

    def _checked(self) -> Self:
        """Returns the sampler with its settings validated and in their stored dtypes."""
        return subclasses.with_checked_fields(self)

    def _empty(self, ring: Ring, layout: Layout) -> PyTree:
        """The state of a ring of this shape with nothing to draw."""
        with layout.as_default():
            return subclasses.checked_state(self, self.init(ring.positions))

    def _refresh(
        self, state: PyTree, position: jax.Array, entries: Entries, *, is_update: bool
    ) -> PyTree:
        """`refresh`. In an update, all the entries could be drawn before and still can."""
        refreshed = self.refresh(state, position, subclasses.without_age(entries))
        return subclasses.checked_state(self, refreshed, like=state)

    def _initial_priority(self, state: PyTree, peers: Peers) -> jax.Array | None:
        """The priority of a new entry, if it is not the largest ever accepted."""
        return None

    def _masses(self, state: PyTree, ring: Ring, priority: jax.Array | None) -> jax.Array:
        """Numbers in proportion to the chances of all positions. Only the ready ones count."""
        keys = jax.random.split(jax.random.key(0), _TRIAL_BATCHES)
        position, chance = lax.map(lambda key: self._choose(state, ring, key, _TRIAL_SIZE), keys)
        zeros = mark_varying(jnp.zeros(ring.positions, jnp.float32), like=ring.held)
        return put(zeros, position, (chance > 0).astype(jnp.float32), "add")

    def _rewritten(self, state: PyTree) -> list[Any]:
        """The arrays of the state that every refresh writes anew, by design."""
        return []

    def _choose(
        self, state: PyTree, ring: Ring, key: jax.Array, size: int
    ) -> tuple[jax.Array, jax.Array]:
        """`draw`, with a chance of 0 wherever the user's law names what cannot be drawn."""
        drawn = self.draw(state, key, size)
        if not self._is_user_written():
            return drawn
        position, chance = subclasses.checked_draw(self, drawn, size)
        return position, jnp.where(ring.is_ready(position) & jnp.isfinite(chance), chance, 0)

    def _draw(
        self, state: PyTree, ring: Ring, key: jax.Array, size: int, beta: Any, peers: Peers
    ) -> Draw:
        position, chance = self._choose(state, ring, key, size)
        beta = getattr(self, "beta", 0.0) if beta is None else beta
        return weighted(position, chance, chance > 0, rarest_drawn(chance, peers), beta, peers)


class BuiltIn(Sampler):
    """One of the package's own. For speed, it may do without some of the public methods."""

    @classmethod
    def _check_subclass(cls) -> None:
        """Refuses a method that would never be called.

        No field becomes static, since the train states of such subclasses have a leaf for each.
        """
        for name in ("init", "refresh", "draw"):
            inherited = getattr(super(cls, cls), name)
            if name in vars(cls) and inherited is getattr(BuiltIn, name):
                raise TypeError(
                    f"{cls.__name__}.{name} would never be called, because the sampler that it "
                    "extends works without one. Subclass jreplay.Sampler or Prioritized."
                )

    def _lacks(self, name: str) -> TypeError:
        return TypeError(
            f"{type(self).__name__} works without the method {name}. Build a sampler of your own "
            "on SumTree or Prioritized."
        )

    def init(self, size: int) -> PyTree:
        raise self._lacks("init")

    def refresh(self, state: PyTree, position: jax.Array, entries: Entries) -> PyTree:
        raise self._lacks("refresh")

    def draw(self, state: PyTree, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        raise self._lacks("draw")


class Stateless(BuiltIn):
    """A sampler that ignores priorities, and draws from the ring's counters alone."""

    _uses_priorities: ClassVar[bool] = False

    def _empty(self, ring: Ring, layout: Layout) -> None:
        return None


def rarest_drawn(chance: jax.Array, peers: Peers) -> jax.Array:
    """The smallest positive chance in the batch, on any shard."""
    return peers.min(jnp.min(jnp.where(chance > 0, chance, jnp.inf)))


def weighted(
    position: jax.Array, chance: jax.Array, valid: jax.Array, unit: Any, beta: Any, peers: Peers
) -> Draw:
    """Returns the draw with importance weights, which are 1 at the chance `unit`."""
    # Dividing first keeps the power finite.
    weight = (jnp.where(valid, unit, 1) / jnp.where(valid, chance, 1)) ** beta
    return Draw(position, valid, chance / peers.count, weight)
