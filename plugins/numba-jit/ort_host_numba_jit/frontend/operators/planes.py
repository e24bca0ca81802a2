"""Windows over images whose channels are few, or lie apart. Vectors then run along the rows of each plane.

Each is a `Stencil` whose channels are the output's columns. The taps along a row become an axis with one output.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ort_host.sdk import Window
from ort_host_numba_jit.frontend.operators.padding import padded
from ort_host_numba_jit.frontend.operators.products import contiguous
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import ceil_div, is_fixed
from ort_host_numba_jit.ir.formulas import Result
from ort_host_numba_jit.ir.sizes import Dim, maximum, typical
from ort_host_numba_jit.ir.steps import Stencil
from ort_host_numba_jit.ir.views import View

_RUN = 256
_FOLDED_FROM = 8 * _RUN  # A long signal is folded into rows, so that a tile has several sums and threads share them.
_MOST_STRIDE = 4

_Fill = Callable[[View, View, tuple[Window, ...]], None]
"""Takes the output and the source, as [batch, planes, taps, rows..., columns], and the windows from `taps` on."""


def has_long_rows(t: Tracer, geometry: Sequence[Window], vectors: int = 1) -> bool:
    return geometry[-1].stride <= _MOST_STRIDE and typical(geometry[-1].output) >= vectors * t.target.lanes


def pool_planes(t: Tracer, x: View, geometry: Sequence[Window], operation: str, neutral: float) -> View:
    def fill(out: View, source: View, windows: tuple[Window, ...]) -> None:
        t.add(Stencil(Result(out), source, (each_of(x.shape[1]), *windows), None, operation, neutral))

    return _by_rows(t, x, x.shape[1], geometry, neutral, fill)


def convolve_planes(t: Tracer, x: View, w: View, geometry: Sequence[Window], groups: int) -> View:
    """One map after another."""
    maps, depth = map(int, w.shape[:2])
    filters = contiguous(t, w.move_to_end(range(2, w.rank - 1)))

    def fill(out: View, source: View, windows: tuple[Window, ...]) -> None:
        for number in range(maps):
            planes, taps = source.slice(1, number // (maps // groups) * depth, depth), filters.select(0, number)
            taps = taps.insert(taps.rank) if w.rank == 3 else taps
            weights = taps.insert(taps.rank, out.shape[-1])
            t.add(Stencil(Result(out.slice(1, number, 1)), planes, (_all_of(depth), *windows), weights))

    return _by_rows(t, x, maps, geometry, 0, fill)


def _by_rows(t: Tracer, x: View, maps: Dim, geometry: Sequence[Window], padding: float, fill: _Fill) -> View:
    *outer, last = geometry
    is_folded = not outer and typical(last.output) >= _FOLDED_FROM
    rows, columns = (ceil_div(last.output, _RUN), _RUN) if is_folded else (1, last.output)
    x = padded_rows(t, x, last, rows * columns, padding)
    source = x.insert(2, last.kernel, last.dilation).slice(x.rank, 0, columns, last.stride)
    if not outer:
        source, outer = source.insert(3, rows, _RUN * last.stride), [each_of(rows)]
    out = t.empty(x.dtype, [x.shape[0], maps, *(window.output for window in outer), columns])
    fill(out.insert(2), source, (_all_of(last.kernel), *outer))
    return out if x.rank > 3 else replace(out.select(2, 0), shape=(*out.shape[:2], last.output))


def padded_rows(t: Tracer, x: View, window: Window, outputs: Dim, padding: float) -> View:
    """With dense rows that hold all that so many windows read."""
    reach = (outputs - 1) * window.stride + (window.kernel - 1) * window.dilation + 1
    x = padded(t, x, {x.rank - 1: (window.before, maximum(reach - window.before - x.shape[-1], 0))}, None, padding)
    return x if is_fixed(x.strides[-1], 1) else t.copy(x)


def each_of(size: Dim) -> Window:
    return Window(1, 1, 1, 0, 0, size)


def _all_of(size: int) -> Window:
    return Window(size, 1, 1, 0, 0, 1)
