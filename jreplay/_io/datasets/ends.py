"""Where episodes end, according to the flags of D4RL, d3rlpy or OGBench.

One episode that is cut short after three steps, in each layout that lacks next observations:

                         observations       s0  s1  s2  s3
    D4RL                 timeouts            0   0   0   1      terminals is 0
    d3rlpy               episode_terminals   0   0   0   1      terminals is 0
    OGBench, as a file   terminals           0   0   0   1
    OGBench, compact     terminals           0   0   1   1
                         valids              1   1   1   0

OGBench marks a true end with `masks == 0`, and its recording goes on through it.
"""

from typing import NamedTuple

import numpy as np

from jreplay._io.datasets.warn import warn


class Ends(NamedTuple):
    """Flags `bool[N]`."""

    terminated: np.ndarray
    truncated: np.ndarray
    last: np.ndarray
    """The next row belongs to another recording of an episode."""
    final: np.ndarray
    """The layout means this row as a final observation, and not as a step."""


def read_ends(
    flags: dict[str, np.ndarray], *, has_rewards: bool, has_next: bool, hint: str
) -> Ends:
    """Takes from `flags` the columns that it understands. The rest have yet to be checked."""
    # Beside a column of timeouts, masks that are all 1 may only say that no row is padding.
    has_masks = "masks" in flags and not ("timeouts" in flags and flags["masks"].all())
    terminals = flags.pop("terminals")
    none = np.zeros_like(terminals)
    timeouts = flags.pop("timeouts", none)
    if timeouts.any() and terminals[timeouts].all():
        warn(
            f"All {timeouts.sum()} timeouts are also terminals, as Stable-Baselines3 writes them. "
            "They are stored as terminated, so no value is bootstrapped there. If they are time "
            "limits, pass terminals * (1 - timeouts) as terminals. If they are true ends, pass "
            f"timeouts * (1 - terminals) as timeouts.{hint}"
        )
    timeouts = timeouts | (flags.pop("episode_terminals", none) & ~terminals)
    is_compact = not has_next and "valids" in flags and _is_compact(terminals, ~flags["valids"])
    # Data that has timeouts of its own does not use terminals for them.
    if timeouts.any() or (has_rewards and not is_compact and not has_masks):
        return Ends(terminals, timeouts, terminals | timeouts, none)

    terminated = ~flags.pop("masks", ~none)
    if is_compact:
        final = ~flags.pop("valids")
        return Ends(terminated & ~final, final, final, final)
    if not has_rewards:
        warn(
            "The data has no rewards, so it is read as a goal-conditioned dataset of OGBench: "
            "every reward is 0, and terminals marks where an episode was cut short. If it is "
            "anything else, add the columns rewards and timeouts."
        )
    final = none if has_rewards or has_next else terminals
    return Ends(terminated, terminals & ~terminated, terminals, final)


def _is_compact(terminals: np.ndarray, final: np.ndarray) -> bool:
    """Whether each final row follows a step, and only those two rows are flagged."""
    if not final.any() or (final[1:] & final[:-1]).any():
        return False
    is_last_step = np.append(final[1:], terminals[-1])
    return np.array_equal(terminals, final | is_last_step) or np.array_equal(terminals, final)
