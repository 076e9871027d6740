"""Turns a flag for each agent into the flags of the team."""

import jax
import numpy as np

from jreplay._base.pytree import PyTree
from jreplay._base.schema import FLAG
from jreplay._datasets.columns import Column


def team_flags(columns: dict[str, PyTree], length: int) -> dict[str, np.ndarray]:
    """Takes `terminals` and maybe `timeouts`, as `[N, agents]` or dicts, in runs of this length.

    An episode ends when every agent has a flag, and terminates if every agent is terminal.
    """
    flags = {name: _by_agent(tree) for name, tree in columns.items()}
    terminals = flags["terminals"]
    timeouts = flags.get("timeouts", np.zeros_like(terminals))
    names = " and ".join(x.name for x in jax.tree.leaves(columns))
    if len({terminals.shape[1], timeouts.shape[1]} - {1}) > 1:
        raise ValueError(f"{names} have flags for different numbers of agents. Use view=Items().")
    done = terminals | timeouts
    over = done.all(axis=1)
    revived = (done[:-1] & ~done[1:]).any(axis=1) & ~over[:-1]
    revived[length - 1 :: length] = False
    if revived.any():
        row, time = divmod(int(revived.argmax()), length)
        raise ValueError(
            f"In {names}, an agent ends its episode in row {row} at time {time} and starts another "
            "while its team goes on, so the agents share no episodes. Use view=Items() or "
            "view=Windows(length), which keep each agent's flags."
        )
    terminated = terminals.all(axis=1)
    team = {"terminals": terminated, "timeouts": timeouts.all(axis=1) | (over & ~terminated)}
    return {name: team[name] for name in flags}


def _by_agent(tree: PyTree) -> np.ndarray:
    def read(column: Column) -> np.ndarray:
        return FLAG.check(column.name, column.cast().whole()).reshape(len(column), -1)

    return np.concatenate([read(column) for column in jax.tree.leaves(tree)], axis=1)
