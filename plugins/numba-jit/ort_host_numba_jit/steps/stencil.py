"""Pools and depthwise convolutions, in which each channel is combined only with itself."""

import itertools
import math
import operator
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ort_host.sdk import Window
from ort_host_numba_jit.native import Builder, Pointer, Value, Variable
from ort_host_numba_jit.native.builder import CACHE_LINE
from ort_host_numba_jit.steps.loops import Span, is_within, sweep, unravel, write_row
from ort_host_numba_jit.steps.operations import OPERATIONS
from ort_host_numba_jit.steps.step import FusingStep
from ort_host_numba_jit.tensors.sizes import Dim, ceil_div, is_fixed, minimum, round_up
from ort_host_numba_jit.tensors.views import View

_MOST_UNROLLED_TAPS = 7
_PIXELS_PER_UNIT = 128


@dataclass(frozen=True, eq=False)
class Stencil(FusingStep):
    """`source` and the result are [batch, positions..., channels], and `weights` is [taps..., channels].

    It sums products with the weights, or without any combines elements by `operation`, from `neutral` on. Taps outside
    the source are skipped. A tile of neighbours along the last spatial axis shares what it loads.
    """

    source: View
    windows: tuple[Window, ...]
    weights: View | None = None
    operation: str = "add"
    neutral: float = 0

    @property
    def _pixels(self) -> int:
        """The width of a tile."""
        width = self.result.out.shape[-2]
        return ceil_div(width, ceil_div(width, 8)) if is_fixed(width) else 8

    @property
    def _parts(self) -> Dim:
        return ceil_div(self.result.out.shape[-2], _PIXELS_PER_UNIT // 8 * self._pixels)

    @property
    def units(self) -> Dim:
        return math.prod(self.result.out.shape[:-2]) * self._parts

    @property
    def cycles(self) -> Dim:
        return self.result.out.size * (4 + math.prod(window.kernel for window in self.windows)) // 8

    @property
    def local_bytes(self) -> Dim:
        return self._pixels * round_up(self.source.shape[-1], 16) * self.source.dtype.itemsize

    def emit(self, k: Builder, unit: Value) -> None:
        *rows, width, channels = self.result.out.shape
        *index, part = unravel(unit, [*rows, self._parts])
        totals, pitch = k.local(self.source.dtype), round_up(channels, k.target.lanes)
        length = _PIXELS_PER_UNIT // 8 * self._pixels
        with k.loop(part * length, minimum((part + 1) * length, width), self._pixels) as first:

            def combine(span: Span) -> None:
                self._prefetch(k, [*index, first + self._pixels], span)
                for pixel, total in enumerate(self._tile(k, [*index, first], span)):
                    (totals + pixel * pitch + span.column).store(total.value)

            sweep(k, 0, channels, combine)
            with k.loop(minimum(width - first, self._pixels)) as pixel:
                row = totals + pixel * pitch
                write_row(k, self.result, [*index, first + pixel], 0, channels, lambda span: span.load(row))

    def _prefetch(self, k: Builder, index: Sequence[Dim], span: Span) -> None:
        """Fetches a span's share of what a tile will be the first to touch, if it is dense."""
        batch, *outputs = index
        places = [
            o * w.stride - w.before + (w.kernel - 1) * w.dilation for o, w in zip(outputs, self.windows, strict=True)
        ]
        runs = [(self.result.out.at(index), self._pixels)]
        for back in itertools.product(
            *(range(min(window.stride, window.kernel, 2)) for window in self.windows[:-1]), [0]
        ):
            start = self.source.at([batch, *map(operator.sub, places, back)])
            runs.append((start, self._pixels * min(self.windows[-1].stride, 2)))
        for start, pixels in runs:
            for offset in range(0, pixels * span.lanes, CACHE_LINE // start.dtype.itemsize):
                k.prefetch(start + span.column * pixels + offset)

    def _tile(self, k: Builder, index: Sequence[Dim], span: Span) -> list[Variable[Any]]:
        start = k.constant(self.neutral, self.source.dtype, span.lanes)
        totals = [k.variable(start) for _ in range(self._pixels)]
        batch, *outputs, first = index
        *outer, last = self.windows
        unrolled = last.kernel if last.kernel <= _MOST_UNROLLED_TAPS else 1
        with ExitStack() as loops:
            taps, places = [], []
            for window, output, size in zip(outer, outputs, self.source.shape[1:], strict=False):
                taps.append(loops.enter_context(k.loop(window.kernel)))
                places.append(output * window.stride - window.before + taps[-1] * window.dilation)
                loops.enter_context(k.when(is_within(places[-1], size)))
            tap = loops.enter_context(k.loop(last.kernel)) if unrolled < last.kernel else 0
            weights = [self.weights and span.load(self.weights.at([*taps, tap + n])) for n in range(unrolled)]
            left = first * last.stride - last.before + tap * last.dilation
            self._combine_row(k, self.source.at([batch, *places]), left, span, weights, totals)
        return totals

    def _combine_row(
        self, k: Builder, row: Pointer, left: Value, span: Span, weights: Sequence[Any], totals: Sequence[Variable[Any]]
    ) -> None:
        window = self.windows[-1]
        uses: dict[int, list[tuple[Variable[Any], Any]]] = {}
        for pixel, total in enumerate(totals):
            for tap, weight in enumerate(weights):
                uses.setdefault(pixel * window.stride + tap * window.dilation, []).append((total, weight))
        row += left * self.source.strides[-2]
        for offset in sorted(uses):
            with k.when(is_within(left + offset, self.source.shape[-2])):
                value = span.load(row + offset * self.source.strides[-2], self.source.strides[-1])
                for total, weight in uses[offset]:
                    if weight is None:
                        total.value = OPERATIONS[self.operation](k, value, total.value)
                    else:
                        total.value = k.fma(value, weight, total.value)
