"""The operations of which formulas are made. Each takes the builder and its operands."""

import math
import operator
from collections.abc import Callable

import numpy as np

from ort_host_numba_jit.kernels.transcendentals import TRANSCENDENTALS
from ort_host_numba_jit.llvm import Builder, Value
from ort_host_numba_jit.runtime.abi import Status

_BEYOND_CODES = 2.0**17


def _plain(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda k, *operands: function(*operands)


def _sign(k: Builder, x: Value) -> Value:
    positive = k.where(x > 0, k.constant(1, x.dtype), x)
    return positive if x.dtype.kind == "u" else k.where(x < 0, -1, positive)


def _floor_remainder(k: Builder, a: Value, b: Value) -> Value:
    remainder = a % b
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


def _count_steps(k: Builder, x: Value, scale: Value, reciprocal: Value) -> Value:
    """For `encode`, the same as `x / scale`, which takes some processors as long as twenty other instructions.

    One correction gives the rounded quotient (Brisebarre, Muller and Raina, 2004). Overflow would make it NaN.
    """
    if not (k.target.is_arm or k.target.has("fma")):
        return x / scale
    rough = k.minimum(x * reciprocal, _BEYOND_CODES)
    return k.math("fma", k.math("fma", -rough, scale, x), reciprocal, rough)


def _encode(k: Builder, steps: Value, zero_point: Value) -> Value:
    """The nearest code, of the zero point's type. Where it is then stored, the last clip is part of narrowing it."""
    limits = np.iinfo(zero_point.dtype)
    if not k.target.is_x86:  # There, NaN and whatever is too low become the lowest int32.
        steps = k.where(steps > -_BEYOND_CODES, steps, -_BEYOND_CODES)
    whole = k.nearest_int32(k.where(steps > _BEYOND_CODES, _BEYOND_CODES, steps))
    from_lowest = k.clip(whole + (zero_point.astype(np.int32) - limits.min), 0, limits.max - limits.min)
    return from_lowest.astype(zero_point.dtype) ^ limits.min


def _require_finite(k: Builder, x: Value) -> Value:
    with k.when((x - x != 0).any()):
        k.fail(Status.NOT_FINITE)
    return x


OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": _plain(operator.add),
    "subtract": _plain(operator.sub),
    "multiply": _plain(operator.mul),
    "divide": _plain(operator.truediv),
    "remainder": _plain(operator.mod),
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
    "count_steps": _count_steps,
    "encode": _encode,
    "require_finite": _require_finite,
    "cast": lambda k, x: x,  # Every result is converted to its term's dtype.
}
