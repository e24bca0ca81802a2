"""Exact products of 8-bit codes, with constant 8-bit weights or with other codes."""

from collections.abc import Sequence

import numpy as np

from ort_host.sdk import Array
from ort_host_numba_jit.frontend.codes import Quantized, QuantizedWeights
from ort_host_numba_jit.frontend.integer_panels import IntegerPanels, exact_tile, study
from ort_host_numba_jit.frontend.operators.reductions import total
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.ir.formulas import Result
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps import Product
from ort_host_numba_jit.ir.tiles import RunTile
from ort_host_numba_jit.ir.views import View, broadcast_shape, constant_view

_NEAR_THE_LOWEST = 16
_SAFE_SCALES = (2.0**-120, 2.0**90)
_MOST_WEIGHT_PER_SUM = np.iinfo(np.int32).max // 255


def multiply_codes(
    t: Tracer,
    out: View,
    left: View,
    left_zero: View,
    weights: View,
    zeros: Array,
    bias: Array | None = None,
    batch_axes: int = 0,
) -> View:
    """The int32 sums of codes and weights that are each less their zero point, laid out like `out`.

    `out` and `left` are as in `Product`, and `weights` is [batch..., depth..., columns]. `left_zero` broadcasts against
    `out`, and `zeros` and `bias` against [batch..., columns]. The kernel multiplies codes as they are, and the epilogue
    takes off what the zero points contribute.
    """
    zero = t.scalar(left_zero)
    is_centred = is_fixed(left_zero.size, 1) and (zero is None or zero > np.iinfo(left.dtype).min + _NEAR_THE_LOWEST)
    tile, column_sums = t.weights.fact(weights, study, t.target, int(zeros.flat[0]), batch_axes, is_centred)
    panels = t.weights.packed(weights, IntegerPanels(tile, batch_axes))
    centre = t.reshape(left_zero, []) if isinstance(tile, RunTile) and is_centred else None
    t.add(Product(Result(out), left, panels, tile, True, batch_axes, centre=centre))

    def by_column(values: Array) -> View:
        spread = np.broadcast_to(values, column_sums.shape).astype(np.int32)
        return constant_view(np.expand_dims(spread, tuple(range(batch_axes, out.rank - 1))))

    y, offset, left_zero = out, tile.dot.offset_of(left.dtype), t.cast_constant(left_zero, np.int32)
    start = np.zeros((), np.int64) if bias is None else bias.astype(np.int64)
    if zero is None:
        y = t.apply("subtract", y, t.apply("multiply", left_zero.broadcast(y.shape), by_column(column_sums)))
    if (start := start - ((zero or 0) + offset) * column_sums.astype(np.int64)).any():
        y = t.apply("add", y, by_column(start))
    if (zeros != tile.shift).any():
        depth = range(out.rank - 1, left.rank)
        row_sums = total(t, t.cast(left, np.int32), depth).transpose(range(out.rank))
        row_sums = t.apply("subtract", row_sums, t.apply("multiply", left_zero, int(weights.size) // column_sums.size))
        y = t.apply("subtract", y, t.apply("multiply", row_sums, by_column(zeros.astype(np.int32) - tile.shift)))
    return y


def multiply_computed_codes(t: Tracer, a: View, a_zero: View, b: View, b_zero: View) -> View:
    """The same for two stacks of matrices that are both computed. Their zero points broadcast against the result."""
    batch, depth = broadcast_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-1]
    out = t.empty(np.int32, [*batch, a.shape[-2], b.shape[-1]])
    if depth == 0:
        return t.assign(out, 0)
    b = b if any(is_fixed(stride, 1) for stride in b.strides[-2:]) else t.copy(b)
    tile = exact_tile(t.target, b.dtype, b.shape[-1])
    batch_axes = 0 if b.rank == 2 else len(batch)
    left, right = a.broadcast([*batch, *a.shape[-2:]]), b.broadcast([*batch[:batch_axes], *b.shape[-2:]])
    t.add(Product(Result(out), left, right, tile, False, batch_axes))
    # The kernel sees (a + offset) * (b - shift), where (a - a_zero) * (b - b_zero) is wanted.
    a_zero, b_zero, shift = *(t.cast_constant(zero, np.int32) for zero in (a_zero, b_zero)), _int32(tile.shift)
    for zero, moved, other, axis, origin in (
        (a_zero, -tile.dot.offset_of(a.dtype), b, b.rank - 2, shift),
        (b_zero, tile.shift, a, a.rank - 1, a_zero),
    ):
        if (known := t.scalar(zero)) != moved:
            excess = t.apply("subtract", zero, moved) if known is None else _int32(known - moved)
            sums = t.apply("subtract", total(t, t.cast(other, np.int32), [axis]), t.apply("multiply", origin, depth))
            out = t.apply("subtract", out, t.apply("multiply", sums, excess))
    return out


def _int32(number: int) -> View:
    return constant_view(np.array(number, np.int32))


def joint_scale(x: Quantized, y: Quantized, depth: Dim) -> float | None:
    """As `joint_scales`, for two tensors that are both computed."""
    if 255 * depth > _MOST_WEIGHT_PER_SUM:
        return None
    return x.scale * y.scale if _SAFE_SCALES[0] < x.scale * y.scale < _SAFE_SCALES[1] else None


def joint_scales(t: Tracer, x: Quantized | None, weights: QuantizedWeights | None, axis: int) -> Array | None:
    """What a product of two dequantized operands is a multiple of, if that is far from the limits of float32.

    The multiples must fit int32 too. Each index of the weights' `axis` has sums of its own.
    """
    if x is None or weights is None or not _sums_fit(t, weights, axis):
        return None
    scales: Array = weights.scales.astype(np.float64) * x.scale
    return (
        scales.astype(np.float32) if np.all((_SAFE_SCALES[0] < abs(scales)) & (abs(scales) < _SAFE_SCALES[1])) else None
    )


def _sums_fit(t: Tracer, weights: QuantizedWeights, axis: int) -> bool:
    if 255 * int(weights.codes.size) <= _MOST_WEIGHT_PER_SUM * int(weights.codes.shape[axis]):
        return True
    columns, zero_points = weights.codes.move_to_end([axis]), tuple(weights.zero_points.tolist())
    return t.weights.fact(columns, _heaviest_column, zero_points) <= _MOST_WEIGHT_PER_SUM


def _heaviest_column(codes: Array, zero_points: Sequence[int]) -> int:
    sizes = np.abs(codes - np.array(zero_points, np.int16))
    return int(sizes.sum(tuple(range(codes.ndim - 1)), np.int64).max())


def zero_of(x: Quantized) -> View:
    return constant_view(np.array(x.zero_point, x.codes.dtype))
