"""The operations that round real numbers to quantized codes."""

import numpy as np
from numpy.typing import DTypeLike

from ort_host_numba_jit.llvm import Builder, Value

_BEYOND_CODES = 2.0**17
_WHOLE = 1.5 * 2**23  # Near it, float32 holds only whole numbers.
_PACKED_LANES = 16


class _Steps(Value):
    """None is far above `_BEYOND_CODES`."""


class _Codes(Value):
    """Those that only turn into floats again never become integers."""

    def __init__(self, k: Builder, codes: Value, steps: Value, zero_point: Value) -> None:
        super().__init__(codes.function, codes.name, codes.dtype, codes.lanes)
        self._k, self._steps, self._zero_point = k, steps, zero_point

    def astype(self, dtype: DTypeLike) -> Value:
        if not dtype == self._steps.dtype == np.float32:
            return super().astype(dtype)
        k, limits = self._k, np.iinfo(self.dtype)
        whole = (self._steps + _WHOLE) - (_WHOLE - self._zero_point.astype(dtype))
        whole = k.where(whole > limits.min, whole, limits.min)
        return k.where(whole < limits.max, whole, limits.max)


def count_steps(k: Builder, x: Value, scale: Value, reciprocal: Value) -> Value:
    """For `encode`, the same as `x / scale`, which takes some processors as long as twenty other instructions.

    One correction gives the rounded quotient (Brisebarre, Muller and Raina, 2004). Overflow would make it NaN.
    """
    if not (k.target.is_arm or k.target.has("fma")):
        return x / scale
    x = _at_most(k, x, scale * _BEYOND_CODES)
    rough = x * reciprocal
    steps = k.math("fma", k.math("fma", -rough, scale, x), reciprocal, rough)
    return _Steps(steps.function, steps.name, steps.dtype, steps.lanes)


def encode(k: Builder, steps: Value, zero_point: Value) -> Value:
    """The nearest code, of the zero point's type."""
    bounded = steps if isinstance(steps, _Steps) else _at_most(k, steps, k.constant(_BEYOND_CODES, steps.dtype))
    if not k.target.is_x86:  # There, NaN and whatever is too low become the lowest int32.
        bounded = k.where(bounded > -_BEYOND_CODES, bounded, -_BEYOND_CODES)
    whole = k.nearest_int32(bounded)
    can_pack = k.target.has("avx512bw") and zero_point.dtype.itemsize * zero_point.lanes == 1
    narrow = _packed if can_pack and _PACKED_LANES < whole.lanes <= 4 * _PACKED_LANES else _clipped
    return _Codes(k, narrow(k, whole, zero_point), steps, zero_point)


def _at_most(k: Builder, x: Value, limit: Value) -> Value:
    return k.where(x > limit, limit, x)


def _clipped(k: Builder, whole: Value, zero_point: Value) -> Value:
    """Where the codes are then stored, the last clip is part of narrowing them."""
    limits = np.iinfo(zero_point.dtype)
    from_lowest = k.clip(whole + (zero_point.astype(np.int32) - limits.min), 0, limits.max - limits.min)
    return from_lowest.astype(zero_point.dtype) ^ limits.min


def _packed(k: Builder, whole: Value, zero_point: Value) -> Value:
    """For AVX-512, where LLVM would narrow each vector by itself. Packing interleaves the quarters of four vectors."""
    lanes, sign = _PACKED_LANES, "u" if zero_point.dtype.kind == "u" else "s"
    vectors = [
        whole.shuffle([min(first + lane, whole.lanes - 1) for lane in range(lanes)])
        for first in range(0, whole.lanes, lanes)
    ]
    pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
    words = [k.intrinsic("llvm.x86.avx512.packssdw.512", np.int16, 2 * lanes, *pair) for pair in pairs]
    words = [k.math("sadd.sat", each, zero_point.astype(np.int16)) for each in words]
    codes = k.intrinsic(f"llvm.x86.avx512.pack{sign}swb.512", zero_point.dtype, 4 * lanes, words[0], words[-1])
    ordered = codes.bitcast(np.int32).shuffle([4 * quarter + vector for vector in range(4) for quarter in range(4)])
    return ordered.bitcast(zero_point.dtype).shuffle(range(whole.lanes))
