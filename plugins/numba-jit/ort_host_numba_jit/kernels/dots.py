"""A product with too few columns to fill a vector."""

from collections.abc import Sequence

import numpy as np

from ort_host_numba_jit.ir.arithmetic import ceil_div, product
from ort_host_numba_jit.ir.sizes import typical
from ort_host_numba_jit.ir.steps import Dots
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import minimum, offset_of
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Strip, strip_mine, write_row
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value

_ROWS_PER_UNIT, _DEEP_ROWS_PER_UNIT = 256, 32
_DEEP = 256


@emits(Dots)
class DotsKernel:
    def __init__(self, step: Dots, a: Arguments) -> None:
        out, self.kept = step.result.out, step.result.out.rank
        rows, self.columns = step.left.shape[self.kept - 1], int(step.right.shape[self.kept - 1])
        self.height = _DEEP_ROWS_PER_UNIT if typical(product(step.left.shape[self.kept :])) > _DEEP else _ROWS_PER_UNIT
        a.divide([*out.shape[:-1], ceil_div(rows, self.height)], step.left.size * self.columns // 8 + 4 * out.size)
        self.sink, self.left, self.right = a.sink(step.result), a.tensor(step.left), a.tensor(step.right)
        self.rows, self.depth = a.row_length(rows), a.sizes(step.left.shape[self.kept : -1])
        self.length = a.row_length(step.left.shape[-1])
        self.totals = a.local(np.float32, _ROWS_PER_UNIT * self.columns)

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        (*batch, part), columns, lanes = unit, self.columns, k.target.lanes
        start = part * self.height
        count = minimum(self.rows - start, self.height)
        with k.loop(0, count, lanes) as first:
            # Rows past the last repeat it.
            starts = [self.left.at([*batch, minimum(start + first + lane, self.rows - 1)]) for lane in range(lanes)]
            with k.loop(columns) as column:
                sums = self._multiply(k, starts, self.right.at([*batch, column]))
                if columns == 1:
                    (self.totals + first).store(sums)
                else:
                    for lane in range(lanes):
                        self.totals[(first + lane) * columns + column] = sums.lane(lane)
        row = self.totals - start * columns
        write_row(k, self.sink, batch, start * columns, count * columns, lambda strip: strip.load(row))

    def _multiply(self, k: Builder, rows: Sequence[Pointer], column: Pointer) -> Value:
        """A lane for each of the rows."""
        sums = [k.variable(k.constant(0, np.float32, len(rows))) for _ in rows]
        with k.loops(self.depth) as index:
            left, right = (offset_of(index, tensor.strides[self.kept :]) for tensor in (self.left, self.right))

            def accumulate(strip: Strip) -> None:
                weights = strip.load(column + right, self.right.strides[-1])
                for row, total in zip(rows, sums, strict=True):
                    total.value = k.fma(strip.load(row + left, self.left.strides[-1]), weights, total.value)

            strip_mine(k, 0, self.length, accumulate)
        return _lane_sums([total.value for total in sums])


def dot_products(k: Builder, vector: Pointer, rows: Sequence[Pointer], length: Index) -> Value:
    """Of a dense vector with as many dense rows as there are lanes."""
    sums = [k.variable(k.constant(0, np.float32, len(rows))) for _ in rows]

    def add(strip: Strip) -> None:
        factors = strip.load(vector)
        for row, total in zip(rows, sums, strict=True):
            total.value = k.fma(factors, strip.load(row), total.value)

    strip_mine(k, 0, length, add)
    return _lane_sums([total.value for total in sums])


def _lane_sums(vectors: Sequence[Value]) -> Value:
    """Of as many vectors as each has lanes."""
    even, odd = (range(start, 2 * len(vectors), 2) for start in (0, 1))
    while len(vectors) > 1:
        vectors = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]
