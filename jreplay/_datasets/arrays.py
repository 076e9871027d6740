"""`from_arrays`: finds out how a source arranges its rows."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jreplay._base import checks
from jreplay._base.records import Step
from jreplay._core.buffer import Buffer
from jreplay._datasets.columns import Column
from jreplay._datasets.conventions import D4RL, OGBENCH, SB3, Convention, convention_of
from jreplay._datasets.episodes import d3rlpy_table, robomimic_table
from jreplay._datasets.loader import Into, Target
from jreplay._datasets.records import in_groups, steps_table
from jreplay._datasets.sources import Source, columns_of, nested, opened, read
from jreplay._datasets.steps import read_steps
from jreplay._datasets.table import Table, as_table

_RINGS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts", "extras")


def from_arrays(
    columns: Mapping[str, Any] | Step | Iterable[Step] | str | os.PathLike[str],
    *,
    layout: str | None = None,
    into: Into | None = None,
    **init_options: Any,
) -> Buffer | Into:
    """Returns a buffer that holds D4RL-style columns `[N, ...]`, one row per step, in order.

    An episode never borrows the next one's first observation. Without `next_observations`, a
    terminal step gets zeros as its `next_obs`; and the row of a timeout, like an unflagged last
    row, becomes the final observation of the step before it. With them, an episode is also
    truncated wherever they do not continue into the next row, as in `extend`.

    It also reads d3rlpy's data (`episode_terminals`, or a file of episodes) and robomimic's
    (`data/demo_N`). Any other column that bears on episode ends must agree with the flags, and
    rewards must be finite.

    Args:
        columns: A dict, an Arrow table, an open `.npz` file, an HDF5 group, or the path of an
            `.npz` or HDF5 file. It needs `observations`, `actions`, `rewards`, `terminals`, and
            `timeouts` or `next_observations` or both. A column `extras` becomes `Step.extras`;
            others are not stored. Flags are bools or 0/1 numbers. Flags, rewards and integer
            actions may be `[N, 1]`. All but the flags may be dicts of columns. It may also be
            the `Step` that `contents` returns, or those that `episodes` yields.
        layout: What the flags mean. Columns that can be read in two ways are refused without it.
            Under `"d4rl"`, every terminal is a true end. Under `"sb3"`, a terminal (or `dones`)
            that is also a timeout is a time limit, and `columns` may be `vars(replay_buffer)`.
            Under `"ogbench"`, `terminals` marks where recordings stop, `masks` is 0 at true ends,
            and rewards default to 0. This is not the `layout` of `init`.
        into: A `Memory` to fill and return, in place of a new buffer. It has the settings, so pass
            no `init_options`. One that is on disk or compressed needs little RAM for any dataset.
        **init_options: As in `init`. `view` defaults to `Transitions()`, and `capacity` to just
            enough; a smaller one is refused, except for a `Reservoir`. Each of the `streams`, by
            default one per shard, gets whole episodes.

    Examples:
        >>> buffer = jreplay.from_arrays({
        ...     "observations": [0.0, 1.0, 10.0], "next_observations": [1.0, 2.0, 11.0],
        ...     "actions": [0, 1, 0], "rewards": [0.0, 0.0, 1.0],
        ...     "terminals": [0, 0, 1], "timeouts": [0, 1, 0],
        ... })
        >>> print(jreplay.size(buffer), jreplay.contents(buffer).next_obs)
        3 [ 1.  2. 11.]
    """
    convention = convention_of(layout, d4rl=D4RL, sb3=SB3, ogbench=OGBENCH)
    target = Target(init_options, into)
    if isinstance(columns, Step | list | tuple | Iterator):
        if layout not in (None, "d4rl"):
            raise ValueError("layout says what flags mean, but a Step's are clear. Leave it out.")
        for steps in in_groups(columns) if into is not None else [columns]:
            loaded = target.load(read_steps(steps_table(steps), target.view))
        return loaded
    with opened(columns, spares_ram=into is not None) as source:
        return target.load(read_steps(_table(nested(source), convention), target.view))


def _table(source: Source, convention: Convention) -> Table:
    if convention is SB3:
        return _sb3_table(source)
    if "observations" in source or convention is OGBENCH:
        return as_table(source, convention)
    # Files that keep each episode apart show by their structure who wrote them.
    table = d3rlpy_table(source, convention) or robomimic_table(source, convention)
    return table or as_table(source, convention)


def _sb3_table(source: Source) -> Table:
    """Takes rows in order, or the attributes of a `ReplayBuffer`."""
    if np.asarray(read("optimize_memory_usage", source.get("optimize_memory_usage", False))):
        raise ValueError(
            "With optimize_memory_usage, a ReplayBuffer overwrites the final observation of each "
            "episode. Record the data with optimize_memory_usage=False."
        )
    source, runs = _unrolled(source) if source.keys() >= {"pos", "full", "dones"} else (source, 1)
    if "dones" in source and "terminals" not in source:
        source = {"terminals" if name == "dones" else name: source.get(name) for name in source}
    return as_table(source, SB3, runs)


def _unrolled(attributes: Source) -> tuple[Source, int]:
    """Returns the rows of one environment after the other, oldest first, and the number of runs."""
    dones, pos, full = (np.asarray(read(x, attributes[x])) for x in ("dones", "pos", "full"))

    def unroll(name: str, array: Any) -> Column:
        if dones.ndim != 2 or array.shape[:2] != dones.shape:
            raise ValueError(
                "With pos and full, every column must be [time, environments, ...], as in a "
                f"ReplayBuffer, got {array.shape} for {name} and {dones.shape} for dones."
            )
        ring, (size, environments) = np.asarray(array), dones.shape
        head = checks.whole_number("pos", pos, least=0, most=size - 1)
        oldest, written = (head, size) if full else (0, head)

        def take(rows: np.ndarray) -> np.ndarray:
            environment, step = np.divmod(rows, written)
            return ring[(oldest + step) % size, environment]

        return Column(name, (environments * written, *ring.shape[2:]), ring.dtype, take)

    columns = {x: columns_of(x, attributes[x], unroll) for x in _RINGS if x in attributes}
    return columns, dones.shape[1]
