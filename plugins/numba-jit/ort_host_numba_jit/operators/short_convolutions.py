"""Decides where Winograd's convolution pays, and with how many points."""

import math
from collections.abc import Sequence

from ort_host.sdk import Window
from ort_host_numba_jit.operators.images import empty_image, with_channels_last
from ort_host_numba_jit.steps.tiles import Tile
from ort_host_numba_jit.steps.toom_cook import ToomCook
from ort_host_numba_jit.steps.winograd import Winograd, patch_count, transform_filters
from ort_host_numba_jit.tensors.formulas import Formula, Result
from ort_host_numba_jit.tensors.sizes import hint
from ort_host_numba_jit.tensors.views import View
from ort_host_numba_jit.trace import Trace
from ort_host_numba_jit.weights import constant_view

# Within these limits the relative error of a layer stays under 1e-5.
_POINTS_PER_AXIS = (4, 6, 8, 10)
_MOST_POINTS = 64
# Costs, in multiplications.
_FETCHING_A_WEIGHT = 8
_TRANSFORMING_A_VALUE = 4


def cheapest_transforms(t: Trace, x: View, w: View, geometry: Sequence[Window]) -> tuple[ToomCook, ...] | None:
    """What suits the present sizes, or None for the direct way. Any choice is right for other sizes too."""
    kernel, channels, maps = [window.kernel for window in geometry], x.shape[1], math.prod(w.shape[: 1 - x.rank])
    is_strided = any(window.stride > 1 for window in geometry)
    if not w.buffer.is_constant or is_strided or x.size == 0 or max(kernel) == 1 or maps < t.target.lanes:
        return None
    batch = hint(x.shape[0])
    best, least = None, w.size * (batch * math.prod(hint(window.output) for window in geometry) + _FETCHING_A_WEIGHT)
    for count in _POINTS_PER_AXIS:
        axes = tuple(ToomCook(taps, 1 if taps == 1 else count) for taps in kernel)
        points, passes = math.prod(axis.points for axis in axes), sum(taps > 1 for taps in kernel)
        if count <= max(kernel) or points > _MOST_POINTS:
            continue
        patches = batch * math.prod(map(hint, map(patch_count, geometry, axes)))
        transforms = (passes + 1) * _TRANSFORMING_A_VALUE * (max(channels, t.target.lanes) + maps)
        cost = points * (channels * maps * (patches + _FETCHING_A_WEIGHT) + patches * transforms)
        if cost < least:
            best, least = axes, cost
    return best


def convolve_transformed(t: Trace, x: View, w: View, geometry: Sequence[Window], axes: tuple[ToomCook, ...]) -> View:
    """`w` is [maps..., channels, taps...]."""
    out = empty_image(t, x, math.prod(w.shape[: 1 - x.rank]), [window.output for window in geometry])
    tile = Tile.for_columns(out.shape[1], t.target)
    filters = constant_view(t.weights.derived(w, transform_filters, axes, tile))
    source = Formula((with_channels_last(t, x).move_to_end([1]),))
    t.add(Winograd(Result(out.move_to_end([1])), source, x.shape[2:], tuple(geometry), filters, axes, tile))
    return out
