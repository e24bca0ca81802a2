"""Decides where Winograd's convolution pays, and with how many points."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from ort_host.sdk import Array, Window
from ort_host_numba_jit.frontend.operators.images import empty_image, with_channels_last
from ort_host_numba_jit.frontend.panels import Panels, aligned_zeros
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import product
from ort_host_numba_jit.ir.formulas import Formula, Result
from ort_host_numba_jit.ir.sizes import typical
from ort_host_numba_jit.ir.steps import Winograd, patch_count
from ort_host_numba_jit.ir.tiles import Tile
from ort_host_numba_jit.ir.toom_cook import ToomCook
from ort_host_numba_jit.ir.types import BFLOAT16, FLOAT16
from ort_host_numba_jit.ir.views import View, constant_view

# Within these limits the relative error of a layer stays under 1e-5.
_POINTS_PER_AXIS = (4, 6, 8, 10)
_MOST_POINTS = 64
# Costs, in multiplications.
_FETCHING_A_WEIGHT = 24  # Besides time, larger filters take memory.
_TRANSFORMING_A_VALUE = 4

_SAFE_WEIGHTS = (2.0**-30, 2.0**30)
_NEGLIGIBLE = 2.0**-20  # Training leaves maps and channels that are dead, but not quite 0.
_FAINTEST_TAP = 2.0**-8
_SAMPLE = 64
_FEW_BITS = {FLOAT16: 8, BFLOAT16: 5}  # Fewer than a trained weight of that type has.
_FEW_BITS_OTHERWISE = 14


def cheapest_transforms(t: Tracer, x: View, w: View, geometry: Sequence[Window]) -> tuple[ToomCook, ...] | None:
    """What suits the present sizes, or None for the direct way. Any choice is right for other sizes too."""
    _, axes = _cheapest_way(t, x, w, geometry)
    return axes if axes and looks_trained(t, w, len(geometry)) else None


def looks_trained(t: Tracer, w: View, rank: int) -> bool:
    return t.weights.fact(w, _importances, rank) is not None


def direct_cost(x: View, w: View, geometry: Sequence[Window]) -> int:
    """In multiplications."""
    return int(w.size) * (math.prod(map(typical, (x.shape[0], *(own.output for own in geometry)))) + _FETCHING_A_WEIGHT)


def least_cost(t: Tracer, x: View, w: View, geometry: Sequence[Window]) -> int:
    """If the weights look trained."""
    return _cheapest_way(t, x, w, geometry)[0]


def _cheapest_way(t: Tracer, x: View, w: View, geometry: Sequence[Window]) -> tuple[int, tuple[ToomCook, ...] | None]:
    kernel, channels = [window.kernel for window in geometry], int(x.shape[1])
    batch, maps = typical(x.shape[0]), int(product(w.shape[: 1 - x.rank]))
    best, least, is_strided = None, direct_cost(x, w, geometry), any(window.stride > 1 for window in geometry)
    if not w.buffer.is_constant or is_strided or x.size == 0 or max(kernel) == 1 or 2 * maps < t.target.lanes:
        return least, None
    for count in _POINTS_PER_AXIS:
        axes = tuple(ToomCook(taps, 1 if taps == 1 else count) for taps in kernel)
        points, passes = math.prod(axis.points for axis in axes), sum(taps > 1 for taps in kernel)
        if count <= max(kernel) or points > _MOST_POINTS:
            continue
        patches = batch * math.prod(map(typical, map(patch_count, geometry, axes)))
        transforms = (passes + 1) * _TRANSFORMING_A_VALUE * (max(channels, t.target.lanes) + maps)
        cost = points * (channels * maps * (patches + _FETCHING_A_WEIGHT) + patches * transforms)
        if cost < least:
            best, least = axes, cost
    return least, best


def _importances(filters: Array, rank: int) -> Array | None:
    """How much each channel counts, for weights that look trained. `filters` is [maps..., channels, taps...].

    Designed filters give None, because programs count on their exact sums, and on the places that they do not read.
    """
    channels, taps = filters.shape[-1 - rank], math.prod(filters.shape[-rank:])
    magnitudes = np.abs(filters.astype(np.float32, copy=False)).reshape(-1, channels, taps)
    by_channel, by_tap = magnitudes @ np.ones(taps, np.float32), np.ones(channels, np.float32) @ magnitudes
    if not _SAFE_WEIGHTS[0] < by_tap.max() < _SAFE_WEIGHTS[1]:
        return None
    importances = by_channel.max(0) / by_channel.max()
    live = by_tap.max(1) > _NEGLIGIBLE * by_tap.max()
    has_holes = (by_tap.min(1) <= _FAINTEST_TAP * by_tap.max(1)) | (by_channel[:, importances > _NEGLIGIBLE] == 0).any(
        1
    )
    sample = np.sort(magnitudes.reshape(len(magnitudes), -1)[:, :: max(channels * taps // _SAMPLE, 1) | 1])
    bits = _FEW_BITS.get(filters.dtype, _FEW_BITS_OTHERWISE)
    steps = np.ldexp(sample, np.maximum(bits - np.frexp(sample[:, -1:])[1], 0))
    is_designed = (steps == steps.round()).all(1) | (np.count_nonzero(np.diff(sample), 1) < sample.shape[1] // 8)
    if (has_holes | is_designed)[live].any() or (is_designed & (sample[:, 0] > _SAFE_WEIGHTS[0])).any():
        return None
    return np.asarray(np.maximum(importances, _NEGLIGIBLE))


def convolve_transformed(t: Tracer, x: View, w: View, geometry: Sequence[Window], axes: tuple[ToomCook, ...]) -> View:
    """`w` is [maps..., channels, taps...]."""
    out = empty_image(t, x, product(w.shape[: 1 - x.rank]), [window.output for window in geometry])
    tile = Tile.for_columns(out.shape[1], t.target)
    filters = t.weights.derived(w, _transform_filters, axes, tile)
    source = Formula((with_channels_last(t, x).move_to_end([1]),))
    importances = t.weights.fact(w, _importances, len(axes))
    assert importances is not None
    maps = w.rank - 1 - len(axes)
    plain = t.weights.packed(w.move_to_end([maps, *range(maps)]), Panels(tile, 0, maps))
    direct = t.weights.spare(plain), constant_view(importances)
    t.add(Winograd(Result(out.move_to_end([1])), source, x.shape[2:], tuple(geometry), filters, axes, tile, *direct))
    return out


def _transform_filters(filters: Array, axes: Sequence[ToomCook], tile: Tile) -> Array:
    """From [maps..., channels, taps...] to [panels, points, channels, width]."""
    matrix = reduce(np.kron, [axis.tap_matrix() for axis in axes]).astype(np.float32)
    channels = filters.shape[-1 - len(axes)]
    taps = (
        Panels(tile)
        .pack(filters.reshape(-1, channels * matrix.shape[1]).T)
        .reshape(-1, channels, matrix.shape[1], tile.width)
    )
    packed = aligned_zeros((len(taps), len(matrix), channels, tile.width), tile.dtype)
    # Products this small keep BLAS from waking its threads, which would then spin beside the pool's.
    np.matmul(matrix, taps.astype(tile.dtype, copy=False), out=packed.swapaxes(1, 2))
    return packed
