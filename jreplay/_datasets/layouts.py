"""Presents the data of robomimic, d3rlpy and Stable-Baselines3 as plain columns."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jreplay._base import checks
from jreplay._base.pytree import PyTree
from jreplay._base.schema import FLAG
from jreplay._datasets.other_ends import bears_on_ends
from jreplay._datasets.rows import Column, Joined, LazyArray, take
from jreplay._datasets.sources import arrays_at, check_path_depth, names_in, renamed, value_at

_DEMO = re.compile(r"demo_(\d+)")
_ROBOMIMIC = {
    "observations": "obs",
    "actions": "actions",
    "rewards": "rewards",
    "terminals": "dones",
}
_SB3 = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts", "extras")


class Table(NamedTuple):
    """Columns with one row per step."""

    columns: Mapping[str, Any]
    layout: str | None
    """What the flags mean."""
    runs: int = 1
    """The rows are so many recordings of equal length, one after the other."""


def as_table(source: Mapping[str, Any], layout: str | None) -> Table:
    """Files that keep each episode apart show by their structure who wrote them."""
    names = names_in(source)
    if layout == "sb3":
        return _sb3(source)
    if "observations" in names or layout == "ogbench":
        return Table(source, layout)
    if {"columns", "num_episodes", "observations_0"} <= {name[:14] for name in names}:
        return Table(_d3rlpy(source), layout)
    demos = value_at(source, "data", "data") if "data" in names else source
    if isinstance(demos, Mapping) and any(map(_DEMO.fullmatch, names_in(demos))):
        columns = _robomimic(demos)
        if layout is None:
            _check_solved(columns)
        return Table(columns, "robomimic")
    return Table(source, layout)


def _sb3(source: Mapping[str, Any]) -> Table:
    """Takes rows in order, or the attributes of a `ReplayBuffer`."""
    names, runs = names_in(source), 1
    if "optimize_memory_usage" in names and np.asarray(source["optimize_memory_usage"]):
        raise ValueError(
            "With optimize_memory_usage, a ReplayBuffer overwrites the final observation of each "
            "episode. Record the data with optimize_memory_usage=False."
        )
    if {"pos", "full", "dones"} <= set(names):
        rings = {name: arrays_at(source, name, name) for name in _SB3 if name in names}
        shape = np.shape(rings["dones"])
        if len(shape) != 2 or any(x.shape[:2] != shape for x in jax.tree.leaves(rings)):
            raise ValueError(
                "With pos and full, every column must be [time, environments, ...], as in a "
                f"ReplayBuffer, got {jax.tree.map(np.shape, rings)}."
            )
        size, runs = shape
        pos = checks.whole_number("pos", np.asarray(source["pos"]), least=0, most=size - 1)
        times = np.arange(pos - size if np.asarray(source["full"]) else 0, pos) % size
        source = jax.tree.map(lambda ring: _Unrolled(np.asarray(ring), times), rings)
    if "dones" in names and "terminals" not in source:
        source = renamed(source, "dones", "terminals")
    return Table(source, "sb3", runs)


class _Unrolled(LazyArray):
    """These times of an array `[time, environments, ...]`, for one environment after the other."""

    def __init__(self, ring: np.ndarray, times: np.ndarray) -> None:
        self._ring, self._times = ring, times
        self.shape, self.dtype = (ring.shape[1] * len(times), *ring.shape[2:]), ring.dtype

    def take(self, rows: np.ndarray) -> np.ndarray:
        environment, step = np.divmod(rows, len(self._times))
        return self._ring[self._times[step], environment]


def _check_solved(columns: dict[str, Any]) -> None:
    """Refuses `dones` that may only say that a recording stopped.

    Unless its `done_mode` is 0, robomimic sets them in every last row, and the file does not say.
    """
    dones, last = columns["terminals"], np.flatnonzero(columns["episode_terminals"])
    if not len(last) or not dones[last].all():
        return
    rewards = take(jax.tree.leaves(columns["rewards"])[0], np.arange(len(dones)))
    rewards = rewards.reshape(len(dones), -1).sum(axis=1)
    is_solved = (rewards[last] == rewards.max()) & (rewards[last] > rewards.min())
    if doubtful := np.count_nonzero(~is_solved):
        raise ValueError(
            f"Every demonstration ends with dones set, but {doubtful} of {len(last)} show no sign "
            "of success in their last reward, so they may have been cut short. Extract the file "
            'with --done_mode 0 or, if all of dones are true ends, pass layout="d4rl".'
        )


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
    terminals = Column("dones", columns["terminals"], FLAG).whole()
    return columns | {"terminals": terminals, "episode_terminals": episodes.last_rows()}


def _d3rlpy(file: Mapping[str, Any]) -> dict[str, Any]:
    count = checks.whole_number("num_episodes", np.asarray(file["num_episodes"]).item())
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

    episode(count - 1)  # The count is only a claim, and the next line costs as much as it says.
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
        check_path_depth("/".join(path))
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
