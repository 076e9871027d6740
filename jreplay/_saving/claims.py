"""Checks the sizes that a manifest claims, before anything is traced or made in those sizes."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from jreplay._base import checks
from jreplay._core.config import check_streams
from jreplay._saving import description, folder, form
from jreplay._saving.structure import Json


def check(root: Path, manifest: Json) -> None:
    """Refuses a size that is beyond the limits, or that the rest of the manifest contradicts."""
    try:
        _check_sizes(manifest)
    except ValueError as error:
        raise ValueError(f"The checkpoint at {root} is damaged or too large: {error}") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise folder.damaged(root, f"{folder.MANIFEST} is malformed ({error!r})") from error


def _check_sizes(manifest: Json) -> None:
    saved = manifest["buffer"]
    level = [saved["item"]]
    for _ in range(checks.MAX_NESTING + 1):
        level = [child for node in level for _, child in node.get("children", ())]
    if level:
        raise ValueError(f"the item is nested more than {checks.MAX_NESTING} levels deep.")
    streams = math.prod(check_streams(tuple(saved["streams"])))
    # `init` rounds the capacity up to a multiple of the streams.
    slots = checks.whole_number("slots", saved["slots"], most=-(-checks.MAX_CAPACITY // streams))
    width = checks.whole_number("slots_per_part", manifest["slots_per_part"])
    needed = checks.whole_number("the number of parts", -(-slots // width), most=form.MAX_PARTS)
    if manifest["version"] == 1 and (listed := len(manifest["parts"]) - 1) != needed:
        raise ValueError(f"it needs {needed:,} parts of slots, but lists {listed:,}.")
    if manifest["version"] != 1 and not isinstance(manifest["indexes"], list):
        raise TypeError("indexes is not a list")
    if (found := np.shape(manifest["scalars"]["max_priority"])) != tuple(saved["stacked"]):
        raise ValueError(f"stacked is {saved['stacked']}, but the scalars have shape {found}.")


def check_window(root: Path, saved: Json) -> None:
    """Refuses a view that `init` would refuse for these slots. Takes a complete description."""
    view: Any = description.rebuild_setting(saved["view"], {})
    if (least := view._checked()._least_slots()) > saved["slots"]:
        cause = f"one window needs {least:,} slots, but a stream has {saved['slots']:,}"
        raise folder.damaged(root, cause)
