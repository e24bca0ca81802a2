"""The operators of statically quantized models that dequantize, compute in float32 and quantize again."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from ort_host.sdk import InvalidArgument, normalize_axis, windows
from ort_host_numba_jit.frontend.operators.activations import leaky_relu
from ort_host_numba_jit.frontend.operators.movement import concat
from ort_host_numba_jit.frontend.operators.normalization import along_axis, from_axis
from ort_host_numba_jit.frontend.operators.pooling import average_pool, global_average_pool
from ort_host_numba_jit.frontend.operators.quantization import dequantize, per_tensor, quantize
from ort_host_numba_jit.frontend.operators.sliding import slide
from ort_host_numba_jit.frontend.rules import MICROSOFT, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.steps import Softmax
from ort_host_numba_jit.ir.types import BYTES
from ort_host_numba_jit.ir.views import View


def _in_float32(t: Tracer, function: Callable[..., View], count: int, operands: Sequence[View | None]) -> View:
    """There are `count` tensors, each followed by its scale and zero point. Then come those of the result."""
    padded = [*operands, None][: 3 * count + 2]
    tensors = padded[: 3 * count : 3]
    if len(padded) < 3 * count + 2 or not (all(tensors) and all(padded[1 : 3 * count : 3]) and padded[-2]):
        raise InvalidArgument("each tensor must be followed by its scale and zero point")
    values = [dequantize(t, x, *_parameters(t, *padded[3 * n + 1 :][:2])) for n, x in enumerate(filter(None, tensors))]
    return quantize(t, function(*values), *_parameters(t, *padded[-2:]), next(filter(None, tensors)).dtype)


def _parameters(t: Tracer, *given: View | None) -> tuple[View, View | None]:
    scale, zero_point = given
    assert scale is not None
    return per_tensor(t, scale), zero_point and per_tensor(t, zero_point)


@lowers("QLinearAdd", "QLinearMul", domain=MICROSOFT, dtypes=BYTES)
def arithmetic(t: Tracer, *operands: View | None) -> View:
    return _in_float32(t, partial(t.apply, "add" if t.node.op_type == "QLinearAdd" else "multiply"), 2, operands)


@lowers("QLinearWhere", domain=MICROSOFT)
def where(t: Tracer, condition: View, *operands: View | None) -> View:
    return _in_float32(t, partial(t.apply, "where", condition), 2, operands)


@lowers("QLinearSigmoid", domain=MICROSOFT, dtypes=BYTES)
def sigmoid(t: Tracer, *operands: View | None) -> View:
    return _in_float32(t, partial(t.apply, "sigmoid"), 1, operands)


@lowers("QLinearLeakyRelu", domain=MICROSOFT, dtypes=BYTES)
def leaky(t: Tracer, *operands: View | None, alpha: float) -> View:
    return _in_float32(t, partial(leaky_relu, t, alpha=alpha), 1, operands)


@lowers("QLinearSoftmax", domain=MICROSOFT, dtypes=BYTES)
def softmax(t: Tracer, *operands: View | None, opset: int, axis: int) -> View:
    over = along_axis if opset >= 13 else from_axis
    return _in_float32(t, lambda x: over(t, Softmax, x, normalize_axis(axis, x.rank)), 1, operands)


def _pool(t: Tracer, function: Callable[[View], View], operands: Sequence[View | None], channels_last: int) -> View:
    def moved(x: View) -> View:
        return function(x.move_to_end(range(1, x.rank - 1))).move_to_end([1])

    return _in_float32(t, moved if channels_last else function, 1, operands)


@lowers("QLinearGlobalAveragePool", domain=MICROSOFT, dtypes=BYTES)
def global_average(t: Tracer, *operands: View | None, channels_last: int) -> View:
    return _pool(t, partial(global_average_pool, t), operands, channels_last)


@lowers("QLinearAveragePool", domain=MICROSOFT, dtypes=BYTES)
def average(
    t: Tracer, *operands: View | None, kernel_shape: Sequence[int], count_include_pad: int, channels_last: int
) -> View:
    """Unlike AveragePool, `count_include_pad` also counts what `ceil_mode` adds beyond the padding."""

    def means(x: View) -> View:
        if not count_include_pad:
            return average_pool(t, x, kernel_shape=kernel_shape)
        return t.apply(
            "divide", slide(t, x, windows(x.shape[2:], kernel_shape, t.node.attributes)), math.prod(kernel_shape)
        )

    return _pool(t, means, operands, channels_last)


@lowers("QLinearConcat", domain=MICROSOFT)
def joined(t: Tracer, scale: View, zero_point: View, *parts: View | None, axis: int) -> View:
    if not parts or len(parts) % 3:
        raise InvalidArgument("each tensor must be followed by its scale and zero point")
    triples = (parts[start : start + 3] for start in range(0, len(parts), 3))
    return concat(t, *(_in_float32(t, lambda x: x, 1, [*triple, scale, zero_point]) for triple in triples), axis=axis)
