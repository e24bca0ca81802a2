"""ConvTranspose, as plain convolutions."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ort_host.sdk import Array, GraphViewer, InvalidArgument, Node, Window, transposed_windows
from ort_host_numba_jit.frontend.operators.convolution import (
    convolve,
    has_few_planes,
    is_finite,
    scaled,
    with_fixed_channels,
)
from ort_host_numba_jit.frontend.operators.filters import apply_filters, by_group, empty_maps, patches_of
from ort_host_numba_jit.frontend.operators.images import (
    channels_last,
    empty_image,
    per_channel,
    split,
    with_channels_last,
)
from ort_host_numba_jit.frontend.operators.integer_products import joint_scales, multiply_codes, zero_of
from ort_host_numba_jit.frontend.operators.planes import has_long_rows
from ort_host_numba_jit.frontend.operators.products import contiguous
from ort_host_numba_jit.frontend.operators.short_convolutions import (
    cheapest_transforms,
    convolve_transformed,
    direct_cost,
    least_cost,
    looks_trained,
)
from ort_host_numba_jit.frontend.operators.split_convolutions import break_even
from ort_host_numba_jit.frontend.rules import FLOAT32, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import ceil_div
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.views import View

_MOST_PHASES = 64


def strided_or_dilated(node: Node, graph: GraphViewer) -> str | None:
    steps = zip(node.attributes.get("strides", ()), node.attributes.get("dilations", ()), strict=False)
    return "it has no code for an axis with both stride and dilation" if any(min(pair) > 1 for pair in steps) else None


@lowers("ConvTranspose", dtypes=FLOAT32, check=strided_or_dilated)
def conv_transpose(t: Tracer, x: View, w: View, bias: View | None = None, *, group: int) -> View:
    """Outputs that lie a stride apart share a phase. Each phase is a plain convolution with some of the taps."""
    quantized, weights = t.codes.quantized(x), t.codes.weights(w, 1)
    x, w = with_fixed_channels(t, x, w)
    channels, maps, *kernel = map(int, w.shape)
    if group < 1 or x.shape[1] != channels or channels % group:
        raise InvalidArgument(f"weights {list(w.shape)} in {group} groups do not fit {x.shape[1]} input channels")
    geometry = transposed_windows(x.shape[2:], kernel, t.node.attributes)
    plain = [_plain_window(window, size) for window, size in zip(geometry, x.shape[2:], strict=True)]
    if bias and bias.shape != (maps * group,):
        raise InvalidArgument(f"a bias of shape {list(bias.shape)} does not fit {maps * group} output channels")
    if quantized and weights and (scales := joint_scales(t, quantized, weights, 1)) is not None:
        codes, zeros = replace(quantized.codes, shape=x.shape), (zero_of(quantized), weights.zero_points)
        y = scaled(t, _phase_by_phase(t, codes, weights.codes, geometry, plain, group, zeros), scales)
    elif not is_finite(t, w):  # The zeros around the input are not the model's, and must not turn into NaN.
        y = _phase_by_phase(t, x, t.apply("require_finite", w), geometry, plain, group)
    elif _suits_convolutions(t, x, w, geometry, plain, group):
        y, bias = _as_convolutions(t, x, w, bias, geometry, plain, group), None
    elif group == 1 and (whole := _all_phases_at_once(t, x, w, bias, geometry, plain)):
        y, bias = whole, None
    else:
        y = _phase_by_phase(t, x, w, geometry, plain, group)
    y = t.apply("add", y, per_channel(bias, y)) if bias else y
    for axis, window in enumerate(geometry, 2):
        y = y.slice(axis, int(window.before) % window.stride, window.output)
    return y


def _phase_by_phase(
    t: Tracer,
    x: View,
    w: View,
    geometry: Sequence[Window],
    plain: Sequence[Window],
    groups: int,
    zero_points: tuple[View, Array] | None = None,
) -> View:
    """With the zero points of `x` and `w`, those are codes, and the sums are integers."""
    channels, maps, *kernel = map(int, w.shape)
    sizes = [own.output * window.stride for own, window in zip(plain, geometry, strict=True)]
    y = (
        empty_image(t, x, maps * groups, sizes, np.int32)
        if zero_points
        else empty_maps(t, x, maps * groups, groups, sizes)
    )
    filters = split(w, [groups, channels // groups, maps, *kernel]).move_to_end([1, 2])
    patches, batch_axes = patches_of(t, x, plain, groups, fill=zero_points[0] if zero_points else 0), 1 + len(geometry)
    for phases in itertools.product(*map(_phases, geometry)):
        out, left, right = _for_phases(by_group(y, groups), patches, filters, geometry, phases)
        if zero_points and right.size != 0:
            sums = t.empty(np.int32, out.shape, out.order)
            t.assign(out, multiply_codes(t, sums, left, zero_points[0], right, zero_points[1], None, batch_axes))
        else:
            apply_filters(t, out, left, right, batch_axes)
    return y


def _suits_convolutions(
    t: Tracer, x: View, w: View, geometry: Sequence[Window], plain: Sequence[Window], groups: int
) -> bool:
    """As filters that enlarge each channel by itself do, and unequal phases for which Winograd's convolution pays."""
    if math.prod(each.stride for each in geometry) > _MOST_PHASES or any(own.kernel < own.stride for own in geometry):
        return False
    channels, maps = map(int, w.shape[:2])
    if groups > 1:
        return channels == groups and maps == 1
    if has_few_planes(t, x, maps) and has_long_rows(t, plain):
        return True
    if _has_equal_phases(geometry):
        return False
    parts = [(x, filters, windows) for _, filters, windows in _convolutions(w, geometry, plain, groups)]
    is_cheaper = sum(least_cost(t, *part) for part in parts) < break_even(sum(direct_cost(*part) for part in parts))
    return is_cheaper and looks_trained(t, parts[0][1], len(geometry))


