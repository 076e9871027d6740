"""Items or steps from a Vault of flashbax.

A vault is a folder with one OCDBT database. It has a Zarr array `[rows, time, ...]` for each leaf,
whose time axis is far longer than the part that the array `vault_index` says is in use. The tree is
in `metadata.json`.
"""

import math
import os
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jreplay._base.pytree import PyTree
from jreplay._base.schema import check_nesting
from jreplay._base.stored import has_chunks_for, read_json
from jreplay._core.buffer import Buffer
from jreplay._datasets.columns import Column
from jreplay._datasets.conventions import D4RL, SB3, Convention, convention_of
from jreplay._datasets.finite import NonFinite
from jreplay._datasets.loader import Into, Recording, Target, recording_of
from jreplay._datasets.steps import read_steps
from jreplay._datasets.table import Table, as_table
from jreplay._datasets.teams import team_flags
from jreplay._views.base import EpisodeView
from jreplay._views.items import Items
from jreplay._views.transitions import Transitions

_METADATA = "metadata.json"
_CACHE_BYTES = 2**28
"""Blocks of about 4 MB are compressed as a whole, and each serves several reads."""
# A vault's fields cannot be renamed on the way in, so the names that leave no doubt are accepted.
_COLUMNS = {
    "observations": r"obs|observations?",
    "actions": r"actions?",
    "rewards": r"rewards?",
    "terminals": r"terminals?|terminated|terminations?",
    "timeouts": r"timeouts?|truncated|truncations?",
    "next_observations": r"next_(obs|observations?)",
}
_HINT = (
    " To change a vault's columns, take them from contents(from_vault(path, view=Items())) and "
    "pass them to from_arrays."
)


def from_vault(
    path: str | os.PathLike[str],
    *,
    layout: str | None = None,
    percentiles: tuple[float, float] | None = None,
    into: Into | None = None,
    **init_options: Any,
) -> Buffer | Into:
    """Returns a buffer that holds a Vault of flashbax, the format of OG-MARL's datasets.

    Each row of the vault's batch axis goes into its own stream, in order. Under `Items` and
    `Windows`, an item is the vault's tree, with dicts in place of named tuples and dataclasses.

    The other views need `Step`s, which are made as in `from_arrays` from the fields `observations`,
    `actions`, `rewards`, `terminals`, and `truncations` or `next_observations`. All other fields go
    into `extras`. Agents stay together, and their episode ends when all of them have a flag.

    Args:
        path: The folder that holds `metadata.json`, such as `"vaults/3m.vlt/Good"`.
        layout: `"d4rl"` or `"sb3"`, as in `from_arrays`, for the views that make `Step`s.
        percentiles: Reads only that part of each row, as `Vault.read` does: `(50, 100)` is the
            later half. An episode that the slice cuts is truncated there.
        into: As in `from_arrays`.
        **init_options: As in `from_arrays`. `view` defaults to `Transitions()` if the vault has the
            fields of steps, and to `Items()` if not. `streams` defaults to the number of rows, or
            to `()` for one row.

    Examples:
        >>> view = jreplay.Sequences(20)
        >>> buffer = jreplay.from_vault("vaults/3m.vlt/Good", view=view)  # doctest: +SKIP
    """
    convention = convention_of(layout, d4rl=D4RL, sb3=SB3)
    shards = Target(init_options, into).shards
    tree, rows, length = _open(Path(path).expanduser().resolve(), _check_percentiles(percentiles))
    names = _columns_in(tree, convention)
    missing = _missing(names)
    defaults: dict[str, Any] = {"view": Items() if missing else Transitions()}
    if rows > 1:
        defaults["streams"] = math.lcm(rows, shards)
    target = Target(init_options, into, **defaults)
    view, streams = target.view, target.streams
    if isinstance(view, EpisodeView):
        if missing:
            raise ValueError(
                f"{type(view).__name__} needs steps, but the vault has no field named "
                f"{' or '.join(missing)}. It has {list(tree)}. Use view=Items() or "
                "view=Windows(length), which keep the vault's fields as they are."
            )
        if layout is None and {"terminated", "truncated", "next_obs"} <= tree.keys():
            convention = D4RL  # In a `Step`, a termination is a true end even at a time limit.
        table = _table(_with_dicts(tree), names, convention, rows, length)
        return target.load(read_steps(table, view))
    if layout is not None:
        raise ValueError(
            f"layout says how flags become steps, but {type(view).__name__} keeps the vault's "
            "fields as they are. Leave it out, or use a view of steps."
        )
    if type(view) is not Items and math.prod(streams) % rows:
        raise ValueError(
            f"streams={streams} would join the vault's {rows} rows, and {type(view).__name__} "
            f"would read from one into the next. Use a multiple of {rows} streams."
        )
    return target.load(_items(tree, names, length))


