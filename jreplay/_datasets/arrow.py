"""Arrow columns as NumPy arrays, which share their memory."""

from typing import Any

import numpy as np

from jreplay._datasets.columns import as_column, join


def is_arrow(value: Any) -> bool:
    """Tells without importing PyArrow, which is optional."""
    return any(kind.__module__.startswith("pyarrow.") for kind in type(value).__mro__)


def unpacked(column: Any) -> Any:
    """Returns a dict for a column of structs, and any other as it is."""
    import pyarrow as pa

    if not isinstance(getattr(column, "type", None), pa.StructType):
        return column
    return dict(zip((field.name for field in column.type), column.flatten(), strict=True))


def from_arrow(name: str, column: Any) -> Any:
    """Returns an array or a `Column`, with an axis for each level of lists."""
    import pyarrow as pa

    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    parts = [_as_numpy(name, chunk) for chunk in chunks if len(chunk)] or [np.zeros(0)]
    if len(parts) == 1 or parts[0].dtype == object:
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
    return join(name, lambda i: as_column(f"chunk {i} of {name}", parts[i]), len(parts))[0]


def _as_numpy(name: str, array: Any) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.compute as pc

    _check_complete(name, array)
    if isinstance(array, pa.FixedShapeTensorArray):
        _check_complete(name, array.storage.flatten())
        return array.to_numpy_ndarray()
    if isinstance(array, pa.ExtensionArray):
        return _as_numpy(name, array.storage)
    if not isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return array.to_numpy(zero_copy_only=False)
    lengths = np.unique(pc.list_value_length(array))
    if len(lengths) > 1:
        raise ValueError(
            f"{name} has lists of {lengths[0]} and of {lengths[-1]} values. Pad them to one length."
        )
    values = _as_numpy(name, array.flatten())
    return values.reshape(len(array), lengths.max(initial=0), *values.shape[1:])


def _check_complete(name: str, array: Any) -> None:
    if array.null_count:  # NumPy would get NaN in their place.
        raise ValueError(f"{name} has nulls. Fill them in, or leave those episodes out.")
