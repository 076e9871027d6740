"""Steps from D4RL-style columns."""

import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.schema import FLAG
from jreplay._core.buffer import Buffer
from jreplay._io.datasets.columns import find_columns, opened
from jreplay._io.datasets.loader import Recording, load, rows_at_once, view_of
from jreplay._views.base import EpisodeView, View
from jreplay._views.hindsight import Hindsight


def from_arrays(columns: Mapping[str, Any] | str | os.PathLike[str], **init_options: Any) -> Buffer:
    """Returns a buffer that holds D4RL-style columns `[N, ...]`, one row per step, in order.

    An episode never borrows the next one's first observation. Without `next_observations`, a
    terminal step gets zeros as its `next_obs`; and the row of a timeout, like an unflagged last
    row, becomes the final observation of the step before it, with a warning. With them, an episode
    is also truncated wherever they do not continue into the next row, with a warning.

    Args:
        columns: A dict, an open `.npz` file, an HDF5 group, or the path of an `.npz` or HDF5 file.
            It needs `observations`, `actions`, `rewards`, `terminals`, and `timeouts` or
            `next_observations` or both. A column `extras` becomes `Step.extras`; others are not
            read. Flags are bools or 0/1 numbers. Flags, rewards and integer actions may be
            `[N, 1]`. All but the flags may be dicts of columns.
        **init_options: As in `init`. `view` defaults to `Transitions()`, and `capacity` to just
            enough; a smaller one is refused, except for a `Reservoir`. Each of the `streams`, by
            default one per shard, gets whole episodes.

    Examples:
        >>> buffer = jreplay.from_arrays({
        ...     "observations": [0.0, 1.0, 10.0], "next_observations": [1.0, 2.0, 11.0],
        ...     "actions": [0, 1, 0], "rewards": [0.0, 0.0, 1.0],
        ...     "terminals": [0, 0, 1], "timeouts": [0, 1, 0],
        ... })
        >>> print(jreplay.size(buffer), jreplay.contents(buffer).next_obs)
        3 [ 1.  2. 11.]
    """
    with opened(columns) as source:
        return load(_recording(find_columns(source), view_of(init_options)), init_options)


def _recording(columns: dict[str, PyTree], view: View) -> Recording:
    length = len(columns["terminals"].array)
    terminated = columns["terminals"].read(0, length)
    truncated = np.zeros(length, bool)
    if "timeouts" in columns:
        truncated = columns["timeouts"].read(0, length)
    obs, next_obs = columns["observations"], columns.get("next_observations")
    rows = np.arange(length)
    if next_obs is None:
        rows, truncated = _without_final_observations(terminated, truncated, view)
    elif isinstance(view, EpisodeView):  # Items stand alone, so their order says nothing.
        truncated = truncated | _unmarked_ends(obs, next_obs, terminated | truncated)

    fields = jax.tree.map(
        lambda column: column.field,
        Step(
            obs=obs,
            action=columns["actions"],
            reward=columns["rewards"],
            next_obs=obs,
            terminated=None,
            truncated=None,
            extras=columns.get("extras"),
        ),
    ).replace(terminated=FLAG, truncated=FLAG)

    def steps_at(row: np.ndarray) -> Step:
        def following(leaf: np.ndarray) -> np.ndarray:
            leaf[terminated[row]] = 0
            return leaf

        return Step(
            obs=_pick(obs, row),
            action=_pick(columns["actions"], row),
            reward=_pick(columns["rewards"], row),
            next_obs=jax.tree.map(following, _pick(obs, np.minimum(row + 1, length - 1)))
            if next_obs is None
            else _pick(next_obs, row),
            terminated=terminated[row],
            truncated=truncated[row],
            extras=_pick(columns.get("extras"), row),
        )

    def read(start: int, stop: int, most: int) -> Iterator[Step]:
        return (steps_at(rows[i : min(i + most, stop)]) for i in range(start, stop, most))

    return Recording(fields, (terminated | truncated)[rows], read)


def _pick(columns: PyTree, row: np.ndarray) -> PyTree:
    """Reads rising rows as one slice, which is what files are quick at."""
    return jax.tree.map(lambda column: column.read(row[0], row[-1] + 1)[row - row[0]], columns)


def _without_final_observations(
    terminated: np.ndarray, truncated: np.ndarray, view: View
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows that make a step, and the flags with each truncation one row earlier."""
    if isinstance(view, Hindsight) and terminated.any():
        raise ValueError(
            "Hindsight draws final observations as goals, and the data lacks those of its terminal "
            "steps. Add a column next_observations."
        )
    last = np.arange(len(terminated)) == len(terminated) - 1
    unknown = (truncated | last) & ~terminated
    if unknown.all():
        raise ValueError("No row is followed by its next observation. Add next_observations.")
    if unknown.any():
        warnings.warn(
            f"{unknown.sum()} of {len(unknown)} rows end an episode without terminating it, and "
            "their next observation is not in the data. Each serves as the final observation of "
            "the step before it; its action and reward are left out. To keep them, add a column "
            "next_observations.",
            stacklevel=4,
        )
    return np.flatnonzero(~unknown), truncated | (np.append(unknown[1:], False) & ~terminated)


def _unmarked_ends(obs: PyTree, next_obs: PyTree, marked: np.ndarray) -> np.ndarray:
    """Flags the unmarked rows that the next row, if there is one, does not continue."""
    length, jumps = len(marked), np.zeros_like(marked)
    pairs = list(zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs), strict=True))
    most = rows_at_once([column.field for pair in pairs for column in pair])
    for start in tqdm(range(0, length - 1, most), desc="Checking", leave=False):
        stop = min(start + most, length - 1)
        for present, promised in pairs:
            a, b = present.read(start + 1, stop + 1), promised.read(start, stop)
            differs = (a != b) & ((a == a) | (b == b))  # NaN continues into NaN.
            jumps[start:stop] |= differs.any(axis=tuple(range(1, a.ndim)))
    jumps &= ~marked
    if jumps.any():
        warnings.warn(
            f"In {jumps.sum()} of {length} rows, first in row {jumps.argmax()}, next_observations "
            "is not the next row's observation, yet no flag is set. These steps are stored as "
            "truncated. Mark them in timeouts or, if the rows are shuffled, use view=Items().",
            stacklevel=4,
        )
    jumps[-1] = not marked[-1]
    return jumps
