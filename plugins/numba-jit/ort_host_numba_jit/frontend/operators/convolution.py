"""Conv and ConvTranspose, as products whose left operand is a view of overlapping windows."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ort_host.sdk import Array, GraphViewer, InvalidArgument, Node, Window, transposed_windows, windows
from ort_host_numba_jit.frontend.operators import activations
from ort_host_numba_jit.frontend.operators.filters import apply_filters, by_group, empty_maps, patches_of
from ort_host_numba_jit.frontend.operators.images import (
    channels_last,
    empty_image,
    per_channel,
    split,
    with_channels_last,
)
from ort_host_numba_jit.frontend.operators.integer_convolution import convolve_codes
from ort_host_numba_jit.frontend.operators.integer_products import joint_scales, multiply_codes, zero_of
from ort_host_numba_jit.frontend.operators.padding import padded
from ort_host_numba_jit.frontend.operators.planes import convolve_planes, has_long_rows
from ort_host_numba_jit.frontend.operators.pooling import slide
from ort_host_numba_jit.frontend.operators.products import contiguous
from ort_host_numba_jit.frontend.operators.resizing import repeat
from ort_host_numba_jit.frontend.operators.short_convolutions import cheapest_transforms, convolve_transformed
from ort_host_numba_jit.frontend.rules import FLOAT32, MICROSOFT, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import ceil_div, is_fixed
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.views import View, constant_view
from ort_host_numba_jit.runtime.variant import Unsupported

_MOST_PLANES = 4
_MOST_PHASES = 64


@lowers("Conv", dtypes=FLOAT32)
def conv(t: Tracer, x: View, w: View, bias: View | None = None, *, group: int = 1) -> View:
    quantized, weights = t.codes.quantized(x), t.codes.weights(w, 0)
    x, w, geometry = operands_of_conv(t, x, w, group)
    if quantized and weights and (scales := joint_scales(t, quantized, weights, 0)) is not None:
        codes = replace(quantized.codes, shape=x.shape)
        sums = convolve_codes(t, codes, zero_of(quantized), weights.codes, weights.zero_points, None, geometry, group)
        y = _scaled(t, sums, scales)
    else:
        y = convolve(t, x, w, geometry, group)
    return t.apply("add", y, per_channel(bias, y)) if bias else y


def convolve(t: Tracer, x: View, w: View, geometry: Sequence[Window], groups: int) -> View:
    maps, depth, *kernel = map(int, w.shape)
    if _has_few_planes(t, x, maps) and max(kernel) > 1 and has_long_rows(t, geometry):
        x, geometry = _for_stencil(t, x, w, geometry, None)
        return convolve_planes(t, x, w, geometry, groups)
    if depth == 1 and groups > 1:
        x = repeat(t, with_channels_last(t, x), [1, maps // groups, *[1] * len(kernel)])
        x, geometry = _for_stencil(t, x, w, geometry, channels_last(x.rank))
        return slide(t, x, geometry, contiguous(t, w.select(1, 0).move_to_end([0])))
    if maps == depth * groups > depth and t.target.lanes % (2 * depth) == 0 and _is_finite(t, w):
        # Several groups share a vector, of which a product would fill only a part.
        return slide(t, x, geometry, t.weights.derived(w, _by_turns), turns=depth)
    if groups == 1 and (axes := cheapest_transforms(t, x, w, geometry)):
        return convolve_transformed(t, x, w, geometry, axes)
    return convolve_directly(t, x, w, geometry, groups)


def _for_stencil(
    t: Tracer, x: View, w: View, geometry: Sequence[Window], order: Sequence[int] | None
) -> tuple[View, Sequence[Window]]:
    """A stencil skips the padding, whose zeros some weights would turn into NaN. For those it is made part of `x`."""
    if _is_finite(t, w):
        return x, geometry
    margins = {axis: (window.before, window.after) for axis, window in enumerate(geometry, 2)}
    return padded(t, x, margins, order), [replace(window, before=0, after=0) for window in geometry]


def operands_of_conv(t: Tracer, x: View, w: View, group: int) -> tuple[View, View, tuple[Window, ...]]:
    """Both, checked and with fixed channels, and the windows."""
    x, w = _with_fixed_channels(t, x, w)
    maps, depth, *kernel = map(int, w.shape)
    if group < 1 or x.shape[1] != depth * group or maps % group:
        raise InvalidArgument(f"weights {list(w.shape)} in {group} groups do not fit an input of {x.shape[1]} channels")
    return x, w, windows(x.shape[2:], kernel, t.node.attributes)


def _scaled(t: Tracer, sums: View, scales: Array) -> View:
    spread = per_channel(constant_view(np.resize(scales, int(sums.shape[1]))), sums)
    return t.apply("multiply", t.cast(sums, np.float32), spread)


def _has_few_planes(t: Tracer, x: View, maps: int) -> bool:
    """Whether neither the maps nor the channels would fill enough of a vector, as with the filters of pictures."""
    return maps <= min(t.target.lanes // 2, _MOST_PLANES) and x.shape[1] < t.target.lanes


def _is_finite(t: Tracer, w: View) -> bool:
    """Whether some weights are known to hold neither NaN nor infinity."""
    return w.buffer.is_constant and t.weights.fact(w, _all_finite)


def _all_finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())


def _with_fixed_channels(t: Tracer, x: View, w: View) -> tuple[View, View]:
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


def _strided_or_dilated(node: Node, graph: GraphViewer) -> str | None:
    steps = zip(node.attributes.get("strides", ()), node.attributes.get("dilations", ()), strict=False)
    return "it has no code for an axis with both stride and dilation" if any(min(pair) > 1 for pair in steps) else None


@lowers("ConvTranspose", dtypes=FLOAT32, check=_strided_or_dilated)
def conv_transpose(t: Tracer, x: View, w: View, bias: View | None = None, *, group: int) -> View:
    """Outputs that lie a stride apart share a phase. Each phase is a plain convolution with some of the taps."""
    quantized, weights = t.codes.quantized(x), t.codes.weights(w, 1)
    x, w = _with_fixed_channels(t, x, w)
    channels, maps, *kernel = map(int, w.shape)
    if group < 1 or x.shape[1] != channels or channels % group:
        raise InvalidArgument(f"weights {list(w.shape)} in {group} groups do not fit {x.shape[1]} input channels")
    geometry = transposed_windows(x.shape[2:], kernel, t.node.attributes)
    plain = [_plain_window(window, size) for window, size in zip(geometry, x.shape[2:], strict=True)]
    if bias and bias.shape != (maps * group,):
        raise InvalidArgument(f"a bias of shape {list(bias.shape)} does not fit {maps * group} output channels")
    if quantized and weights and (scales := joint_scales(t, quantized, weights, 1)) is not None:
        codes, zeros = replace(quantized.codes, shape=x.shape), (zero_of(quantized), weights.zero_points)
        y = _scaled(t, _phase_by_phase(t, codes, weights.codes, geometry, plain, group, zeros), scales)
    elif _suits_stencils(t, x, w, geometry, plain, group):
        y, bias = _as_convolutions(t, x, w, bias, geometry, plain, group), None
    else:
        if not _is_finite(t, w):  # The zeros around the input are not the model's, and must not turn into NaN.
            w = t.apply("require_finite", w)
        whole = _all_phases_at_once(t, x, w, bias, geometry[0], plain[0]) if x.rank == 3 and group == 1 else None
        y, bias = (whole, None) if whole else (_phase_by_phase(t, x, w, geometry, plain, group), bias)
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


def _suits_stencils(
    t: Tracer, x: View, w: View, geometry: Sequence[Window], plain: Sequence[Window], groups: int
) -> bool:
    """As the filters that enlarge each channel by itself do."""
    channels, maps = map(int, w.shape[:2])
    has_few_planes = _has_few_planes(t, x, maps * groups) and has_long_rows(t, plain)
    is_narrow = (channels == groups > 1 and maps == 1) or (groups == 1 and has_few_planes)
    phases, has_gaps = math.prod(each.stride for each in geometry), any(each.kernel < each.stride for each in geometry)
    return is_narrow and phases <= _MOST_PHASES and not has_gaps and _is_finite(t, w)


def _as_convolutions(
    t: Tracer, x: View, w: View, bias: View | None, geometry: Sequence[Window], plain: Sequence[Window], groups: int
) -> View:
    """One for each phase."""
    sizes = [own.output * window.stride for own, window in zip(plain, geometry, strict=True)]
    is_planar = _has_few_planes(t, x, int(w.shape[1]) * groups)
    x = x if is_planar else with_channels_last(t, x)
    y = t.empty(x.dtype, [x.shape[0], w.shape[1] * groups, *sizes], None if is_planar else channels_last(x.rank))
    for phases in itertools.product(*(range(window.stride) for window in geometry)):
        out, filters, shortened = y, w if groups > 1 else w.transpose([1, 0, *range(2, w.rank)]), []
        for axis, (phase, window, own) in enumerate(zip(phases, geometry, plain, strict=True), 2):
            taps = len(range(phase, window.kernel, window.stride))
            filters = filters.slice(axis, phase + (taps - 1) * window.stride, taps, -window.stride)
            out = out.slice(axis, phase, own.output, window.stride)
            shortened.append(replace(own, kernel=taps, before=own.before - (own.kernel - taps) * own.dilation))
        part = convolve(t, x, filters, shortened, groups)
        t.assign(out, t.apply("add", part, per_channel(bias, part)) if bias else part)
    return y


def _all_phases_at_once(t: Tracer, x: View, w: View, bias: View | None, window: Window, plain: Window) -> View | None:
    """Along one axis, phases with equally many taps are just more maps, so Winograd's convolution may pay."""
    channels, maps, _ = w.shape
    if window.kernel % window.stride:
        return None
    filters = split(w, [channels, maps, plain.kernel, window.stride]).transpose([3, 1, 0, 2])
    filters = filters.slice(3, plain.kernel - 1, plain.kernel, -1)
    if not (axes := cheapest_transforms(t, x, filters, [plain])):
        return None
    y = convolve_transformed(t, x, filters, [plain], axes)
    if bias:
        repeated = contiguous(t, bias.insert(0, window.stride))
        y = t.apply("add", y, per_channel(split(repeated, [repeated.size]), y))
    return t.reshape(y.transpose([0, 2, 1]), [x.shape[0], plain.output * window.stride, maps]).transpose([0, 2, 1])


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
        taps = len(range(run.start, window.kernel, window.stride))
        # Each axis that is inserted moves the later ones on.
        place = 2 + 2 * axis
        count = patches.shape[place]
        out = out.insert(1 + axis, len(run), out.strides[place]).slice(place + 1, run.start, count, window.stride)
        patches = patches.slice(place + rank, patches.shape[place + rank] - taps, taps).insert(1 + axis, len(run))
        filters = filters.insert(1 + axis, len(run), filters.strides[place - 1])
        filters = filters.slice(place, run.start + (taps - 1) * window.stride, taps, -window.stride)
    return out, patches, filters


@lowers("FusedConv", domain=MICROSOFT, dtypes=FLOAT32, check=activations.check_named)
def fused_conv(
    t: Tracer, x: View, w: View, bias: View | None = None, addend: View | None = None, *, group: int
) -> View:
    y = conv(t, x, w, bias, group=group)
    y = t.apply("add", y, addend.broadcast(y.shape)) if addend else y
    return activations.apply_named(t, y)
