"""Arrow columns as arrays whose first axis is the row, and back.

Where rows differ in shape, or are no tensors, a column is a list of its rows instead.
"""

import math
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ort_host.sdk import Array
from ort_host.session.conversion import portable

Column: TypeAlias = Array | list[Any]


def from_arrow(column: Any) -> Column:
    """A null, at any depth, is a ValueError."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.null_count:
        raise ValueError("it has a null. Fill or drop such rows first")
    if isinstance(array, pa.ExtensionArray):
        return _from_extension(array)
    if pa.types.is_map(array.type):
        return [dict(pairs) for pairs in array.to_pylist()]
    if pa.types.is_list(array.type) or pa.types.is_large_list(array.type) or pa.types.is_fixed_size_list(array.type):
        return _from_lists(array)
    if pa.types.is_nested(array.type) or pa.types.is_decimal(array.type):
        raise ValueError(f"its type is {array.type}, which is neither numbers, text nor lists of them")
    values: Array = array.to_numpy(zero_copy_only=False)
    return values


def to_arrow(column: Column) -> Any:
    """Every axis after the first becomes a list of any length, so that all batches have one schema."""
    if isinstance(column, np.ndarray):
        array = pa.array(column.ravel(), pa.string()) if column.dtype.hasobject else pa.array(portable(column).ravel())
        for axis in reversed(range(1, column.ndim)):
            offsets = np.arange(math.prod(column.shape[:axis]) + 1) * column.shape[axis]
            array = pa.LargeListArray.from_arrays(offsets, array)
        return array
    if isinstance(column[0], dict):
        key, value = next(iter(column[0].items()), ("", 0.0))
        return pa.array([list(row.items()) for row in column], pa.map_(pa.scalar(key).type, pa.scalar(value).type))
    return pa.concat_arrays([to_arrow(row[np.newaxis]) for row in column])


def _from_extension(array: Any) -> Column:
    """Arrow's tensor type and Ray's both know their shape."""
    stored = from_arrow(array.storage)
    if isinstance(array, pa.FixedShapeTensorArray):
        values: Array = array.to_numpy_ndarray()
        return values
    shape = getattr(array.type, "shape", None)
    return np.reshape(stored, (len(array), *shape)) if shape else stored


def _from_lists(array: Any) -> Column:
    items = from_arrow(array.flatten())
    lengths = array.value_lengths().to_numpy()
    if isinstance(items, np.ndarray) and len(set(lengths)) == 1:
        return items.reshape(len(array), lengths[0], *items.shape[1:])
    ends = np.cumsum(lengths)
    try:
        return [np.asarray(items[end - length : end]) for length, end in zip(lengths, ends, strict=True)]
    except ValueError as error:
        raise ValueError("it has a row whose lists differ in length") from error
