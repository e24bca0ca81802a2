"""Conversions between real numbers and their quantized codes."""

import numpy as np

from ort_host.sdk import Array, DType, GraphViewer, InvalidArgument, Node, normalize_axis, numpy_dtype
from ort_host_numba_jit.frontend.codes import UINT8, QuantizedWeights
from ort_host_numba_jit.frontend.rules import FLOAT32, MICROSOFT, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import ceil_div
from ort_host_numba_jit.ir.formulas import Number
from ort_host_numba_jit.ir.sizes import Dim, maximum
from ort_host_numba_jit.ir.steps import Extremes
from ort_host_numba_jit.ir.types import BYTES
from ort_host_numba_jit.ir.views import View, constant_view
from ort_host_numba_jit.runtime.variant import Unsupported

_CODES = BYTES | {np.dtype(np.uint16), np.dtype(np.int16)}
_ELEMENTS_PER_PART = 4096
_INVERTIBLE_SCALES = (2.0**-60, 2.0**60)  # With these, the remainder of a division is exact.
_SAFE_SCALES = (2.0**-120, 2.0**120)  # With these, dequantizing keeps the order of codes, and can be undone.


def encode(t: Tracer, steps: View, zero_point: View | None, dtype: DType) -> View:
    """The codes for values that are already divided by their scale. Ties go to even, and NaN to the lowest code."""
    if dtype not in _CODES or (zero_point and zero_point.dtype != dtype):
        raise Unsupported(f"it cannot make codes of {dtype}")
    return t.apply("encode", steps, zero_point or Number(0, dtype), dtype=dtype)


def quantize(t: Tracer, x: View, scale: View, zero_point: View | None, dtype: DType) -> View:
    """The scale and the zero point broadcast against `x`."""
    known, step, zero = t.codes.quantized(x), t.scalar(scale), t.scalar(zero_point) if zero_point else 0
    if known and (known.scale, known.zero_point, known.codes.dtype) == (step, zero, dtype):
        return known.codes
    if step is None or x.dtype != np.float32 or not _INVERTIBLE_SCALES[0] < step < _INVERTIBLE_SCALES[1]:
        return encode(t, t.apply("divide", x, scale), zero_point, dtype)
    return encode(t, t.apply("count_steps", x, scale, float(1 / np.float32(step))), zero_point, dtype)


def dequantize(t: Tracer, x: View, scale: View, zero_point: View | None) -> View:
    """Likewise."""
    step, zero = t.scalar(scale), t.scalar(zero_point) if zero_point else 0
    if x.dtype in BYTES and zero is not None and step is not None and _SAFE_SCALES[0] < step < _SAFE_SCALES[1]:
        return t.dequantize(x, step, zero)
    if zero_point:
        exact = np.int32 if x.dtype in _CODES else np.float64
        x = t.apply("subtract", t.cast(x, exact), t.cast(zero_point, exact))
    return t.apply("multiply", t.cast(x, np.float32), scale)


def per_tensor(t: Tracer, parameter: View) -> View:
    if parameter.size != 1:
        raise InvalidArgument(f"a scale or zero point of shape {list(parameter.shape)} must be a single value")
    return t.reshape(parameter, [])


def _spread(t: Tracer, parameter: View, x: View, axis: int) -> View:
    """A scale or zero point for the tensor or for one axis, made to broadcast against `x`."""
    if parameter.size == 1:
        return t.reshape(parameter, [])
    axis = normalize_axis(axis, x.rank)
    if parameter.shape != (x.shape[axis],):
        raise InvalidArgument(f"parameters of shape {list(parameter.shape)} do not fit axis {axis} of {list(x.shape)}")
    return t.reshape(parameter, [x.shape[axis], *[1] * (x.rank - axis - 1)])


def _is_plain(node: Node, graph: GraphViewer) -> str | None:
    if node.attributes.get("block_size"):
        return "it has no code for scales by block"
    precision = node.attributes.get("precision")
    if graph.type_of(node.inputs[1]).dtype != np.float32 or (precision and numpy_dtype(precision) != np.float32):
        return "it only scales in float32"
    return None


@lowers("QuantizeLinear", since=10, dtypes=FLOAT32, check=_is_plain)
@lowers("QuantizeLinear", domain=MICROSOFT, dtypes=FLOAT32, check=_is_plain)
def quantize_linear(
    t: Tracer, x: View, scale: View, zero_point: View | None = None, *, axis: int = 1, output_dtype: int = 0
) -> View:
    dtype = numpy_dtype(output_dtype) if output_dtype else zero_point.dtype if zero_point else UINT8
    return quantize(t, x, _spread(t, scale, x, axis), zero_point and _spread(t, zero_point, x, axis), dtype)


@lowers("DequantizeLinear", since=10, dtypes=_CODES | {np.dtype(np.int32)}, check=_is_plain)
@lowers("DequantizeLinear", domain=MICROSOFT, dtypes=_CODES | {np.dtype(np.int32)}, check=_is_plain)
def dequantize_linear(t: Tracer, x: View, scale: View, zero_point: View | None = None, *, axis: int = 1) -> View:
    zero_point = _spread(t, zero_point or constant_view(np.zeros((), x.dtype)), x, axis)
    scale = _spread(t, scale, x, axis)
    weights = t.computed(_dequantized, x, scale, zero_point) if x.is_contiguous() else None
    if weights is None:
        return dequantize(t, x, scale, zero_point)
    if x.dtype in BYTES and x.covers_buffer():
        scales, zero_points = (t.weights.array(view).reshape(-1) for view in (scale, zero_point))
        own_axis = normalize_axis(axis, x.rank) if scale.rank or zero_point.rank else None
        t.codes.note_weights(weights, QuantizedWeights(x, scales, zero_points, own_axis))
    return weights


def _dequantized(codes: Array, scale: Array, zero_point: Array) -> Array:
    steps = np.subtract(codes, zero_point, dtype=np.float32 if codes.dtype in _CODES else np.float64)
    return np.asarray(steps.astype(np.float32, copy=False) * scale)


@lowers("DynamicQuantizeLinear", since=11, dtypes=FLOAT32)
def dynamic_quantize_linear(t: Tracer, x: View) -> tuple[View, View, View]:
    parts = _extremes(t, x, maximum(ceil_div(x.size, _ELEMENTS_PER_PART), 1))
    whole = _extremes(t, parts, 1).select(0, 0)
    low, high = whole.select(0, 0), whole.select(0, 1)
    step = t.apply("divide", t.apply("subtract", high, low), 255)
    wide_step = t.apply("divide", t.apply("subtract", t.cast(high, np.float64), t.cast(low, np.float64)), 255)
    step = t.apply("where", t.apply("is_infinite", step), t.cast(wide_step, step.dtype), step)
    scale = t.apply("where", t.apply("equal", low, high), 1, step)
    zero_point = encode(t, t.apply("divide", t.apply("negative", low), scale), None, UINT8)
    return encode(t, t.apply("divide", x, scale), zero_point, UINT8), scale, zero_point


def _extremes(t: Tracer, x: View, parts: Dim) -> View:
    out = t.empty(x.dtype, [parts, 2])
    t.add(Extremes(out, t.reshape(x.transpose(x.order), [x.size])))
    return out
