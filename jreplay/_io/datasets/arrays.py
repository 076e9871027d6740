"""Steps from columns with one row per step."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.schema import FLAG, Field
from jreplay._core.buffer import Buffer
from jreplay._io.datasets.columns import FLAGS, find_columns
from jreplay._io.datasets.ends import Ends, read_ends
from jreplay._io.datasets.layouts import as_plain_columns
from jreplay._io.datasets.loader import Recording, load, rows_at_once, sweep, view_of
from jreplay._io.datasets.other_ends import check_other_ends
from jreplay._io.datasets.rows import Column
from jreplay._io.datasets.sources import opened
from jreplay._io.datasets.warn import NonFinite, warn
from jreplay._views.base import EpisodeView, View
from jreplay._views.hindsight import Hindsight


def from_arrays(columns: Mapping[str, Any] | str | os.PathLike[str], **init_options: Any) -> Buffer:
    """Returns a buffer that holds D4RL-style columns `[N, ...]`, one row per step, in order.

    An episode never borrows the next one's first observation. Without `next_observations`, a
    terminal step gets zeros as its `next_obs`; and the row of a timeout, like an unflagged last
    row, becomes the final observation of the step before it, with a warning. With them, an episode
    is also truncated wherever they do not continue into the next row, with a warning.

    It also reads the layouts of OGBench (`masks`, `valids`), d3rlpy (`episode_terminals`, or a file
    of episodes) and robomimic (`data/demo_N`). Any other column that bears on episode ends must
    agree with the flags. Rewards and observations that are not finite get a warning.

    Args:
        columns: A dict, an Arrow table, an open `.npz` file, an HDF5 group, or the path of an
            `.npz` or HDF5 file. It needs `observations`, `actions`, `rewards`, `terminals`, and
            `timeouts` or `next_observations` or both. A column `extras` becomes `Step.extras`;
            others are not stored. Flags are bools or 0/1 numbers. Flags, rewards and integer
            actions may be `[N, 1]`. All but the flags may be dicts of columns.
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
        return load_steps(as_plain_columns(source), init_options)