def _check_percentiles(percentiles: Any) -> tuple[float, float]:
    if percentiles is None:
        return 0, 100
    is_pair = np.shape(percentiles) == (2,) and np.asarray(percentiles).dtype.kind in "iuf"
    if not is_pair or not 0 <= percentiles[0] < percentiles[1] <= 100:
        raise ValueError(
            f"percentiles must be two rising numbers from 0 to 100, got {percentiles!r}."
        )
    return percentiles[0], percentiles[1]


def _items(tree: PyTree, names: dict[str, str], length: int) -> Recording:
    non_finite = NonFinite()
    watched = {names.get(name) for name in ("observations", "next_observations", "rewards")}

    def stored(column: Column) -> Column:
        if column.name.partition("/")[0] not in watched:
            return column.cast()
        return non_finite.watch(column.cast(), lambda i: f"row {i // length} at time {i % length}")

    return recording_of(jax.tree.map(stored, tree), None, non_finite)


def _columns_in(tree: PyTree, convention: Convention) -> dict[str, str]:
    """Returns the vault's name for each column of steps that it has."""
    keys = list(tree) if isinstance(tree, dict) else []
    found = {name: [k for k in keys if re.fullmatch(x, k)] for name, x in _COLUMNS.items()}
    if convention is SB3 and "dones" in keys:
        found["terminals"].append("dones")
    return {name: name if name in keys else keys[0] for name, keys in found.items() if keys}


def _missing(names: dict[str, str]) -> list[str]:
    missing = [x for x in ("observations", "actions", "rewards", "terminals") if x not in names]
    return missing + ["truncations"] * names.keys().isdisjoint({"timeouts", "next_observations"})


def _table(
    tree: dict[str, PyTree], names: dict[str, str], convention: Convention, rows: int, length: int
) -> Table:
    columns = {name: tree[key] for name, key in names.items()}
    others = {key: value for key, value in tree.items() if key not in names.values()}
    flags = {name: x for name, x in columns.items() if name in ("terminals", "timeouts")}
    by_agent = {names[name]: x for name, x in flags.items() if isinstance(x, dict) or x.shape[1:]}
    if by_agent:
        columns |= team_flags(flags, length)
    if extras := others | by_agent:
        # A vault of `Step`s has its extras under that name already.
        columns["extras"] = extras["extras"] if list(extras) == ["extras"] else extras
    # Of the other fields, those that bear on episode ends are checked against the flags.
    others.pop("extras", None)
    return as_table(columns, convention, rows)._replace(others=others, hint=_HINT)


def _with_dicts(tree: PyTree) -> PyTree:
    """Among columns, a list would be taken for a list of rows."""
    if isinstance(tree, list):
        tree = {str(i): value for i, value in enumerate(tree)}
    return {k: _with_dicts(x) for k, x in tree.items()} if isinstance(tree, dict) else tree


