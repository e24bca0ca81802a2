"""The products and convolutions that take 8-bit codes."""

import numpy as np

from ort_host.sdk import Array, GraphViewer, InvalidArgument, Node, ValueType
from ort_host_numba_jit.frontend.operators.convolution import operands_of_conv
from ort_host_numba_jit.frontend.operators.images import per_channel
from ort_host_numba_jit.frontend.operators.integer_convolution import convolve_codes
from ort_host_numba_jit.frontend.operators.integer_products import multiply_codes, multiply_computed_codes
from ort_host_numba_jit.frontend.operators.products import as_matrices
from ort_host_numba_jit.frontend.operators.quantization import dynamic_quantize_linear, encode, per_tensor
from ort_host_numba_jit.frontend.rules import FLOAT32, MICROSOFT, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.ir.types import BYTES
from ort_host_numba_jit.ir.views import View, constant_view


def _second_operand(node: Node, graph: GraphViewer) -> ValueType:
    return graph.type_of(node.inputs[3 if node.op_type.startswith("Q") else 1])


def _has_weights(node: Node, graph: GraphViewer) -> str | None:
    weights = _second_operand(node, graph)
    if weights.dtype not in BYTES or weights.shape is None or 0 in weights.shape:
        return "its weights are not 8-bit integers"
    return None if len(weights.shape) == 2 or "Conv" in node.op_type else "its weights are not one matrix"


def _zeros(t: Tracer, zero_point: View | None, weights: View, count: int) -> Array:
    return t.weights.array(_per_column(t, zero_point, count)) if zero_point else np.zeros((), weights.dtype)


def _zero(zero_point: View | None, x: View) -> View:
    return zero_point or constant_view(np.zeros((), x.dtype))


def _takes_codes(node: Node, graph: GraphViewer) -> str | None:
    return None if _second_operand(node, graph).dtype in BYTES else "its weights are not 8-bit integers"


@lowers("MatMulInteger", since=10, dtypes=BYTES, check=_takes_codes)
def matmul_integer(t: Tracer, a: View, b: View, a_zero: View | None = None, b_zero: View | None = None) -> View:
    if not (b.buffer.is_constant and _zero(b_zero, b).buffer.is_constant and b.rank == 2 and b.size != 0):
        left, right = _per_row(t, _zero(a_zero, a), a), _for_columns(t, _zero(b_zero, b), b)
        return as_matrices(lambda rows, columns: multiply_computed_codes(t, rows, left, columns, right), a, b)
    depth, columns = map(int, b.shape)
    if not a.rank or a.shape[-1] != depth:
        raise InvalidArgument(f"cannot multiply the shapes {list(a.shape)} and {list(b.shape)}")
    out, rows = t.empty(np.int32, [*a.shape[:-1], columns]), a.slice(a.rank - 1, 0, depth)
    return multiply_codes(t, out, rows, _per_row(t, _zero(a_zero, a), a), b, _zeros(t, b_zero, b, columns))


def _per_row(t: Tracer, parameter: View, a: View) -> View:
    if parameter.size == 1:
        return t.reshape(parameter, [])
    column = parameter.insert(1) if parameter.rank == 1 else parameter
    if a.rank < 2 or column.shape[-2:] != (a.shape[-2], 1):
        raise InvalidArgument(f"parameters of shape {list(parameter.shape)} do not fit the rows of {list(a.shape)}")
    return column.broadcast([*a.shape[:-1], 1])


def _per_column(t: Tracer, parameter: View, columns: int) -> View:
    if parameter.size != 1 and parameter.shape not in ((columns,), (1, columns)):
        raise InvalidArgument(f"parameters of shape {list(parameter.shape)} do not fit {columns} columns")
    return t.reshape(parameter, [] if parameter.size == 1 else [columns])


def _for_columns(t: Tracer, parameter: View, b: View) -> View:
    """Each matrix of a batch may have its own."""
    if parameter.rank > 2 and parameter.shape[-2:] == (1, *b.shape[-1:]):
        return parameter.broadcast([*b.shape[:-2], 1, b.shape[-1]])
    return _per_column(t, parameter, 1 if parameter.size == 1 or b.rank < 2 else int(b.shape[-1]))


def _rescale(t: Tracer, sums: View, factor: View, bias: View | None = None) -> View:
    spread = factor.broadcast(sums.shape)
    y = t.apply("multiply", t.cast(sums, np.float32), t.reshape(factor, []) if is_fixed(factor.size, 1) else spread)
    return t.apply("add", y, bias.broadcast(y.shape)) if bias else y


def _requantize(t: Tracer, sums: View, left: View, right: View, scale: View, zero_point: View) -> View:
    """The codes of a result, from the scales of the two operands and its own."""
    factor = t.computed(_scale_ratio, left, right, per_tensor(t, scale))
    factor = factor or t.apply("divide", t.apply("multiply", left, right), per_tensor(t, scale))
    return encode(t, _rescale(t, sums, factor), per_tensor(t, zero_point), zero_point.dtype)


