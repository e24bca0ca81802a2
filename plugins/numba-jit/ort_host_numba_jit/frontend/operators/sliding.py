"""Combines the windows of each channel, in the way that suits their size and the image's layout."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from ort_host.sdk import Window
from ort_host_numba_jit.frontend.operators.images import empty_image, with_channels_last
from ort_host_numba_jit.frontend.operators.padding import padded
from ort_host_numba_jit.frontend.operators.planes import each_of, has_long_rows, padded_rows, pool_planes
from ort_host_numba_jit.frontend.operators.reductions import reduce
from ort_host_numba_jit.frontend.tracer import Tracer, check_size
from ort_host_numba_jit.ir.arithmetic import is_fixed, product
from ort_host_numba_jit.ir.formulas import Result
from ort_host_numba_jit.ir.sizes import typical
from ort_host_numba_jit.ir.steps import Stencil
from ort_host_numba_jit.ir.types import identity_of
from ort_host_numba_jit.ir.views import View

_MOST_SHIFTS = 12
_LONG_WINDOW = 64
_WORTH_SEPARATING = 4  # So many times fewer taps pay for a second pass.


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
