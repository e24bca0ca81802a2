"""A product with too few columns to fill a vector. Its vectors run along the depth, and then along the rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ort_host_numba_jit.native import Builder, Pointer, Target, Value
from ort_host_numba_jit.steps.loops import Span, sweep, unravel, write_row
from ort_host_numba_jit.steps.step import FusingStep
from ort_host_numba_jit.tensors.sizes import Dim, ceil_div, minimum
from ort_host_numba_jit.tensors.views import View, merge_axes

_ROWS_PER_UNIT = 256


@dataclass(frozen=True, eq=False)
class Dots(FusingStep):
    """`left` is [batch..., rows, depth...], and `right` is [batch..., columns, depth...].

    The result is [batch..., rows * columns], so that its epilogue works on whole vectors.
    """

    left: View
    right: View

    @property
    def _sizes(self) -> tuple[Dim, int]:
        """How many rows and columns there are."""
        axis = self.result.out.rank - 1
        return self.left.shape[axis], self.right.shape[axis]

    @property
    def _grid(self) -> list[Dim]:
        return [*self.result.out.shape[:-1], ceil_div(self._sizes[0], _ROWS_PER_UNIT)]

    @property
    def units(self) -> Dim:
        return math.prod(self._grid)

    @property
    def cycles(self) -> Dim:
        return self.left.size * self._sizes[1] // 8 + 4 * self.result.out.size

    @property
    def local_bytes(self) -> Dim:
        return 4 * _ROWS_PER_UNIT * self._sizes[1]

    def finish(self, target: Target, threads: int) -> Self:
        kept = self.result.out.rank
        left, right = (
            view if view.rank > kept else view.insert(kept) for view in merge_axes([self.left, self.right], kept)
        )
        return replace(self, left=left, right=right)

    def emit(self, k: Builder, unit: Value) -> None:
        (rows, columns), lanes = self._sizes, k.target.lanes
        *batch, part = unravel(unit, self._grid)
        start, totals = part * _ROWS_PER_UNIT, k.local(np.float32)
        count = minimum(rows - start, _ROWS_PER_UNIT)
        with k.loop(0, count, lanes) as first:
            # Rows past the last repeat it.
            starts = [self.left.at([*batch, minimum(start + first + lane, rows - 1)]) for lane in range(lanes)]
            with k.loop(columns) as column:
                sums = self._multiply(k, starts, self.right.at([*batch, column]))
                if columns == 1:
                    (totals + first).store(sums)
                else:
                    for lane in range(lanes):
                        totals[(first + lane) * columns + column] = sums.lane(lane)
        row = totals - start * columns
        write_row(k, self.result, batch, start * columns, count * columns, lambda span: span.load(row))

    def _multiply(self, k: Builder, rows: Sequence[Pointer], column: Pointer) -> Value:
        """A lane for each of the rows."""
        sums = [k.variable(k.constant(0, np.float32, len(rows))) for _ in rows]
        kept = self.result.out.rank
        with k.loops(self.left.shape[kept:-1]) as index:
            left, right = (
                sum(place * stride for place, stride in zip(index, view.strides[kept:], strict=False))
                for view in (self.left, self.right)
            )

            def accumulate(span: Span) -> None:
                weights = span.load(column + right, self.right.strides[-1])
                for row, total in zip(rows, sums, strict=True):
                    total.value = k.fma(span.load(row + left, self.left.strides[-1]), weights, total.value)

            sweep(k, 0, self.left.shape[-1], accumulate)
        first, *others = k.transpose([total.value for total in sums])
        return sum(others, first)