def _scale_ratio(left: Array, right: Array, result: Array) -> Array:
    with np.errstate(all="ignore"):
        product = np.multiply(left, right, dtype=np.float32)
        is_normal = np.isfinite(product) & (abs(product) >= np.finfo(np.float32).smallest_normal)
        return np.where(is_normal, product / result, left.astype(np.float64) * right / result).astype(np.float32)


@lowers("QLinearMatMul", since=10, dtypes=BYTES, check=_takes_codes)
def qlinear_matmul(
    t: Tracer, a: View, a_scale: View, a_zero: View, b: View, b_scale: View, b_zero: View, y_scale: View, y_zero: View
) -> View:
    sums = matmul_integer(t, a, b, a_zero, b_zero)
    return _requantize(t, sums, _per_row(t, a_scale, a), _for_columns(t, b_scale, b), y_scale, y_zero)


@lowers("QGemm", domain=MICROSOFT, dtypes=BYTES, constant=[3, 5], check=_has_weights)
def qgemm(
    t: Tracer,
    a: View,
    a_scale: View,
    a_zero: View | None,
    b: View,
    b_scale: View,
    b_zero: View | None = None,
    c: View | None = None,
    y_scale: View | None = None,
    y_zero: View | None = None,
    *,
    alpha: float,
    transA: int,
    transB: int,
) -> View:
    if a.rank != 2 or bool(y_scale) != bool(y_zero):
        raise InvalidArgument("A must be a matrix, and y_scale and y_zero_point must be given together")
    a, b = (x.transpose([1, 0]) if is_turned else x for x, is_turned in ((a, transA), (b, transB)))
    sums = matmul_integer(t, a, b, a_zero, b_zero)
    sums = t.apply("add", sums, c.broadcast(sums.shape)) if c else sums
    left, right = per_tensor(t, a_scale), _per_column(t, b_scale, int(b.shape[1]))
    left = left if alpha == 1 else t.apply("multiply", left, alpha)
    if y_scale and y_zero:
        return _requantize(t, sums, left, right, y_scale, y_zero)
    return _rescale(t, sums, t.apply("multiply", left, right))


@lowers("MatMulIntegerToFloat", domain=MICROSOFT, dtypes=BYTES, check=_takes_codes)
def matmul_integer_to_float(
    t: Tracer,
    a: View,
    b: View,
    a_scale: View,
    b_scale: View,
    a_zero: View | None = None,
    b_zero: View | None = None,
    bias: View | None = None,
) -> View:
    scales = [t.reshape(scale, []) if scale.size == 1 else scale for scale in (a_scale, b_scale)]
    return _rescale(t, matmul_integer(t, a, b, a_zero, b_zero), t.apply("multiply", *scales), bias)


@lowers("DynamicQuantizeMatMul", domain=MICROSOFT, dtypes=FLOAT32, constant=[1, 3], check=_has_weights)
def dynamic_quantize_matmul(
    t: Tracer, a: View, b: View, b_scale: View, b_zero: View | None = None, bias: View | None = None
) -> View:
    codes, a_scale, a_zero = dynamic_quantize_linear(t, a)
    return matmul_integer_to_float(t, codes, b, a_scale, b_scale, a_zero, b_zero, bias)


def _convolve(
    t: Tracer, x: View, w: View, x_zero: View | None, w_zero: View | None, bias: View | None, group: int
) -> View:
    x, w, geometry = operands_of_conv(t, x, w, group)
    if bias and bias.shape != w.shape[:1]:
        raise InvalidArgument(f"a bias of shape {list(bias.shape)} does not fit {w.shape[0]} channels")
    zero, zeros = per_tensor(t, _zero(x_zero, x)), _zeros(t, w_zero, w, int(w.shape[0]))
    return convolve_codes(t, x, zero, w, zeros, t.weights.array(bias) if bias else None, geometry, group)


@lowers("ConvInteger", since=10, dtypes=BYTES, constant=[1, 3], check=_has_weights)
def conv_integer(
    t: Tracer, x: View, w: View, x_zero: View | None = None, w_zero: View | None = None, *, group: int
) -> View:
    return t.cast(_convolve(t, x, w, x_zero, w_zero, None, group), np.int32)


@lowers("QLinearConv", since=10, dtypes=BYTES, constant=[3, 5, 8], check=_has_weights)
def qlinear_conv(
    t: Tracer,
    x: View,
    x_scale: View,
    x_zero: View,
    w: View,
    w_scale: View,
    w_zero: View,
    y_scale: View,
    y_zero: View,
    bias: View | None = None,
    *,
    group: int,
) -> View:
    sums = _convolve(t, x, w, x_zero, w_zero, bias, group)
    scales = per_tensor(t, w_scale) if w_scale.size == 1 else per_channel(w_scale, sums)
    return _requantize(t, sums, per_tensor(t, x_scale), scales, y_scale, y_zero)
