"""The view of windows of steps."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreplay._base import checks
from jreplay._base.pytree import PyTree, static
from jreplay._base.records import Sequence
from jreplay._base.schema import Shape
from jreplay._kernels import NOWHERE, Cursor, fetch_windows, first_true, index_where
from jreplay._stores.base import Store
from jreplay._stores.columns import rearranged
from jreplay._stores.tape import FIRST, ORIGIN, STEP, TERMINATED, TRUNCATED, Extent, Tape, has
from jreplay._views.base import EpisodeView, check_stack, check_window


class Sequences(EpisodeView):
    """Stores `Step`s and reads `Sequence`s: `burn_in` steps before a position and `length` from it.

    R2D2 is `Sequences(80, burn_in=40, stride=40)`. Whole episodes of up to `L` steps are
    `Sequences(L, stride=L)`. A window has one priority: the one given with the step at its
    position. It can be drawn once it is complete, and until any part of it is overwritten.

    Args:
        length: The steps from the position on. An episode's end pads the rest with zeros.
        burn_in: The steps before the position. An episode's start pads the rest with zeros.
        stride: Positions are every so many steps from an episode's start.
        cross_episodes: Run on through episode ends, in both directions, in place of padding.
            A final observation then appears as a masked step.
        stack: If set, each observation comes with the frames before it, as in `Transitions`.
        time_major: Return `data` as `[T, B, ...]`. The rest of the `Batch` still leads with `[B]`.
        pad: What a stack holds before the episode's start, as in `Transitions`.
        check_joins: As in `Transitions`.
        full: Draw only the windows without padding, which lie whole inside one episode, burn-in
            included. A shorter episode gives none.

    Examples:
        >>> buffer = jreplay.init(step, 100, view=jreplay.Sequences(2, burn_in=1))
        >>> buffer = jreplay.add(jreplay.add(buffer, step), step.replace(obs=step.next_obs))
        >>> window = jreplay.sample(buffer, key, 1).data
        >>> print(window.mask, window.first)
        [[False  True  True]] [[False  True False]]
    """

    length: int = dataclasses.field(kw_only=False, metadata={"static": True})
    burn_in: int = static(default=0)
    stride: int = static(default=1)
    cross_episodes: bool = static(default=False)
    stack: int | None = static(default=None)
    time_major: bool = static(default=False)
    pad: str = static(default="zero")
    check_joins: bool = static(default=True)
    full: bool = static(default=False)

    def _checked(self) -> Self:
        view = super()._checked()
        if checks.switch("full", self.full) and self.cross_episodes:
            raise ValueError(
                "full keeps windows inside one episode, and cross_episodes lets them leave it. "
                "Set one of them."
            )
        return view.replace(
            length=check_window("length", self.length),
            burn_in=check_window("burn_in", self.burn_in, least=0),
            stride=checks.whole_number("stride", self.stride, most=2**28),
            cross_episodes=checks.switch("cross_episodes", self.cross_episodes),
            time_major=checks.switch("time_major", self.time_major),
            full=bool(self.full),
            **check_stack(self.stack, self.pad),
        )

    @property
    def _batch_axis(self) -> int:
        return int(self.time_major)

    @property
    def _window(self) -> Shape:
        return (self.burn_in + self.length,)

    @property
    def _shows_episode_starts(self) -> bool:
        return True

    def _extent(self) -> Extent:
        frames = self.stack or 1
        return Extent(
            self.length, self.burn_in, frames, self.stride, self.cross_episodes, self.full
        )

    def _locate(self, store: Store, position: jax.Array) -> tuple[Cursor, jax.Array, jax.Array]:
        """Returns the windows' observations `[B, T + 1]`, their flat rows, and the steps' marks."""
        assert isinstance(store, Tape)
        cursor = store.cursor(position)
        window, distance = cursor.span(-self.burn_in, self.burn_in + self.length + 1)
        row = window.indices()
        marks = fetch_windows(store.marks, row)
        starts = has(marks[:, self.burn_in : 0 : -1], ORIGIN if self.cross_episodes else FIRST)
        inside = -distance <= first_true(starts)[:, None]
        if not self.cross_episodes:
            inside &= distance <= first_true(~has(marks[:, self.burn_in : -1], STEP))[:, None]
        row = index_where(inside, row)
        return window.only(inside), row, jnp.where(inside, marks, 0)[:, :-1]

    def _rows(self, store: Store, position: jax.Array) -> jax.Array:
        _, row, marks = self._locate(store, position)
        return jnp.where(has(marks, STEP), row[:, :-1], NOWHERE)

    def _read(self, store: Store, position: jax.Array, key: jax.Array) -> Sequence:
        assert isinstance(store, Tape)
        window, row, marks = self._locate(store, position)

        def steps(rows: PyTree) -> PyTree:
            return jax.tree.map(lambda leaf: rearranged(lambda x: x[:, :-1], leaf), rows)

        # A final observation's row has no step, and holds zeros in every other column.
        action, extras = steps(store.other.read(row, windows=True))
        sequence = Sequence(
            obs=store.obs.read(row, windows=True)
            if self.stack is None
            else store.observe(window, self.stack, self.pad),
            action=action,
            reward=steps(store.reward.read(row, windows=True)),
            terminated=has(marks, TERMINATED),
            truncated=has(marks, TRUNCATED),
            first=has(marks, FIRST),
            mask=has(marks, STEP),
            extras=extras,
        )
        if not self.time_major:
            return sequence
        return jax.tree.map(lambda leaf: rearranged(lambda x: x.swapaxes(0, 1), leaf), sequence)


def sequence_priority(
    td_error: ArrayLike, mask: ArrayLike, *, eta: ArrayLike = 0.9, axis: int = -1
) -> jax.Array:
    """Returns R2D2's priority, `eta * max|error| + (1 - eta) * mean|error|`, over unmasked steps.

    From Kapturowski et al. (2019). A window without unmasked steps gets 0.

    Args:
        td_error: `[B, T]`. Masked entries may hold anything, even NaN.
        mask: `[B, T]`, true for the steps that count. Leave the burn-in out of both.
        eta: The share of the maximum, from 0 to 1.
        axis: The time axis: pass 0 with `time_major=True`.

    Returns:
        `float32[B]`, for `update`.

    Examples:
        >>> errors, mask = jnp.array([[1.0, -3.0, 9.0]]), jnp.array([[True, True, False]])
        >>> print(jreplay.sequence_priority(errors, mask, eta=0.5))
        [2.5]
    """
    share = checks.real_number("eta", eta, most=1)
    errors, counts = jnp.asarray(td_error).astype(jnp.float32), jnp.asarray(mask).astype(bool)
    if errors.shape != counts.shape:
        raise ValueError(
            f"mask must have the shape of td_error, {errors.shape}, got {counts.shape}. "
            "If the errors leave out the burn-in, slice the mask in the same way."
        )
    size = jnp.where(counts, jnp.abs(errors), 0)
    mean = size.sum(axis) / jnp.maximum(counts.astype(jnp.float32).sum(axis), 1)
    return share * size.max(axis) + (1 - share) * mean
