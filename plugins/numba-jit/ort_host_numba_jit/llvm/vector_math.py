"""Transcendental functions of float32, in any number of lanes. Those in `TAKE_FLOAT64` do that too.

Each treats NaN and the infinities as its formula does. The coefficients are minimax fits, lowest power first.
"""

import math
from collections.abc import Sequence

import numpy as np

from ort_host_numba_jit.llvm.builder import Builder
from ort_host_numba_jit.llvm.values import Value

TAKE_FLOAT64 = "exp", "expm1", "log", "tanh", "sin", "cos"

# 2 exp(r) for |r| <= ln(2) / 2, and 2 ** (r + 1) for |r| <= 1 / 2
_TWICE_EXP = (2, 1.99999941, 0.999982923, 0.333352801, 0.0837967783, 0.0165804586)
_TWICE_EXP2 = (2, 1.38629396, 0.480444842, 0.111014675, 0.0193430249, 0.00265294538)
# (log(1 + f) - f) / f² for 1 + f between √½ and √2, and between 1 and 2
_LOG = (-0.499999916, 0.333339502, -0.250017552, 0.199620723, -0.165705092, 0.149179722, -0.143075128, 0.0873483591)
_LOG1P = (-0.49999648, 0.333213226, -0.24857164, 0.19153656, -0.13753805, 0.079204572, -0.030065817, 0.0053648311)
# log2 of the normal distribution's tail beyond x >= 0. Past where the tail matters, it falls to -126 at the end.
_LOG2_TAIL = (
    *(-1, -1.15110604, -0.459198282, -0.0525336132, 0.00712686518),
    *(-0.000191703559, -0.000161293832, 3.37378161e-05, -2.33494903e-06),
)
_TAIL_END = 10.1682
# The rest are in powers of x²: erf(x) / x for |x| <= 0.75, tanh(x) / x as a ratio, and sin(x) / x for |x| <= π / 2.
_ERF = (1.12837909, -0.376119296, 0.112737349, -0.0263602328, 0.004158812)
_TANH_ABOVE = (1, 0.133775009, 0.00349129183, 2.05341182e-05, 1.32429008e-08)
_TANH_BELOW = (1, 0.467108212, 0.0258609195, 0.00032784234, 7.73247968e-07)
_SIN = (1, -0.166666596, 0.00833306625, -0.00019809603, 2.60578079e-06)
# Taylor's series of atan(x) / x for |x| <= √2 - 1, and of sinh(x) / x for |x| <= 1.
_ATAN = tuple((-1) ** n / (2 * n + 1) for n in range(9))
_SINH = tuple(1 / math.factorial(2 * n + 1) for n in range(6))
_WIDE_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(1, 11))  # (sin(x) - x) / x³ for |x| <= π / 2
# Likewise (exp(r) - 1 - r) / r² for |r| <= ln(2) / 2, in powers of r.
_WIDE_EXP = tuple(1 / math.factorial(n) for n in range(2, 14))

# The high parts are short enough for their products with a whole number to be exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_WIDE_LN2_HIGH = round(math.log(2) * 2**32) / 2**32
_WIDE_LN2_LOW = math.log(2) - _WIDE_LN2_HIGH + 2.3190468138462996e-17  # the last is what float64 drops of ln(2)
_PI_PARTS = [*map(float.fromhex, ["0x3.243F6A8", "0x8.85A308Dp-32", "0x3.13198A2p-64", "0xE.03707344A4093p-96"])]
_LARGEST_REDUCED_ANGLE = 2.0**20

EXP_UNDERFLOW = -87.5
_EXP_IS_ZERO = -104.7

_MANTISSA_BITS = 23
# Adding this rounds to a whole number n, and leaves the exponent field of 2 ** (n - 1) in the low bits of the sum.
# Half of 2 ** n makes n = -126 exactly 0, and n = 129 infinite.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS + 126
# A power that is this many bits higher reaches 0 only below the subnormal numbers.
_SUBNORMAL_BITS = 25


def exp(k: Builder, x: Value) -> Value:
    """Within 3 ulp."""
    if x.dtype == np.float64:
        rest, whole = _split_wide_exponential(k, k.clip(x, -746, 710))
        half = k.floor(whole * 0.5)  # In two factors, since one could not be subnormal or nearly infinite.
        return (rest + 1) * _wide_power(half) * _wide_power(whole - half)
    is_negative = x < 0
    rounder = k.where(is_negative, _ROUNDER + _SUBNORMAL_BITS, _ROUNDER)
    rest, power = _split_exponential(k, k.clip(x, _EXP_IS_ZERO, 89.5), rounder)
    return _polynomial(k, rest, _TWICE_EXP) * k.where(is_negative, 2.0**-_SUBNORMAL_BITS, 1.0) * power


def exp_of_negative(k: Builder, x: Value) -> Value:
    """`exp` for x <= 0, in fewer instructions."""
    rest, power = _split_exponential(k, k.maximum(x, _EXP_IS_ZERO), _ROUNDER + _SUBNORMAL_BITS)
    return _polynomial(k, rest, [factor * 2.0**-_SUBNORMAL_BITS for factor in _TWICE_EXP]) * power