def _as_convolutions(
    t: Tracer, x: View, w: View, bias: View | None, geometry: Sequence[Window], plain: Sequence[Window], groups: int
) -> View:
    sizes = [own.output * window.stride for own, window in zip(plain, geometry, strict=True)]
    is_planar = has_few_planes(t, x, int(w.shape[1]) * groups)
    x = x if is_planar else with_channels_last(t, x)
    y = t.empty(x.dtype, [x.shape[0], w.shape[1] * groups, *sizes], None if is_planar else channels_last(x.rank))
    for phases, filters, windows in _convolutions(w, geometry, plain, groups):
        out, part = y, convolve(t, x, filters, windows, groups)
        for axis, (phase, window) in enumerate(zip(phases, geometry, strict=True), 2):
            out = out.slice(axis, phase, part.shape[axis], window.stride)
        t.assign(out, t.apply("add", part, per_channel(bias, part)) if bias else part)
    return y


def _convolutions(
    w: View, geometry: Sequence[Window], plain: Sequence[Window], groups: int
) -> Iterator[tuple[Sequence[int], View, list[Window]]]:
    """Each phase, with its filters and windows."""
    for phases in itertools.product(*(range(window.stride) for window in geometry)):
        filters, shortened = w if groups > 1 else w.transpose([1, 0, *range(2, w.rank)]), []
        for axis, (phase, window, own) in enumerate(zip(phases, geometry, plain, strict=True), 2):
            filters, taps = _taps_of_phase(filters, axis, window, phase)
            shortened.append(replace(own, kernel=taps, before=own.before - (own.kernel - taps) * own.dilation))
        yield phases, filters, shortened


def _has_equal_phases(geometry: Sequence[Window]) -> bool:
    return not any(window.kernel % window.stride for window in geometry)


def _all_phases_at_once(
    t: Tracer, x: View, w: View, bias: View | None, geometry: Sequence[Window], plain: Sequence[Window]
) -> View | None:
    """Phases with equally many taps are just more maps, so Winograd's convolution may pay."""
    if not _has_equal_phases(geometry):
        return None
    rank, (channels, maps), strides = len(geometry), w.shape[:2], [window.stride for window in geometry]
    filters = split(w, [channels, maps, *interleaved([own.kernel for own in plain], strides)])
    filters = filters.transpose([*range(3, filters.rank, 2), 1, 0, *range(2, filters.rank, 2)])
    for axis, own in enumerate(plain, rank + 2):
        filters = filters.slice(axis, own.kernel - 1, own.kernel, -1)
    if not (axes := cheapest_transforms(t, x, filters, plain)):
        return None
    y = convolve_transformed(t, x, filters, plain, axes)
    if bias:
        repeated = contiguous(t, bias.insert(0, math.prod(strides)))
        y = t.apply("add", y, per_channel(split(repeated, [repeated.size]), y))
    batch, _, *sizes = y.shape
    y = split(y, [batch, *strides, maps, *sizes])
    y = y.transpose([0, *interleaved(range(rank + 2, y.rank), range(1, rank + 1)), rank + 1])
    return t.reshape(y, [batch, *map(operator.mul, sizes, strides), maps]).move_to_end(range(1, rank + 1))


def interleaved(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [each for pair in zip(first, second, strict=True) for each in pair]


def _plain_window(window: Window, size: Dim) -> Window:
    """The window of the phases that have the most taps."""
    taps = ceil_div(window.kernel, window.stride)
    skipped, cropped = divmod(int(window.before), window.stride)
    added = ceil_div(cropped + window.output - size * window.stride, window.stride)
    return Window(taps, 1, window.dilation, (taps - 1) * window.dilation - skipped, skipped + added, size + added)


def _phases(window: Window) -> list[range]:
    """Runs of phases that have equally many taps."""
    longer = window.kernel % window.stride
    return [run for run in (range(longer), range(longer, window.stride)) if run]


def _for_phases(
    out: View, patches: View, filters: View, geometry: Sequence[Window], phases: Sequence[range]
) -> tuple[View, View, View]:
    """The operands of a product, with a batch axis for each spatial axis's run of phases."""
    rank = len(geometry)
    for axis, (window, run) in enumerate(zip(geometry, phases, strict=True)):
        # Each axis that is inserted moves the later ones on.
        place = 2 + 2 * axis
        count = patches.shape[place]
        out = out.insert(1 + axis, len(run), out.strides[place]).slice(place + 1, run.start, count, window.stride)
        filters = filters.insert(1 + axis, len(run), filters.strides[place - 1])
        filters, taps = _taps_of_phase(filters, place, window, run.start)
        patches = patches.slice(place + rank, patches.shape[place + rank] - taps, taps).insert(1 + axis, len(run))
    return out, patches, filters


def _taps_of_phase(filters: View, axis: int, window: Window, phase: int) -> tuple[View, int]:
    """In the order of a plain convolution, and how many they are."""
    taps = len(range(phase, window.kernel, window.stride))
    return filters.slice(axis, phase + (taps - 1) * window.stride, taps, -window.stride), taps
