"""Checks the columns that bear on episode ends, but are not read, against those that are.

Their names mean different things in different datasets, so nothing is taken from them. One that
only repeats the flags is harmless. One that says more, or something else, is an error.
"""

import numbers
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from jreplay._datasets.ends import Ends
from jreplay._datasets.rows import take
from jreplay._datasets.sources import members, names_in, peek, value_at

_EPISODE = r"(episodes?|ep|traj|trajectory|rollout|demo)"
_NAMES = {
    "termination": r"terms?|terminals?|terminateds?|terminations?|absorbing",
    "truncation": r"time_?outs?|truncs?|truncateds?|truncations?",
    "end": rf"dones?|lasts?|ends?|end_of_{_EPISODE}",
    "continuation": r"masks?|discounts?|cont|continues?|(not|non)_?(dones?|terminals?|terminated)",
    "start": r"firsts?|starts?|init|resets?",
    "validity": r"valids?",
    "identity": rf"{_EPISODE}|({_EPISODE}|path)_?(ids?|idx|index|indices|numbers?)",
    "time": r"t|(time_?)?steps?|(step|frame)_(ids?|idx|index)|step_types?",
    "length": rf"({_EPISODE}|path)_(lengths?|lens?)",
    # The name suggests an end, but says neither of which kind, nor whether 0 or 1 marks it.
    "vague": r"(.*_)?(dones?|terminals?|terminated|truncated|truncations?|time_?outs?)(_.*)?"
    r"|final|finished|game_?over|time_?limit|bad_(masks?|transitions?)",
}
_PATTERNS = {
    kind: re.compile(
        rf"((is|env|real|next|path|time_?limit|{_EPISODE})_?)*({names})(_(flags?|float|bool))?"
    )
    for kind, names in _NAMES.items()
}
_FLAGS = ("termination", "truncation", "end")
_OFTEN_UNRELATED = ("continuation", "validity", "vague")
_NEED_ORDER = ("start", "identity", "time", "length")
_LAYOUT_HINTS = {
    "masks": ' Or give from_arrays layout="ogbench" if masks is 0 at true ends and terminals marks '
    'the cuts, or pass layout="d4rl" if terminals marks the true ends.',
    "valids": ' For a compact dataset of OGBench, give from_arrays layout="ogbench".',
}
_INFOS = ("info", "infos")
_DEEPEST = 4
"""Groups are searched to this depth, since those of HDF5 can contain themselves."""


def _kind(name: Any) -> str | None:
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", str(name).strip()).lower()
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.fullmatch(words)), None)


def bears_on_ends(name: Any) -> bool:
    """Whether a column of this name may say where episodes end."""
    return _kind(name) is not None


def check_other_ends(
    source: Mapping[str, Any],
    read: Collection[str],
    ends: Ends,
    breaks: np.ndarray,
    layout: str | None,
    *,
    is_ordered: bool,
    hint: str,
) -> None:
    """Refuses a column, other than those `read`, that disagrees with the flags and breaks."""
    stored = ends._replace(truncated=ends.truncated | breaks, last=ends.last | breaks)
    for name, kind, values in _candidates(source, set(names_in(source)).difference(read)):
        if kind in _NEED_ORDER and not is_ordered:
            continue
        own_name = name.removeprefix("vault/")  # `from_vault` keeps its other fields in a group.
        if own_name == "masks" and layout is not None:
            kind = "vague"  # The layout has settled which ends are true ones.
        # Otherwise a mask of 0 at a break may mean a true end as well as a cut.
        known = ends if own_name == "masks" and layout is None else stored
        if (fault := _fault(kind, values, known, is_nested="/" in name)) is not None:
            choice = _LAYOUT_HINTS.get(own_name, "") if layout is None else ""
            raise ValueError(
                f"The column {name} bears on where episodes end, but {fault}. Pass a dict that "
                "leaves it out, after putting what it says into terminals (true ends) and "
                f"timeouts (episodes cut short).{choice}{hint}"
            )


