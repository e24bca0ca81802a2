"""Pools and depthwise convolutions, in which each channel is combined only with itself."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ort_host_numba_jit.ir.arithmetic import ceil_div, is_fixed, round_up
from ort_host_numba_jit.ir.sizes import typical
from ort_host_numba_jit.ir.steps import Stencil
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import is_within, minimum
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Row, Strip, strip_mine, write_row
from ort_host_numba_jit.kernels.operations import OPERATIONS
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value, Variable
from ort_host_numba_jit.llvm.builder import CACHE_LINE

_MOST_UNROLLED_TAPS = 7
_MOST_PIXELS = 8
_MOST_TILES_PER_UNIT = 16
_CHANNELS_PER_UNIT = 2048  # Of all its tiles.

_Weight = TypeVar("_Weight")
PixelTile = Callable[[Strip], Sequence[Value]]
"""Gives a strip of each of its pixels."""


@emits(Stencil)
class StencilKernel:
    """A tile of neighbours along the last spatial axis shares what it loads. A unit is some tiles of a row."""

    def __init__(self, step: Stencil, a: Arguments) -> None:
        *rows, width, channels = step.result.out.shape
        self.pixels = ceil_div(width, ceil_div(width, _MOST_PIXELS)) if is_fixed(width) else _MOST_PIXELS
        cycles = step.result.out.size * (4 + step.turns * math.prod(window.kernel for window in step.windows)) // 8
        length = self.pixels * min(ceil_div(_CHANNELS_PER_UNIT, max(typical(channels), 1)), _MOST_TILES_PER_UNIT)
        a.divide([*rows, ceil_div(width, length)], cycles)
        self.length = a.argument(length)
        self.operation, self.neutral, self.last = (
            step.operation,
            step.neutral,
            replace(step.windows[-1], before=0, after=0, output=0),
        )
        self.windows = [*map(a.window, step.windows[:-1]), a.window(step.windows[-1], is_unrolled=True)]
        self.new_rows = [min(window.stride, window.kernel, 2) for window in step.windows[:-1]]
        self.sink, self.source = a.sink(step.result), a.tensor(step.source)
        self.weights, self.turns = a.tensor(step.weights) if step.weights else None, step.turns
        self.sizes = [*map(a.argument, step.source.shape[1:-1])]
        self.width, self.channels = a.argument(width), a.row_length(channels)
        self.dtype = (self.weights or self.source).dtype
        self.inside = _always_inside(step, self.pixels)
        self.has_whole_tiles = is_fixed(width) and width % self.pixels == 0
        kept = self.pixels * round_up(channels, a.target.lanes)
        is_short = step.result.formula.is_short and is_fixed(step.result.out.strides[-1], 1)
        self.totals = None if is_short else a.local(self.dtype, kept)

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        (*index, part), length = unit, self.length
        with k.loop(part * length, minimum((part + 1) * length, self.width), self.pixels) as first:
            following, combine = self._following([*index, first + self.pixels]), self._tile(k, [*index, first])

            def tile(strip: Strip) -> Sequence[Value]:
                for start, pixels in following:
                    for offset in range(0, pixels * strip.lanes, CACHE_LINE // start.dtype.itemsize):
                        k.prefetch(start + strip.column * pixels + offset)
                return combine(strip)

            if self.totals is None:
                self._write_from_registers(k, index, first, tile)
            else:
                self._write_by_rows(k, index, first, tile, self.totals)

    def _each_strip(self, k: Builder, body: Callable[[Strip], None]) -> None:
        strip_mine(k, 0, self.channels, body)

    def _tile(self, k: Builder, index: Sequence[Index]) -> PixelTile:
        return lambda strip: [total.value for total in self._combine(k, index, strip)]

    def _write_from_registers(self, k: Builder, index: Sequence[Index], first: Value, tile: PixelTile) -> None:
        pixels = [first + number for number in range(self.pixels)]
        places = [[*index, pixel if self.has_whole_tiles else minimum(pixel, self.width - 1)] for pixel in pixels]
        rows = [(self.sink.out.at(place), Row(k, self.sink.epilogue, place)) for place in places]

        def write(strip: Strip) -> None:
            for pixel, (out, epilogue), total in zip(pixels, rows, tile(strip), strict=True):
                with k.when(self.has_whole_tiles or pixel < self.width):
                    strip.store(out, epilogue(strip, total))

        self._each_strip(k, write)

    def _write_by_rows(
        self, k: Builder, index: Sequence[Index], first: Value, tile: PixelTile, totals: Pointer
    ) -> None:
        pitch = round_up(self.channels, k.target.lanes)

        def keep(strip: Strip) -> None:
            for pixel, total in enumerate(tile(strip)):
                strip.whole.store(totals + pixel * pitch, total)

        self._each_strip(k, keep)
        with k.loop(minimum(self.width - first, self.pixels)) as pixel:
            row = totals + pixel * pitch
            write_row(k, self.sink, [*index, first + pixel], 0, self.channels, lambda strip: strip.load(row))

    def _following(self, index: Sequence[Index]) -> list[tuple[Pointer, int]]:
        """The runs of pixels that a tile will be the first to touch, if they are dense."""
        batch, *outputs = index
        places = [
            o * w.stride - w.before + (w.kernel - 1) * w.dilation for o, w in zip(outputs, self.windows, strict=True)
        ]
        runs = [(self.sink.out.at(index), self.pixels)]
        for back in itertools.product(*map(range, self.new_rows), [0]):
            start = self.source.at([batch, *map(operator.sub, places, back)])
            runs.append((start, self.pixels * min(self.last.stride, 2)))
        return runs

    def _combine(self, k: Builder, index: Sequence[Index], strip: Strip) -> list[Variable[Value]]:
        start = k.constant(self.neutral, self.dtype, strip.lanes)
        totals = [k.variable(start) for _ in range(self.pixels)]
        batch, *outputs, first = index
        *outer, last = self.windows
        unrolled = self.last.kernel if self.last.kernel <= _MOST_UNROLLED_TAPS else 1
        with ExitStack() as loops:
            taps, places = [], []
            if self.turns > 1:
                taps.append(loops.enter_context(k.loop(self.turns)))
                following = np.roll(np.arange(strip.lanes).reshape(-1, self.turns), -1, 1).ravel().tolist()
                for total in totals:
                    total.value = total.value.shuffle(following)
            for window, output, size in zip(outer, outputs, self.sizes, strict=False):
                taps.append(loops.enter_context(k.loop(window.kernel)))
                places.append(output * window.stride - window.before + taps[-1] * window.dilation)
                loops.enter_context(k.when(is_within(places[-1], size)))
            tap = loops.enter_context(k.loop(last.kernel)) if unrolled < self.last.kernel else 0
            weights = [self._weight([*taps, tap + n], strip) for n in range(unrolled)]
            left = first * last.stride - last.before + tap * last.dilation
            self._combine_row(k, self.source.at([batch, *places]), left, strip, weights, totals)
        return totals

    def _weight(self, taps: Sequence[Index], strip: Strip) -> Value | None:
        if self.weights is None:
            return None
        start = self.weights.at(taps)
        return start.load() if is_fixed(self.weights.strides[-1], 0) else strip.load(start)

    def _combine_row(
        self,
        k: Builder,
        row: Pointer,
        left: Index,
        strip: Strip,
        weights: Sequence[Value | None],
        totals: Sequence[Variable[Value]],
    ) -> None:
        row += left * self.source.strides[-2]
        for offset, uses in self._uses(totals, weights):
            with k.when(offset in self.inside or is_within(left + offset, self.sizes[-1])):
                value = strip.load(row + offset * self.source.strides[-2], self.source.strides[-1]).astype(self.dtype)
                for total, weight in uses:
                    if weight is None:
                        total.value = OPERATIONS[self.operation](k, value, total.value)
                    else:
                        total.value = k.fma(value, weight, total.value)

    def _uses(
        self, totals: Sequence[Variable[Value]], weights: Sequence[_Weight]
    ) -> list[tuple[int, list[tuple[Variable[Value], _Weight]]]]:
        """For each place in a tile's row of the source, the totals that it goes into, and with which weights."""
        uses: dict[int, list[tuple[Variable[Value], _Weight]]] = {}
        for pixel, total in enumerate(totals):
            for tap, weight in enumerate(weights):
                uses.setdefault(pixel * self.last.stride + tap * self.last.dilation, []).append((total, weight))
        return sorted(uses.items())


def _always_inside(step: Stencil, pixels: int) -> range:
    """Which places of a tile's row need no check, since they lie in the source for every tile."""
    window, size = step.windows[-1], step.source.shape[-2]
    if window.kernel > _MOST_UNROLLED_TAPS or not all(map(is_fixed, (window.before, window.output, size))):
        return range(0)
    last_start = (round_up(window.output, pixels) - pixels) * window.stride - window.before
    span = (pixels - 1) * window.stride + (window.kernel - 1) * window.dilation + 1
    return range(max(window.before, 0), min(size - last_start, span))
