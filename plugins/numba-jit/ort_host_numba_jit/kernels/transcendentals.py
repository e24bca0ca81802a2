"""Transcendental functions of either float type. Those without vector code for float64 call the C library."""

import math
from collections.abc import Callable

import numpy as np

from ort_host_numba_jit.llvm import Builder, Value, vector_math

_Function = Callable[[Builder, Value], Value]


def _from_c(name: str) -> _Function:
    def call(k: Builder, x: Value) -> Value:
        result = x
        for lane in range(x.lanes):
            result = result.with_lane(lane, k.intrinsic(name, np.float64, 1, x.lane(lane)))
        return result

    return call


def _sigmoid(k: Builder, x: Value) -> Value:
    small = vector_math.exp(k, -abs(x))
    return k.where(x < 0, small, 1) / (1 + small)


def _softplus(k: Builder, x: Value) -> Value:
    return k.maximum(x, 0) + _from_c("log1p")(k, vector_math.exp(k, -abs(x)))


def _gelu(k: Builder, x: Value) -> Value:
    return x * 0.5 * _from_c("erfc")(k, x * -math.sqrt(0.5))


def _by_type(name: str, wide: _Function) -> _Function:
    narrow: _Function = getattr(vector_math, name)
    return lambda k, x: (wide if x.dtype == np.float64 else narrow)(k, x)


_IN_C = ("log1p", "erf", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
_WIDE = {**{name: _from_c(name) for name in _IN_C}, "sigmoid": _sigmoid, "softplus": _softplus, "gelu": _gelu}
TRANSCENDENTALS: dict[str, _Function] = {
    **{name: getattr(vector_math, name) for name in vector_math.TAKE_FLOAT64},
    **{name: _by_type(name, wide) for name, wide in _WIDE.items()},
}
