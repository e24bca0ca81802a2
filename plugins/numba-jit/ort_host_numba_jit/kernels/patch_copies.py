"""How a patch of Winograd's convolution is read from the source, and its outputs are written to the result."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce

import numpy as np

from ort_host.sdk import DType
from ort_host_numba_jit.ir.arithmetic import is_fixed, round_up
from ort_host_numba_jit.ir.steps import ByPatches, Winograd
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import is_within, minimum
from ort_host_numba_jit.kernels.loops import Row, Strip, strip_mine, write_row
from ort_host_numba_jit.kernels.operands import Tensor
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value


class _PatchCopier:
    def __init__(self, step: ByPatches, a: Arguments) -> None:
        self.windows = [*map(a.window, step.windows)]
        self.points = [a.argument(axis.points) for axis in step.axes]
        self.outputs = [a.argument(axis.outputs) for axis in step.axes]

    def _corner(self, given: Pointer) -> list[Value]:
        """The batch and the place of a patch's first output."""
        return [given[axis] for axis in range(1 + len(self.windows))]

    def _following(self, tensors: Sequence[Tensor], index: Sequence[Index]) -> list[Pointer]:
        """The same rows in the next patch. The processor's own prefetcher cannot follow so many short runs."""
        ahead = self.outputs[-1] * self.windows[-1].dilation
        return [each.at([*index[:-1], index[-1] + ahead]) for each in tensors if not is_fixed(each.strides[-2], 0)]


class PatchReader(_PatchCopier):
    """Is given the patch, where a float `Winograd` wants the size of each position, and the corner."""

    def __init__(self, step: ByPatches, dtype: DType, lanes: int, a: Arguments) -> None:
        super().__init__(step, a)
        channels = int(step.source.views[0].shape[-1])
        self.source, self.sizes = a.expression(step.source), [*map(a.argument, step.sizes)]
        self.dtype, self.lanes = dtype, lanes
        self.channels, self.length = a.row_length(channels), a.argument(round_up(channels, lanes))
        self.importances = a.tensor(step.importances) if isinstance(step, Winograd) else None

    def emit(self, k: Builder, given: Pointer) -> None:
        row, size = k.variable(k.pointer_at(given[0], self.dtype)), k.variable(k.pointer_at(given[1], np.float32))
        batch, *corner = self._corner(given + 2)
        with k.loops(self.points) as index:
            offsets = zip(corner, index, self.windows, strict=True)
            places = [start + offset * window.dilation - window.before for start, offset, window in offsets]
            squares = self._copy(k, [batch, *places], row.value)
            if self.importances:
                size.value.store(squares.sum())
            row.value += self.length
            size.value += 1

    def _copy(self, k: Builder, index: Sequence[Index], row: Pointer) -> Value:
        """One position, or zeros if it lies outside."""
        squares = k.variable(k.constant(0, np.float32, self.lanes))
        with k.when(reduce(Value.__and__, map(is_within, index[1:], self.sizes))):
            read, following = Row(k, self.source, index), self._following(self.source.tensors, index)

            def copy(strip: Strip) -> None:
                value = strip.only(read(strip), 0)
                strip.prefetch(following)
                strip.whole.store(row, value)
                if self.importances:
                    value *= strip.load(self.importances.at([]))
                    squares.value = k.fma(value, value, squares.value)

            strip_mine(k, 0, self.channels, copy, self.lanes)
        with k.otherwise(), k.loop(0, self.length, self.lanes) as column:
            (row + column).store(k.constant(0, self.dtype, self.lanes))
        return squares.value


class PatchWriter(_PatchCopier):
    """Is given the patch, the first of its maps, how many it has, and the corner. Each point has room for `length`."""

    def __init__(self, step: ByPatches, length: int, a: Arguments) -> None:
        super().__init__(step, a)
        self.sink, self.maps = a.sink(step.result), a.row_length(step.result.out.shape[-1])
        self.dtype, self.lanes, self.length = step.tile.dtype, step.tile.lanes, a.argument(length)

    def emit(self, k: Builder, given: Pointer) -> None:
        patch, start, count = k.pointer_at(given[0], self.dtype), given[1], given[2]
        start.factor = count.factor = self.lanes
        batch, *corner = self._corner(given + 3)
        with ExitStack() as loops:
            index = [batch]
            point: Index = 0
            for first, window, points, outputs in zip(corner, self.windows, self.points, self.outputs, strict=True):
                output = loops.enter_context(k.loop(outputs))
                index.append(first + output * window.dilation)
                loops.enter_context(k.when(index[-1] < window.output))
                point = output + point * points
            row, following = patch + point * self.length - start, self._following(self.sink.tensors, index)

            def read(strip: Strip) -> Value:
                strip.prefetch(following)
                return strip.load(row)

            write_row(k, self.sink, index, start, minimum(count, self.maps - start), read)
