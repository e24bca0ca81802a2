"""Winograd's convolution in floats, for the patches whose rounding errors stay small."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ort_host_numba_jit.ir.arithmetic import ceil_div, round_up
from ort_host_numba_jit.ir.steps import Winograd
from ort_host_numba_jit.kernels import toom_cook
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import minimum, offset_of
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Strip
from ort_host_numba_jit.kernels.patches import PatchKernel
from ort_host_numba_jit.kernels.tile_routines import Series, TileProduct
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value

_MOST_CONTRAST = 64  # Of a patch's largest position against the average one of each window.
_SAFE_SIZES = (2.0**-100, 2.0**100)  # Within these, no transform overflows or underflows.


@emits(Winograd)
class WinogradKernel(PatchKernel):
    def __init__(self, step: Winograd, a: Arguments) -> None:
        super().__init__(step, a, np.float32, toom_cook.forward, toom_cook.backward)
        tile, channels, outputs = step.tile, int(step.filters.shape[2]), self.axes[-1].outputs
        self.plain_filters, self.importances = a.tensor(step.plain_filters), a.tensor(step.importances)
        self.is_transformed = a.local(bool, step.most_tiles_per_chunk * tile.rows)
        taps = zip((axis.taps for axis in self.axes), self._steps(round_up(channels, tile.lanes)), strict=True)
        self.height = ceil_div(outputs, ceil_div(outputs, tile.rows))
        """How many neighbouring outputs are multiplied directly at a time."""
        self.directly = TileProduct(a, tile, self.height, [*taps, (channels, 1)], step.plain_filters.buffer.dtype)

    def _prepare(self, k: Builder, number: Value, corner: Sequence[Index], patch: Pointer) -> None:
        self.is_transformed[number] = is_even = self._is_even(k, corner, patch, *self._read(k, corner, patch))
        with k.when(is_even):
            self._transform(k, patch)

    def _finish(self, k: Builder, number: Value, panel: Index, panels: Index, patch: Pointer) -> None:
        with k.when(self.is_transformed[number]):
            self._transform_back(k, patch, panels)
        with k.otherwise():
            self._multiply_directly(k, self.inputs + number * self.pitches[0], panel, panels, patch)

    def _read(self, k: Builder, corner: Sequence[Index], patch: Pointer) -> tuple[Pointer, Value]:
        """Copies a patch. Gives the size of each position, and the largest."""
        sizes, largest = k.stack(np.float32, self.points + 16), k.variable(0.0)
        with k.loops([axis.points for axis in self.axes]) as index:
            total = k.variable(k.constant(0, np.float32, self.lanes))

            def add_square(strip: Strip, value: Value) -> None:
                value *= strip.load(self.importances.at([]))
                total.value = k.fma(value, value, total.value)

            self._copy(k, corner, index, patch, add_square)
            sizes[offset_of(index, self._steps(1))] = size = total.value.sum()
            largest.value = k.maximum(largest.value.bitcast(np.uint32), size.bitcast(np.uint32)).bitcast(np.float32)
        return sizes, largest.value

    def _is_even(self, k: Builder, corner: Sequence[Index], patch: Pointer, sizes: Pointer, largest: Value) -> Value:
        """Whether the rounding errors of a patch are small beside the window of each of its outputs."""
        lanes = 1 << (self.axes[-1].outputs - 1).bit_length()
        least = largest * (math.prod(axis.taps for axis in self.axes) / _MOST_CONTRAST)
        is_even = k.variable((largest == 0) | ((largest > _SAFE_SIZES[0]) & (largest < _SAFE_SIZES[1])))
        with k.when(largest == 0), k.loop(0, self.points * self.lengths[0], self.tile.lanes) as position:
            is_even.value &= ((patch + position).load(self.tile.lanes) == 0).all()  # Squares may have underflowed.
        counts = [
            minimum(ceil_div(window.output - first, window.dilation), axis.outputs)
            for first, window, axis in zip(corner[1:], self.windows, self.axes, strict=True)
        ]
        with k.loops(counts[:-1]) as index:
            steps = self._steps(1)
            taps = itertools.product(*(range(axis.taps) for axis in self.axes))
            first, *others = ((sizes + offset_of(index, steps) + offset_of(tap, steps)).load(lanes) for tap in taps)
            is_even.value &= ~((sum(others, first) < least) & k.first_lanes(counts[-1], lanes)).any()
        verdict: Value = is_even.value
        return verdict

    def _multiply_directly(self, k: Builder, inputs: Pointer, first: Index, panels: Index, patch: Pointer) -> None:
        """From a patch that was not transformed, to where `_transform_back` would leave its outputs."""
        (reading, writing), outputs = map(self._steps, self.lengths), self.axes[-1].outputs
        weights, size = self.plain_filters.at([first]), self.plain_filters.strides[0]
        with k.loops([axis.outputs for axis in self.axes[:-1]]) as index, k.loop(0, outputs, self.height) as top:
            place = [*index, minimum(top, outputs - self.height)]
            start, out = inputs + offset_of(place, reading), patch + offset_of(place, writing)
            self.directly(
                k,
                self.height,
                lambda line: start + line * reading[-1],
                weights,
                out,
                writing[-1],
                Series(panels, size, 0, self.tile.width),
            )