def rough_exp_of_negative(k: Builder, x: Value) -> Value:
    """For weights that nobody sees. Its relative error grows from 3e-7 to 2e-6, and below `EXP_UNDERFLOW` it is 0."""
    x = k.maximum(x, EXP_UNDERFLOW)
    rounded = k.fma(x, 1 / math.log(2), _ROUNDER)
    return _polynomial(k, k.fma(x, 1 / math.log(2), _ROUNDER - rounded), _TWICE_EXP2) * _half_power(rounded)


def expm1(k: Builder, x: Value) -> Value:
    """exp(x) - 1 for x <= 0. That would cancel near 0, where 2 tanh(x/2) / (1 - tanh(x/2)) does not."""
    if x.dtype == np.float64:
        rest, whole = _split_wide_exponential(k, k.clip(x, -40, 0))
        return k.fma(rest, _wide_power(whole), _wide_power(whole) - 1)
    half = tanh(k, x * 0.5)
    return k.where(x > -(2.0**-_SUBNORMAL_BITS), x, (half + half) / (1 - half))


def log(k: Builder, x: Value) -> Value:
    """Within 2 ulp."""
    if x.dtype == np.float64:
        return k.math("log", x)
    is_denormal = x < np.finfo(np.float32).smallest_normal
    bits = k.where(is_denormal, x * 2**_MANTISSA_BITS, x).bitcast(np.int32)
    power = (bits - np.float32(math.sqrt(0.5)).view(np.int32)) >> _MANTISSA_BITS
    fraction = (bits - (power << _MANTISSA_BITS)).bitcast(np.float32) - 1
    whole = power.astype(np.float32) - k.where(is_denormal, float(_MANTISSA_BITS), 0.0)
    result = k.fma(whole, _LN2_HIGH, k.fma(whole, _LN2_LOW, _log1p(k, fraction, _LOG)))
    special = k.where(x == 0, -math.inf, k.where(x < 0, math.nan, x))
    return k.where((x > 0) & (x < math.inf), result, special)


def sigmoid(k: Builder, x: Value) -> Value:
    """Within 4 ulp."""
    small = exp_of_negative(k, -abs(x))
    return k.where(x.bitcast(np.int32) < 0, small, 1) / (1 + small)


def softplus(k: Builder, x: Value) -> Value:
    """log(1 + exp(x)), within 4 ulp."""
    return k.maximum(x, 0) + _log1p(k, exp_of_negative(k, -abs(x)), _LOG1P)


def tanh(k: Builder, x: Value) -> Value:
    """Within 6 ulp, and never beyond 1 or -1."""
    if x.dtype == np.float64:
        below = expm1(k, -2 * abs(x))
        return k.math("copysign", below / (2 + below), x)
    x = k.clip(x, -10, 10)
    square = x * x
    return k.clip(x * _polynomial(k, square, _TANH_ABOVE) / _polynomial(k, square, _TANH_BELOW), -1, 1)


def erf(k: Builder, x: Value) -> Value:
    """Within 3 ulp."""
    near_zero = x * _polynomial(k, x * x, _ERF)
    far = k.fma(_normal_tail(k, k.minimum(abs(x) * math.sqrt(2), _TAIL_END)), -2, 1)
    return k.where(abs(x) < 0.75, near_zero, k.math("copysign", far, x))


def gelu(k: Builder, x: Value) -> Value:
    """x / 2 * (1 + erf(x / √2)), within 2e-7 |x|."""
    size = k.minimum(abs(x), _TAIL_END)
    return k.fma(-size, _normal_tail(k, size), k.maximum(x, 0))


def sin(k: Builder, x: Value) -> Value:
    """Within 3 ulp."""
    return _wave(k, x, "sin", phase=0)


def cos(k: Builder, x: Value) -> Value:
    """Within 3 ulp."""
    return _wave(k, x, "cos", phase=0.5)


def tan(k: Builder, x: Value) -> Value:
    """Within 6 ulp."""
    return sin(k, x) / cos(k, x)


def atan(k: Builder, x: Value) -> Value:
    """Within 4 ulp. The angle is measured from the nearest multiple of π / 4."""
    size = abs(x)
    is_high, is_middle = size > math.sqrt(2) + 1, size > math.sqrt(2) - 1
    rest = k.where(is_high, -1, k.where(is_middle, size - 1, size)) / k.where(
        is_high, size, k.where(is_middle, size + 1, 1)
    )
    start = k.where(is_high, math.pi / 2, k.where(is_middle, math.pi / 4, 0.0))
    return k.math("copysign", k.fma(rest, _polynomial(k, rest * rest, _ATAN), start), x)


def asin(k: Builder, x: Value) -> Value:
    """Within 6 ulp."""
    return atan(k, x / k.sqrt((1 - x) * (1 + x)))


def acos(k: Builder, x: Value) -> Value:
    """Within 6 ulp."""
    return 2 * atan(k, k.sqrt((1 - x) / (1 + x)))


