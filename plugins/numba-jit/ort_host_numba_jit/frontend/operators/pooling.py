"""Pools."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ort_host.sdk import GraphViewer, InvalidArgument, Node, Window, windows
from ort_host_numba_jit.frontend.operators.generators import positions
from ort_host_numba_jit.frontend.operators.images import empty_image, with_channels_last
from ort_host_numba_jit.frontend.operators.padding import padded
from ort_host_numba_jit.frontend.operators.planes import each_of, has_long_rows, padded_rows, pool_planes
from ort_host_numba_jit.frontend.operators.reductions import reduce, wide
from ort_host_numba_jit.frontend.rules import FLOAT32, FLOATS, NUMBERS, lowers
from ort_host_numba_jit.frontend.tracer import Tracer, check_size, layout_of
from ort_host_numba_jit.ir.arithmetic import is_fixed, product
from ort_host_numba_jit.ir.formulas import Number, Result
from ort_host_numba_jit.ir.sizes import maximum, typical
from ort_host_numba_jit.ir.steps import Stencil
from ort_host_numba_jit.ir.types import identity_of
from ort_host_numba_jit.ir.views import View, constant_view

_MOST_SHIFTS = 12
_LONG_WINDOW = 64
_WORTH_SEPARATING = 4  # So many times fewer taps pay for a second pass.
_GREATEST_POWER = 6
_MOST_INDEXED_TAPS = 64
_ROW_BY_ROW_FROM = 1 << 17  # A large image is first pooled along its rows, which threads can share.


def slide(
    t: Tracer, x: View, geometry: Sequence[Window], weights: View | None = None, operation: str = "add", turns: int = 1
) -> View:
    """Combines each window of each channel, as `Stencil` describes."""
    neutral = identity_of(operation, x.dtype)
    extents = [window.output * window.stride + window.kernel * window.dilation for window in geometry]
    check_size(product(x.shape[:2]) * math.prod(extents))
    if weights is None and (pooled := _pool_otherwise(t, x, geometry, operation, neutral)):
        return pooled
    out = empty_image(t, x, x.shape[1], [window.output for window in geometry])
    source = with_channels_last(t, x).move_to_end([1])
    t.add(Stencil(Result(out.move_to_end([1])), source, tuple(geometry), weights, operation, neutral, turns))
    return out


def _pool_otherwise(t: Tracer, x: View, geometry: Sequence[Window], operation: str, neutral: float) -> View | None:
    """Where one stencil over the channels is not the fastest way."""
    kernel, overlaps = [window.kernel for window in geometry], all(window.stride == 1 for window in geometry)
    if overlaps and math.prod(kernel) >= _WORTH_SEPARATING * sum(kernel):
        for axis, window in enumerate(geometry):
            x = _along(t, x, axis, window, operation)
        return x
    is_long = len(kernel) == 1 and _LONG_WINDOW <= kernel[0] <= typical(geometry[0].output)
    if overlaps and is_long and operation == "maximum":
        return _peaks_of_peaks(t, x, geometry[0])
    is_planar, has_few_planes = is_fixed(x.strides[-1], 1), is_fixed(x.shape[1]) and 2 * x.shape[1] <= t.target.lanes
    if (is_planar or has_few_planes) and has_long_rows(t, geometry, 1 if has_few_planes else 2):
        return pool_planes(t, x, geometry, operation, neutral)
    if is_planar and has_few_planes and max(kernel) <= _MOST_SHIFTS:
        return _combine_shifts(t, x, geometry, operation, neutral)
    if is_planar and kernel[-1] > _MOST_SHIFTS and geometry[-1].dilation == 1:
        return _reduce_runs(t, x, geometry, operation, neutral)
    return None


def _along(t: Tracer, x: View, axis: int, window: Window, operation: str) -> View:
    unchanged = [*map(each_of, x.shape[2:])]
    return slide(t, x, [*unchanged[:axis], window, *unchanged[axis + 1 :]], None, operation)


def _peaks_of_peaks(t: Tracer, x: View, window: Window) -> View:
    """A long window is a row of short ones, and one more that overlaps the last of those."""
    short, step = math.isqrt(window.kernel), window.dilation
    count, rest = divmod(window.kernel, short)
    rows = Window(count, 1, short * step, 0, 0, window.output + rest * step)
    x = _along(t, x, 0, replace(window, kernel=short, output=rows.output + (count - 1) * rows.dilation), "maximum")
    x = _along(t, x, 0, rows, "maximum")
    return t.apply("maximum", x.slice(2, 0, window.output), x.slice(2, rest * step, window.output))


def _reduce_runs(t: Tracer, x: View, geometry: Sequence[Window], operation: str, neutral: float) -> View:
    """Vectors run along the taps of a row, once the other axes are pooled."""
    *outer, last = geometry
    if any(window != each_of(size) for window, size in zip(outer, x.shape[2:], strict=False)):
        x = slide(t, x, [*outer, each_of(x.shape[-1])], None, operation)
    x = padded_rows(t, x, last, last.output, neutral)
    runs = x.slice(x.rank - 1, 0, last.output, last.stride).insert(x.rank, last.kernel, 1)
    return reduce(operation, t, runs, [x.rank]).select(x.rank, 0)


def _combine_shifts(t: Tracer, x: View, geometry: Sequence[Window], operation: str, neutral: float) -> View:
    """Combines shifted views, along one axis after another."""
    for axis, window in enumerate(geometry, 2):
        beyond = window.after + (window.stride - 1 if t.node.attributes.get("ceil_mode") else 0)
        x = padded(t, x, {axis: (window.before, beyond)}, None, neutral)
        taps = [x.slice(axis, tap * window.dilation, window.output, window.stride) for tap in range(window.kernel)]
        x = functools.reduce(functools.partial(t.apply, operation), taps)
    return x


def _has_few_taps(node: Node, graph: GraphViewer) -> str | None:
    is_large = any(node.outputs[1:]) and math.prod(node.attributes["kernel_shape"]) > _MOST_INDEXED_TAPS
    return f"it gives indices only for windows of up to {_MOST_INDEXED_TAPS} elements" if is_large else None


@lowers("MaxPool", dtypes=NUMBERS, check=_has_few_taps)
def max_pool_with_indices(t: Tracer, x: View, *, kernel_shape: Sequence[int], storage_order: int = 0) -> list[View]:
    peaks = max_pool(t, x, kernel_shape=kernel_shape)
    if not any(t.node.outputs[1:]):
        return [peaks]
    return [peaks, _peak_indices(t, x, peaks, windows(x.shape[2:], kernel_shape, t.node.attributes), storage_order)]


def max_pool(t: Tracer, x: View, *, kernel_shape: Sequence[int]) -> View:
    if quantized := t.codes.quantized(x):
        return t.dequantize(
            max_pool(t, quantized.codes, kernel_shape=kernel_shape), quantized.scale, quantized.zero_point
        )
    return slide(t, x, windows(x.shape[2:], kernel_shape, t.node.attributes), operation="maximum")


def _peak_indices(t: Tracer, x: View, peaks: View, geometry: Sequence[Window], storage_order: int) -> View:
    """The flat index of the first element of each window that equals its peak."""
    sizes, area = x.shape[2:], product(x.shape[2:])
    places = t.cast(positions(t, area), np.int32 if area < 2**31 else np.int64)
    places = (
        t.reshape(places, sizes[::-1]).transpose(range(len(sizes))[::-1]) if storage_order else t.reshape(places, sizes)
    )
    margins = {
        axis: (w.before, maximum((w.output - 1) * w.stride + (w.kernel - 1) * w.dilation + 1 - w.before - size, 0))
        for axis, (w, size) in enumerate(zip(geometry, sizes, strict=True), 2)
    }
    values, places = padded(t, x, margins, layout_of([x])), padded(t, places.insert(0).insert(0), margins, None, -1)
    found = constant_view(np.array(-1, places.dtype))
    for taps in itertools.product(*(range(window.kernel)[::-1] for window in geometry)):
        value, place = values, places
        for axis, (tap, w) in enumerate(zip(taps, geometry, strict=True), 2):
            value, place = (view.slice(axis, tap * w.dilation, w.output, w.stride) for view in (value, place))
        is_peak = t.apply("equal", value, peaks)
        if x.dtype.kind == "f":
            is_peak = t.apply("or", is_peak, t.apply("is_nan", value))
        found = t.apply("where", t.apply("and", is_peak, t.apply("greater_equal", place, 0)), place, found)
    planes = t.reshape(positions(t, product(x.shape[:2])), [*x.shape[:2], *[1] * len(sizes)])
    flat = t.apply("add", t.cast(found, np.int64), t.apply("multiply", planes, area))
    return t.apply("where", t.apply("less", found, 0), Number(-1, flat.dtype), flat)


@lowers("AveragePool", dtypes=FLOATS)
def average_pool(t: Tracer, x: View, *, kernel_shape: Sequence[int], count_include_pad: int = 0) -> View:
    geometry = windows(x.shape[2:], kernel_shape, t.node.attributes)
    sums, sizes = slide(t, x, geometry), x.shape[2:]
    if count_include_pad:
        sizes = tuple(size + window.before + window.after for size, window in zip(sizes, geometry, strict=True))
        geometry = tuple(replace(window, before=0, after=0) for window in geometry)
    if not t.node.attributes.get("ceil_mode") and all(is_fixed(w.before + w.after, 0) for w in geometry):
        return t.apply("divide", sums, math.prod(kernel_shape))
    counts = slide(t, constant_view(np.ones((), x.dtype)).broadcast([1, 1, *sizes]), geometry)
    return t.apply("divide", sums, t.apply("maximum", counts, 1))


def _has_small_power(node: Node, graph: GraphViewer) -> str | None:
    """float64 holds such powers of any float32."""
    return None if 0 < node.attributes["p"] <= _GREATEST_POWER else f"it takes powers of up to {_GREATEST_POWER}"


@lowers("LpPool", "GlobalLpPool", dtypes=FLOAT32, check=_has_small_power)
def lp_pool(t: Tracer, x: View, *, p: float, kernel_shape: Sequence[int] = ()) -> View:
    powers = t.apply("power", t.apply("abs", wide(t, x)), p)
    if t.node.op_type == "LpPool":
        sums = slide(t, powers, windows(x.shape[2:], kernel_shape, t.node.attributes))
    else:
        sums = pool_globally("add", t, powers)
    return t.cast(t.apply("sqrt", sums) if p == 2 else t.apply("power", sums, 1 / p), x.dtype)


@lowers("GlobalAveragePool", dtypes=FLOATS)
def global_average_pool(t: Tracer, x: View) -> View:
    return t.cast(t.apply("divide", pool_globally("add", t, wide(t, x)), product(x.shape[2:])), x.dtype)


@lowers("GlobalMaxPool", dtypes=FLOATS)
def global_max_pool(t: Tracer, x: View) -> View:
    return pool_globally("maximum", t, x)


def pool_globally(operation: str, t: Tracer, x: View) -> View:
    if x.rank < 2:
        raise InvalidArgument(f"the input needs a batch and a channel axis, but has shape {list(x.shape)}")
    if x.rank > 3 and typical(product(x.shape[1:])) >= _ROW_BY_ROW_FROM:
        x = reduce(operation, t, x, range(3, x.rank))
    return reduce(operation, t, x, range(2, x.rank))
