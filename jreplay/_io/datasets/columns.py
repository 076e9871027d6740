"""Finds the columns that make steps, and checks their names and shapes."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jreplay._base.pytree import PyTree
from jreplay._base.schema import FLAG, Field, field_of
from jreplay._io.datasets.other_ends import bears_on_ends
from jreplay._io.datasets.rows import Column
from jreplay._io.datasets.sources import arrays_at, names_in

FLAGS = ("terminals", "timeouts", "episode_terminals", "masks", "valids")
_REQUIRED = ("observations", "actions", "rewards", "terminals")
# Loading without an optional column that is there under another name would lose what it says.
_OPTIONAL = {
    "timeouts": re.compile(r"time_?outs?|truncat(ed|eds|ions?)", re.IGNORECASE),
    "next_observations": re.compile(r"next_?(obs|observations?|states?)", re.IGNORECASE),
    "extras": re.compile(r"extra", re.IGNORECASE),
}
# All that a dataset of OGBench without rewards can have.
_GOAL_CONDITIONED = {
    *("observations", "actions", "terminals", "next_observations", "valids", "extras"),
    *("qpos", "qvel", "button_states", "oracle_reps"),
}


def find_columns(source: Mapping[str, Any]) -> dict[str, PyTree]:
    """Returns a tree of `Column`s, all of one length, for each known name that is there."""
    names = names_in(source)
    known = dict.fromkeys((*_REQUIRED, *_OPTIONAL, *FLAGS))
    _check_names(names)
    columns = {
        name: as_columns(name, arrays_at(source, name, name))
        for name in known
        # Others use OGBench's names for masks of actions, and for discounts.
        if name in names and (name not in ("masks", "valids") or _holds_flags(source, name))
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
    for name in columns.keys() & FLAGS:
        columns[name] = _as_flags(name, columns[name])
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


def _check_names(names: list[str]) -> None:
    missing = [name for name in _REQUIRED if name not in names]
    if missing and not (missing == ["rewards"] and _GOAL_CONDITIONED.issuperset(names)):
        hint = ""
        if "terminals" in missing and "dones" in names:
            hint = " If dones also marks time limits, terminals is dones * (1 - timeouts)."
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
    # In OGBench, terminals marks the cuts. Masks that only negate terminals are no sign of it.
    if (
        "rewards" not in columns
        or ("valids" in columns and not columns["valids"].whole().all())
        or ("masks" in columns and (columns["masks"].whole() == columns["terminals"].whole()).any())
    ):
        return
    others = [name for name in names if name not in columns and bears_on_ends(name)]
    raise ValueError(
        "The data has no column named timeouts or next_observations, so an episode that was cut "
        "short would run into the next. "
        + (
            f"Make timeouts from {' or '.join(others)}: true in the last row of each such episode."
            if others
            else "If none was, pass timeouts that are all False."
        )
    )


def _is_one_per_step(column: Any) -> bool:
    return isinstance(column, Column) and column.field.shape in ((), (1,))


def _holds_flags(source: Mapping[str, Any], name: str) -> bool:
    try:
        column = as_columns(name, arrays_at(source, name, name))
    except (TypeError, ValueError):
        return False
    return _is_one_per_step(column) and bool(np.isin(column.whole(), (0, 1)).all())


def _as_flags(name: str, column: Any) -> Column:
    if not _is_one_per_step(column):
        got = f"shape {column.array.shape}" if isinstance(column, Column) else "a group"
        raise ValueError(
            f"{name} must have shape [N] or [N, 1], one flag per step, got {got}. If the columns "
            "are [time, environments, ...], pass np.concatenate(x.swapaxes(0, 1)) for each x."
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
