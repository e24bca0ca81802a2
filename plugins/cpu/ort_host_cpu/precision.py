"""Floats narrower than 32 bits only store values: kernels compute in float32 and round once at the end."""

import math

import ml_dtypes
import numpy as np

from ort_host.sdk import Array, DType

NARROW_FLOATS: frozenset[DType] = frozenset(
    np.dtype(scalar)
    for scalar in (
        np.float16,
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e4m3fnuz,
        ml_dtypes.float8_e5m2,
        ml_dtypes.float8_e5m2fnuz,
        ml_dtypes.float8_e8m0fnu,
        ml_dtypes.float6_e2m3fn,
        ml_dtypes.float6_e3m2fn,
        ml_dtypes.float4_e2m1fn,
    )
)
LONGEST_RUNNING_SUM = 4096


def widen(x: Array) -> Array:
    """A narrow float array as float32, and any other array as it is."""
    return x.astype(np.float32) if x.dtype in NARROW_FLOATS else x


def is_integer(x: Array) -> bool:
    return x.dtype.kind in "iu"


def sum_over(x: Array, axes: tuple[int, ...]) -> Array:
    """The sums over some axes, which are kept. However long they are, they stay accurate.

    NumPy adds pairwise only along contiguous memory. Elsewhere it keeps a running sum, which in float32 drifts.
    """
    running = 1
    if x.size > LONGEST_RUNNING_SUM and x.dtype == np.float32:
        run = x.itemsize
        for axis in sorted(axes, key=lambda axis: x.strides[axis]):
            if x.strides[axis] == run:
                run *= x.shape[axis]
            else:
                running *= x.shape[axis]
    if running > LONGEST_RUNNING_SUM:
        return np.asarray(np.add.reduce(x, axes, np.float64, keepdims=True), np.float32)
    return np.asarray(np.add.reduce(x, axes, keepdims=True))


def mean_over(x: Array, axes: tuple[int, ...]) -> Array:
    """Of floats. NumPy's own function would warn of an empty tensor."""
    return sum_over(x, axes) / math.prod(x.shape[axis] for axis in axes)
