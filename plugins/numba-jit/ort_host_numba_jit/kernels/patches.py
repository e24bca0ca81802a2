"""What the kinds of Winograd's convolution share: they go through patches, and multiply each point apart."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ort_host_numba_jit.ir.arithmetic import Integer, ceil_div, is_fixed, product, round_up
from ort_host_numba_jit.ir.steps import ByPatches
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import IndexCounter, is_within, maximum, minimum, offset_of, share, unravel
from ort_host_numba_jit.kernels.loops import Row, Strip, strip_mine, write_row
from ort_host_numba_jit.kernels.operands import Tensor
from ort_host_numba_jit.kernels.patch_transforms import OfLine, Transform, steps_of
from ort_host_numba_jit.kernels.tile_routines import Series, TileProduct
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value
from ort_host_numba_jit.llvm.builder import CACHE_LINE
from ort_host_numba_jit.llvm.objects import module_of

_PRODUCT_BYTES = 24 << 10
_FILTER_BYTES = 10 << 10  # These stay in the first-level cache while one tile after another uses them.

_Observer: TypeAlias = Callable[[Strip, Value], None]


class PatchKernel(ABC):
    """A unit transforms a chunk of the patches, and takes them through a block of the panels while they are cached."""

    def __init__(self, step: ByPatches, a: Arguments, dtype: DTypeLike, forward: OfLine, backward: OfLine) -> None:
        """`dtype` is that of the transformed patches."""
        tile, (panels, self.points, depth, _) = step.tile, map(int, step.filters.shape)
        patches, maps = product(step.patches), step.result.out.shape[-1]
        self.chunks, self.blocks = a.divide(
            [step.chunks, step.blocks], (patches + 3) * (step.filters.size // (2 * tile.lanes))
        )
        self.tile, self.axes, self.sink, self.source = tile, step.axes, a.sink(step.result), a.expression(step.source)
        self.filters, self.lanes = a.tensor(step.filters), tile.lanes * tile.dtype.itemsize // np.dtype(dtype).itemsize
        self.windows, self.sizes = [*map(a.window, step.windows)], [*map(a.argument, step.sizes)]
        self.patches, self.panels = [*map(a.argument, step.patches)], a.argument(panels)
        channels = int(step.source.views[0].shape[-1])
        self.channels, self.maps = a.row_length(channels), a.row_length(maps)
        self.panel_size = a.argument(depth * tile.width)
        most_patches = step.most_tiles_per_chunk * tile.rows
        group = max(min(_PRODUCT_BYTES // (most_patches * self.points * tile.width * tile.dtype.itemsize), panels), 1)
        self.group = a.argument(group)
        """How many panels are multiplied before they are transformed back."""
        lengths, types = (round_up(channels, self.lanes), group * tile.width), (np.dtype(dtype), tile.dtype)
        self.lengths = [*map(a.argument, lengths)]
        """How many values are kept for each point of a patch, before and after the multiplication."""
        # One more cache line keeps the rows of a tile in different sets.
        pitches = [
            self.points * length + CACHE_LINE // own.itemsize for length, own in zip(lengths, types, strict=True)
        ]
        self.pitches = [*map(a.argument, pitches)]
        self.inputs, self.products = (a.local(own, most_patches * n) for own, n in zip(types, pitches, strict=True))
        self.points_at_once = a.argument(max(_FILTER_BYTES // (depth * tile.width * tile.dtype.itemsize), 1))
        self.by_point = TileProduct(a, tile, patches, [(depth, 1)], tile.dtype, prefetches=True)
        ways = Transform(forward, self.axes, types[0], self.lanes), Transform(backward, self.axes, types[1], tile.lanes)
        self.transforms = a.table([module_of(way, a.target) for way in ways])

    @abstractmethod
    def _prepare(self, k: Builder, number: Value, corner: Sequence[Index], patch: Pointer) -> None:
        """Reads a patch, and transforms it."""

    @abstractmethod
    def _finish(self, k: Builder, number: Value, panel: Index, panels: Index, patch: Pointer) -> None:
        """Turns the products of a patch with some panels into its outputs."""

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        (chunk, block), total, inputs, products = unit, product(self.patches), self.inputs, self.products
        first, last = (tile * self.tile.rows for tile in share(chunk, self.chunks, ceil_div(total, self.tile.rows)))
        count = minimum(last, total) - first
        with self._each_patch(k, first, count) as (number, corner):
            self._prepare(k, number, corner, inputs + number * self.pitches[0])
        first_panel, last_panel = share(block, self.blocks, self.panels)
        with k.loop(first_panel, last_panel, self.group) as panel:
            panels = minimum(last_panel - panel, self.group)
            with k.loop(panels) as offset:
                self._multiply(k, inputs, count, self.filters.at([panel + offset]), products + offset * self.tile.width)
            with self._each_patch(k, first, count) as (number, corner):
                patch = products + number * self.pitches[1]
                self._finish(k, number, panel, panels, patch)
                self._write(k, corner, patch, panel * self.tile.width, panels * self.tile.width)

    @contextmanager
    def _each_patch(self, k: Builder, first: Index, count: Index) -> Iterator[tuple[Value, list[Index]]]:
        """Gives each patch's number and first output. Under dilation, neighbouring patches interleave."""
        position = IndexCounter(k, self.patches, first)
        with k.loop(count) as number:
            batch, *patches = position.next()
            corner: list[Index] = [batch]
            for patch, window, axis in zip(patches, self.windows, self.axes, strict=True):
                run, phase = unravel(patch, [1, window.dilation])
                corner.append(run * window.dilation * axis.outputs + phase)
            yield number, corner

    def _steps(self, length: int | Integer) -> list[int | Integer]:
        return steps_of(self.axes, length)

    def _copy(
        self,
        k: Builder,
        corner: Sequence[Index],
        index: Sequence[Index],
        patch: Pointer,
        see: _Observer = lambda *_: None,
    ) -> None:
        """Copies one position of a patch, or zeros if it lies outside."""
        offsets = zip(corner[1:], index, self.windows, strict=True)
        places = [start + offset * window.dilation - window.before for start, offset, window in offsets]
        row = patch + offset_of(index, self._steps(self.lengths[0]))
        with k.when(reduce(Value.__and__, map(is_within, places, self.sizes))):
            read = Row(k, self.source, [corner[0], *places])
            following = self._following(self.source.tensors, [corner[0], *places])

            def copy(strip: Strip) -> None:
                value = strip.only(read(strip), 0)
                strip.prefetch(following)
                strip.whole.store(row, value)
                see(strip, value)

            strip_mine(k, 0, self.channels, copy, self.lanes)
        with k.otherwise(), k.loop(0, self.lengths[0], self.lanes) as column:
            (row + column).store(k.constant(0, row.dtype, self.lanes))

    def _transform(self, k: Builder, patch: Pointer) -> None:
        Transform.call(k, self.transforms[0], patch, self.lengths[0], self.lengths[0])

    def _transform_back(self, k: Builder, patch: Pointer, panels: Index) -> None:
        Transform.call(k, self.transforms[1], patch, self.lengths[1], panels * self.tile.width)

    def _following(self, tensors: Sequence[Tensor], index: Sequence[Index]) -> list[Pointer]:
        """The same rows in the next patch. The processor's own prefetcher cannot follow so many short runs."""
        ahead = self.axes[-1].outputs * self.windows[-1].dilation
        return [each.at([*index[:-1], index[-1] + ahead]) for each in tensors if not is_fixed(each.strides[-2], 0)]

    def _multiply(self, k: Builder, inputs: Pointer, count: Index, panel: Pointer, products: Pointer) -> None:
        rows, size = self.tile.rows, self.panel_size
        (input_pitch, product_pitch), (input_length, product_length) = self.pitches, self.lengths
        tiles, row_step = ceil_div(count, rows), input_length // (self.lanes // self.tile.lanes)
        with k.loop(0, self.points, self.points_at_once) as point:
            weights, points = panel + point * size, minimum(self.points - point, self.points_at_once)
            self.by_point.prefetch(weights + maximum(points * size, 1024), tiles)
            with k.loop(0, count, rows) as first:
                start = inputs + first * input_pitch + point * input_length
                out = products + first * product_pitch + point * product_length
                height, series = minimum(count - first, rows), Series(points, size, row_step, product_length)
                self.by_point(k, height, lambda line: start + line * input_pitch, weights, out, product_pitch, series)

    def _write(self, k: Builder, corner: Sequence[Index], patch: Pointer, start: Index, count: Index) -> None:
        count = minimum(count, self.maps - start)
        with ExitStack() as loops:
            index = [corner[0]]
            point: Index = 0
            for first, window, axis in zip(corner[1:], self.windows, self.axes, strict=True):
                output = loops.enter_context(k.loop(axis.outputs))
                index.append(first + output * window.dilation)
                loops.enter_context(k.when(index[-1] < window.output))
                point = output + point * axis.points
            row = patch + point * self.lengths[1] - start
            following = self._following(self.sink.tensors, index)

            def read(strip: Strip) -> Value:
                strip.prefetch(following)
                return strip.load(row)

            write_row(k, self.sink, index, start, count, read)
