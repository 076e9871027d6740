"""Checks of what files claim, made before time or memory is spent on the claim."""

import json
import math
from pathlib import Path
from typing import Any


def read_json(path: Path) -> Any:
    """Returns a file's content, or raises a `ValueError` that goes on from the file's name."""
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"is cut short or is not JSON ({error})") from error


def has_chunks_for(array: Any, shape: tuple[int, ...]) -> bool:
    """Whether a Zarr array has enough chunks for this shape. It reads absent ones as zeros."""
    chunk = array.chunk_layout.write_chunk.shape
    needed = math.prod(-(-length // each) for length, each in zip(shape, chunk, strict=True))
    return sum(key != b".zarray" for key in array.kvstore.list().result()) >= needed
