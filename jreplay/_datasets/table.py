"""Finds the columns that make steps, and checks their names and shapes."""

import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jreplay._base import checks
from jreplay._base.pytree import PyTree
from jreplay._base.schema import FLAG, Field
from jreplay._datasets.columns import Column
from jreplay._datasets.conventions import OGBENCH, Convention
from jreplay._datasets.other_ends import bears_on_ends
from jreplay._datasets.sources import Source, columns_of

# Loading without an optional column that is there under another name would lose what it says.
_OPTIONAL = {
    "rewards": re.compile(r"r|rews?|rewards?", re.IGNORECASE),
    "timeouts": re.compile(r"time_?outs?|truncat(ed|eds|ions?)", re.IGNORECASE),
    "next_observations": re.compile(r"next_?(obs|observations?|states?)", re.IGNORECASE),
    "extras": re.compile(r"extra", re.IGNORECASE),
}


class Table(NamedTuple):
    """A dataset with one row per step."""

    columns: dict[str, PyTree]
    """Trees of `Column`s, cast as they will be stored. The flags are arrays `bool[N]`."""
    convention: Convention
    others: Source
    """What is not read, and must agree with the flags if it bears on episode ends."""
    runs: int
    """The rows are so many recordings of equal length, one after the other."""
    hint: str = ""
    """It is added to the messages that ask for other flags."""


def as_table(source: Source, convention: Convention, runs: int = 1) -> Table:
    """Picks the columns that the convention knows. Only the flags are read."""
    _check_names(sorted(map(str, source)), convention)
    wanted = "observations", "actions", "rewards", "next_observations", "extras", *convention.flags
    columns = {name: columns_of(name, source[name]) for name in wanted if name in source}
    check_lengths(jax.tree.leaves(list(columns.values())))
    for name, tree in columns.items():
        if name in convention.flags:
            columns[name] = as_flags(name, tree)
        elif name == "next_observations":
            columns[name] = like(columns["observations"], tree)
        else:
            cast = {"actions": _as_actions, "rewards": _as_rewards}.get(name, Column.cast)
            columns[name] = jax.tree.map(cast, tree)
    # `valids` only tells OGBench's forms apart, so it may yet contradict the ends.
    others = {name: source.get(name) for name in source if name not in columns or name == "valids"}
    if columns.keys().isdisjoint(convention.cuts):
        raise _unknown_cuts(sorted(map(str, others)))
    return Table(columns, convention, others, runs)


def _check_names(names: list[str], convention: Convention) -> None:
    if missing := [name for name in convention.required if name not in names]:
        hint = ""
        if "terminals" in missing and "dones" in names:
            hint = ' If dones also marks the timeouts, as in Stable-Baselines3, pass layout="sb3".'
        elif missing == ["rewards"]:
            hint = ' For a goal-conditioned dataset of OGBench, pass layout="ogbench".'
        raise ValueError(
            f"The data has no column named {' or '.join(missing)}. It has {_listed(names)}. "
            f"Pass a dict that gives the columns these names.{hint}"
        )
    for name, pattern in _OPTIONAL.items():
        alike = [x for x in names if pattern.fullmatch(re.sub(r"\W+", "_", x.strip()))]
        if name not in names and alike:
            raise ValueError(
                f"The data has a column named {alike[0]} but none named {name}. "
                "Pass a dict that renames it, or leaves it out."
            )


def _listed(names: list[str]) -> str:
    return f"{names[:20]} and {len(names) - 20} more" if len(names) > 20 else str(names)


def check_lengths(columns: list[Column]) -> None:
    """Refuses columns that have no rows, or not equally many."""
    first = columns[0]
    for column in columns:
        if len(column) != len(first):
            raise ValueError(
                f"{column.name} has {len(column)} rows, but {first.name} has {len(first)}. "
                "Every column needs one row per step."
            )
    if not len(first):
        raise ValueError("The columns have no rows.")
    checks.whole_number("The number of rows", len(first))


def _unknown_cuts(names: list[str]) -> ValueError:
    others = [name for name in names if name not in OGBENCH.flags and bears_on_ends(name)]
    return ValueError(
        "The data has no column named timeouts or next_observations, so an episode that was cut "
        "short would run into the next. "
        + (
            f"Make timeouts from {' or '.join(others)}: true in the last row of each such episode."
            if others
            else "If none was, pass timeouts that are all False."
        )
        + ' If terminals marks those rows, as in OGBench, pass layout="ogbench".'
    )


def as_flags(name: str, column: Any) -> np.ndarray:
    """Reads a column as `bool[N]`."""
    if not isinstance(column, Column) or column.field.shape not in ((), (1,)):
        got = f"shape {column.shape}" if isinstance(column, Column) else "a group"
        raise ValueError(
            f"{name} must have shape [N] or [N, 1], one flag per step, got {got}. If the columns "
            "are [time, environments, ...], pass np.concatenate(x.swapaxes(0, 1)) for each x. "
            'For a ReplayBuffer of Stable-Baselines3, pass vars(replay) and layout="sb3".'
        )
    return column.cast(FLAG).whole()


def _as_rewards(column: Column) -> Column:
    shape, dtype = column.field.shape, column.field.dtype
    dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else np.dtype(np.float32)
    return column.cast(Field(() if shape == (1,) else shape, dtype))


def _as_actions(column: Column) -> Column:
    """A column `[N, 1]` of integers holds discrete actions; one of floats holds vectors."""
    if column.field.shape == (1,) and jnp.issubdtype(column.field.dtype, jnp.integer):
        return column.cast(Field((), column.field.dtype))
    return column.cast()


def like(obs: PyTree, next_obs: PyTree) -> PyTree:
    """Casts the next observations as the observations are."""
    wanted, got = (jax.tree.map(lambda c: c.field.shape, tree) for tree in (obs, next_obs))
    if got != wanted:
        raise ValueError(
            f"The rows of next_observations must be shaped like those of observations, {wanted}, "
            f"got {got}."
        )
    return jax.tree.map(lambda a, b: b.cast(a.field), obs, next_obs)
