"""Floats narrower than 32 bits only store values: kernels compute in float32 and round once at the end."""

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


def widen(x: Array) -> Array:
    """A narrow float array as float32, and any other array as it is."""
    return x.astype(np.float32) if x.dtype in NARROW_FLOATS else x


def is_integer(x: Array) -> bool:
    return x.dtype.kind in "iu"
