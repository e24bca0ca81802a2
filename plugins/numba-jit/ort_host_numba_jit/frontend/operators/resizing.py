"""Resize and its forerunner Upsample, one axis at a time.

What each output reads comes from a table. For fixed sizes that is a constant, and otherwise kernels compute it.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ort_host.sdk import Array, GraphViewer, Node, Sampling, axis_sampling, check_fits, resized_axes
from ort_host_numba_jit.frontend.operators.images import split
from ort_host_numba_jit.frontend.operators.lazy import Lazy
from ort_host_numba_jit.frontend.operators.padding import take
from ort_host_numba_jit.frontend.operators.reductions import total
from ort_host_numba_jit.frontend.operators.warping import blend
from ort_host_numba_jit.frontend.rules import FLOATS, NUMBERS, lowers
from ort_host_numba_jit.frontend.tracer import Tracer, layout_of
from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.ir.sizes import Dim, hint, same
from ort_host_numba_jit.ir.views import View, constant_view

_REACH = 3  # No output reads further from its own element.
# Under these, where an output lies between its neighbours does not depend on the size of the axis.
_UNIFORM = ("asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn")
_BLENDED = {*FLOATS, *(dtype for dtype in NUMBERS if dtype.itemsize <= 2)}


def _has_code(node: Node, graph: GraphViewer) -> str | None:
    dtype = graph.type_of(node.inputs[0]).dtype
    is_fine = node.attributes["mode"] == "nearest" or dtype is None or dtype in _BLENDED
    return None if is_fine else f"it has no code to interpolate {dtype}"


@lowers("Upsample", since=7, known=[1], check=_has_code)
def upsample(t: Tracer, x: View, given: Array | None = None, *, scales: Sequence[float] = ()) -> View:
    return _resize(t, x, scales if given is None else _numbers(given), ())


@lowers("Resize", since=10, known=[1, 2, 3], check=_has_code)
def resize(
    t: Tracer, x: View, roi: Array | None = None, scales: Array | None = None, sizes: Array | None = None
) -> View:
    return _resize(t, x, _numbers(scales if t.node.version > 10 else roi), _numbers(sizes))


def _crops(node: Node) -> bool:
    return node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize" and any(node.inputs[1:2])


@lowers("Resize", since=11, known=[2, 3], check=_has_code, when=_crops)
def crop(t: Tracer, x: View, roi: View, scales: Array | None = None, sizes: Array | None = None) -> View:
    """The region is data, as the boxes of a detector are."""
    edges = t.apply("require_finite", t.cast(t.reshape(roi, [roi.size]), np.float64))
    region = [Lazy(t, edges.select(0, number)) for number in range(int(edges.size))]
    return _resize(t, x, _numbers(scales), _numbers(sizes), region)


def _numbers(operand: Array | None) -> Sequence[Any]:
    return () if operand is None else tuple(operand.ravel().tolist())


def _resize(t: Tracer, x: View, scales: Sequence[float], sizes: Sequence[Dim], roi: Sequence[Any] = ()) -> View:
    attributes, dtype = t.node.attributes, x.dtype
    axes = resized_axes(x.shape, attributes, roi, scales, sizes)
    shape = [resized.output for resized in axes]
    check_fits([*map(hint, shape)], dtype)
    if 0 in shape:
        return t.empty(dtype, shape)
    repeats: list[Dim] = [1] * x.rank
    outsides: list[View] = []
    for axis in _cheapest_order(x, shape):
        resized, (above, below) = axes[axis], axes[axis].length
        factor, is_cut = hint(resized.output) // hint(resized.size), isinstance(resized.start, Lazy)
        if is_fixed(resized.size, 1) or (is_fixed(resized.output, 1) and resized.size == 1):
            repeats[axis] = resized.output
        elif not is_cut and factor and _only_repeats(factor, attributes) and same(above, resized.size * factor * below):
            repeats[axis] = factor
        elif not is_cut and all(map(is_fixed, (resized.size, above, below))):
            x = _sample(t, x, axis, *_constant_tables(axis_sampling(resized, attributes), x))
        else:
            sampling: Any = axis_sampling(resized, attributes, partial(Lazy.real, t), partial(Lazy.count, t))
            x = _sample(t, x, axis, *_computed_tables(t, sampling, x))
            if is_cut:
                outsides.append(split(sampling.outside.view(), [resized.output, *[1] * (x.rank - 1 - axis)]))
    for outside in outsides:
        x = t.apply("where", outside, x.dtype.type(attributes["extrapolation_value"]).item(), x)
    if x.dtype != dtype and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        x = t.apply("minimum", t.apply("maximum", t.apply("round", x), limits.min), limits.max)
    return repeat(t, t.cast(x, dtype), repeats)


def _cheapest_order(x: View, shape: Sequence[Dim]) -> list[int]:
    """The innermost axis costs most for each element, so its turn comes when the tensor is smallest."""
    if x.dtype.kind in "iu":  # The order decides which way a half rounds, so it is that of the cpu provider.
        return sorted(range(x.rank), key=lambda axis: (shape[axis] > x.shape[axis], -axis))
    order = layout_of([x]) or []
    shrinking = [axis for axis in order if hint(shape[axis]) < hint(x.shape[axis])]
    others = [axis for axis in reversed(order) if axis not in shrinking]
    return shrinking + sorted(others, key=lambda axis: hint(shape[axis]) > hint(x.shape[axis]))


def _only_repeats(factor: int, attributes: Mapping[str, Any]) -> bool:
    """Whether the outputs of each element are copies of it, on an axis of any size."""
    transform = attributes.get("coordinate_transformation_mode", "asymmetric")
    if factor > 1 and (transform not in _UNIFORM or attributes["mode"] != "nearest"):
        return False
    [probe] = resized_axes([2 * _REACH + 1], {}, (), [factor])
    return bool((axis_sampling(probe, attributes).indices[_REACH * factor :][:factor] == _REACH).all())


def _constant_tables(sampling: Sampling, x: View) -> tuple[View, View, View]:
    weights = constant_view(sampling.weights.T.astype(_weight_type(x)))
    return constant_view(sampling.indices.T), weights, constant_view(np.array(False))


def _computed_tables(t: Tracer, sampling: Any, x: View) -> tuple[View, View, View]:
    """Where nothing needs blending a constant table has one tap, so here those without weight are dropped."""
    weights = sampling.weights.astype(_weight_type(x))
    places, shares = (table.view([1, 0]).transpose([1, 0]) for table in (sampling.indices, weights))
    blending = total(t, abs(weights * (1 - weights)).view([1, 0]), [0, 1])
    return places, shares, t.apply("equal", blending, 0).transpose([])


def _weight_type(x: View) -> type:
    return np.float64 if x.dtype == np.float64 else np.float32


def _sample(t: Tracer, x: View, axis: int, places: View, weights: View, drops_zeros: View) -> View:
    """The tables are [taps, outputs]."""
    if is_fixed(places.shape[0], 1):
        return take(t, x, axis, places.select(0, 0))
    for other in range(x.rank):
        if other != axis:
            places, weights = places.insert(other + 1), weights.insert(other + 1)
    return blend(t, x, axis, places, weights, drops_zeros)


def repeat(t: Tracer, x: View, counts: Sequence[Dim]) -> View:
    """Repeats each element along each axis."""
    if all(is_fixed(count, 1) for count in counts):
        return x
    out = t.empty(x.dtype, [size * count for size, count in zip(x.shape, counts, strict=True)], layout_of([x]))
    for axis, count in enumerate(counts):
        x = x.insert(2 * axis + 1, count)
    t.assign(split(out, x.shape), x)
    return out
