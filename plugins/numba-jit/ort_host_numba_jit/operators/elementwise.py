"""Arithmetic, logic and activations. Each operation is a step of its own until fusion joins them."""

import math
from collections.abc import Collection
from functools import partial, reduce

from ort_host.sdk import DType, numpy_dtype
from ort_host_numba_jit.rules import ALL, FLOAT32, FLOATS, MICROSOFT, NUMBERS, lowers
from ort_host_numba_jit.tensors.views import View
from ort_host_numba_jit.trace import Trace, Unsupported

# Before opset 7, binary operators broadcast by another rule.
_BINARY = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "And": "and",
    "Or": "or",
    "Xor": "xor",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
}
_UNARY: dict[Collection[DType], dict[str, str]] = {
    ALL: {"Not": "not", "BitwiseNot": "not", "Neg": "negative", "Abs": "abs", "Sign": "sign"},
    FLOATS: {"Sqrt": "sqrt", "Floor": "floor", "Ceil": "ceil", "Round": "round", "IsNaN": "is_nan"},
    FLOAT32: {name: name.lower() for name in ("Exp", "Log", "Sin", "Cos", "Tanh", "Erf", "Sigmoid", "Softplus")},
}


def _apply(operation: str, t: Trace, *operands: View) -> View:
    return t.apply(operation, *operands)


def _fold(operation: str, t: Trace, *operands: View) -> View:
    return reduce(partial(t.apply, operation), operands)


for _op_type, _operation in {**_BINARY, "Where": "where"}.items():
    lowers(_op_type, since=7)(partial(_apply, _operation))
for _dtypes, _operations in _UNARY.items():
    for _op_type, _operation in _operations.items():
        lowers(_op_type, dtypes=_dtypes)(partial(_apply, _operation))
for _op_type, _operation in {"Sum": "add", "Max": "maximum", "Min": "minimum"}.items():
    lowers(_op_type)(partial(_fold, _operation))


@lowers("Mod", dtypes=NUMBERS)
def modulo(t: Trace, a: View, b: View, *, fmod: int) -> View:
    return t.apply("remainder" if fmod else "floor_remainder", a, b)


@lowers("Mean")
def mean(t: Trace, *operands: View) -> View:
    return t.apply("divide", _fold("add", t, *operands), len(operands))


@lowers("Reciprocal")
def reciprocal(t: Trace, x: View) -> View:
    return t.apply("divide", 1, x)


@lowers("Pow", since=7, dtypes=FLOATS)
def power(t: Trace, base: View, exponent: View) -> View:
    value = t.scalar(exponent)
    if value in (1, 2, 3, 4) and exponent.rank <= base.rank:
        return _fold("multiply", t, *[base] * int(value))
    wide = exponent.dtype if exponent.dtype in FLOATS and base.dtype in FLOAT32 else base.dtype
    return t.cast(t.apply("power", t.cast(base, wide), t.cast(exponent, wide)), base.dtype)


@lowers("Cast", since=6)
def cast(t: Trace, x: View, *, to: int) -> View:
    if numpy_dtype(to) not in ALL:
        raise Unsupported(f"it has no code for {numpy_dtype(to)}")
    return t.cast(x, numpy_dtype(to))


@lowers("CastLike")
def cast_like(t: Trace, x: View, like: View) -> View:
    return t.cast(x, like.dtype)


@lowers("IsInf", dtypes=FLOATS)
def is_infinite(t: Trace, x: View, *, detect_negative: int, detect_positive: int) -> View:
    if detect_negative == detect_positive:
        return t.apply("is_infinite", x) if detect_positive else t.full(False, bool, x.shape)
    return t.apply("equal", x, math.inf if detect_positive else -math.inf)


@lowers("Clip", since=6)
def clip(
    t: Trace,
    x: View,
    low: View | None = None,
    high: View | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> View:
    for operation, given, attribute in (("maximum", low, min), ("minimum", high, max)):
        if given is not None or attribute is not None:
            x = t.apply(operation, x, t.reshape(given, ()) if given else attribute)
    return x


@lowers("Relu")
def relu(t: Trace, x: View) -> View:
    return t.apply("maximum", x, 0)


@lowers("PRelu", since=7)
def parametric_relu(t: Trace, x: View, slope: View | float) -> View:
    spread = slope.broadcast(x.shape) if isinstance(slope, View) else slope
    return t.apply("where", t.apply("less", x, 0), t.apply("multiply", x, spread), x)


@lowers("LeakyRelu")
def leaky_relu(t: Trace, x: View, *, alpha: float) -> View:
    return parametric_relu(t, x, alpha)


@lowers("ThresholdedRelu")
def thresholded_relu(t: Trace, x: View, *, alpha: float) -> View:
    return t.apply("where", t.apply("greater", x, alpha), x, 0)


@lowers("Selu", dtypes=FLOAT32)
def selu(t: Trace, x: View, *, alpha: float, gamma: float) -> View:
    return t.apply("multiply", elu(t, x, alpha=alpha), gamma)


@lowers("Elu", dtypes=FLOAT32)
def elu(t: Trace, x: View, *, alpha: float) -> View:
    # exp(x) - 1 would cancel near 0. It equals 2 tanh(x/2) / (1 - tanh(x/2)), which does not.
    half = t.apply("tanh", t.apply("multiply", x, 0.5))
    below = t.apply("divide", t.apply("multiply", half, 2 * alpha), t.apply("subtract", 1, half))
    return t.apply("where", t.apply("less", x, 0), below, x)


@lowers("HardSigmoid")
def hard_sigmoid(t: Trace, x: View, *, alpha: float, beta: float) -> View:
    return clip(t, t.apply("add", t.apply("multiply", x, alpha), beta), min=0, max=1)


@lowers("HardSwish")
def hard_swish(t: Trace, x: View) -> View:
    return t.apply("multiply", x, hard_sigmoid(t, x, alpha=1 / 6, beta=0.5))


@lowers("Softsign")
def softsign(t: Trace, x: View) -> View:
    return t.apply("divide", x, t.apply("add", t.apply("abs", x), 1))


@lowers("Mish", dtypes=FLOAT32)
def mish(t: Trace, x: View) -> View:
    return t.apply("multiply", x, t.apply("tanh", t.apply("softplus", x)))


@lowers("Swish", dtypes=FLOAT32)
@lowers("QuickGelu", domain=MICROSOFT, dtypes=FLOAT32)
def swish(t: Trace, x: View, *, alpha: float) -> View:
    return t.apply("multiply", x, t.apply("sigmoid", t.apply("multiply", x, alpha)))


@lowers("Gelu", dtypes=FLOAT32)
@lowers("Gelu", "BiasGelu", domain=MICROSOFT, dtypes=FLOAT32)
def gelu(t: Trace, x: View, bias: View | None = None, *, approximate: str = "none") -> View:
    if approximate not in ("none", "tanh"):
        raise Unsupported(f"approximate is '{approximate}'")
    return t.apply("gelu" if approximate == "none" else "tanh_gelu", t.apply("add", x, bias) if bias else x)


@lowers("FastGelu", domain=MICROSOFT, dtypes=FLOAT32)
def fast_gelu(t: Trace, x: View, bias: View | None = None) -> View:
    return gelu(t, x, bias, approximate="tanh")
