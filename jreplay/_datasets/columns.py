"""Finds the columns that make steps, and checks their names and shapes."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jreplay._base import checks
from jreplay._base.pytree import PyTree
from jreplay._base.schema import FLAG, Field, field_of
from jreplay._datasets.ends import flag_names
from jreplay._datasets.other_ends import bears_on_ends
from jreplay._datasets.rows import Column
from jreplay._datasets.sources import arrays_at, names_in

_REQUIRED = ("observations", "actions", "rewards", "terminals")
# Loading without an optional column that is there under another name would lose what it says.
_OPTIONAL = {
    "rewards": re.compile(r"r|rews?|rewards?", re.IGNORECASE),
    "timeouts": re.compile(r"time_?outs?|truncat(ed|eds|ions?)", re.IGNORECASE),
    "next_observations": re.compile(r"next_?(obs|observations?|states?)", re.IGNORECASE),
    "extras": re.compile(r"extra", re.IGNORECASE),
}


def find_columns(source: Mapping[str, Any], layout: str | None) -> dict[str, PyTree]:
    """Returns a tree of `Column`s, all of one length, for each known name that is there."""
    names, flags = names_in(source), flag_names(layout)
    _check_names(names, layout)
    columns = {
        name: as_columns(name, arrays_at(source, name, name))
        for name in dict.fromkeys((*_REQUIRED, "next_observations", "extras", *flags))
        if name in names
    }
    first, *rest = jax.tree.leaves(list(columns.values()))
    for column in rest:
        if len(column.array) != len(first.array):
            raise ValueError(
                f"{column.name} has {len(column.array)} rows, but {first.name} has "
                f"{len(first.array)}. Every column needs one row per step."
            )
    if not len(first.array):
        raise ValueError("The columns have no rows.")
    checks.whole_number("The number of rows", len(first.array))
    for name in columns.keys() & flags:
        columns[name] = _as_flags(name, columns[name])
    if layout != "ogbench":
        _check_cuts_are_known(columns, names)
    if "rewards" in columns:
        columns["rewards"] = jax.tree.map(_as_rewards, columns["rewards"])
    columns["actions"] = jax.tree.map(_as_actions, columns["actions"])
    if "next_observations" in columns:
        columns["next_observations"] = _like(columns["observations"], columns["next_observations"])
    return columns


def as_columns(name: str, arrays: PyTree) -> PyTree:
    """Returns the tree with a `Column` for each array, named as in "observations/position"."""

    def column(path: Any, array: Any) -> Column:
        full = f"{name}/{jax.tree_util.keystr(path, simple=True, separator='/')}".strip("/")
        return Column(full, array, field_of(full, np.zeros(array.shape[1:], array.dtype)))

    return jax.tree.map_with_path(column, arrays)


def _check_names(names: list[str], layout: str | None) -> None:
    required = {
        "ogbench": ("observations", "actions", "terminals"),
        "sb3": (*_REQUIRED, "next_observations", "timeouts"),
    }.get(layout or "d4rl", _REQUIRED)
    if missing := [name for name in required if name not in names]:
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


def _check_cuts_are_known(columns: dict[str, PyTree], names: list[str]) -> None:
    if columns.keys() & {"next_observations", "timeouts", "episode_terminals"}:
        return
    others = [
        name
        for name in names
        if name not in (*columns, *flag_names("ogbench")) and bears_on_ends(name)
    ]
    raise ValueError(
        "The data has no column named timeouts or next_observations, so an episode that was cut "
        "short would run into the next. "
        + (
            f"Make timeouts from {' or '.join(others)}: true in the last row of each such episode."
            if others
            else "If none was, pass timeouts that are all False."
        )
        + ' If terminals marks those rows, as in OGBench, pass layout="ogbench".'
    )


def _is_one_per_step(column: Any) -> bool:
    return isinstance(column, Column) and column.field.shape in ((), (1,))


def _as_flags(name: str, column: Any) -> Column:
    if not _is_one_per_step(column):
        got = f"shape {column.array.shape}" if isinstance(column, Column) else "a group"
        raise ValueError(
            f"{name} must have shape [N] or [N, 1], one flag per step, got {got}. If the columns "
            "are [time, environments, ...], pass np.concatenate(x.swapaxes(0, 1)) for each x. "
            'For a ReplayBuffer of Stable-Baselines3, pass vars(replay) and layout="sb3".'
        )
    return dataclasses.replace(column, field=FLAG)


def _as_rewards(column: Column) -> Column:
    shape, dtype = column.field.shape, column.field.dtype
    dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else np.dtype(np.float32)
    return dataclasses.replace(column, field=Field(() if shape == (1,) else shape, dtype))


def _as_actions(column: Column) -> Column:
    """A column `[N, 1]` of integers holds discrete actions; one of floats holds vectors."""
    if column.field.shape == (1,) and jnp.issubdtype(column.field.dtype, jnp.integer):
        return dataclasses.replace(column, field=Field((), column.field.dtype))
    return column


def _like(obs: PyTree, next_obs: PyTree) -> PyTree:
    wanted, got = (jax.tree.map(lambda c: c.field.shape, tree) for tree in (obs, next_obs))
    if got != wanted:
        raise ValueError(
            f"The rows of next_observations must be shaped like those of observations, {wanted}, "
            f"got {got}."
        )
    return jax.tree.map(lambda a, b: dataclasses.replace(b, field=a.field), obs, next_obs)