def sinh(k: Builder, x: Value) -> Value:
    """Within 6 ulp."""
    half = _half_exp(k, abs(x))
    return k.where(abs(x) < 1, x * _polynomial(k, x * x, _SINH), k.math("copysign", half - 0.25 / half, x))


def cosh(k: Builder, x: Value) -> Value:
    """Within 6 ulp."""
    half = _half_exp(k, abs(x))
    return half + 0.25 / half


def log1p(k: Builder, x: Value) -> Value:
    """Within 6 ulp. The quotient makes up for the rounding of 1 + x."""
    rounded = 1 + x
    return k.where((rounded == 1) | (x == math.inf), x, log(k, rounded) * (x / (rounded - 1)))


def asinh(k: Builder, x: Value) -> Value:
    """Within 6 ulp."""
    size = abs(x)
    return k.math("copysign", _log_of_sum(k, size, size + x * x / (1 + k.sqrt(k.fma(x, x, 1)))), x)


def acosh(k: Builder, x: Value) -> Value:
    """Within 6 ulp."""
    return _log_of_sum(k, x, (x - 1) + k.sqrt(x - 1) * k.sqrt(x + 1))


def atanh(k: Builder, x: Value) -> Value:
    """Within 6 ulp."""
    return k.math("copysign", 0.5 * log1p(k, 2 * abs(x) / (1 - abs(x))), x)


def _half_exp(k: Builder, x: Value) -> Value:
    """exp(x) / 2, which is finite a little further than exp(x)."""
    is_high = x > 64
    return exp(k, k.where(is_high, x - 16, x)) * k.where(is_high, math.exp(16) / 2, 0.5)


def _log_of_sum(k: Builder, x: Value, excess: Value) -> Value:
    """log(1 + excess). For a large x that sum is 2x, and may have overflowed."""
    is_large = x > 2.0**16
    return log1p(k, k.where(is_large, x - 1, excess)) + k.where(is_large, math.log(2), 0.0)


def _polynomial(k: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    total = k.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = k.fma(total, x, coefficient)
    return total


def _shallow_polynomial(k: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """Even and odd powers side by side: one more instruction, but half the wait for earlier results."""
    square = x * x
    return k.fma(_polynomial(k, square, coefficients[1::2]), x, _polynomial(k, square, coefficients[::2]))


def _split_exponential(k: Builder, x: Value, rounder: Value | float) -> tuple[Value, Value]:
    """r and the power of two for which exp(x) is exp(r) times that power, apart from the rounder's bias."""
    rounded = k.fma(x, 1 / math.log(2), rounder)
    whole = rounded - rounder
    return k.fma(whole, -_LN2_LOW, k.fma(whole, -_LN2_HIGH, x)), _half_power(rounded)


def _split_wide_exponential(k: Builder, x: Value) -> tuple[Value, Value]:
    """exp(r) - 1 and the whole number n for which exp(x) is exp(r) * 2 ** n, in float64."""
    whole = k.rint(x * (1 / math.log(2)))
    rest = k.fma(whole, -_WIDE_LN2_LOW, k.fma(whole, -_WIDE_LN2_HIGH, x))
    return k.fma(rest * rest, _shallow_polynomial(k, rest, _WIDE_EXP), rest), whole


def _wide_power(whole: Value) -> Value:
    return ((whole + (2.0**52 + 1023)).bitcast(np.int64) << 52).bitcast(np.float64)


def _half_power(rounded: Value) -> Value:
    return (rounded.bitcast(np.int32) << _MANTISSA_BITS).bitcast(np.float32)


def _log1p(k: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    # Not as x + x² p(x): the square of a small x would be denormal, and slow.
    return x * _polynomial(k, x, (1, *coefficients))


def _normal_tail(k: Builder, x: Value) -> Value:
    """The probability that a standard normal variable exceeds x, from 0 to `_TAIL_END`."""
    power = _shallow_polynomial(k, x, _LOG2_TAIL)
    rounded = power + _ROUNDER
    return _shallow_polynomial(k, power - (rounded - _ROUNDER), _TWICE_EXP2) * _half_power(rounded)


def _wave(k: Builder, x: Value, name: str, phase: float) -> Value:
    """sin(x + phase * π). The angle is reduced in float64, and a huge one is left to the C library."""
    result = k.variable(x)
    with k.when((abs(x) > _LARGEST_REDUCED_ANGLE).any()):
        result.value = k.math(name, x)
    with k.otherwise():
        angle = x.astype(np.float64)
        half_turns = k.rint(k.fma(angle, 1 / math.pi, phase))
        for part in _PI_PARTS[: 4 if x.dtype == np.float64 else 3]:
            angle = k.fma(half_turns - phase, -part, angle)
        angle = angle.astype(x.dtype)
        square = angle * angle
        if x.dtype == np.float64:
            sine = k.math("copysign", k.fma(angle * square, _polynomial(k, square, _WIDE_SIN), angle), angle)
        else:
            sine = angle * _polynomial(k, square, _SIN)
        sine = k.clip(sine, -1, 1)
        result.value = k.where((half_turns.astype(np.int32) & 1) == 0, sine, -sine)
    return result.value
