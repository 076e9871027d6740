"""Steps from columns with one row per step."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jreplay._base import checks, joins
from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.schema import FLAG, Field
from jreplay._base.warn import warn
from jreplay._core.buffer import Buffer
from jreplay._datasets.columns import find_columns
from jreplay._datasets.ends import Ends, flag_names, read_ends
from jreplay._datasets.finite import NonFinite, check_rewards
from jreplay._datasets.layouts import Table, as_table
from jreplay._datasets.loader import Recording, load, rows_at_once, streams_of, sweep, view_of
from jreplay._datasets.other_ends import check_other_ends
from jreplay._datasets.rows import Column
from jreplay._datasets.sources import opened
from jreplay._views.base import EpisodeView, View
from jreplay._views.hindsight import Hindsight


def from_arrays(
    columns: Mapping[str, Any] | str | os.PathLike[str],
    *,
    layout: str | None = None,
    **init_options: Any,
) -> Buffer:
    """Returns a buffer that holds D4RL-style columns `[N, ...]`, one row per step, in order.

    An episode never borrows the next one's first observation. Without `next_observations`, a
    terminal step gets zeros as its `next_obs`; and the row of a timeout, like an unflagged last
    row, becomes the final observation of the step before it. With them, an episode is also
    truncated wherever they do not continue into the next row, as in `extend`.

    It also reads d3rlpy's data (`episode_terminals`, or a file of episodes) and robomimic's
    (`data/demo_N`). Any other column that bears on episode ends must agree with the flags, and
    rewards must be finite.

    Args:
        columns: A dict, an Arrow table, an open `.npz` file, an HDF5 group, or the path of an
            `.npz` or HDF5 file. It needs `observations`, `actions`, `rewards`, `terminals`, and
            `timeouts` or `next_observations` or both. A column `extras` becomes `Step.extras`;
            others are not stored. Flags are bools or 0/1 numbers. Flags, rewards and integer
            actions may be `[N, 1]`. All but the flags may be dicts of columns.
        layout: What the flags mean. Columns that can be read in two ways are refused without it.
            Under `"d4rl"`, every terminal is a true end. Under `"sb3"`, a terminal (or `dones`)
            that is also a timeout is a time limit, and `columns` may be `vars(replay_buffer)`.
            Under `"ogbench"`, `terminals` marks where recordings stop, `masks` is 0 at true ends,
            and rewards default to 0. This is not the `layout` of `init`.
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
    if layout is not None:
        checks.one_of("layout", layout, "d4rl", "sb3", "ogbench")
    streams_of(init_options)  # A slip in it shows before any file is read.
    with opened(columns) as source:
        return load_steps(as_table(source, layout), init_options)


def load_steps(table: Table, options: dict[str, Any], hint: str = "") -> Buffer:
    """Loads a table as `Step`s. `hint` is added to the messages that ask for other flags."""
    view, columns = view_of(options), find_columns(table.columns, table.layout)
    length = len(columns["terminals"].array)
    bounds = np.arange(table.runs + 1) * (length // table.runs)
    ends, breaks = _find_ends(table, columns, view, bounds, hint)
    rows, truncated = np.arange(length), ends.truncated
    if "next_observations" not in columns:
        rows, truncated = _without_final_observations(ends, view, table.layout)
    for column in jax.tree.leaves(columns.get("rewards")):
        check_rewards(column.name, column.take(rows), lambda i: f"row {rows[i]}")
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
            reward=_take(rewards, row),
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
    closes = (ends.terminated | truncated | breaks)[rows]
    buffer = load(
        Recording(fields, len(rows), read, closes, np.searchsorted(rows, bounds)), options
    )
    non_finite.warn()
    return buffer


def _take(columns: PyTree, rows: np.ndarray) -> PyTree:
    return jax.tree.map(lambda column: column.take(rows), columns)


def _find_ends(
    table: Table, columns: dict[str, PyTree], view: View, bounds: np.ndarray, hint: str
) -> tuple[Ends, np.ndarray]:
    """Reads the flags, ends each run, and checks the other columns.

    Also returns the rows without a flag after which `extend` will end an episode by itself.
    """
    obs, next_obs = columns["observations"], columns.get("next_observations")
    flags = {name: columns[name].whole() for name in flag_names(table.layout) if name in columns}
    has_rewards, has_next = "rewards" in columns, next_obs is not None
    ends = read_ends(flags, table.layout, has_rewards=has_rewards, has_next=has_next)
    # Items that bring their own next observation stand alone, so their order says nothing.
    is_ordered = not has_next or isinstance(view, EpisodeView)
    breaks, stops = np.zeros((2, len(ends.last)), bool)
    stops[bounds[1:] - 1] = is_ordered
    ends = ends._replace(
        truncated=ends.truncated | (stops & ~ends.terminated), last=ends.last | stops
    )
    if has_next and isinstance(view, EpisodeView) and view.check_joins:
        breaks = _breaks(obs, next_obs, bounds) & ~ends.terminated & ~ends.truncated
    read = columns.keys() - flags.keys()
    check_other_ends(
        table.columns, read, ends, breaks, table.layout, is_ordered=is_ordered, hint=hint
    )
    return ends, breaks


def _without_final_observations(
    ends: Ends, view: View, layout: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows that make a step, and the flags with each truncation one row earlier."""
    if isinstance(view, Hindsight) and (ends.terminated & ends.last).any():
        raise ValueError(
            "Hindsight draws final observations as goals, and the data lacks those of its terminal "
            "steps. Add a column next_observations."
        )
    unknown = ends.last & ~ends.terminated
    if unknown.all():
        raise ValueError("No row is followed by its next observation. Add next_observations.")
    # D4RL leaves these rows out too, so those who name it expect that.
    if layout != "d4rl" and (lost := np.count_nonzero(unknown & ~ends.final)):
        warn(
            f"{lost} of {len(unknown)} rows end an episode without terminating it, and their next "
            "observation is not in the data. Each serves as the final observation of the step "
            "before it; its action and reward are left out. To keep them, add a column "
            "next_observations."
        )
    earlier = np.append(unknown[1:], False) & ~ends.terminated
    return np.flatnonzero(~unknown), ends.truncated | earlier


def _breaks(obs: PyTree, next_obs: PyTree, bounds: np.ndarray) -> np.ndarray:
    """Flags the rows whose next observation is not the next row's observation."""
    breaks = np.zeros(bounds[-1], bool)
    pairs = list(zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs), strict=True))
    most = max(rows_at_once([x.field for pair in pairs for x in pair]) // (len(bounds) - 1), 1)
    chunks = tqdm(sweep(bounds, most), "Checking", -(-int(bounds[1]) // most), leave=False)
    for rows, _ in chunks:
        for present, promised in pairs:
            following = present.take(np.minimum(rows + 1, len(breaks) - 1))
            breaks[rows] |= joins.differs(following, promised.take(rows), 1)
    return breaks
