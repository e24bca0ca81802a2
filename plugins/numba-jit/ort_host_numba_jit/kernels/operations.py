"""The operations of which formulas are made. Each takes the builder and its operands."""

import math
import operator
from collections.abc import Callable

import numpy as np

from ort_host_numba_jit.kernels.rounding import count_steps, encode
from ort_host_numba_jit.kernels.transcendentals import TRANSCENDENTALS
from ort_host_numba_jit.llvm import Builder, Value
from ort_host_numba_jit.runtime.abi import Status

_MODERATE = 2.0**26


def _plain(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda k, *operands: function(*operands)


def _sign(k: Builder, x: Value) -> Value:
    positive = k.where(x > 0, k.constant(1, x.dtype), x)
    return positive if x.dtype.kind == "u" else k.where(x < 0, -1, positive)


def _remainder(k: Builder, a: Value, b: Value) -> Value:
    """`%` calls the C library for each lane. For float32 with a moderate quotient, float64 gives the same exactly."""
    if a.dtype != np.float32:
        return a % b
    dividend, divisor = (abs(each).astype(np.float64) for each in (a, b))
    whole = k.floor(dividend / divisor)
    remainder = k.variable(k.math("copysign", (dividend - whole * divisor).astype(np.float32), a))
    with k.when((~(whole < _MODERATE) | (divisor == np.inf)).any()):
        remainder.value = a % b
    return remainder.value


def _floor_remainder(k: Builder, a: Value, b: Value) -> Value:
    remainder = _remainder(k, a, b)
    return k.where((remainder != 0) & ((remainder < 0) != (b < 0)), remainder + b, remainder)


def _power(k: Builder, base: Value, exponent: Value) -> Value:
    """An integer is raised to the magnitude of the exponent, by repeated squaring."""
    if base.dtype.kind == "f":
        return k.math("pow", base, exponent)
    lanes = max(base.lanes, exponent.lanes)
    result, square = k.variable(k.constant(1, base.dtype, lanes)), k.variable(base)
    rest = k.variable(abs(exponent).astype(f"u{exponent.dtype.itemsize}"))
    with k.loop_while(lambda: rest.value.any()):
        result.value *= k.where((rest.value & 1) == 1, square.value, 1)
        square.value *= square.value
        rest.value >>= 1
    return result.value


def _tanh_gelu(k: Builder, x: Value) -> Value:
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    scale = 2 * math.sqrt(2 / math.pi)
    return x * TRANSCENDENTALS["sigmoid"](k, x * k.fma(x * x, 0.044715 * scale, scale))


def _require_finite(k: Builder, x: Value) -> Value:
    with k.when((x - x != 0).any()):
        k.fail(Status.NOT_FINITE)
    return x


OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": _plain(operator.add),
    "subtract": _plain(operator.sub),
    "multiply": _plain(operator.mul),
    "divide": _plain(operator.truediv),
    "remainder": _remainder,
    "floor_remainder": _floor_remainder,
    "power": _power,
    "negative": _plain(operator.neg),
    "abs": _plain(abs),
    "sign": _sign,
    "maximum": Builder.maximum,
    "minimum": Builder.minimum,
    "equal": _plain(operator.eq),
    "less": _plain(operator.lt),
    "less_equal": _plain(operator.le),
    "greater": _plain(operator.gt),
    "greater_equal": _plain(operator.ge),
    "and": _plain(operator.and_),
    "or": _plain(operator.or_),
    "xor": _plain(operator.xor),
    "not": _plain(operator.invert),
    "shift_left": _plain(operator.lshift),
    "shift_right": _plain(operator.rshift),
    "where": Builder.where,
    "is_nan": lambda k, x: x != x,
    "is_infinite": lambda k, x: abs(x) == np.inf,
    "sqrt": Builder.sqrt,
    "floor": Builder.floor,
    "ceil": Builder.ceil,
    "round": Builder.rint,
    **TRANSCENDENTALS,
    "tanh_gelu": _tanh_gelu,
    "count_steps": count_steps,
    "encode": encode,
    "require_finite": _require_finite,
    "cast": lambda k, x: x,  # Every result is converted to its term's dtype.
}
