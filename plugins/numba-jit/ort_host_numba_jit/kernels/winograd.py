"""Winograd's convolution in floats, for the patches whose rounding errors stay small."""

import math
from collections.abc import Sequence

import numpy as np

from ort_host_numba_jit.ir.arithmetic import ceil_div, round_up
from ort_host_numba_jit.ir.steps import Winograd
from ort_host_numba_jit.kernels import toom_cook
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import how_many, maximum, minimum, offset_of
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Strip, strip_mine
from ort_host_numba_jit.kernels.patch_transforms import steps_of
from ort_host_numba_jit.kernels.patches import PatchKernel
from ort_host_numba_jit.kernels.tile_routines import Series, TileProduct
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value

_MOST_CONTRAST = 64  # Of a patch's largest position against the average one of each window.
_SAFE_SIZES = (2.0**-100, 2.0**100)  # Within these, no transform overflows or underflows.


@emits(Winograd)
class WinogradKernel(PatchKernel):
    def __init__(self, step: Winograd, a: Arguments) -> None:
        super().__init__(step, a, np.float32, toom_cook.forward, toom_cook.backward)
        tile, channels, outputs = step.tile, int(step.filters.shape[2]), step.axes[-1].outputs
        taps, plain = [axis.taps for axis in step.axes], step.plain_filters
        self.plain_filters = a.tensor(plain)
        self.is_transformed = a.local(bool, step.most_tiles_per_chunk * tile.rows)
        self.span = max(1 << (outputs - 1).bit_length(), 8)
        """The lanes that hold a row of a patch's outputs."""
        self.sizes = a.local(np.float32, step.filters.shape[1] + self.span)
        """Of each position of a patch."""
        self.taps, self.steps = [*map(a.argument, taps)], [*map(a.argument, steps_of(step.axes, 1))]
        self.ends = [a.argument(window.output) for window in step.windows]
        self.least_share = a.number(math.prod(taps) / _MOST_CONTRAST, np.float32)
        height = ceil_div(outputs, ceil_div(outputs, tile.rows))
        self.height = a.argument(height)
        """How many neighbouring outputs are multiplied directly at a time."""
        depth = [*zip(taps, steps_of(step.axes, round_up(channels, tile.lanes)), strict=True), (channels, 1)]
        self.directly = TileProduct(a, tile, height, depth, plain.buffer.dtype, is_rare=True)

    def _prepare(self, k: Builder, number: Value, corner: Sequence[Index], patch: Pointer) -> None:
        self.read(k, patch.address(), self.sizes.address(), *corner)
        self.is_transformed[number] = is_even = self._is_even(k, corner, patch)
        with k.when(is_even):
            self._transform(k, patch)

    def _finish(self, k: Builder, number: Value, panel: Index, panels: Index, patch: Pointer) -> None:
        with k.when(self.is_transformed[number]):
            self._transform_back(k, patch, panels)
        with k.otherwise():
            self._multiply_directly(k, self.inputs + number * self.pitches[0], panel, panels, patch)

    def _largest_size(self, k: Builder) -> Value:
        """Compared as integers, among which NaN is the largest."""
        largest = k.variable(k.constant(0, np.uint32, k.target.lanes))

        def compare(strip: Strip) -> None:
            largest.value = k.maximum(largest.value, strip.load(self.sizes).bitcast(np.uint32))

        strip_mine(k, 0, self.points, compare)
        return largest.value.max().bitcast(np.float32)

    def _is_even(self, k: Builder, corner: Sequence[Index], patch: Pointer) -> Value:
        """Whether the rounding errors of a patch are small beside the window of each of its outputs."""
        largest, lanes = self._largest_size(k), k.target.lanes
        is_even = k.variable((largest == 0) | ((largest > _SAFE_SIZES[0]) & (largest < _SAFE_SIZES[1])))
        with k.when(largest == 0), k.loop(0, self.points * self.lengths[0], lanes) as position:
            is_even.value &= ((patch + position).load(lanes) == 0).all()  # Squares may have underflowed.
        counts = [
            minimum(how_many(maximum(end - first, 0), dilation), outputs)
            for first, end, dilation, outputs in zip(corner[1:], self.ends, self.dilations, self.outputs, strict=True)
        ]
        with k.loops(counts[:-1]) as index:
            row, sums = self.sizes + offset_of(index, self.steps), k.variable(k.constant(0, np.float32, self.span))
            with k.loops(self.taps) as tap:
                sums.value += (row + offset_of(tap, self.steps)).load(self.span)
            is_even.value &= ~((sums.value < largest * self.least_share) & k.first_lanes(counts[-1], self.span)).any()
        verdict: Value = is_even.value
        return verdict

    def _multiply_directly(self, k: Builder, inputs: Pointer, first: Index, panels: Index, patch: Pointer) -> None:
        """From a patch that was not transformed, to where `_transform_back` would leave its outputs."""
        (reading, writing), outputs = self.lengths, self.outputs[-1]
        weights, series = self.plain_filters.at([first]), Series(panels, self.plain_filters.strides[0], 0, self.width)
        with k.loops(self.outputs[:-1]) as index, k.loop(0, outputs, self.height) as top:
            point = offset_of(index, self.steps) + minimum(top, outputs - self.height)
            out = patch + point * writing
            self.directly(k, self.height, lambda line: inputs + (point + line) * reading, weights, out, writing, series)
