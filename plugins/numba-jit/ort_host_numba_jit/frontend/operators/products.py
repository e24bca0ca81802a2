"""MatMul and Gemm."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from ort_host.sdk import Fail
from ort_host_numba_jit.frontend.operators.integer_products import (
    joint_scale,
    joint_scales,
    multiply_codes,
    multiply_computed_codes,
    zero_of,
)
from ort_host_numba_jit.frontend.operators.reductions import total
from ort_host_numba_jit.frontend.panels import Panels
from ort_host_numba_jit.frontend.rules import FLOATS, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.ir.formulas import Result
from ort_host_numba_jit.ir.sizes import typical
from ort_host_numba_jit.ir.steps import Dots, Product
from ort_host_numba_jit.ir.tiles import DoubleTile, Tile
from ort_host_numba_jit.ir.views import View, broadcast_shape, constant_view, merge_axes

_FEW = 4
_MANY_ELEMENTS = 2048
_MANY_ROWS = 256


@lowers("MatMul", dtypes=FLOATS)
def matmul(t: Tracer, a: View, b: View) -> View:
    return as_matrices(partial(_multiply_matrices, t), a, b)


def as_matrices(multiply: Callable[[View, View], View], a: View, b: View) -> View:
    """MatMul's rules for shapes: a vector on the left is a row, and one on the right a column."""
    if not (a.rank and b.rank) or a.shape[-1] != b.shape[max(b.rank - 2, 0)]:
        raise Fail(f"cannot multiply the shapes {list(a.shape)} and {list(b.shape)}")
    if b.rank == 1:
        return as_matrices(multiply, a, b.insert(1)).select(a.rank - 1, 0)
    return multiply(a.insert(0), b).select(b.rank - 2, 0) if a.rank == 1 else multiply(a, b)


def _multiply_matrices(t: Tracer, a: View, b: View) -> View:
    quantized, weights = t.codes.quantized(a), t.codes.weights(b, 1) if b.rank == 2 and b.size != 0 else None
    if quantized and weights and (scales := joint_scales(t, quantized, weights, 1)) is not None:
        out, rows = t.empty(np.int32, [*a.shape[:-1], b.shape[1]]), quantized.codes.slice(a.rank - 1, 0, b.shape[0])
        sums = multiply_codes(t, out, rows, zero_of(quantized), weights.codes, weights.zero_points)
        return t.apply("multiply", t.cast(sums, np.float32), constant_view(scales))
    other = t.codes.quantized(b)
    if quantized and other and (scale := joint_scale(quantized, other, a.shape[-1])):
        sums = multiply_computed_codes(t, quantized.codes, zero_of(quantized), other.codes, zero_of(other))
        return t.apply("multiply", t.cast(sums, np.float32), scale)
    a = t.stored_as_seen(a)  # A tile reads it element by element.
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    a, columns = a.broadcast([*batch, *a.shape[-2:]]), b.shape[-1]
    is_worth_a_variant = b.rank == 2 and typical(a.shape[-2]) >= _MANY_ROWS
    if (is_fixed(columns) or is_worth_a_variant) and 0 < columns <= _FEW and (y := _by_few_columns(t, a, b)):
        return y
    return multiply(t, t.empty(a.dtype, [*a.shape[:-1], columns]), a, b, 0 if b.rank == 2 else len(batch))


def _by_few_columns(t: Tracer, a: View, b: View) -> View | None:
    """Vectors run along the depth if that is long, and along the rows if it is short. `a` has all the batch axes."""
    if typical(a.size) < _MANY_ELEMENTS:
        return None
    (*rows, depth), columns = a.shape, int(b.shape[-1])
    b = b.slice(b.rank - 1, 0, columns)
    if is_fixed(depth) and depth <= _FEW:
        terms = [t.apply("multiply", a.slice(a.rank - 1, n, 1), b.slice(b.rank - 2, n, 1)) for n in range(depth)]
        return reduce(partial(t.apply, "add"), terms)
    if typical(depth) < _FEW * t.target.lanes or not is_fixed(a.strides[-1], 1) or a.dtype != np.float32:
        return None
    left, right = merge_axes([a], 0, a.rank - 1)[0] if b.rank == 2 else a, b.move_to_end([b.rank - 2])
    if left.rank == 1 or is_fixed(left.shape[-2], 1):
        return total(t, t.apply("multiply", a, right), [a.rank - 1]).move_to_end([a.rank - 2])
    *batch, height, _ = left.shape
    right = right if is_fixed(right.strides[-1], 1) else contiguous(t, right)
    out = t.empty(a.dtype, [*batch, height * columns])
    t.add(Dots(Result(out), left, right.broadcast([*batch, columns, depth])))
    return t.reshape(out, [*rows, columns])


def contiguous(t: Tracer, weights: View) -> View:
    if weights.buffer.is_constant:
        return t.weights.derived(weights, np.ascontiguousarray)
    return t.copy(weights)


@lowers("Gemm", since=7, dtypes=FLOATS)
def gemm(
    t: Tracer, a: View, b: View, c: View | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> View:
    if b.rank != 2:
        raise Fail(f"B must be a matrix, but has the shape {list(b.shape)}")
    left = a.move_to_end([a.rank - 2]) if transA and a.rank > 1 else a
    y = scaled(t, matmul(t, left, b.transpose([1, 0]) if transB else b), alpha)
    return t.apply("add", y, scaled(t, c, beta).broadcast(y.shape)) if c and beta else y


def scaled(t: Tracer, x: View, factor: float) -> View:
    return x if factor == 1 else t.apply("multiply", x, factor)


def multiply(t: Tracer, out: View, left: View, right: View, batch_axes: int = 0) -> View:
    """Fills `out` as `Product` describes. `right` is [..., depth, columns], and is packed now if it is constant."""
    if right.shape[-2] == 0:
        return t.assign(out, 0)
    tile = (DoubleTile if out.dtype == np.float64 else Tile).for_columns(right.shape[-1], t.target)
    is_packed = right.buffer.is_constant and all(map(is_fixed, (*right.shape, right.offset)))
    if is_packed:
        right = t.weights.packed(right, Panels(tile))
    right = right.broadcast([*out.shape[:batch_axes], *right.shape[-3 if is_packed else -2 :]])
    t.add(Product(Result(out), left, right, tile, is_packed, batch_axes))
    return out
