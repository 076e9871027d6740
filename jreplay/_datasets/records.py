"""A table from `Step`s with leaves `[T, ...]`, as `contents` and `episodes` give them."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.schema import as_array, is_key
from jreplay._datasets.columns import Column, as_column, join
from jreplay._datasets.conventions import D4RL
from jreplay._datasets.table import Table, as_flags, check_lengths, like

_NAMES = {"obs": "observations", "action": "actions", "reward": "rewards", "extras": "extras"}
_GROUP_BYTES = 2**27


def in_groups(steps: Step | Iterable[Step]) -> Iterator[Step | Iterable[Step]]:
    """Takes a few episodes at a time from an iterator, which may have more than fits in RAM."""
    if not isinstance(steps, Iterator):
        yield steps
        return
    group: list[Step] = []
    size = 0
    for episode in steps:
        if size > _GROUP_BYTES:
            yield group
            group, size = [], 0
        group.append(episode)
        size += sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(episode))
    yield group


def steps_table(steps: Step | Iterable[Step]) -> Table:
    """Every leaf keeps its shape and its dtype. Each `Step` among others ends an episode."""
    parts = [_columns(part) for part in ([steps] if isinstance(steps, Step) else steps)]
    if not parts:
        raise ValueError("columns has no episodes.")
    if len(set(map(jax.tree.structure, parts))) > 1:
        raise ValueError("The episodes have different fields. Give all of them the same.")

    def joined(*pieces: Column) -> Column:
        return join(pieces[0].name, pieces.__getitem__, len(pieces))[0]

    whole = jax.tree.map(joined, *parts)
    columns = {name: jax.tree.map(Column.cast, getattr(whole, x)) for x, name in _NAMES.items()}
    columns["next_observations"] = like(columns["observations"], whole.next_obs)
    columns["terminals"] = terminated = as_flags("terminated", whole.terminated)
    columns["timeouts"] = truncated = as_flags("truncated", whole.truncated)
    if not isinstance(steps, Step):
        last = np.cumsum([len(part.terminated) for part in parts]) - 1
        truncated[last] |= ~terminated[last]
    return Table(columns, D4RL, {}, runs=1)


def _columns(steps: Any) -> PyTree:
    if not isinstance(steps, Step):
        raise TypeError(
            f"columns must be a dict of arrays or hold Steps, got a {type(steps).__name__} in it."
        )

    def column(path: Any, leaf: Any) -> Column:
        array = as_array(name := jax.tree_util.keystr(path).removeprefix("."), leaf)
        if is_key(array.dtype) or not array.shape:
            raise TypeError(
                f"{name} must be an array of numbers with one row per step. For a single step or "
                "for PRNG keys, use init with add or extend."
            )
        return as_column(name, np.asarray(array))

    columns = jax.tree.map_with_path(column, steps)
    check_lengths(jax.tree.leaves(columns))
    return columns
