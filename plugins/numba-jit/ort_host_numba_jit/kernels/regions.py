"""Pools over regions of an image whose corners are data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

import numpy as np

from ort_host_numba_jit.ir.arithmetic import round_up
from ort_host_numba_jit.ir.steps import AlignRegions
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import is_within
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Strip, strip_mine, write_row
from ort_host_numba_jit.llvm import Builder, Index, Value
from ort_host_numba_jit.llvm.values import as_index

_MOST_SAMPLES = 1 << 12
_CYCLES_PER_ELEMENT = 2


class _Axis(NamedTuple):
    start: Value
    bin_size: Value
    samples: Value
    size: Value


@emits(AlignRegions)
class AlignRegionsKernel:
    """A unit is a row of bins."""

    def __init__(self, step: AlignRegions, a: Arguments) -> None:
        regions, rows, columns, channels = step.result.out.shape
        a.divide([regions, rows], step.result.out.size * max(step.samples, 1) ** 2 * _CYCLES_PER_ELEMENT)
        a.error = f"region {{}} names an image outside the batch, or takes over {_MOST_SAMPLES} samples across a bin"
        self.sink, self.channels, self.takes_peak = a.sink(step.result), a.row_length(channels), step.takes_peak
        self.images, self.corners, self.owners = map(a.tensor, step.operands)
        self.batch, self.height, self.width = map(a.argument, step.images.shape[:3])
        self.rows, self.columns, self.samples = map(a.argument, (rows, columns, step.samples))
        self.pooled = a.local(step.images.dtype, round_up(channels, a.target.lanes))

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        (region, row), dtype = (as_index(k.function, index) for index in unit), self.images.dtype
        owner = self.owners.at([region]).load().astype(np.int64)
        across, down = (
            self._axis(k, region, 0, self.columns, self.width),
            self._axis(k, region, 1, self.rows, self.height),
        )
        with k.when(~is_within(owner, self.batch) | (k.maximum(across.samples, down.samples) > _MOST_SAMPLES)):
            k.fail(2 * region + 1)
        count = across.samples * down.samples
        with k.loop(self.columns) as column:
            start = k.constant(-np.inf if self.takes_peak else 0, dtype)
            strip_mine(k, 0, self.channels, lambda strip: strip.whole.store(self.pooled, start))
            inside = k.variable(0)
            with _each_sample(k, down, row) as rows, _each_sample(k, across, column) as columns:
                taps = [(self.images.at([owner, y, x]), (a * b).astype(dtype)) for y, a in rows for x, b in columns]

                def pool(strip: Strip) -> None:
                    terms = [strip.whole.load(self.pooled), *(strip.load(pixel) * weight for pixel, weight in taps)]
                    strip.whole.store(self.pooled, reduce(k.maximum if self.takes_peak else Value.__add__, terms))

                strip_mine(k, 0, self.channels, pool)
                inside.value += 1
            floor = k.where(inside.value < k.maximum(count, 1), 0, start)
            divisor = k.maximum(count, 1).astype(dtype)

            def finish(strip: Strip) -> Value:
                pooled = strip.whole.load(self.pooled)
                return k.maximum(pooled, floor) if self.takes_peak else pooled / divisor

            write_row(k, self.sink, [region, row, column], 0, self.channels, finish)

    def _axis(self, k: Builder, region: Index, axis: int, bins: Value, size: Value) -> _Axis:
        start, extent = (self.corners.at([region, axis + part]).load() for part in (0, 2))
        bin_size = extent / bins.astype(extent.dtype)
        fitting = k.where(bin_size <= _MOST_SAMPLES, k.ceil(k.maximum(bin_size, 0)), _MOST_SAMPLES + 1).astype(np.int64)
        samples = k.where(self.samples > 0, self.samples, fitting)
        return _Axis(start.astype(np.float64), bin_size.astype(np.float64), samples, size)


@contextmanager
def _each_sample(k: Builder, axis: _Axis, bin_number: Value) -> Iterator[list[tuple[Value, Value]]]:
    """Of those inside the image: its two neighbours, each with its weight."""
    with k.loop(axis.samples) as sample:
        share = (sample.astype(np.float64) + 0.5) / axis.samples.astype(np.float64)
        place = axis.start + (bin_number.astype(np.float64) + share) * axis.bin_size
        with k.when((place >= -1) & (place <= axis.size.astype(np.float64))):
            place = k.clip(place, 0, (axis.size - 1).astype(np.float64))
            below, beyond = place.astype(np.int64), place - k.floor(place)
            yield [(below, 1 - beyond), (k.minimum(below + 1, axis.size - 1), beyond)]
