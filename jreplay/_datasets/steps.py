"""Turns the rows of a table into `Step`s."""

import dataclasses
import functools

import jax
import numpy as np
from tqdm import tqdm

from jreplay._base import joins
from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.warn import warn
from jreplay._datasets.columns import Column, as_column
from jreplay._datasets.conventions import Convention, Ends
from jreplay._datasets.finite import NonFinite, check_rewards
from jreplay._datasets.loader import Recording, recording_of, rows_at_once, sweep
from jreplay._datasets.other_ends import check_other_ends
from jreplay._datasets.table import Table
from jreplay._views.base import EpisodeView, View
from jreplay._views.hindsight import Hindsight


def read_steps(table: Table, view: View) -> Recording:
    """Returns the steps of a table, once its flags and rewards have been checked."""
    columns, length = table.columns, len(table.columns["terminals"])
    bounds = np.arange(table.runs + 1) * (length // table.runs)
    ends, breaks = _find_ends(table, view, bounds)
    non_finite = NonFinite()
    watch = functools.partial(non_finite.watch, where="row {}".format)
    obs = jax.tree.map(watch, columns["observations"])
    if "next_observations" in columns:
        rows, truncated = np.arange(length), ends.truncated
        next_obs = jax.tree.map(watch, columns["next_observations"])
    else:
        rows, truncated = _without_final_observations(ends, view, table.convention)
        next_obs = jax.tree.map(lambda column: _following(column, ends.last), obs)
    steps = Step(
        obs=obs,
        action=columns["actions"],
        reward=columns.get("rewards", as_column("rewards", np.zeros(length, np.float32))),
        next_obs=next_obs,
        terminated=as_column("terminals", ends.terminated),
        truncated=as_column("timeouts", truncated),
        extras=columns.get("extras"),
    )
    for column in jax.tree.leaves(steps.reward):
        check_rewards(column.name, column.take(rows), lambda i: f"row {rows[i]}")
    closes = (ends.terminated | truncated | breaks)[rows]
    recording = recording_of(steps, rows, non_finite)
    return recording._replace(ends=closes, runs=np.searchsorted(rows, bounds))


def _find_ends(table: Table, view: View, bounds: np.ndarray) -> tuple[Ends, np.ndarray]:
    """Reads the flags, ends each run, and checks the other columns.

    Also returns the rows without a flag after which `extend` will end an episode by itself.
    """
    obs, next_obs = table.columns["observations"], table.columns.get("next_observations")
    ends = table.convention.read_ends(table.columns)
    # Items that bring their own next observation stand alone, so their order says nothing.
    is_ordered = next_obs is None or isinstance(view, EpisodeView)
    breaks, stops = np.zeros((2, len(ends.last)), bool)
    stops[bounds[1:] - 1] = is_ordered
    ends = ends._replace(
        truncated=ends.truncated | (stops & ~ends.terminated), last=ends.last | stops
    )
    if next_obs is not None and isinstance(view, EpisodeView) and view.check_joins:
        breaks = _breaks(obs, next_obs, bounds) & ~ends.terminated & ~ends.truncated
    check_other_ends(
        table.others, ends, breaks, table.convention, is_ordered=is_ordered, hint=table.hint
    )
    return ends, breaks


def _following(column: Column, last: np.ndarray) -> Column:
    """Returns the column of each row's next row, with zeros where that is of another episode."""

    def take(rows: np.ndarray) -> np.ndarray:
        values = column.take(np.where(last[rows], rows, rows + 1))
        values[last[rows]] = 0
        return values

    return dataclasses.replace(column, take=take)


def _without_final_observations(
    ends: Ends, view: View, convention: Convention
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
    if not convention.drops_timeouts and (lost := np.count_nonzero(unknown & ~ends.final)):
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
