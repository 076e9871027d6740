"""Checks the columns that bear on episode ends, but are not read, against those that are.

Their names mean different things in different datasets, so nothing is taken from them. One that
only repeats the flags is harmless. One that says more, or something else, is an error.
"""

import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jreplay._datasets.columns import Column, as_column
from jreplay._datasets.conventions import Convention, Ends
from jreplay._datasets.sources import Source, peek, read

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
    others: Source,
    ends: Ends,
    breaks: np.ndarray,
    convention: Convention,
    *,
    is_ordered: bool,
    hint: str,
) -> None:
    """Refuses a column that disagrees with the flags and breaks."""
    stored = ends._replace(truncated=ends.truncated | breaks, last=ends.last | breaks)
    for name, kind, column in _candidates(others):
        if kind in _NEED_ORDER and not is_ordered:
            continue
        known = stored
        if name == "masks" and convention.is_known:
            kind = "vague"  # The convention has settled which ends are true ones.
        elif name == "masks":
            known = ends  # A mask of 0 at a break may mean a true end as well as a cut.
        if fault := _fault(kind, column, known):
            choice = "" if convention.is_known else _LAYOUT_HINTS.get(name, "")
            raise ValueError(
                f"The column {name} bears on where episodes end, but {fault}. Pass a dict that "
                "leaves it out, after putting what it says into terminals (true ends) and "
                f"timeouts (episodes cut short).{choice}{hint}"
            )


def _candidates(group: Source, prefix: str = "") -> Iterator[tuple[str, str, Column | None]]:
    """Yields the name, the kind and the values of each column that bears on ends."""
    for key in sorted(group, key=str):
        name, value = f"{prefix}{key}", peek(group.get(key))
        if kind := _kind(key):
            try:
                column = _column(name, value)
            except ValueError:
                if kind not in _OFTEN_UNRELATED:
                    raise
            else:
                yield name, kind, column
        inner = _timeouts_in(value) if key in _INFOS else value
        if isinstance(inner, Mapping) and name.count("/") < _DEEPEST:
            yield from _candidates(inner, f"{name}/")


def _timeouts_in(infos: Any) -> Any:
    """Makes columns of the timeouts if there is a dict for each row, as environments return."""
    is_listed = isinstance(infos, list) or (
        getattr(infos, "dtype", None) == np.dtype(object) and infos.shape
    )
    if not is_listed or not all(isinstance(row, Mapping) for row in infos):
        return infos
    keys = [key for key in set().union(*infos) if _kind(key) == "truncation"]
    return {key: [row.get(key, False) for row in infos] for key in keys}


def _column(name: str, value: Any) -> Column | None:
    """Accepts text and single values too, and returns None for a group."""
    if isinstance(value := read(name, value), Mapping):
        return None
    is_array = isinstance(getattr(value, "dtype", None), np.dtype)
    try:
        return as_column(name, value if is_array else np.asarray(value))
    except ValueError:
        raise ValueError(
            f"{name} has rows of different shapes. Pad them, or leave it out."
        ) from None


def _fault(kind: str, column: Column | None, ends: Ends) -> str | None:
    """Says what is wrong with a column, if anything is."""
    is_flag, rows = kind in _FLAGS, len(ends.last)
    if column is None:
        return "it does not have one flag per step" if is_flag else None
    if not column.shape or not all(column.shape):  # A setting, such as the discount.
        return None
    if column.shape[1:] not in ((), (1,)) and not is_flag:
        return None  # Such things as masks of actions, and starting positions.
    values = column.whole().reshape(len(column), -1)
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
    elif len(values) == rows or "/" in column.name or kind in ("identity", "vague"):
        return None  # A group may hold another dataset.
    else:
        return f"it has {len(values)} rows, not {rows}"
    # The last row ends an episode whatever the flags say, so only a termination there is a claim.
    claimed = rows if ends.terminated[-1] else rows - 1
    if not readings or not all(differs[:claimed].any() for differs in readings):
        return None
    return f"it disagrees with the other flags in row {max(x.argmax() for x in readings)}"


def _readings(kind: str, values: np.ndarray, ends: Ends) -> list[np.ndarray]:
    """For each way to read a column with a value per step, flags the rows that disagree."""
    if kind in ("start", "end", "continuation") and values.all() and (values != 1).any():
        # These are not flags. Integers may give each row the bounds of its episode.
        return _readings("identity", values, ends) if values.dtype.kind in "iu" else []
    flagged = ends.terminated | ends.truncated
    match kind:
        case "termination":
            return [(values != 0) != ends.terminated]
        case "truncation":
            return [(values != 0) & ~ends.truncated]
        case "end" | "continuation":
            # A flag such as `done` may or may not include the episodes that were cut short.
            marked = values != 0 if kind == "end" else values == 0
            return [marked != x for x in (ends.terminated, flagged, ends.last)]
        case "validity":
            return [(values == 0) != ends.final]
        case "vague" if np.isin(values, (0, 1)).all():
            return [(values == mark) & ~flagged for mark in (0, 1)]
        case "start":
            starts = values[1:] != 0
        case "identity":
            starts = values[1:] != values[:-1]
        case "time":
            starts = (values[1:] < values[:-1]) & (values[1:] == values.min())
        case _:  # As for a length: loggers keep running counts, and reset them at various times.
            return []
    return [np.append(starts, False) & ~flagged]


def _listed_ends(kind: str, values: np.ndarray, rows: int) -> np.ndarray | None:
    """Flags the last rows of episodes, given a column with an integer for each episode."""
    if values.dtype.kind not in "iu" or kind not in ("length", "start", "end"):
        return None
    stops = np.cumsum(values) if kind == "length" else values.astype(np.int64)
    if kind == "end" and stops.max() < rows:  # They are the last rows themselves.
        stops = stops + 1
    return np.isin(np.arange(1, rows + 1), stops)
