"""Checks the columns that bear on episode ends, but are not read, against those that are.

Their names mean different things in different datasets, so nothing is taken from them. One that
only repeats the flags is harmless. One that says more, or something else, is an error.
"""

import numbers
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from jreplay._io.datasets.ends import Ends
from jreplay._io.datasets.rows import take
from jreplay._io.datasets.sources import members, names_in, value_at

_EPISODE = r"(episodes?|ep|traj|trajectory|path|demo)"
_NAMES = {
    "termination": r"terminals?|terminateds?|terminations?",
    "truncation": r"time_?outs?|trunc|truncateds?|truncations?",
    "end": rf"dones?|lasts?|ends?|end_of_{_EPISODE}",
    "continuation": r"masks?|discounts?|cont|continues?|(not|non)_?(dones?|terminals?|terminated)",
    "start": r"firsts?|starts?|init|resets?",
    "validity": r"valids?",
    "identity": rf"{_EPISODE}(_?(ids?|idx|index|indices|numbers?))?",
    "time": r"t|(time_?)?steps?|(step|frame)_(ids?|idx|index)|step_types?",
    "length": rf"{_EPISODE}_(lengths?|lens?)",
}
_PATTERNS = {
    kind: re.compile(rf"((is|env|real|next|time_?limit|{_EPISODE})_)*({names})(_(flags?|float))?")
    for kind, names in _NAMES.items()
}
_NEED_ORDER = ("start", "identity", "time", "length")
_INFOS = ("info", "infos")


def _kind(name: Any) -> str | None:
    words = re.sub(r"\W+", "_", str(name).lower())
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.fullmatch(words)), None)


def bears_on_ends(name: Any) -> bool:
    """Whether a column of this name may say where episodes end."""
    return _kind(name) is not None


def check_other_ends(
    source: Mapping[str, Any], read: Collection[str], ends: Ends, *, is_ordered: bool, hint: str
) -> None:
    """Refuses a column, other than those `read`, that disagrees with the flags."""
    for name, kind, values in _candidates(source, read):
        if kind in _NEED_ORDER and not is_ordered:
            continue
        if (fault := _fault(kind, values, ends)) is not None:
            raise ValueError(
                f"The column {name} bears on where episodes end, but {fault}. Pass a dict that "
                "leaves it out, after putting what it says into terminals (true ends) and "
                f"timeouts (episodes cut short).{hint}"
            )


def _candidates(source: Mapping[str, Any], read: Collection[str]) -> Iterator[tuple[str, str, Any]]:
    for name in names_in(source):
        if name not in read and (kind := _kind(name)):
            yield name, kind, _values(source, name, name)
        is_pickled = isinstance(source, np.lib.npyio.NpzFile) and name in source
        if name in _INFOS and not is_pickled:
            infos = _by_key(value_at(source, name, name))
            for key in members(infos):
                if kind := _kind(key):
                    yield f"{name}/{key}", kind, _values(infos, key, f"{name}/{key}")


def _by_key(infos: Any) -> Mapping[Any, Any]:
    """Accepts a group of columns, or a dict for each row as environments return them."""
    if isinstance(infos, Mapping):
        return infos
    is_listed = isinstance(infos, list) or (
        getattr(infos, "dtype", None) == np.dtype(object) and infos.shape
    )
    if not is_listed or not all(isinstance(row, Mapping) for row in infos):
        return {}
    keys = {key for row in infos for key in row if _kind(key) == "truncation"}
    return {key: [row.get(key, False) for row in infos] for key in keys}


def _values(source: Mapping[Any, Any], key: Any, name: str) -> Any:
    """Returns a group, or an array that may still be on disk."""
    value = value_at(source, key, name)
    if isinstance(value, Mapping) or isinstance(getattr(value, "dtype", None), np.dtype):
        return value
    try:
        return np.asarray(value)
    except ValueError:
        raise ValueError(
            f"{name} has rows of different shapes. Pad them, or leave it out."
        ) from None


def _fault(kind: str, array: Any, ends: Ends) -> str | None:
    """Says what is wrong with a column, if anything is."""
    is_flag = kind in ("termination", "truncation", "end")
    if isinstance(array, Mapping) or array.shape[1:] not in ((), (1,)):
        # Under the other names, these are such things as masks of actions and starting positions.
        return "it does not have one flag per step" if is_flag else None
    if not array.shape or not array.shape[0]:  # A setting, such as the discount.
        return None
    values, rows = take(array, np.arange(array.shape[0])).reshape(-1), len(ends.last)
    if values.dtype == object:  # As pandas keeps text, and bools that once had gaps.
        is_numeric = all(isinstance(x, numbers.Real | np.bool_) for x in values)
        values = values.astype(float if is_numeric else str)
    if kind != "identity" and values.dtype.kind in "SUT":
        return "it does not hold numbers" if is_flag else None
    if kind == "length" and values.sum() != rows and len(values) == rows:
        return None  # Each row has the length of its episode.
    if len(values) != rows or kind == "length":
        listed = _listed_ends(kind, values, rows)
        if listed is None:
            return f"it has {len(values)} rows, not {rows}" if kind != "identity" else None
        readings = [listed & ~(ends.terminated | ends.truncated)]
    else:
        readings = _DISAGREEMENTS[kind](values, ends)
    # The last row ends an episode whatever the flags say.
    if not all(differs[:-1].any() for differs in readings):
        return None
    return f"it disagrees with the other flags in row {max(x.argmax() for x in readings)}"


def _listed_ends(kind: str, values: np.ndarray, rows: int) -> np.ndarray | None:
    """Flags the last rows of episodes, given a column with an integer for each episode."""
    if values.dtype.kind not in "iu" or kind not in ("length", "start", "end"):
        return None
    stops = np.cumsum(values) if kind == "length" else values.astype(np.int64)
    if kind == "end" and stops.max() < rows:  # They are the last rows themselves.
        stops = stops + 1
    return np.isin(np.arange(1, rows + 1), stops)


def _as_ends(marked: np.ndarray, ends: Ends) -> list[np.ndarray]:
    """A flag such as `done` may or may not include the episodes that were cut short."""
    return [marked != x for x in (ends.terminated, ends.terminated | ends.truncated, ends.last)]


def _as_starts(starts: np.ndarray, ends: Ends) -> list[np.ndarray]:
    """Takes a flag for each row but the first."""
    return [np.append(starts, False) & ~(ends.terminated | ends.truncated)]


# For each way to read a kind of column: the rows in which it disagrees with the flags.
_DISAGREEMENTS: dict[str, Callable[[np.ndarray, Ends], list[np.ndarray]]] = {
    "termination": lambda x, ends: [(x != 0) != ends.terminated],
    "truncation": lambda x, ends: [(x != 0) & ~ends.truncated],
    "end": lambda x, ends: _as_ends(x != 0, ends),
    "continuation": lambda x, ends: _as_ends(x == 0, ends),
    "start": lambda x, ends: _as_starts(x[1:] != 0, ends),
    "validity": lambda x, ends: [(x == 0) != ends.final],
    "identity": lambda x, ends: _as_starts(x[1:] != x[:-1], ends),
    "time": lambda x, ends: _as_starts((x[1:] < x[:-1]) & (x[1:] == x.min()), ends),
}
