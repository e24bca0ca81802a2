"""Exact convolutions of 8-bit codes with constant 8-bit weights."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ort_host.sdk import Array, Window
from ort_host_numba_jit.frontend.integer_panels import exact_dot
from ort_host_numba_jit.frontend.operators.filters import by_group, patches_of
from ort_host_numba_jit.frontend.operators.images import (
    channels_last,
    empty_image,
    per_channel,
    split,
    with_channels_last,
)
from ort_host_numba_jit.frontend.operators.integer_products import multiply_codes
from ort_host_numba_jit.frontend.operators.integer_winograd import convolve_patches
from ort_host_numba_jit.frontend.operators.padding import with_padding
from ort_host_numba_jit.frontend.operators.resizing import repeat
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.formulas import Result
from ort_host_numba_jit.ir.steps import CodeStencil, Stencil
from ort_host_numba_jit.ir.tiles import Dot
from ort_host_numba_jit.ir.views import View, constant_view

_MOST_EXACT_TAPS = 2**24 // 255**2
_MOST_CODE_TAPS = 7  # Along each axis, as all of them are unrolled.


def convolve_codes(
    t: Tracer, x: View, zero: View, w: View, zeros: Array, bias: Array | None, geometry: Sequence[Window], groups: int
) -> View:
    """The sums of codes and weights that are each less their zero point, as int32 or else as the nearest float32."""
    maps, depth, *kernel = map(int, w.shape)
    sizes = [window.output for window in geometry]
    if groups == 1 and (y := convolve_patches(t, x, zero, w, zeros, geometry)):
        return y if bias is None else t.apply("add", y, per_channel(constant_view(bias), y))
    if depth == 1 < groups and math.prod(kernel) <= _MOST_EXACT_TAPS:
        x = repeat(t, with_channels_last(t, x), [1, maps // groups, *[1] * len(kernel)])
        return _depthwise(t, x, zero, w, zeros, bias, geometry)
    if groups == 1:
        w, geometry = _in_whole_groups(t, x, w, zeros, geometry)
    patches = patches_of(t, x, geometry, groups, fill=zero)
    filters = split(w, [groups, maps // groups, *w.shape[1:]]).move_to_end([2, 1])
    zeros = zeros.reshape(groups, -1) if zeros.size > 1 else zeros.reshape(())
    out = by_group(empty_image(t, x, maps, sizes, np.int32), groups)
    y = multiply_codes(t, out, patches, zero, filters, zeros, None if bias is None else bias.reshape(groups, -1), 1)
    return t.reshape(y.transpose([1, 0, y.rank - 1, *range(2, y.rank - 1)]), [x.shape[0], maps, *sizes])


def _in_whole_groups(
    t: Tracer, x: View, w: View, zeros: Array, geometry: Sequence[Window]
) -> tuple[View, Sequence[Window]]:
    """A few more taps of zero make each row of a window whole groups of codes, which a tile reads where they lie."""
    dot, (*others, last), channels = exact_dot(t.target), geometry, int(w.shape[1])
    added = -last.kernel % (dot.group // math.gcd(channels, dot.group))
    if not 0 < 2 * added <= last.kernel or last.dilation > 1 or x.dtype != dot.codes:
        return w, geometry
    wider = replace(last, kernel=last.kernel + added, after=last.after + added)
    return t.weights.derived(w, _with_more_taps, added, tuple(zeros.ravel().tolist())), [*others, wider]


def _with_more_taps(w: Array, added: int, zero_points: Sequence[int]) -> Array:
    zeros = np.array(zero_points, w.dtype).reshape(-1, *[1] * (w.ndim - 1))
    return np.concatenate([w, np.broadcast_to(zeros, (*w.shape[:-1], added))], -1)


def _depthwise(
    t: Tracer, x: View, zero: View, w: View, zeros: Array, bias: Array | None, geometry: Sequence[Window]
) -> View:
    """The codes are multiplied as they are, those of the padding too."""
    filters, zero_points = w.select(1, 0).move_to_end([0]), tuple(zeros.ravel().tolist())
    shape = w.shape[0], [window.output for window in geometry]
    if x.size != 0 and (dot := _dot_for_columns(t, filters, zero_points)):
        y, offset = empty_image(t, x, *shape, np.int32), dot.offset_of(x.dtype)
        words = t.weights.derived(filters, _columns_in_words, zero_points)
        t.add(CodeStencil(Result(y.move_to_end([1])), x.move_to_end([1]), (*geometry,), words, dot=dot, fill=zero))
    else:  # float32 holds these sums exactly, and is faster than other integer instructions.
        y, offset = empty_image(t, x, *shape, np.float32), 0
        source, inside = with_padding(t, x, geometry, channels_last(x.rank), zero)
        centred = t.weights.derived(filters, _centred, zero_points)
        t.add(Stencil(Result(y.move_to_end([1])), source.move_to_end([1]), inside, centred))
    totals = t.weights.fact(filters, _totals, zero_points)
    if (known := t.scalar(zero)) is None:
        by_channel = per_channel(constant_view(totals.astype(y.dtype)), y)
        y = t.apply("subtract", y, t.apply("multiply", t.cast(zero, y.dtype), by_channel))
    start = (0 if bias is None else bias) - ((known or 0) + offset) * totals.astype(np.int64)
    dtype = y.dtype if np.abs(start).max() <= 2**24 else np.dtype(np.int32)
    return t.apply("add", t.cast(y, dtype), per_channel(constant_view(start.astype(dtype)), y)) if start.any() else y


def _dot_for_columns(t: Tracer, filters: View, zero_points: Sequence[int]) -> Dot | None:
    """What multiplies the taps of a column at once, if the processor and the filters allow it."""
    dot, (*kernel, channels) = exact_dot(t.target), filters.shape
    suits = len(kernel) == 2 and kernel[0] > 1 and all(size <= _MOST_CODE_TAPS for size in kernel)
    is_possible = dot.group == 4 and suits and channels >= t.target.lanes
    return dot if is_possible and t.weights.fact(filters, _fit_int8, (*zero_points,)) else None


def _fit_int8(taps: Array, zero_points: Sequence[int]) -> bool:
    centred = _centred(taps, zero_points)
    return bool(centred.min() >= -128 and centred.max() <= 127)


def _columns_in_words(taps: Array, zero_points: Sequence[int]) -> Array:
    rows = np.pad(_centred(taps, zero_points).astype(np.int8), [(0, -len(taps) % 4), (0, 0), (0, 0)])
    return np.ascontiguousarray(np.moveaxis(rows.reshape(-1, 4, *taps.shape[1:]), 1, -1)).view(np.int32)[..., 0]


def _totals(taps: Array, zero_points: Sequence[int]) -> Array:
    totals: Array = _centred(taps, zero_points).reshape(-1, taps.shape[-1]).sum(0)
    return totals


def _centred(taps: Array, zero_points: Sequence[int]) -> Array:
    return np.ascontiguousarray(taps - np.array(zero_points, np.float32))
