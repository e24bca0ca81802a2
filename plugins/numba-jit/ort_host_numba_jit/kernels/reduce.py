"""Reductions of a formula over its last axes."""

import operator
from collections.abc import Sequence

import numpy as np

from ort_host_numba_jit.ir.arithmetic import ceil_div, is_fixed, product
from ort_host_numba_jit.ir.steps import Reduce
from ort_host_numba_jit.ir.types import compute_type, identity_of
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import minimum
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Row, Strip, strip_mine, write_row
from ort_host_numba_jit.kernels.maps import eighths_of_a_cycle
from ort_host_numba_jit.kernels.operations import OPERATIONS
from ort_host_numba_jit.llvm import Builder, Index, Value

_COLUMNS_PER_UNIT = 128
_ROWS_AHEAD = 8  # The processor's own prefetcher cannot follow a part of each row.
_SHORT_SUM = 1024
_COMPARISONS = {"maximum": operator.gt, "minimum": operator.lt}


@emits(Reduce)
class ReduceKernel:
    """A unit is one element of the result, or if vectors run across them a part of a row."""

    def __init__(self, step: Reduce, a: Arguments) -> None:
        (*rows, columns), count = step.result.out.shape, product(step.extent)
        grid = [*rows, ceil_div(columns, _COLUMNS_PER_UNIT if step.across else 1)]
        cycles = step.result.out.size * count * (1 + eighths_of_a_cycle(step.source)) // 8 + 20 * product(grid)
        self.parts = a.divide(grid, cycles)[-1]
        self.operation, self.dtype, self.across = step.operation, compute_type(step.dtype), step.across
        self.sink, self.source = a.sink(step.result), a.expression(step.source)
        self.extent = a.sizes(step.extent if step.across else step.extent[:-1])
        self.length = a.row_length(columns if step.across else step.extent[-1])
        # A long float32 sum would lose its last terms.
        is_long_sum = step.operation == "add" and not (is_fixed(count) and count <= _SHORT_SUM)
        self.total_dtype = np.dtype(np.float64) if is_long_sum and self.dtype.kind == "f" else self.dtype

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        *index, part = unit
        if not self.across:
            total = self._along(k, unit)
            write_row(k, self.sink, index, part, 1, lambda strip: total.astype(self.dtype))
            return
        start = part * _COLUMNS_PER_UNIT
        count = self.length if is_fixed(self.parts, 1) else minimum(self.length - start, _COLUMNS_PER_UNIT)
        totals = k.stack(self.total_dtype, _COLUMNS_PER_UNIT) - start
        strip_mine(k, start, count, lambda strip: strip.whole.store(totals, self._start(k)))
        with k.loops(self.extent) as place:
            read = Row(k, self.source, [*index, *place])
            ahead = [*index, *place[:-1], place[-1] + _ROWS_AHEAD]
            following = [each.at(ahead) for each in self.source.tensors if not is_fixed(each.strides[-2], 0)]

            def combine(strip: Strip) -> None:
                strip.prefetch(following)
                total = OPERATIONS[self.operation](k, read(strip).astype(self.total_dtype), strip.whole.load(totals))
                strip.whole.store(totals, total)

            strip_mine(k, start, count, combine)
        write_row(k, self.sink, index, start, count, lambda strip: strip.whole.load(totals).astype(self.dtype))

    def _along(self, k: Builder, index: Sequence[Index]) -> Value:
        start, beats = self._start(k), _COMPARISONS.get(self.operation) if self.dtype.kind == "f" else None
        # Two totals take turns, so that an operation need not wait for the one before it. Nor does it wait for NaN.
        a, b = (k.variable(start.splat(k.target.lanes)) for _ in range(2))
        is_nan = k.variable(k.constant(False, bool, k.target.lanes))

        def operation(x: Value, y: Value) -> Value:
            return k.where(beats(x, y), x, y) if beats else OPERATIONS[self.operation](k, x, y)

        with k.loops(self.extent) as place:
            read = Row(k, self.source, [*index, *place])

            def combine(strip: Strip) -> None:
                value = strip.only(read(strip).astype(self.total_dtype), start)
                a.value, b.value = b.value, operation(value, a.value)
                is_nan.value |= value != value

            strip_mine(k, 0, self.length, combine)
        total = operation(a.value, b.value).reduce(operation)
        return k.where(is_nan.value.any(), np.nan, total) if beats else total

    def _start(self, k: Builder) -> Value:
        return k.constant(identity_of(self.operation, self.dtype), self.total_dtype)
