"""One row times a matrix that was computed. Packing the matrix would take several times as long as reading it."""

from collections.abc import Sequence

import numpy as np

from ort_host.sdk import DType, Record
from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.ir.steps import Product
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.dots import dot_products
from ort_host_numba_jit.kernels.indices import minimum
from ort_host_numba_jit.kernels.loops import Strip, strip_mine
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value
from ort_host_numba_jit.llvm.objects import module_of

_ROWS_AT_ONCE = 8
_WORDS = 6


class _Routine(Record):
    """Its `args` are the row, the matrix, the sums, the depth, the columns and the matrix's stride that is not 1."""

    dtype: DType
    is_transposed: bool

    def emit(self, k: Builder) -> None:
        row, matrix, out, *sizes = (k.args[word] for word in range(_WORDS))
        multiply = _by_columns if self.is_transposed else _by_rows
        factors, sums = (k.pointer_at(address, np.float32) for address in (row, out))
        multiply(k, factors, k.pointer_at(matrix, self.dtype), sums, *sizes)


def _by_rows(k: Builder, row: Pointer, matrix: Pointer, out: Pointer, depth: Value, count: Value, pitch: Value) -> None:
    def add_rows(places: Sequence[Value]) -> None:
        terms = [(row[place], matrix + place * pitch) for place in places]

        def add(strip: Strip) -> None:
            total = strip.whole.load(out)
            for factor, start in terms:
                total = k.fma(factor, strip.load(start), total)
            strip.whole.store(out, total)

        strip_mine(k, 0, count, add)

    with k.loop(0, count, k.target.lanes) as column:
        (out + column).store(k.constant(0, np.float32, k.target.lanes))
    with k.loop(0, depth & -_ROWS_AT_ONCE, _ROWS_AT_ONCE) as first:
        add_rows([first + number for number in range(_ROWS_AT_ONCE)])
    with k.loop(depth & -_ROWS_AT_ONCE, depth) as place:
        add_rows([place])


def _by_columns(
    k: Builder, row: Pointer, matrix: Pointer, out: Pointer, depth: Value, count: Value, pitch: Value
) -> None:
    lanes = k.target.lanes
    with k.loop(0, count, lanes) as first:
        columns = [matrix + minimum(first + lane, count - 1) * pitch for lane in range(lanes)]
        (out + first).store(dot_products(k, row, columns, depth))


class RowProduct:
    """How a kernel calls that routine, for a product that `may_be_one_row`."""

    def __init__(self, step: Product, a: Arguments) -> None:
        down, across = step.right.strides[-2:]
        is_transposed = not is_fixed(across, 1)
        self._routine = a.table([module_of(_Routine(step.right.buffer.dtype, is_transposed), a.target)])
        self._depth, self._pitch = a.argument(step.depth), a.argument(across if is_transposed else down)

    def __repr__(self) -> str:
        return repr(vars(self))

    def __call__(self, k: Builder, row: Pointer, matrix: Pointer, out: Pointer, count: Index) -> None:
        addresses = [pointer.address() for pointer in (row, matrix, out)]
        k.call(self._routine[0], k.words(*addresses, self._depth, count, self._pitch))
