"""Winograd's convolution, which trades most multiplications for transforms of small patches."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from ort_host.sdk import Array, Window
from ort_host_numba_jit.native import Builder, Pointer, Target, Value
from ort_host_numba_jit.steps.loops import Odometer, Row, Span, is_within, share, sweep, unravel, write_row
from ort_host_numba_jit.steps.rows import ReadingStep, whole
from ort_host_numba_jit.steps.step import NOT_FINITE
from ort_host_numba_jit.steps.tiles import Tile, aligned_zeros
from ort_host_numba_jit.steps.toom_cook import ToomCook
from ort_host_numba_jit.tensors.sizes import Dim, ceil_div, is_fixed, minimum, round_up
from ort_host_numba_jit.tensors.views import View

_PRODUCT_BYTES = 24 << 10
_LEAST_PATCHES, _MOST_PATCHES = 12, 48
_LEAST_BLOCK_COLUMNS = 64
_STAGGER = 16  # Keeps the rows of a tile in different cache sets.


def transform_filters(filters: Array, axes: Sequence[ToomCook], tile: Tile) -> Array:
    """From [maps..., channels, taps...] to [panels, points, channels, width]."""
    matrix = reduce(np.kron, [axis.tap_matrix() for axis in axes]).astype(np.float32)
    channels = filters.shape[-1 - len(axes)]
    taps = tile.pack(filters.reshape(-1, channels * matrix.shape[1]).T).reshape(
        -1, channels, matrix.shape[1], tile.width
    )
    packed = aligned_zeros((len(taps), len(matrix), channels, tile.width), filters.dtype)
    for panel, out in zip(taps, packed, strict=True):
        np.matmul(matrix, panel.swapaxes(0, 1).reshape(matrix.shape[1], -1), out=out.reshape(len(matrix), -1))
    return packed


@dataclass(frozen=True, eq=False)
class Winograd(ReadingStep):
    """`source` and the result are [batch, positions..., channels], and the windows have stride 1.

    A unit transforms a chunk of the patches, and takes them through a block of the panels while they are cached.
    Transforms mix neighbours, so it gives up on a result that is not finite.
    """

    sizes: tuple[Dim, ...]
    windows: tuple[Window, ...]
    filters: View
    axes: tuple[ToomCook, ...]
    tile: Tile
    chunks: Dim = 1
    blocks: Dim = 1

    @property
    def _grid(self) -> list[Dim]:
        return [self.result.out.shape[0], *map(patch_count, self.windows, self.axes)]

    @property
    def _tiles(self) -> Dim:
        return ceil_div(math.prod(self._grid), self.tile.rows)

    @property
    def _tiles_per_chunk(self) -> int:
        """Enough that reading the filters once for each chunk costs little."""
        patches = min(max(self.result.out.shape[-1] // 4, _LEAST_PATCHES), _MOST_PATCHES)
        return int(ceil_div(patches, self.tile.rows))

    @property
    def _group(self) -> int:
        """How many panels are multiplied before they are transformed back."""
        panels, points, _, width = self.filters.shape
        fitting: int = _PRODUCT_BYTES // (4 * self._tiles_per_chunk * self.tile.rows * points * width)
        return max(min(fitting, int(panels)), 1)

    @property
    def _lengths(self) -> tuple[int, int]:
        """How many values are kept for each point of a patch, before and after the multiplication."""
        return round_up(self.filters.shape[2], self.tile.lanes), self._group * self.tile.width

    @property
    def _pitches(self) -> list[int]:
        return [self.filters.shape[1] * length + _STAGGER for length in self._lengths]

    @property
    def units(self) -> Dim:
        return self.chunks * self.blocks

    @property
    def cycles(self) -> Dim:
        return (math.prod(self._grid) + 3) * (self.filters.size // (2 * self.tile.lanes))

    @property
    def local_bytes(self) -> Dim:
        return 4 * self._tiles_per_chunk * self.tile.rows * sum(self._pitches)

    def finish(self, target: Target, threads: int) -> Self:
        chunks = ceil_div(self._tiles, self._tiles_per_chunk)
        # Each block transforms its patches again, so there are no more blocks than it takes to busy all threads.
        most_blocks = max(self.result.out.shape[-1] // max(_LEAST_BLOCK_COLUMNS, self.tile.width), 1)
        blocks = minimum(ceil_div(threads, chunks), most_blocks)
        chunks = minimum(round_up(chunks, ceil_div(threads, blocks)), self._tiles)
        return replace(self, chunks=chunks, blocks=blocks)

    def emit(self, k: Builder, unit: Value) -> None:
        chunk, block = unravel(unit, [self.chunks, self.blocks])
        first, last = (tile * self.tile.rows for tile in share(chunk, self.chunks, self._tiles))
        count = minimum(last, math.prod(self._grid)) - first
        inputs = k.local(np.float32)
        products = inputs + self._tiles_per_chunk * self.tile.rows * self._pitches[0]
        with self._each_patch(k, first, count) as (number, corner):
            self._transform(k, corner, inputs + number * self._pitches[0])
        first_panel, last_panel = share(block, self.blocks, self.filters.shape[0])
        with k.loop(first_panel, last_panel, self._group) as panel:
            panels = minimum(last_panel - panel, self._group)
            with k.loop(panels) as offset:
                self._multiply(k, inputs, count, self.filters.at([panel + offset]), products + offset * self.tile.width)
            with self._each_patch(k, first, count) as (number, corner):
                patch = products + number * self._pitches[1]
                self._transform_back(k, patch, panels * self.tile.width)
                self._write(k, corner, patch, panel * self.tile.width, panels * self.tile.width)

    @contextmanager
    def _each_patch(self, k: Builder, first: Dim, count: Dim) -> Iterator[tuple[Value, list[Dim]]]:
        """Gives each patch's number and first output. Under dilation, neighbouring patches interleave."""
        position = Odometer(k, self._grid, first)
        with k.loop(count) as number:
            batch, *patches = position.next()
            corner = [batch]
            for patch, window, axis in zip(patches, self.windows, self.axes, strict=True):
                run, phase = unravel(patch, [1, window.dilation])
                corner.append(run * window.dilation * axis.outputs + phase)
            yield number, corner

    @contextmanager
    def _each_line(
        self, k: Builder, patch: Pointer, length: int, counts: Sequence[int], along: int
    ) -> Iterator[tuple[list[Dim], list[Pointer]]]:
        """Gives the index of each line of a patch along one axis, and where the values of its points are."""
        steps = [length * math.prod(axis.points for axis in self.axes[n + 1 :]) for n in range(len(counts))]
        with ExitStack() as loops:
            index = [
                0 if n == along or size == 1 else loops.enter_context(k.loop(size)) for n, size in enumerate(counts)
            ]
            start = patch + sum(place * step for place, step in zip(index, steps, strict=True))
            yield index, [start + point * steps[along] for point in range(self.axes[along].points)]

    @property
    def _transformed_axes(self) -> list[int]:
        return [number for number, axis in enumerate(self.axes) if axis.points > 1]

    def _transform(self, k: Builder, corner: Sequence[Dim], patch: Pointer) -> None:
        *later, first = self._transformed_axes
        length, counts = self._lengths[0], [axis.points for axis in self.axes]
        with self._each_line(k, patch, length, counts, first) as (index, line):
            self._read_line(k, corner, index, first, line)
        for along in later:
            with (
                self._each_line(k, patch, length, counts, along) as (_, line),
                k.loop(0, length, self.tile.lanes) as at,
            ):
                span = Span(k, at, self.tile.lanes)
                _store(span, line, self.axes[along].forward(k, [span.load(point) for point in line]))

    def _read_line(self, k: Builder, corner: Sequence[Dim], index: list[Dim], along: int, line: list[Pointer]) -> None:
        readers = []
        for point in range(len(line)):
            offsets = zip(corner[1:], [*index[:along], point, *index[along + 1 :]], self.windows, strict=True)
            places = [start + offset * window.dilation - window.before for start, offset, window in offsets]
            exists = reduce(Value.__and__, map(is_within, places, self.sizes))
            # A row may load what is the same for all channels at once, so it must start within the source.
            safe = [corner[0], *(k.where(exists, place, 0) for place in places)]
            readers.append((exists, Row(k, self.source, safe), self._following(self.source.views, safe)))

        def transform(span: Span) -> None:
            values = []
            for exists, read, following in readers:
                value = k.variable(k.constant(0, np.float32, span.lanes))
                with k.when(exists):
                    value.value = read(span)
                    _prefetch(span, following)
                values.append(value.value)
            _store(whole(span), line, self.axes[along].forward(k, values))

        sweep(k, 0, self.filters.shape[2], transform)

    def _following(self, views: Sequence[View], index: Sequence[Dim]) -> list[Pointer]:
        """The same rows in the next patch. The processor's own prefetcher cannot follow so many short runs."""
        ahead = self.axes[-1].outputs * self.windows[-1].dilation
        return [view.at([*index[:-1], index[-1] + ahead]) for view in views if not is_fixed(view.strides[-2], 0)]

    def _multiply(self, k: Builder, inputs: Pointer, count: Dim, panel: Pointer, products: Pointer) -> None:
        tile, (_, points, depth, width) = self.tile, self.filters.shape
        (input_pitch, product_pitch), (input_length, product_length) = self._pitches, self._lengths
        with k.loop(points) as point:
            weights = panel + point * depth * width
            prefetch = _prefetcher(k, tile, weights + max(depth * width, 1024), ceil_div(count, tile.rows))
            with k.loop(0, count, tile.rows) as first:

                def multiply(lines: int) -> None:
                    start = inputs + first * input_pitch + point * input_length
                    rows = [start + line * input_pitch for line in range(lines)]
                    sums = tile.multiply(k, rows, [(depth, 1)], weights, prefetch)
                    tile.store(sums, products + first * product_pitch + point * product_length, product_pitch)

                tile.for_each_height(k, minimum(count - first, tile.rows), math.prod(self._grid), multiply)

    def _transform_back(self, k: Builder, patch: Pointer, columns: Dim) -> None:
        counts = [axis.points for axis in self.axes]
        total = k.variable(k.constant(0, np.float32, self.tile.lanes))
        for along in self._transformed_axes:
            with (
                self._each_line(k, patch, self._lengths[1], counts, along) as (_, line),
                k.loop(0, columns, self.tile.lanes) as column,
            ):
                span = Span(k, column, self.tile.lanes)
                outputs = self.axes[along].backward(k, [span.load(point) for point in line])
                _store(span, line, outputs)
                if along == self._transformed_axes[-1]:
                    total.value += sum(outputs[1:], outputs[0])
            counts[along] = self.axes[along].outputs
        with k.when((total.value - total.value != 0).any()):
            k.fail(NOT_FINITE)

    def _write(self, k: Builder, corner: Sequence[Dim], patch: Pointer, start: Dim, count: Dim) -> None:
        maps = self.result.out.shape[-1]
        count = count if maps % self.tile.width == 0 else minimum(count, maps - start)
        with ExitStack() as loops:
            index = [corner[0]]
            point: Dim = 0
            for first, window, axis in zip(corner[1:], self.windows, self.axes, strict=True):
                output = loops.enter_context(k.loop(axis.outputs))
                index.append(first + output * window.dilation)
                loops.enter_context(k.when(index[-1] < window.output))
                point = output + point * axis.points
            row = patch + point * self._lengths[1] - start
            following = self._following(self.result.views, index)

            def read(span: Span) -> Value:
                _prefetch(span, following)
                return span.load(row)

            write_row(k, self.result, index, start, count, read)


def patch_count(window: Window, axis: ToomCook) -> Dim:
    return ceil_div(window.output, axis.outputs * window.dilation) * window.dilation


def _prefetcher(k: Builder, tile: Tile, following: Pointer, tiles: Dim) -> Callable[[], None]:
    """Fetches as many weights as some tiles read, evenly while they do."""
    ahead = k.variable(following.cast(np.uint8))
    lines = ceil_div(tile.width, 8)
    step = minimum(ceil_div(16 * tile.width // lines, tiles), 128)

    def prefetch() -> None:
        for _ in range(lines):
            k.prefetch(ahead.value, locality=2)
            ahead.value += step

    return prefetch


def _prefetch(span: Span, rows: Sequence[Pointer]) -> None:
    for row in rows:
        span.k.prefetch(row + span.column)


def _store(span: Span, line: Sequence[Pointer], values: Sequence[Value]) -> None:
    for point, value in zip(line, values, strict=False):
        span.store(point, value)
