"""Operators whose results depend on the order of the elements along an axis."""

from functools import partial

import numpy as np

from ort_host.sdk import Array, InvalidArgument, normalize_axis
from ort_host_numba_jit.frontend.operators.generators import positions
from ort_host_numba_jit.frontend.operators.padding import along
from ort_host_numba_jit.frontend.operators.reductions import reduce
from ort_host_numba_jit.frontend.rules import FLOAT32, FLOATS, NUMBERS, lowers
from ort_host_numba_jit.frontend.tracer import Ragged, Tracer, layout_of
from ort_host_numba_jit.ir.arithmetic import is_fixed, product
from ort_host_numba_jit.ir.sizes import Dim, maximum, minimum
from ort_host_numba_jit.ir.steps import Accumulate, Suppress, TopK
from ort_host_numba_jit.ir.types import identity_of
from ort_host_numba_jit.ir.views import View, constant_view, merge_axes


@lowers("ArgMax", "ArgMin", dtypes=NUMBERS)
def arg_extreme(t: Tracer, x: View, *, axis: int, keepdims: int, select_last_index: int = 0) -> View:
    axis = normalize_axis(axis, x.rank)
    found = _position(t, "maximum" if t.node.op_type == "ArgMax" else "minimum", x, axis, bool(select_last_index))
    return found if keepdims else found.select(axis, 0)


def _position(t: Tracer, operation: str, x: View, axis: int, is_last: bool = False) -> View:
    """Of the first or last element that equals the extreme. NaN is more extreme than any number."""
    size = x.shape[axis]
    if size == 0:
        raise InvalidArgument(f"axis {axis} has no elements to choose from")
    is_extreme = t.apply("equal", x, reduce(operation, t, x, [axis]))
    if x.dtype.kind == "f":
        is_extreme = t.apply("or", is_extreme, t.apply("is_nan", x))
    places = along(t.cast(positions(t, size), np.int32 if size < 2**31 else np.int64), axis, x)
    candidates = t.apply("where", is_extreme, places, 0 if is_last else size)
    return t.cast(reduce("maximum" if is_last else "minimum", t, candidates, [axis]), np.int64)


@lowers("Hardmax", dtypes=FLOATS)
def hardmax(t: Tracer, x: View, *, axis: int) -> View:
    axis = normalize_axis(axis, x.rank)
    if x.size == 0:
        return x
    rows = x if t.node.version >= 13 else t.reshape(x, [*x.shape[:axis], product(x.shape[axis:])])
    marks = t.apply("equal", along(positions(t, rows.shape[axis]), axis, rows), _position(t, "maximum", rows, axis))
    return t.reshape(t.cast(marks, x.dtype), x.shape)


@lowers("TopK", dtypes=NUMBERS, known=[1])
def top_k(t: Tracer, x: View, given: Array | None = None, *, axis: int, k: Dim = 0, largest: int = 1) -> list[View]:
    axis, count = normalize_axis(axis, x.rank), k if given is None else given.item()
    if not 0 <= count <= x.shape[axis]:
        raise InvalidArgument(f"cannot take {count} elements from axis {axis}, which has {x.shape[axis]}")
    results = [t.empty(dtype, x.slice(axis, 0, count).shape) for dtype in (x.dtype, np.int64)]
    values, places, source = (view.move_to_end([axis]) for view in (*results, x))
    t.add(TopK(values, places, source, bool(largest)))
    return results


@lowers("NonMaxSuppression", since=10, dtypes=FLOAT32, known=[2], is_ragged=True)
def non_max_suppression(
    t: Tracer,
    boxes: View,
    scores: View,
    limit: Array | None = None,
    most_overlap: View | None = None,
    threshold: View | None = None,
    *,
    center_point_box: int,
) -> Ragged:
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise InvalidArgument(f"boxes of shape {list(boxes.shape)} do not fit scores of shape {list(scores.shape)}")
    room = 0 if limit is None else minimum(maximum(limit.item(), 0), scores.shape[2])
    chosen = t.empty(np.int64, [*scores.shape[:2], 1 + room])
    most_overlap = t.reshape(most_overlap or constant_view(np.zeros(1, np.float32)), [1])
    t.add(
        Suppress(chosen, boxes, scores, most_overlap, threshold and t.reshape(threshold, [1]), bool(center_point_box))
    )
    return Ragged(chosen)


@lowers("CumSum", "CumProd", dtypes=NUMBERS, known=[1])
def accumulate(t: Tracer, x: View, given: Array, *, exclusive: int, reverse: int) -> View:
    operation, axis = "add" if t.node.op_type == "CumSum" else "multiply", normalize_axis(int(given.item()), x.rank)
    if x.size == 0:
        return x
    order = layout_of([x]) or []
    result = t.empty(x.dtype, x.shape, order)
    out, source = map(partial(directed, axis=axis, is_backward=reverse), (result, x))
    if exclusive:
        t.assign(out.slice(axis, 0, 1), identity_of(operation, x.dtype))
        out, source = out.slice(axis, 1, x.shape[axis] - 1), source.slice(axis, 0, x.shape[axis] - 1)
    outer = order.index(axis)
    out, source = merge_axes([out.transpose(order), source.transpose(order)], outer + 1)
    if out.rank == outer + 1 or not is_fixed(out.strides[-1], 1):
        out, source = (view.move_to_end([outer]).insert(view.rank) for view in (out, source))
    else:
        out, source = (view.move_to_end([outer, view.rank - 1]) for view in (out, source))
    t.add(Accumulate(out, source, operation))
    return result


def directed(x: View, axis: int, is_backward: int) -> View:
    return x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1) if is_backward else x
