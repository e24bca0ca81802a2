"""A strided or long convolution is a sum of short ones of stride 1, for which Winograd's may pay."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ort_host.sdk import Window
from ort_host_numba_jit.frontend.operators.images import with_channels_last
from ort_host_numba_jit.frontend.operators.short_convolutions import least_cost, looks_trained
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import ceil_div, is_fixed
from ort_host_numba_jit.ir.sizes import typical
from ort_host_numba_jit.ir.views import View

_MOST_TAPS = (6, 4)
_MOST_SUMMANDS = 16
# Costs, in multiplications.
_ADDING_A_VALUE = 32
_LEAST_SAVING = 64_000_000  # The summands have kernels of their own, for which the first call waits.
_MOST_SHARE = 0.9


class Summand(NamedTuple):
    x: View
    w: View
    geometry: Sequence[Window]


def cheaper_summands(t: Tracer, x: View, w: View, geometry: Sequence[Window]) -> list[Summand] | None:
    """None if the whole is about as cheap."""
    best, least = None, break_even(least_cost(t, x, w, geometry))
    if least <= 0 or not all(is_fixed(own.before) and 1 in (own.stride, own.dilation) for own in geometry):
        return None
    adding = _ADDING_A_VALUE * math.prod(map(typical, (x.shape[0], w.shape[0], *(own.output for own in geometry))))
    for most in _MOST_TAPS:
        # A patch has too few points for more than two axes.
        runs = [_runs_of_taps(own, 1 if axis < len(geometry) - 2 else most) for axis, own in enumerate(geometry)]
        if 1 < math.prod(map(len, runs)) <= _MOST_SUMMANDS:
            cost = sum(least_cost(t, *summand) + adding for summand in _summands(x, w, geometry, runs)) - adding
            best, least = (runs, cost) if cost < least else (best, least)
    if best is None or not looks_trained(t, w, len(geometry)):
        return None
    return _summands(with_channels_last(t, x), w, geometry, best)


def break_even(whole: int) -> float:
    """The cost below which several convolutions are better than one."""
    return min(whole - _LEAST_SAVING, _MOST_SHARE * whole)


def _runs_of_taps(window: Window, most: int) -> list[range]:
    """The taps of each phase, in runs of nearly equal length."""
    runs = []
    for phase in range(min(window.stride, window.kernel)):
        taps = range(phase, window.kernel, window.stride)
        length = ceil_div(len(taps), ceil_div(len(taps), most))
        runs += [taps[first : first + length] for first in range(0, len(taps), length)]
    return runs


def _summands(x: View, w: View, geometry: Sequence[Window], runs: Sequence[Sequence[range]]) -> list[Summand]:
    return [_summand(x, w, geometry, taps) for taps in itertools.product(*runs)]


def _summand(x: View, w: View, geometry: Sequence[Window], runs: Sequence[range]) -> Summand:
    windows = []
    for axis, (window, taps) in enumerate(zip(geometry, runs, strict=True), 2):
        stride, dilation, output = window.stride, window.dilation, window.output
        skipped, start = divmod(taps.start * dilation - int(window.before), stride)
        size = ceil_div(x.shape[axis] - start, stride)
        x, w = x.slice(axis, start, size, stride), w.slice(axis, taps.start, len(taps), stride)
        after = skipped + output + (len(taps) - 1) * dilation - size
        windows.append(Window(len(taps), 1, dilation, -skipped, after, output))
    return Summand(x, w, windows)