def _damaged(name: str, cause: Exception | str) -> ValueError:
    reason = str(cause).partition(" [")[0]  # TensorStore appends its whole spec.
    return ValueError(f"{name} cannot be read. Copy or unpack the vault again. ({reason})")


def _open(root: Path, percentiles: tuple[float, float]) -> tuple[PyTree, int, int]:
    """Returns a tree of `Column`s with the rows end to end, and the rows' number and length."""
    import tensorstore as ts

    structure = _read_structure(root)
    context = ts.Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})

    def store(key: str) -> Any:
        database = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{root}/"}, "path": key}
        spec = {"driver": "zarr", "kvstore": database, "recheck_cached_data": "open"}
        return ts.open(spec, read=True, context=context).result()

    def key_of(path: Any) -> str:
        # Each key of a dict is followed by a dot. An index of a list leaves only the dot.
        return "".join(f"{getattr(entry, 'key', '')}." for entry in path)

    paths = [path for path, _ in jax.tree.leaves_with_path(structure)]
    if not paths or len(set(map(key_of, paths))) < len(paths):
        raise _damaged(str(root / _METADATA), "It names no array, or one of them twice.")
    try:
        length = int(store("vault_index")[0].read().result())
        stores = jax.tree.map_with_path(lambda path, _: store(key_of(path)), structure)
        rows = jax.tree.leaves(stores)[0].shape[0]
        for path, array in jax.tree.leaves_with_path(stores):
            _check_holds(key_of(path)[:-1], array, rows, length)
    except (ValueError, IndexError) as error:
        raise _damaged(f"The vault at {root}", error) from error
    if not length:
        raise ValueError(f"The vault at {root} is empty. Write to it with Vault.write.")
    start, stop = (int(length * percent / 100) for percent in percentiles)
    if start == stop:
        raise ValueError(f"percentiles={percentiles} leaves none of the {length} items of a row.")
    length = stop - start

    def column(path: Any, array: Any) -> Column:
        name = jax.tree_util.keystr(path, simple=True, separator="/")

        def take(items: np.ndarray) -> np.ndarray:
            try:
                row, time = np.divmod(items, length)
                return np.asarray(array[row, start + time].read().result())
            except ValueError as error:
                raise _damaged(f"{name} in the vault at {root}", error) from error

        return Column(name, (rows * length, *array.shape[2:]), array.dtype.numpy_dtype, take)

    return jax.tree.map_with_path(column, stores), rows, length


def _check_holds(name: str, array: Any, rows: int, length: int) -> None:
    has_room = array.shape[0] == rows > 0 and 0 <= length <= array.shape[1]
    if not has_room or not has_chunks_for(array, (rows, length, *array.shape[2:])):
        raise ValueError(f"It claims {rows:,} rows of {length:,} items, but {name} has fewer.")


def _read_structure(root: Path) -> PyTree:
    if not (root / _METADATA).is_file():
        inside = sorted(str(x.parent.relative_to(root)) for x in root.glob(f"*/{_METADATA}"))
        fix = (
            f"Add the name of one of those in it: {inside}."
            if inside
            else "Pass a folder that has."
        )
        raise FileNotFoundError(f"{root} is not a vault: it has no {_METADATA}. {fix}")
    try:
        metadata = read_json(root / _METADATA)
    except ValueError as error:
        raise _damaged(str(root / _METADATA), f"It {error}.") from error
    if not isinstance(metadata, dict) or not metadata.keys() >= {"version", "structure_shape"}:
        raise ValueError(
            f"{root} is not a vault: its {_METADATA} has no version or structure_shape."
        )
    if str(metadata["version"]).partition(".")[0] != "1":
        raise ValueError(
            f"The vault at {root} has format version {metadata['version']}, and jreplay reads "
            "version 1. Read it with flashbax, and pass its arrays to extend or from_arrays."
        )
    check_nesting(f"The vault at {root}", metadata["structure_shape"])
    return metadata["structure_shape"]
