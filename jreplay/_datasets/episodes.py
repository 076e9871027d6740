"""Tables from files that keep each episode apart, as robomimic and d3rlpy do."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jreplay._base import checks
from jreplay._base.pytree import PyTree
from jreplay._datasets.columns import Column, join
from jreplay._datasets.conventions import ROBOMIMIC, Convention
from jreplay._datasets.other_ends import bears_on_ends
from jreplay._datasets.sources import Source, check_path_depth, columns_of, nested, peek, read
from jreplay._datasets.table import Table, as_table

_DEMO = re.compile(r"demo_\d+")
_ROBOMIMIC = {"obs": "observations", "next_obs": "next_observations", "dones": "terminals"}


def robomimic_table(source: Source, convention: Convention) -> Table | None:
    """Returns None unless the source, or its group `data`, has demonstrations."""
    demos = nested(source.get("data", source))
    if not any(_DEMO.fullmatch(str(name)) for name in demos):
        return None
    if strangers := [name for name in demos if not _DEMO.fullmatch(str(name))]:
        raise ValueError(
            f"{strangers[0]} is among robomimic's demonstrations, but is not named demo_N. "
            "Pass a dict that renames it, or leaves it out."
        )
    names = sorted(demos, key=lambda name: int(name.removeprefix("demo_")))
    first = nested(demos[names[0]])
    if "obs" not in first:
        raise ValueError(
            f"{names[0]} has no obs. Extract them with robomimic's dataset_states_to_obs.py."
        )
    stored = ["obs", "actions", "rewards", "dones"] + ["next_obs"] * ("next_obs" in first)
    others = [key for key in first if key not in stored and bears_on_ends(key)]
    joined, lengths = _join(names, lambda i: demos[names[i]], stored + others)
    columns = {_ROBOMIMIC.get(key, key): joined[key] for key in stored}
    columns["episode_terminals"] = _last_rows(lengths)
    table = as_table(columns | {"demo_N": {key: joined[key] for key in others}}, ROBOMIMIC)
    if not convention.is_known:
        _check_solved(table)
    return table


def _check_solved(table: Table) -> None:
    """Refuses `dones` that may only say that a recording stopped.

    Unless its `done_mode` is 0, robomimic sets them in every last row, and the file does not say.
    """
    dones, last = table.columns["terminals"], np.flatnonzero(table.columns["episode_terminals"])
    if not dones[last].all():
        return
    rewards = jax.tree.leaves(table.columns["rewards"])[0].whole()
    rewards = rewards.reshape(len(dones), -1).sum(axis=1)
    is_solved = (rewards[last] == rewards.max()) & (rewards[last] > rewards.min())
    if doubtful := np.count_nonzero(~is_solved):
        raise ValueError(
            f"Every demonstration ends with dones set, but {doubtful} of {len(last)} show no sign "
            "of success in their last reward, so they may have been cut short. Extract the file "
            'with --done_mode 0 or, if all of dones are true ends, pass layout="d4rl".'
        )


def d3rlpy_table(file: Source, convention: Convention) -> Table | None:
    """Returns None unless the file has d3rlpy's keys, such as `actions_0` for the first episode."""
    if not {"columns", "num_episodes", "observations_0"} <= {str(name)[:14] for name in file}:
        return None
    claimed = np.asarray(read("num_episodes", file["num_episodes"])).item()
    count = checks.whole_number("num_episodes", claimed)
    # A tuple of observations is stored as observations_0_0, observations_0_1 and so on.
    parts = [name[15:] for name in map(str, file) if name.startswith("observations_0_")]

    def at(key: str) -> Any:
        if key not in file:
            raise ValueError(f"The file has {count} episodes, but no {key}. Write it again.")
        return file[key]

    def episode(i: int) -> Source:
        obs = {j: at(f"observations_{i}_{j}") for j in parts} or at(f"observations_{i}")
        return {"observations": obs, "actions": at(f"actions_{i}"), "rewards": at(f"rewards_{i}")}

    keys = list(episode(count - 1))  # The count is only a claim, and the next line pays for it.
    columns, lengths = _join([f"episode {i}" for i in range(count)], episode, keys)
    terminated = [np.asarray(read("terminated", at(f"terminated_{i}"))) for i in range(count)]
    last = _last_rows(lengths)
    terminals = last & np.repeat(np.array(terminated, bool), lengths)
    return as_table(columns | {"terminals": terminals, "episode_terminals": last}, convention)


def _join(
    names: list[str], episode: Callable[[int], Source], keys: list[str]
) -> tuple[dict[str, PyTree], list[int]]:
    """Returns these columns or groups of all episodes end to end, and the episodes' lengths."""
    lengths: dict[str, list[int]] = {}

    def at(i: int, path: tuple[str, ...]) -> tuple[str, Any]:
        name, value = names[i], peek(episode(i))
        for key in path:
            # Looking a key up is much quicker than listing a group of HDF5, as `nested` does.
            group = value if isinstance(value, Mapping) and key in value else nested(value)
            name, value = f"{name}/{key}", peek(group.get(key))
            if value is None:
                raise ValueError(f"{name} is missing. Add it, or leave that episode out.")
        return name, value

    def joined(*path: str) -> PyTree:
        check_path_depth(name := "/".join(path))
        if group := nested(at(0, path)[1]):
            return {key: joined(*path, key) for key in group}

        def fetch(i: int) -> Column:
            if isinstance(column := columns_of(*at(i, path)), dict):
                raise ValueError(f"{names[i]}/{name} is a group, but is an array in {names[0]}.")
            return column

        column, lengths[name] = join(name, fetch, len(names))
        return column

    columns = {key: joined(key) for key in keys}
    (other, expected), *rest = lengths.items()
    for name, got in rest:
        if (wrong := np.flatnonzero(np.not_equal(got, expected))).size:
            i = wrong[0]
            raise ValueError(
                f"{names[i]}/{name} has {got[i]} rows, but its {other} has {expected[i]}. "
                "Every column needs one row per step."
            )
    return columns, expected


def _last_rows(lengths: list[int]) -> np.ndarray:
    return np.isin(np.arange(1, sum(lengths) + 1), np.cumsum(lengths))
