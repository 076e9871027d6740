"""Presents files that keep each episode apart, robomimic's and d3rlpy's, as plain columns."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jreplay._base.pytree import PyTree
from jreplay._base.schema import FLAG
from jreplay._io.datasets.other_ends import bears_on_ends
from jreplay._io.datasets.rows import Column, Joined
from jreplay._io.datasets.sources import arrays_at, names_in, value_at

_DEMO = re.compile(r"demo_(\d+)")
_ROBOMIMIC = {"observations": "obs", "actions": "actions", "rewards": "rewards", "dones": "dones"}


def as_plain_columns(source: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns any other source as it is."""
    names = names_in(source)
    if "observations" in names:
        return source
    if {"columns", "num_episodes", "observations_0"} <= {name[:14] for name in names}:
        return _d3rlpy(source)
    demos = value_at(source, "data", "data") if "data" in names else source
    if isinstance(demos, Mapping) and any(map(_DEMO.fullmatch, names_in(demos))):
        return _robomimic(demos)
    return source


def _robomimic(data: Mapping[str, Any]) -> dict[str, Any]:
    if others := [name for name in names_in(data) if not _DEMO.fullmatch(name)]:
        raise ValueError(
            f"{others[0]} is among robomimic's demonstrations, but is not named demo_N. "
            "Pass a dict that renames it, or leaves it out."
        )
    names = sorted(names_in(data), key=lambda name: int(name.removeprefix("demo_")))
    episodes = _Episodes(names, lambda i: value_at(data, names[i], names[i]))
    first = names_in(value_at(data, names[0], names[0]))
    if "obs" not in first:
        raise ValueError(
            f"{names[0]} has no obs. Extract them with robomimic's dataset_states_to_obs.py."
        )
    wanted = _ROBOMIMIC | ({"next_observations": "next_obs"} if "next_obs" in first else {})
    columns = {name: episodes.joined(key) for name, key in wanted.items()}
    others = [key for key in first if key != "dones" and bears_on_ends(key)]
    columns["infos"] = {key: episodes.joined(key) for key in others}
    # A demonstration goes on after its task is done, as a recording of OGBench does.
    masks = ~Column("dones", columns.pop("dones"), FLAG).whole()
    last = episodes.last_rows()
    return columns | {"masks": masks, "terminals": last, "episode_terminals": last}


def _d3rlpy(file: Mapping[str, Any]) -> dict[str, Any]:
    count = int(np.asarray(file["num_episodes"]))
    # A tuple of observations is stored as observations_0_0, observations_0_1 and so on.
    parts = [name[15:] for name in names_in(file) if name.startswith("observations_0_")]

    def episode(i: int) -> dict[str, Any]:
        def at(key: str) -> Any:
            if key not in file:
                raise ValueError(f"The file has {count} episodes, but no {key}. Write it again.")
            return file[key]

        obs = {j: at(f"observations_{i}_{j}") for j in parts} or at(f"observations_{i}")
        rest = {key: at(f"{key}_{i}") for key in ("actions", "rewards", "terminated")}
        return {"observations": obs} | rest

    episodes = _Episodes([f"episode {i}" for i in range(count)], episode)
    columns = {key: episodes.joined(key) for key in ("observations", "actions", "rewards")}
    terminated = np.array([np.asarray(episode(i)["terminated"]) for i in range(count)], bool)
    return columns | {
        "terminals": episodes.last_rows(terminated),
        "episode_terminals": episodes.last_rows(),
    }


class _Episodes:
    """Joins the columns of episodes, each of which is a group of arrays of one length."""

    def __init__(self, names: list[str], fetch: Callable[[int], Mapping[str, Any]]) -> None:
        self._names, self._fetch = names, fetch
        self._first: tuple[str, np.ndarray] | None = None

    def joined(self, *path: str) -> PyTree:
        """Returns the array at this path of all episodes, or a dict of them for a group."""
        if isinstance(first := self._at(0, path), Mapping):
            return {key: self.joined(*path, key) for key in names_in(first)}
        names = ["/".join((name, *path)) for name in self._names]
        column = Joined(names, lambda i: self._array(i, path, names[i]))
        lengths = np.diff(column.starts)
        self._first = other, expected = self._first or ("/".join(path), lengths)
        if (wrong := np.flatnonzero(lengths != expected)).size:
            i = wrong[0]
            raise ValueError(
                f"{names[i]} has {lengths[i]} rows, but its {other} has {expected[i]}. "
                "Every column needs one row per step."
            )
        return column

    def last_rows(self, chosen: np.ndarray | bool = True) -> np.ndarray:
        """Flags the last row of the chosen episodes."""
        assert self._first is not None
        lengths = self._first[1]
        flags = np.zeros(lengths.sum(), bool)
        flags[np.cumsum(lengths)[chosen & (lengths > 0)] - 1] = True
        return flags

    def _at(self, i: int, path: tuple[str, ...]) -> Any:
        value, name = self._fetch(i), self._names[i]
        for key in path:
            value, name = value_at(value, key, name), f"{name}/{key}"
            if isinstance(value, Mapping) and not value:
                raise ValueError(f"{name} is missing. Add it, or leave that episode out.")
        return value

    def _array(self, i: int, path: tuple[str, ...], name: str) -> Any:
        array = arrays_at({name: self._at(i, path)}, name, name)
        if isinstance(array, dict):
            raise ValueError(f"{name} is a group, but is an array in {self._names[0]}.")
        return array
