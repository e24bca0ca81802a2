"""What the kinds of Winograd's convolution share: they go through patches, and multiply each point apart."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from ort_host_numba_jit.ir.arithmetic import product, round_up
from ort_host_numba_jit.ir.steps import ByPatches
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import (
    IndexCounter,
    how_many,
    maximum,
    minimum,
    quotient,
    share,
    unravel,
)
from ort_host_numba_jit.kernels.parts import PartCall
from ort_host_numba_jit.kernels.patch_copies import PatchReader, PatchWriter
from ort_host_numba_jit.kernels.patch_transforms import OfLine, Transform
from ort_host_numba_jit.kernels.tile_routines import Series, TileProduct
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value
from ort_host_numba_jit.llvm.builder import CACHE_LINE
from ort_host_numba_jit.llvm.objects import module_of

_PRODUCT_BYTES = 24 << 10
_FILTER_BYTES = 10 << 10  # These stay in the first-level cache while one tile after another uses them.


class PatchKernel(ABC):
    """A unit transforms a chunk of the patches, and takes them through a block of the panels while they are cached.

    Its innermost loops are routines and parts, so one kernel serves all convolutions with as many axes.
    """

    def __init__(self, step: ByPatches, a: Arguments, dtype: DTypeLike, forward: OfLine, backward: OfLine) -> None:
        """`dtype` is that of the transformed patches."""
        tile, (panels, points, depth, _) = step.tile, map(int, step.filters.shape)
        patches, types = product(step.patches), (np.dtype(dtype), tile.dtype)
        a.divide([step.chunks * step.blocks], (patches + 3) * (step.filters.size // (2 * tile.lanes)))
        self.chunks, self.blocks = a.argument(step.chunks), a.argument(step.blocks)
        self.rows, self.width = a.argument(tile.rows), a.argument(tile.width)
        self.patches, self.panels = [*map(a.argument, step.patches)], a.argument(panels)
        self.dilations = [a.argument(window.dilation) for window in step.windows]
        self.outputs, self.points = [a.argument(axis.outputs) for axis in step.axes], a.argument(points)
        self.filters = a.tensor(step.filters)
        self.panel_size, self.per_lane = a.argument(depth * tile.width), types[1].itemsize // types[0].itemsize
        most_patches, lanes = step.most_tiles_per_chunk * tile.rows, tile.lanes * self.per_lane
        group = max(min(_PRODUCT_BYTES // (most_patches * points * tile.width * tile.dtype.itemsize), panels), 1)
        self.group = a.argument(group)
        """How many panels are multiplied before they are transformed back."""
        lengths = round_up(int(step.source.views[0].shape[-1]), lanes), group * tile.width
        self.lengths = [*map(a.argument, lengths)]
        """How many values are kept for each point of a patch, before and after the multiplication."""
        # One more cache line keeps the rows of a tile in different sets.
        pitches = [points * length + CACHE_LINE // own.itemsize for length, own in zip(lengths, types, strict=True)]
        self.pitches = [*map(a.argument, pitches)]
        self.inputs, self.products = (a.local(own, most_patches * n) for own, n in zip(types, pitches, strict=True))
        self.points_at_once = a.argument(max(_FILTER_BYTES // (depth * tile.width * tile.dtype.itemsize), 1))
        self.by_point = TileProduct(a, tile, patches, [(depth, 1)], tile.dtype, prefetches=True)
        ways = Transform(forward, step.axes, types[0], lanes), Transform(backward, step.axes, types[1], tile.lanes)
        self.transforms = a.table([module_of(way, a.target) for way in ways])
        self.read = PartCall(a, partial(PatchReader, step, types[0], lanes))
        self.write = PartCall(a, partial(PatchWriter, step, lengths[1]))

    @abstractmethod
    def _prepare(self, k: Builder, number: Value, corner: Sequence[Index], patch: Pointer) -> None:
        """Reads a patch, and transforms it."""

    @abstractmethod
    def _finish(self, k: Builder, number: Value, panel: Index, panels: Index, patch: Pointer) -> None:
        """Turns the products of a patch with some panels into its outputs."""

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        (chunk, block), total = unravel(unit[0], [self.chunks, self.blocks]), product(self.patches)
        first, last = (tile * self.rows for tile in share(chunk, self.chunks, how_many(total, self.rows)))
        count = minimum(last, total) - first
        with self._each_patch(k, first, count) as (number, corner):
            self._prepare(k, number, corner, self.inputs + number * self.pitches[0])
        first_panel, last_panel = share(block, self.blocks, self.panels)
        with k.loop(first_panel, last_panel, self.group) as panel:
            panels = minimum(last_panel - panel, self.group)
            with k.loop(panels) as offset:
                self._multiply(k, count, self.filters.at([panel + offset]), self.products + offset * self.width)
            with self._each_patch(k, first, count) as (number, corner):
                patch = self.products + number * self.pitches[1]
                self._finish(k, number, panel, panels, patch)
                self.write(k, patch.address(), panel * self.width, panels * self.width, *corner)

    @contextmanager
    def _each_patch(self, k: Builder, first: Index, count: Index) -> Iterator[tuple[Value, list[Index]]]:
        """Gives each patch's number and first output. Under dilation, neighbouring patches interleave."""
        position = IndexCounter(k, self.patches, first)
        with k.loop(count) as number:
            batch, *patches = position.next()
            corner: list[Index] = [batch]
            for patch, dilation, outputs in zip(patches, self.dilations, self.outputs, strict=True):
                run, phase = unravel(patch, [1, dilation])
                corner.append(run * dilation * outputs + phase)
            yield number, corner

    def _transform(self, k: Builder, patch: Pointer) -> None:
        Transform.call(k, self.transforms[0], patch, self.lengths[0], self.lengths[0])

    def _transform_back(self, k: Builder, patch: Pointer, panels: Index) -> None:
        Transform.call(k, self.transforms[1], patch, self.lengths[1], panels * self.width)

    def _multiply(self, k: Builder, count: Index, panel: Pointer, products: Pointer) -> None:
        rows, size = self.rows, self.panel_size
        (input_pitch, product_pitch), (input_length, product_length) = self.pitches, self.lengths
        row_step = quotient(input_length, self.per_lane)
        with k.loop(0, self.points, self.points_at_once) as point:
            weights, points = panel + point * size, minimum(self.points - point, self.points_at_once)
            self.by_point.prefetch(weights + maximum(points * size, 1024), count)
            with k.loop(0, count, rows) as first:
                start = self.inputs + first * input_pitch + point * input_length
                out = products + first * product_pitch + point * product_length
                height, series = minimum(count - first, rows), Series(points, size, row_step, product_length)
                self.by_point(k, height, lambda line: start + line * input_pitch, weights, out, product_pitch, series)
