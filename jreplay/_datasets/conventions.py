"""What each library means by its flags. Users name a convention with `layout`.

One episode that is cut short after three steps, in each convention that lacks next observations:

                         observations       s0  s1  s2  s3
    D4RL                 timeouts            0   0   0   1      terminals is 0
    d3rlpy               episode_terminals   0   0   0   1      terminals is 0
    OGBench, as a file   terminals           0   0   0   1
    OGBench, compact     terminals           0   0   1   1
                         valids              1   1   1   0

OGBench marks a true end with `masks == 0`, and its recording goes on through it, as robomimic's
does. Stable-Baselines3 sets its `dones` at every end, and `timeouts` too at a time limit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jreplay._base import checks


class Ends(NamedTuple):
    """Flags `bool[N]`."""

    terminated: np.ndarray
    truncated: np.ndarray
    last: np.ndarray
    """The next row belongs to another recording of an episode."""
    final: np.ndarray
    """The convention means this row as a final observation, and not as a step."""


class Convention(NamedTuple):
    """The columns that a library writes, and how they tell where episodes end."""

    read_ends: Callable[[dict[str, Any]], Ends]
    """Takes the columns of a `Table`."""
    flags: tuple[str, ...] = ("terminals", "timeouts", "episode_terminals")
    required: tuple[str, ...] = ("observations", "actions", "rewards", "terminals")
    cuts: tuple[str, ...] = ("timeouts", "episode_terminals", "next_observations")
    """The columns that can show where an episode was cut short. One of them is needed."""
    is_known: bool = True
    """The user or the structure of a file has said who wrote the data."""
    drops_timeouts: bool = False
    """The library itself leaves out a row without a next observation, so its users expect that."""


def _d4rl(columns: dict[str, Any]) -> Ends:
    terminals = columns["terminals"]
    none = np.zeros_like(terminals)
    timeouts = columns.get("timeouts", none) | (columns.get("episode_terminals", none) & ~terminals)
    return Ends(terminals, timeouts, terminals | timeouts, none)


def _sb3(columns: dict[str, Any]) -> Ends:
    return _d4rl(columns | {"terminals": columns["terminals"] & ~columns["timeouts"]})


def _unknown(columns: dict[str, Any]) -> Ends:
    if (both := columns["terminals"] & columns.get("timeouts", False)).any():
        raise ValueError(
            f"Some timeouts are also terminals, first in row {both.argmax()}, so these rows may be "
            'time limits or true ends. Pass layout="sb3" if they are time limits, as '
            'Stable-Baselines3 writes them, or layout="d4rl" if every terminal is a true end.'
        )
    return _d4rl(columns)


def _robomimic(columns: dict[str, Any]) -> Ends:
    return _d4rl(columns)._replace(last=columns["episode_terminals"])


def _ogbench(columns: dict[str, Any]) -> Ends:
    terminals, has_next = columns["terminals"], "next_observations" in columns
    none = np.zeros_like(terminals)
    terminated, invalid = ~columns.get("masks", ~none), ~columns.get("valids", ~none)
    if not has_next and _is_compact(terminals, invalid):
        return Ends(terminated & ~invalid, invalid, invalid, invalid)
    final = none if "rewards" in columns or has_next else terminals
    return Ends(terminated & ~final, terminals & ~terminated, terminals, final)


def _is_compact(terminals: np.ndarray, final: np.ndarray) -> bool:
    """Whether each final row follows a step, and only those two rows are flagged."""
    if not final.any() or (final[1:] & final[:-1]).any():
        return False
    is_last_step = np.append(final[1:], terminals[-1])
    return np.array_equal(terminals, final | is_last_step) or np.array_equal(terminals, final)


UNKNOWN = Convention(_unknown, is_known=False)
D4RL = Convention(_d4rl, drops_timeouts=True)
SB3 = Convention(_sb3, required=(*D4RL.required, "next_observations", "timeouts"))
ROBOMIMIC = Convention(_robomimic)
OGBENCH = Convention(
    _ogbench,
    flags=("terminals", "masks", "valids"),
    required=("observations", "actions", "terminals"),
    cuts=("terminals",),
)


def convention_of(layout: str | None, **choices: Convention) -> Convention:
    """Returns the convention that a loader's `layout` names."""
    return UNKNOWN if layout is None else choices[checks.one_of("layout", layout, *choices)]
