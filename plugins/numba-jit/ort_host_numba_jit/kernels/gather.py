"""Reads and writes at positions that are data, each checked before it is used."""

from collections.abc import Sequence

import numpy as np

from ort_host_numba_jit.ir.arithmetic import is_fixed, product, round_up
from ort_host_numba_jit.ir.steps import Gather, Lookup, PoolBags, Scatter
from ort_host_numba_jit.ir.types import identity_of
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Strip, strip_mine, write_row
from ort_host_numba_jit.kernels.operands import Tensor
from ort_host_numba_jit.kernels.operations import OPERATIONS
from ort_host_numba_jit.llvm import Builder, Index, Value

_LARGEST_REPORTED = 1 << 61

_Lookups = list[tuple[Tensor, Value, Index, bool]]


@emits(Gather)
class GatherKernel:
    """A unit is a row."""

    def __init__(self, step: Gather, a: Arguments) -> None:
        *rows, columns = step.result.out.shape
        a.divide(rows, step.result.out.size // 2 + 20 * product(rows))
        self.columns, self.sink, self.data = a.row_length(columns), a.sink(step.result), a.tensor(step.data)
        self.lookups = _lookups(step.lookups, a)

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        stride = self.data.strides[-1]
        if _finds_whole_rows(self.lookups):
            row = self.data.at(unit) + _offsets(self.lookups, unit, Strip(k, 0, 1))
            write_row(k, self.sink, unit, 0, self.columns, lambda strip: strip.load(row, stride))
            return

        def read(strip: Strip) -> Value:
            offsets = _offsets(self.lookups, unit, strip) + (k.iota(strip.lanes, np.int64) + strip.column) * stride
            return self.data.at(unit).gather(offsets, strip.mask)

        write_row(k, self.sink, unit, 0, self.columns, read)


@emits(Scatter)
class ScatterKernel:
    """There is one unit, since updates may meet."""

    def __init__(self, step: Scatter, a: Arguments) -> None:
        *rows, columns = step.updates.shape
        a.divide([], 2 * step.updates.size)
        self.rows, self.columns, self.operation = a.sizes(rows), a.row_length(columns), step.operation
        self.out, self.updates, self.lookups = a.tensor(step.out), a.tensor(step.updates), _lookups(step.lookups, a)

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        stride, is_whole = self.out.strides[-1], _finds_whole_rows(self.lookups)
        with k.loops(self.rows) as index:
            start = self.out.at(index) + (_offsets(self.lookups, index, Strip(k, 0, 1)) if is_whole else 0)

            def write(strip: Strip) -> None:
                row = start if is_whole else start + _offsets(self.lookups, index, strip)
                update = strip.load(self.updates.at(index), self.updates.strides[-1])
                if self.operation:
                    update = OPERATIONS[self.operation](k, strip.load(row, stride), update)
                strip.store(row, update, stride)

            strip_mine(k, 0, self.columns, write, None if is_whole and is_fixed(stride, 1) else 1)


@emits(PoolBags)
class PoolBagsKernel:
    """A unit is a bag."""

    def __init__(self, step: PoolBags, a: Arguments) -> None:
        bags, columns = step.result.out.shape
        a.divide([bags], (step.indices.size + bags) * (columns // 4 + 20))
        self.columns, self.sink, self.operation = a.row_length(columns), a.sink(step.result), step.operation
        self.table, self.starts, self.ends = map(a.tensor, (step.table, step.starts, step.ends))
        self.lookups = _lookups([Lookup(step.indices.insert(1), step.table.shape[0], step.table.strides[0])], a)
        self.factors = a.tensor(step.factors) if step.factors else None
        self.pooled = a.local(step.table.dtype, round_up(columns, a.target.lanes))

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        identity = k.constant(identity_of(self.operation, self.table.dtype), self.table.dtype)
        strip_mine(k, 0, self.columns, lambda strip: strip.whole.store(self.pooled, identity))
        with k.loop(self.starts.at(unit).load(), self.ends.at(unit).load()) as place:
            row = self.table.start + _offsets(self.lookups, [place], Strip(k, 0, 1))
            factor = self.factors.at([place]).load() if self.factors else None

            def pool(strip: Strip) -> None:
                term = strip.load(row, self.table.strides[-1])
                term = term if factor is None else term * factor
                strip.whole.store(self.pooled, OPERATIONS[self.operation](k, strip.whole.load(self.pooled), term))

            strip_mine(k, 0, self.columns, pool)
        write_row(k, self.sink, unit, 0, self.columns, lambda strip: strip.whole.load(self.pooled))


def _lookups(lookups: Sequence[Lookup], a: Arguments) -> _Lookups:
    [size, *others] = (lookup.size for lookup in lookups)
    a.error = "index {} is out of bounds" + (f" for an axis of size {size}" if is_fixed(size) and not others else "")
    return [(a.tensor(each.indices), a.argument(each.size), a.size(each.stride), each.wraps) for each in lookups]


def _finds_whole_rows(lookups: _Lookups) -> bool:
    return all(is_fixed(indices.strides[-1], 0) for indices, *_ in lookups)


def _offsets(lookups: _Lookups, index: Sequence[Index], strip: Strip) -> Value:
    k = strip.k
    offsets = k.constant(0, np.int64)
    for indices, size, stride, wraps in lookups:
        given = strip.load(indices.at(index), indices.strides[-1]).astype(np.int64)
        wrong = (given < (-size if wraps else 0)) | (given >= size)
        with k.when(wrong.any()):
            culprit = k.where(wrong, given, np.iinfo(np.int64).min).max()
            k.fail(k.clip(culprit, -_LARGEST_REPORTED, _LARGEST_REPORTED) * 2 + 1)
        offsets += k.where(given < 0, given + size, given) * stride
    return offsets