def load_steps(
    source: Mapping[str, Any], options: dict[str, Any], runs: int = 1, hint: str = ""
) -> Buffer:
    """Loads columns that hold so many runs of equal length, one after the other.

    `hint` is added to the messages that ask for other flags.
    """
    view, columns = view_of(options), find_columns(source)
    length = len(columns["terminals"].array)
    bounds = np.arange(runs + 1) * (length // runs)
    ends = _find_ends(source, columns, view, bounds, hint)
    rows, truncated = np.arange(length), ends.truncated
    if "next_observations" not in columns:
        rows, truncated = _without_final_observations(ends, view)
    zeros = np.broadcast_to(np.float32(0), length)
    rewards = columns.get("rewards", Column("rewards", zeros, Field((), zeros.dtype)))
    obs, non_finite = columns["observations"], NonFinite()

    def watched(tree: PyTree, row: np.ndarray) -> PyTree:
        def take(column: Column) -> np.ndarray:
            values = column.take(row)
            non_finite.check(column.name, values, lambda i: f"row {row[i]}")
            return values

        return jax.tree.map(take, tree)

    def next_obs(row: np.ndarray) -> PyTree:
        if "next_observations" in columns:
            return watched(columns["next_observations"], row)
        following = watched(obs, np.where(ends.last[row], row, row + 1))
        for leaf in jax.tree.leaves(following):
            leaf[ends.last[row]] = 0
        return following

    def read(steps: np.ndarray) -> Step:
        row = rows[steps]
        return Step(
            obs=watched(obs, row),
            action=_take(columns["actions"], row),
            reward=watched(rewards, row),
            next_obs=next_obs(row),
            terminated=ends.terminated[row],
            truncated=truncated[row],
            extras=_take(columns.get("extras"), row),
        )

    fields = jax.tree.map(
        lambda column: column.field,
        Step(
            obs=obs,
            action=columns["actions"],
            reward=rewards,
            next_obs=obs,
            terminated=None,
            truncated=None,
            extras=columns.get("extras"),
        ),
    ).replace(terminated=FLAG, truncated=FLAG)
    closes = (ends.terminated | truncated)[rows]
    buffer = load(
        Recording(fields, len(rows), read, closes, np.searchsorted(rows, bounds)), options
    )
    non_finite.warn()
    return buffer


def _take(columns: PyTree, rows: np.ndarray) -> PyTree:
    return jax.tree.map(lambda column: column.take(rows), columns)


def _find_ends(
    source: Mapping[str, Any], columns: dict[str, PyTree], view: View, bounds: np.ndarray, hint: str
) -> Ends:
    """Reads the flags, adds the ends that they leave out, and checks the other columns."""
    obs, next_obs = columns["observations"], columns.get("next_observations")
    flags = {name: columns[name].whole() for name in FLAGS if name in columns}
    ends = read_ends(
        flags, has_rewards="rewards" in columns, has_next=next_obs is not None, hint=hint
    )
    # Items that bring their own next observation stand alone, so their order says nothing.
    is_ordered = next_obs is None or isinstance(view, EpisodeView)
    jumps, stops = np.zeros((2, len(ends.last)), bool)
    stops[bounds[1:] - 1] = is_ordered
    marked = ends.terminated | ends.truncated
    if is_ordered and next_obs is not None:
        jumps = _jumps(obs, next_obs, bounds) & ~marked & ~stops
    cuts = jumps | (stops & ~marked)
    ends = ends._replace(truncated=ends.truncated | cuts, last=ends.last | jumps | stops)
    check_other_ends(source, columns.keys() - flags.keys(), ends, is_ordered=is_ordered, hint=hint)
    if jumps.any():
        warn(
            f"In {jumps.sum()} of {len(jumps)} rows, first in row {jumps.argmax()}, "
            "next_observations is not the next row's observation, yet no flag is set. These steps "
            "are stored as truncated. Mark them in timeouts or, if the rows are shuffled, use "
            "view=Items()."
        )
    return ends


def _without_final_observations(ends: Ends, view: View) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows that make a step, and the flags with each truncation one row earlier."""
    if isinstance(view, Hindsight) and (ends.terminated & ends.last).any():
        raise ValueError(
            "Hindsight draws final observations as goals, and the data lacks those of its terminal "
            "steps. Add a column next_observations."
        )
    unknown = ends.last & ~ends.terminated
    if unknown.all():
        raise ValueError("No row is followed by its next observation. Add next_observations.")
    if lost := np.count_nonzero(unknown & ~ends.final):
        warn(
            f"{lost} of {len(unknown)} rows end an episode without terminating it, and their next "
            "observation is not in the data. Each serves as the final observation of the step "
            "before it; its action and reward are left out. To keep them, add a column "
            "next_observations."
        )
    earlier = np.append(unknown[1:], False) & ~ends.terminated
    return np.flatnonzero(~unknown), ends.truncated | earlier


def _jumps(obs: PyTree, next_obs: PyTree, bounds: np.ndarray) -> np.ndarray:
    """Flags the rows whose next observation is not the next row's observation."""
    jumps = np.zeros(bounds[-1], bool)
    pairs = list(zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs), strict=True))
    most = max(rows_at_once([x.field for pair in pairs for x in pair]) // (len(bounds) - 1), 1)
    chunks = tqdm(sweep(bounds, most), "Checking", -(-int(bounds[1]) // most), leave=False)
    for rows, _ in chunks:
        for present, promised in pairs:
            a, b = present.take(np.minimum(rows + 1, len(jumps) - 1)), promised.take(rows)
            differs = (a != b) & ((a == a) | (b == b))  # NaN continues into NaN.
            jumps[rows] |= differs.any(axis=tuple(range(1, a.ndim)))
    return jumps
