"""Where episodes end, according to the flags and the layout that gives them their meaning.

One episode that is cut short after three steps, in each layout that lacks next observations:

                         observations       s0  s1  s2  s3
    D4RL                 timeouts            0   0   0   1      terminals is 0
    d3rlpy               episode_terminals   0   0   0   1      terminals is 0
    OGBench, as a file   terminals           0   0   0   1
    OGBench, compact     terminals           0   0   1   1
                         valids              1   1   1   0

OGBench marks a true end with `masks == 0`, and its recording goes on through it, as robomimic's
does. Stable-Baselines3 sets its `dones` at every end, and `timeouts` too at a time limit.
"""

from typing import NamedTuple

import numpy as np


class Ends(NamedTuple):
    """Flags `bool[N]`."""

    terminated: np.ndarray
    truncated: np.ndarray
    last: np.ndarray
    """The next row belongs to another recording of an episode."""
    final: np.ndarray
    """The layout means this row as a final observation, and not as a step."""


def flag_names(layout: str | None) -> tuple[str, ...]:
    """Returns the columns that a layout reads as flags."""
    if layout == "ogbench":
        return "terminals", "masks", "valids"
    return "terminals", "timeouts", "episode_terminals"


def read_ends(
    flags: dict[str, np.ndarray], layout: str | None, *, has_rewards: bool, has_next: bool
) -> Ends:
    """Takes from `flags` the columns that it understands. The rest have yet to be checked."""
    terminals = flags.pop("terminals")
    none = np.zeros_like(terminals)
    if layout == "ogbench":
        terminated = ~flags.pop("masks", ~none)
        if not has_next and "valids" in flags and _is_compact(terminals, ~flags["valids"]):
            final = ~flags.pop("valids")
            return Ends(terminated & ~final, final, final, final)
        final = none if has_rewards or has_next else terminals
        return Ends(terminated & ~final, terminals & ~terminated, terminals, final)

    timeouts, last = flags.pop("timeouts", none), flags.pop("episode_terminals", none)
    if layout == "robomimic":
        return Ends(terminals, last & ~terminals, last, none)
    if layout == "sb3":
        terminals = terminals & ~timeouts
    elif layout is None and (both := terminals & timeouts).any():
        raise ValueError(
            f"Some timeouts are also terminals, first in row {both.argmax()}, so these rows may be "
            'time limits or true ends. Pass layout="sb3" if they are time limits, as '
            'Stable-Baselines3 writes them, or layout="d4rl" if every terminal is a true end.'
        )
    timeouts = timeouts | (last & ~terminals)
    return Ends(terminals, timeouts, terminals | timeouts, none)


def _is_compact(terminals: np.ndarray, final: np.ndarray) -> bool:
    """Whether each final row follows a step, and only those two rows are flagged."""
    if not final.any() or (final[1:] & final[:-1]).any():
        return False
    is_last_step = np.append(final[1:], terminals[-1])
    return np.array_equal(terminals, final | is_last_step) or np.array_equal(terminals, final)
