"""Conv, which is a product whose left operand is a view of overlapping windows, unless a faster way suits it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from ort_host.sdk import Array, InvalidArgument, Window, windows
from ort_host_numba_jit.frontend.operators import activations
from ort_host_numba_jit.frontend.operators.filters import apply_filters, by_group, empty_maps, patches_of
from ort_host_numba_jit.frontend.operators.images import (
    channels_last,
    per_channel,
    split,
    with_channels_last,
)
from ort_host_numba_jit.frontend.operators.integer_convolution import convolve_codes
from ort_host_numba_jit.frontend.operators.integer_products import joint_scales, zero_of
from ort_host_numba_jit.frontend.operators.padding import with_padding
from ort_host_numba_jit.frontend.operators.planes import convolve_planes, has_long_rows
from ort_host_numba_jit.frontend.operators.products import contiguous
from ort_host_numba_jit.frontend.operators.resizing import repeat
from ort_host_numba_jit.frontend.operators.short_convolutions import cheapest_transforms, convolve_transformed
from ort_host_numba_jit.frontend.operators.sliding import slide
from ort_host_numba_jit.frontend.operators.split_convolutions import cheaper_summands
from ort_host_numba_jit.frontend.rules import FLOAT32, MICROSOFT, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.ir.views import View, constant_view
from ort_host_numba_jit.runtime.variant import Unsupported

_MOST_PLANES = 4


@lowers("Conv", dtypes=FLOAT32)
def conv(t: Tracer, x: View, w: View, bias: View | None = None, *, group: int = 1) -> View:
    quantized, weights = t.codes.quantized(x), t.codes.weights(w, 0)
    x, w, geometry = operands_of_conv(t, x, w, group)
    if quantized and weights and (scales := joint_scales(t, quantized, weights, 0)) is not None:
        codes = replace(quantized.codes, shape=x.shape)
        sums = convolve_codes(t, codes, zero_of(quantized), weights.codes, weights.zero_points, None, geometry, group)
        y = scaled(t, sums, scales)
    else:
        y = convolve(t, x, w, geometry, group)
    return t.apply("add", y, per_channel(bias, y)) if bias else y


def convolve(t: Tracer, x: View, w: View, geometry: Sequence[Window], groups: int) -> View:
    maps, depth, *kernel = map(int, w.shape)
    if has_few_planes(t, x, maps) and max(kernel) > 1 and has_long_rows(t, geometry):
        x, geometry = _for_stencil(t, x, w, geometry, None)
        return convolve_planes(t, x, w, geometry, groups)
    if depth == 1 and groups > 1:
        x = repeat(t, with_channels_last(t, x), [1, maps // groups, *[1] * len(kernel)])
        x, geometry = _for_stencil(t, x, w, geometry, channels_last(x.rank))
        return slide(t, x, geometry, contiguous(t, w.select(1, 0).move_to_end([0])))
    if maps == depth * groups > depth and t.target.lanes % (2 * depth) == 0 and is_finite(t, w):
        # Several groups share a vector, of which a product would fill only a part.
        return slide(t, x, geometry, t.weights.derived(w, _by_turns), turns=depth)
    if groups == 1 and (summands := cheaper_summands(t, x, w, geometry)):
        return reduce(partial(t.apply, "add"), [convolve(t, *summand, 1) for summand in summands])
    if groups == 1 and (axes := cheapest_transforms(t, x, w, geometry)):
        return convolve_transformed(t, x, w, geometry, axes)
    return convolve_directly(t, x, w, geometry, groups)


def _for_stencil(
    t: Tracer, x: View, w: View, geometry: Sequence[Window], order: Sequence[int] | None
) -> tuple[View, Sequence[Window]]:
    """A stencil skips the padding, whose zeros some weights would turn into NaN. For those it is made part of `x`."""
    return (x, geometry) if is_finite(t, w) else with_padding(t, x, geometry, order)


def operands_of_conv(t: Tracer, x: View, w: View, group: int) -> tuple[View, View, tuple[Window, ...]]:
    """Both, checked and with fixed channels, and the windows."""
    x, w = with_fixed_channels(t, x, w)
    maps, depth, *kernel = map(int, w.shape)
    if group < 1 or x.shape[1] != depth * group or maps % group:
        raise InvalidArgument(f"weights {list(w.shape)} in {group} groups do not fit an input of {x.shape[1]} channels")
    return x, w, windows(x.shape[2:], kernel, t.node.attributes)


def scaled(t: Tracer, sums: View, scales: Array) -> View:
    spread = per_channel(constant_view(np.resize(scales, int(sums.shape[1]))), sums)
    return t.apply("multiply", t.cast(sums, np.float32), spread)


def has_few_planes(t: Tracer, x: View, maps: int) -> bool:
    """Whether neither the maps nor the channels would fill enough of a vector, as with the filters of pictures."""
    return maps <= min(t.target.lanes // 2, _MOST_PLANES) and x.shape[1] < t.target.lanes


def is_finite(t: Tracer, w: View) -> bool:
    """Whether some weights are known to hold neither NaN nor infinity."""
    return w.buffer.is_constant and t.weights.fact(w, _all_finite)


def _all_finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())


def with_fixed_channels(t: Tracer, x: View, w: View) -> tuple[View, View]:
    """Only the batch and the positions stay symbolic."""
    declared = t.node.attributes.get("kernel_shape")
    if x.rank < 3 or w.rank != x.rank or w.size == 0 or (declared and tuple(declared) != w.shape[2:]):
        raise Unsupported(f"weights of shape {list(w.shape)} do not fit an input of shape {list(x.shape)}")
    return replace(x, shape=(x.shape[0], int(x.shape[1]), *x.shape[2:])), replace(w, shape=(*map(int, w.shape),))


def convolve_directly(t: Tracer, x: View, w: View, geometry: Sequence[Window], groups: int) -> View:
    maps, depth, *kernel = map(int, w.shape)
    y = empty_maps(t, x, maps, groups, [window.output for window in geometry])
    # A few planes, such as a picture's colours, are read faster where they are than they are transposed.
    planar = 1 < x.shape[1] < t.target.lanes and not is_fixed(x.strides[1], 1)
    patches, filters = patches_of(t, x, geometry, groups, planar), split(w, [groups, maps // groups, depth, *kernel])
    if planar:
        patches = patches.move_to_end(range(x.rank, patches.rank - 1))
    apply_filters(t, by_group(y, groups), patches, filters.move_to_end([1] if planar else [2, 1]), 1)
    return y


def _by_turns(w: Array) -> Array:
    """For each channel, the weights of the map whose sum it holds in each turn."""
    channels, size = np.arange(len(w)), w.shape[1]
    maps = channels - channels % size + (channels + np.arange(1, size + 1)[:, None]) % size
    return np.ascontiguousarray(np.moveaxis(w[maps, channels % size], 1, -1))


@lowers("FusedConv", domain=MICROSOFT, dtypes=FLOAT32, check=activations.check_named)
def fused_conv(
    t: Tracer, x: View, w: View, bias: View | None = None, addend: View | None = None, *, group: int
) -> View:
    y = conv(t, x, w, bias, group=group)
    y = t.apply("add", y, addend.broadcast(y.shape)) if addend else y
    return activations.apply_named(t, y)
