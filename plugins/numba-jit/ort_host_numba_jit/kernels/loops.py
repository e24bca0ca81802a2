"""The loops that kernels share, which go along a row in vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeGuard

import numpy as np

from ort_host.sdk import Record
from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.ir.formulas import DIVISIONS, Apply, Computed
from ort_host_numba_jit.ir.types import BYTES, HALVES, compute_type
from ort_host_numba_jit.kernels.operands import Expression, Sink, Tensor
from ort_host_numba_jit.kernels.operations import OPERATIONS
from ort_host_numba_jit.llvm import Builder, Index, Operand, Pointer, Value, halves
from ort_host_numba_jit.runtime.abi import Status

_MOST_SHUFFLED = 8


class Strip(Record):
    """One vector's worth of a row, from `column` on. At the end of the row, `mask` tells which lanes exist."""

    k: Builder
    column: Index
    lanes: int
    mask: Value | None = None

    @property
    def whole(self) -> Strip:
        """For a local row, which is padded to whole vectors and so needs no mask."""
        return Strip(self.k, self.column, self.lanes)

    def load(self, row: Pointer, stride: Index = 1, fill: Operand = 0) -> Value:
        first = row + self.column * stride
        if is_fixed(stride, 1) or self.lanes == 1:
            return first.load(self.lanes, self.mask, fill)
        if self.mask is not None:
            return first.gather(self.k.iota(self.lanes, np.int64) * stride, self.mask, fill)
        if _is_near(stride, first, self.lanes):
            return first.load_spaced(self.lanes, stride)
        vector = first[0].splat(self.lanes)
        for lane in range(1, self.lanes):
            vector = vector.with_lane(lane, first[lane * stride])
        return vector

    def store(self, row: Pointer, value: Value, stride: Index = 1) -> None:
        """A stride other than 1 needs a strip without a mask."""
        first, value = row + self.column * stride, value.splat(self.lanes)
        if is_fixed(stride, 1) or self.lanes == 1:
            first.store(value, self.mask)
        elif _is_near(stride, first, self.lanes) and self.k.target.has("avx512bw"):
            first.store_spaced(value, stride)
        else:
            for lane in range(self.lanes):
                first[lane * stride] = value.lane(lane)

    def prefetch(self, rows: Sequence[Pointer]) -> None:
        for row in rows:
            self.k.prefetch(row + self.column)

    def only(self, value: Value, elsewhere: Operand) -> Value:
        """The value in the lanes that exist."""
        value = value.splat(self.lanes)
        return value if self.mask is None else self.k.where(self.mask, value, elsewhere)


def _is_near(stride: Index, row: Pointer, lanes: int) -> TypeGuard[int]:
    """Whether whole vectors hold enough of the elements that shuffling those is faster than taking them one by one."""
    return is_fixed(stride) and 1 < stride <= min(lanes // 2, _MOST_SHUFFLED) and row.dtype != bool


def strip_mine(k: Builder, start: Index, count: Index, body: Callable[[Strip], None], lanes: int | None = None) -> None:
    """Calls `body` for whole vectors in a loop, and once more for what is left."""
    lanes = lanes or k.target.lanes
    rest = 0 if lanes == 1 or is_multiple(count, lanes) else count & (lanes - 1)
    if not is_fixed(count - rest, 0):
        with k.loop(start, start + count - rest, lanes) as column:
            body(Strip(k, column, lanes))
    if not is_fixed(rest, 0):
        with k.when(rest != 0):
            body(Strip(k, start + count - rest, lanes, k.first_lanes(rest, lanes)))


@contextmanager
def each_set_bit(k: Builder, bits: Value) -> Iterator[Value]:
    """A loop over their positions, from the lowest."""
    left = k.variable(bits)
    with k.loop_while(lambda: left.value != 0):
        yield k.intrinsic("llvm.cttz.i64", np.int64, 1, left.value, k.constant(True, bool))
        left.value &= left.value - 1


def is_multiple(count: Index, step: int) -> bool:
    """Whether that is known when compiling."""
    return (count if isinstance(count, int) else count.factor) % step == 0


class Row:
    """An expression along the last axis of its tensors, at one index of the others."""

    def __init__(self, k: Builder, expression: Expression, index: Sequence[Index]) -> None:
        self._k = k
        self._terms = expression.terms
        self._starts: dict[int, Pointer] = {}
        self._uniform: dict[int, Value] = {}
        for position, term in enumerate(expression.terms):
            if isinstance(term, Tensor) and is_fixed(term.strides[-1], 0):
                self._uniform[position] = term.at(index).load()
            elif isinstance(term, Tensor):
                self._starts[position] = term.at(index)
            elif isinstance(term, Value):
                self._uniform[position] = term
            elif isinstance(term, Apply) and all(operand in self._uniform for operand in term.operands):
                self._uniform[position] = self._apply(term, self._uniform, None)

    def __call__(self, strip: Strip, computed: Value | None = None) -> Value:
        values = dict(self._uniform)
        for position, term in enumerate(self._terms):
            if position in values:
                continue
            if isinstance(term, Tensor):
                values[position] = strip.load(self._starts[position], term.strides[-1])
            elif isinstance(term, Apply):
                values[position] = self._apply(term, values, strip)
            else:
                assert isinstance(term, Computed) and computed is not None
                values[position] = computed
        return values[len(self._terms) - 1].splat(strip.lanes)

    def _apply(self, term: Apply, values: dict[int, Value], strip: Strip | None) -> Value:
        operands = [values[operand] for operand in term.operands]
        divisor = operands[-1]
        if term.operation in DIVISIONS and divisor.dtype.kind != "f" and not divisor.number:
            with self._k.when(((strip.only(divisor, 1) if strip else divisor) == 0).any()):
                self._k.fail(Status.DIVISION_BY_ZERO)
        result = OPERATIONS[term.operation](self._k, *operands).astype(compute_type(term.dtype))
        return halves.widen(halves.narrow(result, term.dtype), term.dtype) if term.dtype in HALVES else result


def write_row(
    k: Builder,
    sink: Sink,
    index: Sequence[Index],
    start: Index,
    count: Index,
    computed: Callable[[Strip], Value] | None = None,
) -> None:
    """Passes `count` computed elements of a row through the epilogue, and stores them."""
    epilogue, out, stride = Row(k, sink.epilogue, index), sink.out.at(index), sink.out.strides[-1]

    def write(strip: Strip) -> None:
        strip.store(out, epilogue(strip, computed(strip) if computed else None), stride)

    if is_fixed(stride, 1) and out.dtype in BYTES:
        # Bytes are narrowed and stored at less cost if they fill more of a vector.
        lanes = k.target.lanes * (4 if is_multiple(count, 4 * k.target.lanes) else 2)
        wide = count & -lanes
        if isinstance(wide, Value):
            wide.factor = lanes
        strip_mine(k, start, wide, write, lanes)
        if is_multiple(count, lanes):
            return
        start, count = start + wide, count - wide
    elif is_fixed(stride) and stride > 1 and not (is_fixed(count) and count < k.target.lanes):
        whole = count & -k.target.lanes
        with k.loop(start, start + whole, k.target.lanes) as column:
            write(Strip(k, column, k.target.lanes))
        start, count = start + whole, count - whole
    strip_mine(k, start, count, write, None if is_fixed(stride, 1) and not is_fixed(count, 1) else 1)
