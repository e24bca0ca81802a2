"""Kernels that compute each element by itself."""

from collections.abc import Sequence

import numpy as np

from ort_host_numba_jit.ir import sizes
from ort_host_numba_jit.ir.arithmetic import ceil_div, is_fixed, product
from ort_host_numba_jit.ir.formulas import Apply, Formula
from ort_host_numba_jit.ir.steps import Border, Count, Map, WriteSizes
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import IndexCounter, minimum, share
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import write_row
from ort_host_numba_jit.kernels.operands import Sink
from ort_host_numba_jit.kernels.transcendentals import TRANSCENDENTALS
from ort_host_numba_jit.llvm import Builder, Index

_ELEMENTS_PER_UNIT = 4096
_SLOW_OPERATIONS = {"power", "remainder", "floor_remainder"}


def eighths_of_a_cycle(formula: Formula) -> int:
    """About what it costs for each element."""
    return sum(100 if isinstance(term, Apply) and _is_slow(term) else 1 for term in formula.terms)


def _is_slow(term: Apply) -> bool:
    """Whether it takes the lanes one by one."""
    return term.operation in _SLOW_OPERATIONS or (term.operation in TRANSCENDENTALS and term.dtype == np.float64)


@emits(Map)
class MapKernel:
    """A unit is a part of the rows, and a part of each of them."""

    def __init__(self, step: Map, a: Arguments) -> None:
        out = step.result.out
        *rows, columns = out.shape
        row_parts = sizes.minimum(product(rows), ceil_div(out.size, _ELEMENTS_PER_UNIT))
        # Rows that lie between one another are written by one thread, while they are in its cache.
        self.order = 1 if is_fixed(out.strides[-1], 1) else -1
        grid = [row_parts, ceil_div(columns, _ELEMENTS_PER_UNIT)][:: self.order]
        cycles = out.size * (2 + eighths_of_a_cycle(step.result.formula)) // 8
        self.row_parts, self.column_parts = a.divide(grid, cycles)[:: self.order]
        self.rows, self.columns, self.sink = a.sizes(rows), a.row_length(columns), a.sink(step.result)

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        row_part, column_part = unit[:: self.order]
        first, last = share(row_part, self.row_parts, product(self.rows))
        start = column_part * _ELEMENTS_PER_UNIT
        count = self.columns if is_fixed(self.column_parts, 1) else minimum(self.columns - start, _ELEMENTS_PER_UNIT)
        position = IndexCounter(k, self.rows, first)
        with k.loop(first, last):
            write_row(k, self.sink, position.next(), start, count)


@emits(Count)
class CountKernel:
    def __init__(self, step: Count, a: Arguments) -> None:
        count = step.result.out.size
        a.divide([], count * eighths_of_a_cycle(step.result.formula) // 8)
        self.count, self.sink = a.row_length(count), a.sink(step.result)

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        write_row(k, self.sink, [], 0, self.count, lambda strip: k.iota(strip.lanes, np.int64) + strip.column)


@emits(WriteSizes)
class WriteSizesKernel:
    def __init__(self, step: WriteSizes, a: Arguments) -> None:
        self.out, self.sizes = a.tensor(step.out.insert(0)), [*map(a.argument, step.sizes)]

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        for position, size in enumerate(self.sizes):
            dtype = self.out.dtype
            self.out.start[position] = (
                size.astype(np.int32).bitcast(dtype) if dtype == np.float32 else size.astype(dtype)
            )


@emits(Border)
class BorderKernel:
    def __init__(self, step: Border, a: Arguments) -> None:
        a.divide([], sum(stripes.count * stripes.length for stripes in step.stripes) // 8)
        self.sink = Sink(a.tensor(step.out), a.expression(step.value))
        self.stripes = [[*map(a.argument, (s.start, s.count, s.period, s.length))] for s in step.stripes]

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        for start, count, period, length in self.stripes:
            with k.loop(count) as number:
                write_row(k, self.sink, [], start + number * period, length)
