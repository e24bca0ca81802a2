"""Pools."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ort_host.sdk import GraphViewer, InvalidArgument, Node, Window, windows
from ort_host_numba_jit.frontend.operators.generators import positions
from ort_host_numba_jit.frontend.operators.padding import padded
from ort_host_numba_jit.frontend.operators.reductions import reduce, wide
from ort_host_numba_jit.frontend.operators.sliding import slide
from ort_host_numba_jit.frontend.rules import FLOAT32, FLOATS, NUMBERS, lowers
from ort_host_numba_jit.frontend.tracer import Tracer, layout_of
from ort_host_numba_jit.ir.arithmetic import is_fixed, product
from ort_host_numba_jit.ir.formulas import Number
from ort_host_numba_jit.ir.sizes import maximum, typical
from ort_host_numba_jit.ir.views import View, constant_view

_GREATEST_POWER = 6
_MOST_INDEXED_TAPS = 64
_ROW_BY_ROW_FROM = 1 << 17  # A large image is first pooled along its rows, which threads can share.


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
