"""Operators between maps and tensors."""

from collections.abc import Mapping
from itertools import repeat
from typing import Any

import numpy as np

from ort_host.sdk import Array, Compute, InvalidArgument, OpKernelInfo
from ort_host_cpu.kernels.ml.samples import as_rows
from ort_host_cpu.pacing import filled, stoppable
from ort_host_cpu.registry import ML, kernels

_CASTS = {"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": object}
_FEW_SCORES = 256


@kernels.factory("ZipMap", since=1, domain=ML)
def zip_map(
    info: OpKernelInfo, *, classlabels_strings: tuple[str, ...] = (), classlabels_int64s: tuple[int, ...] = ()
) -> Compute:
    labels = classlabels_strings or classlabels_int64s

    def zip_few_rows(x: Array) -> list[dict[Any, float]]:
        maps, values = [], iter(x.ravel().tolist())
        for _ in range(len(x)):
            scores = {}
            for label in labels:
                scores[label] = next(values)
            maps.append(scores)
        return maps

    def zip_rows(x: Array) -> list[dict[Any, float]]:
        if x.size <= _FEW_SCORES and x.shape[1:] == (len(labels),):
            return zip_few_rows(x)
        rows = as_rows(x)
        if rows.shape[1] != len(labels):
            raise InvalidArgument(f"the input has {rows.shape[1]} columns, but there are {len(labels)} class labels")
        # Copies of one map need no growing, and filling them by column needs no iterator for each.
        maps = [*map(dict.copy, repeat(dict.fromkeys(labels, 0.0), len(rows)))]
        for label, column in stoppable(zip(labels, rows.T, strict=True)):
            for scores, score in zip(maps, column.tolist(), strict=True):
                scores[label] = score
        return maps

    return zip_rows


@kernels.factory("DictVectorizer", since=1, domain=ML)
def dict_vectorizer(
    info: OpKernelInfo, *, string_vocabulary: tuple[str, ...] = (), int64_vocabulary: tuple[int, ...] = ()
) -> Compute:
    if bool(string_vocabulary) == bool(int64_vocabulary):
        raise InvalidArgument("give either string_vocabulary or int64_vocabulary")
    vocabulary = string_vocabulary or int64_vocabulary
    values = info.input_types[0].element
    if values is None or values.dtype is None:
        raise InvalidArgument("the input must be declared as a map")
    dtype = values.dtype
    absent = "" if dtype.kind == "O" else 0
    return lambda x: np.array([[x.get(key, absent) for key in vocabulary]], dtype)


@kernels.op("CastMap", since=1, domain=ML)
def cast_map(x: Mapping[int, Any], *, cast_to: str, map_form: str, max_map: int) -> Array:
    if cast_to not in _CASTS:
        raise InvalidArgument(f"cast_to is {cast_to!r}, but must be one of {', '.join(_CASTS)}")
    keys = sorted(x)
    values = np.array([[_cast_value(x[key], cast_to) for key in keys]], _CASTS[cast_to])
    if map_form == "DENSE":
        return values
    if map_form != "SPARSE":
        raise InvalidArgument(f"map_form is {map_form!r}, but must be DENSE or SPARSE")
    if max_map < 1 or (keys and keys[0] < 0):
        raise InvalidArgument(f"a SPARSE map needs a positive max_map (it is {max_map}) and no negative key")
    kept = [key for key in keys if key < max_map]
    # The specification names no padding for strings, and this odd one is onnxruntime's.
    spread = filled((1, max_map), "0.f" if cast_to == "TO_STRING" else 0, values.dtype)
    spread[:, kept] = values[:, : len(kept)]
    return spread


def _cast_value(value: str | float, cast_to: str) -> str | float:
    if cast_to == "TO_STRING":
        return value if isinstance(value, str) else f"{value:f}"
    if cast_to == "TO_INT64":
        return int(value.partition(".")[0] if isinstance(value, str) else value)
    return float(value)