def _candidates(
    group: Mapping[Any, Any], keys: Collection[Any], prefix: str = ""
) -> Iterator[tuple[str, str, Any]]:
    """Yields the name, the kind and the values of each column that bears on ends."""
    for key in sorted(keys, key=str):
        name = f"{prefix}{key}"
        if kind := _kind(key):
            try:
                values = _values(group, key, name)
            except ValueError:
                if kind not in _OFTEN_UNRELATED:
                    raise
            else:
                yield name, kind, values
        inner = _group(group, key)
        if inner and name.count("/") < _DEEPEST:
            yield from _candidates(inner, members(inner), f"{name}/")


def _group(source: Mapping[Any, Any], key: Any) -> Mapping[Any, Any]:
    """Returns the columns in a group, or in a dict for each row as environments return them."""
    value = peek(source, key)
    if isinstance(value, Mapping):
        return value
    is_listed = isinstance(value, list) or (
        getattr(value, "dtype", None) == np.dtype(object) and value.shape
    )
    if key not in _INFOS or not is_listed or not all(isinstance(row, Mapping) for row in value):
        return {}
    keys = [key for key in set().union(*value) if _kind(key) == "truncation"]
    return {key: [row.get(key, False) for row in value] for key in keys}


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


def _fault(kind: str, array: Any, ends: Ends, *, is_nested: bool) -> str | None:
    """Says what is wrong with a column, if anything is."""
    is_flag, rows = kind in _FLAGS, len(ends.last)
    if isinstance(array, Mapping):
        return "it does not have one flag per step" if is_flag else None
    if not array.shape or not all(array.shape):  # A setting, such as the discount.
        return None
    if array.shape[1:] not in ((), (1,)) and not is_flag:
        return None  # Such things as masks of actions, and starting positions.
    values = take(array, np.arange(array.shape[0])).reshape(array.shape[0], -1)
    if values.dtype == object:  # As pandas keeps text, and bools that once had gaps.
        is_numeric = all(isinstance(x, numbers.Real | np.bool_) for x in values.flat)
        values = values.astype(float if is_numeric else str)
    if kind != "identity" and values.dtype.kind in "SUT":
        return "it does not hold numbers" if is_flag else None
    # With a flag for each agent, the episode ends when all of them have it.
    values = values[:, 0] if values.shape[1] == 1 else (values != 0).all(axis=1)
    if len(values) == rows and (kind != "length" or values.sum() != rows):
        readings = _readings(kind, values, ends)
    elif (listed := _listed_ends(kind, values, rows)) is not None:
        readings = [listed & ~(ends.terminated | ends.truncated)]
    elif is_nested or kind in ("identity", "vague"):  # A group may hold another dataset.
        return None
    else:
        return f"it has {len(values)} rows, not {rows}"
    # The last row ends an episode whatever the flags say, so only a termination there is a claim.
    claimed = rows if ends.terminated[-1] else rows - 1
    if not readings or not all(differs[:claimed].any() for differs in readings):
        return None
    return f"it disagrees with the other flags in row {max(x.argmax() for x in readings)}"


def _readings(kind: str, values: np.ndarray, ends: Ends) -> list[np.ndarray]:
    """For each way to read a column with a value per step, flags the rows that disagree."""
    if kind == "vague" and not np.isin(values, (0, 1)).all():
        return []
    if kind in ("start", "end", "continuation") and values.all() and (values != 1).any():
        # These are not flags. Integers may give each row the bounds of its episode.
        return _DISAGREEMENTS["identity"](values, ends) if values.dtype.kind in "iu" else []
    return _DISAGREEMENTS[kind](values, ends)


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
    "length": lambda x, ends: [],  # Loggers keep running counts, and reset them at various times.
    "vague": lambda x, ends: [(x == mark) & ~(ends.terminated | ends.truncated) for mark in (0, 1)],
    "time": lambda x, ends: _as_starts((x[1:] < x[:-1]) & (x[1:] == x.min()), ends),
}
