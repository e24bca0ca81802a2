"""One loop over any number of element-wise operations. A copy is the shortest of them."""

import math
from dataclasses import dataclass, replace

from ort_host_numba_jit.native import Builder, Target, Value
from ort_host_numba_jit.steps.loops import Odometer, share, unravel, write_row
from ort_host_numba_jit.steps.step import FusingStep, Step
from ort_host_numba_jit.steps.transposing import TransposingMap
from ort_host_numba_jit.tensors.formulas import Result
from ort_host_numba_jit.tensors.sizes import Dim, ceil_div, hint, is_fixed, minimum
from ort_host_numba_jit.tensors.views import View, merge_axes

_ELEMENTS_PER_UNIT = 4096


@dataclass(frozen=True, eq=False)
class Map(FusingStep):
    """Its formula has no `Computed` term."""

    @property
    def _grid(self) -> tuple[Dim, Dim]:
        """Into how many parts the rows, and each row, are divided."""
        *rows, columns = self.result.out.shape
        row_parts = minimum(math.prod(rows), ceil_div(self.result.out.size, _ELEMENTS_PER_UNIT))
        return row_parts, ceil_div(columns, _ELEMENTS_PER_UNIT)

    @property
    def units(self) -> Dim:
        return math.prod(self._grid)

    @property
    def cycles(self) -> Dim:
        return self.result.out.size * (2 + len(self.result.formula.terms)) // 8

    def finish(self, target: Target, threads: int) -> Step:
        views = merge_axes([view.transpose(self.result.out.order) for view in self.result.views])
        result = self.result.with_views([view if view.rank else view.insert(0) for view in views])
        if transposing := TransposingMap.of(result, target):
            return replace(transposing, nodes=self.nodes)
        return replace(self, result=_with_long_rows(result, target))

    def emit(self, k: Builder, unit: Value) -> None:
        *rows, columns = self.result.out.shape
        row_parts, column_parts = self._grid
        row_part, column_part = unravel(unit, [row_parts, column_parts])
        first, last = share(row_part, row_parts, math.prod(rows))
        start = column_part * _ELEMENTS_PER_UNIT
        count = columns if is_fixed(column_parts, 1) else minimum(columns - start, _ELEMENTS_PER_UNIT)
        position = Odometer(k, rows, first)
        with k.loop(first, last):
            write_row(k, self.result, position.next(), start, count)


def _with_long_rows(result: Result, target: Target) -> Result:
    """Copying rows that fill little of a vector is slower than copying element by element along a longer axis."""
    long = [axis for axis, size in enumerate(result.out.shape) if hint(size) >= 2 * target.lanes]
    columns = result.out.shape[-1]
    if not (long and result.formula.is_plain and is_fixed(columns) and 2 * columns <= target.lanes):
        return result
    return result.with_views([view.move_to_end(long[-1:]) for view in result.views])


@dataclass(frozen=True, eq=False)
class Count(FusingStep):
    """0, 1, 2 and so on."""

    def emit(self, k: Builder, unit: Value) -> None:
        write_row(
            k, self.result, [], 0, self.result.out.size, lambda span: k.iota(span.lanes, unit.dtype) + span.column
        )


@dataclass(frozen=True, eq=False)
class WriteSizes(Step):
    """Stores the results of shape arithmetic, where they are needed as a tensor."""

    out: View
    sizes: tuple[Dim, ...]

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.out,)

    def emit(self, k: Builder, unit: Value) -> None:
        for position, size in enumerate(self.sizes):
            self.out.at([])[position] = size.astype(self.out.dtype)
