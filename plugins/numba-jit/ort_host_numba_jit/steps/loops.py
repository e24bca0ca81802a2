"""The loops that kernels share: along a row in vectors, and over the rows of several axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_host_numba_jit.native import Builder, Operand, Pointer, Value, Variable
from ort_host_numba_jit.steps.operations import DIVISIONS, OPERATIONS
from ort_host_numba_jit.steps.step import DIVISION_BY_ZERO
from ort_host_numba_jit.tensors.formulas import Apply, Formula, Number, Result, Term
from ort_host_numba_jit.tensors.sizes import Dim, is_fixed
from ort_host_numba_jit.tensors.views import View


@dataclass(frozen=True)
class Span:
    """One vector's worth of a row, from `column` on. At the end of the row, `mask` tells which lanes exist."""

    k: Builder
    column: Dim
    lanes: int
    mask: Value | None = None

    def load(self, row: Pointer, stride: Dim = 1, fill: Operand = 0) -> Value:
        first: Pointer = row + self.column * stride
        if is_fixed(stride, 1) or self.lanes == 1:
            return first.load(self.lanes, self.mask, fill)
        if self.mask is not None:
            return first.gather(self.k.iota(self.lanes, np.int64) * stride, self.mask, fill)
        vector = first[0].splat(self.lanes)
        for lane in range(1, self.lanes):
            vector = vector.with_lane(lane, first[lane * stride])
        return vector

    def store(self, row: Pointer, value: Value, stride: Dim = 1) -> None:
        """A stride other than 1 needs a span of one lane."""
        (row + self.column * stride).store(value.splat(self.lanes), self.mask)

    def only(self, value: Value, elsewhere: Operand) -> Value:
        """The value in the lanes that exist."""
        value = value.splat(self.lanes)
        return value if self.mask is None else self.k.where(self.mask, value, elsewhere)


def sweep(k: Builder, start: Dim, count: Dim, body: Callable[[Span], None], lanes: int | None = None) -> None:
    """Calls `body` for whole vectors in a loop, and once more for what is left."""
    lanes = lanes or k.target.lanes
    rest = count & (lanes - 1)
    if not is_fixed(count - rest, 0):
        with k.loop(start, start + count - rest, lanes) as column:
            body(Span(k, column, lanes))
    if lanes > 1 and not is_fixed(rest, 0):
        with k.when(rest != 0):
            body(Span(k, start + count - rest, lanes, k.first_lanes(rest, lanes)))


class Row:
    """A formula along the last axis of its views, at one index of the others."""

    def __init__(self, k: Builder, formula: Formula, index: Sequence[Dim]) -> None:
        self._k = k
        self._terms = formula.terms
        self._starts: dict[int, Pointer] = {}
        self._uniform: dict[int, Value] = {}
        for position, term in enumerate(formula.terms):
            if isinstance(term, View) and (is_fixed(term.strides[-1], 0) or is_fixed(term.shape[-1], 1)):
                self._uniform[position] = term.at(index).load()
            elif isinstance(term, View):
                self._starts[position] = term.at(index)
            elif isinstance(term, Number):
                given = isinstance(term.value, Value)
                self._uniform[position] = term.value.astype(term.dtype) if given else k.constant(term.value, term.dtype)
            elif isinstance(term, Apply) and all(operand in self._uniform for operand in term.operands):
                self._uniform[position] = self._apply(term, self._uniform, None)

    def __call__(self, span: Span, computed: Value | None = None) -> Value:
        values = dict(self._uniform)
        for position, term in enumerate(self._terms):
            if position not in values:
                values[position] = self._term(position, term, values, span, computed)
        return values[len(self._terms) - 1].splat(span.lanes)

    def _term(self, position: int, term: Term, values: dict[int, Value], span: Span, computed: Value | None) -> Value:
        if isinstance(term, View):
            return span.load(self._starts[position], term.strides[-1])
        if isinstance(term, Apply):
            return self._apply(term, values, span)
        assert computed is not None
        return computed

    def _apply(self, term: Apply, values: dict[int, Value], span: Span | None) -> Value:
        operands = [values[operand] for operand in term.operands]
        divisor = operands[-1]
        if term.operation in DIVISIONS and divisor.dtype.kind != "f" and not divisor.number:
            with self._k.when(((span.only(divisor, 1) if span else divisor) == 0).any()):
                self._k.fail(DIVISION_BY_ZERO)
        return OPERATIONS[term.operation](self._k, *operands).astype(term.dtype)


def write_row(
    k: Builder,
    result: Result,
    index: Sequence[Dim],
    start: Dim,
    count: Dim,
    computed: Callable[[Span], Value] | None = None,
) -> None:
    """Passes `count` computed elements of a row through the epilogue, and stores them."""
    epilogue, out, stride = Row(k, result.formula, index), result.out.at(index), result.out.strides[-1]

    def write(span: Span) -> None:
        span.store(out, epilogue(span, computed(span) if computed else None), stride)

    sweep(k, start, count, write, None if is_fixed(stride, 1) and not is_fixed(count, 1) else 1)


def unravel(flat: Dim, shape: Sequence[Dim]) -> list[Dim]:
    """The index of the element with a flat position. The first axis takes whatever is left."""
    index: list[Dim] = []
    for size in reversed(shape[1:]):
        outer = flat if is_fixed(size, 1) else flat // size
        index.append(0 if is_fixed(size, 1) else flat - outer * size)
        flat = outer
    return [flat, *reversed(index)] if shape else []


class Odometer:
    """Counts through the indices of a shape without dividing."""

    def __init__(self, k: Builder, shape: Sequence[Dim], start: Dim) -> None:
        self._k = k
        self._shape = shape
        self._digits: list[Variable[Any]] = [k.variable(digit) for digit in unravel(start, shape)]

    def next(self) -> list[Value]:
        index = [digit.value for digit in self._digits]
        carry: Dim = 1
        for axis in reversed(range(len(index))):
            raised = index[axis] + carry
            if axis:
                wraps = raised == self._shape[axis]
                raised, carry = self._k.where(wraps, 0, raised), wraps.astype(np.int64)
            self._digits[axis].value = raised
        return index


def share(part: Dim, parts: Dim, total: Dim) -> tuple[Dim, Dim]:
    """The start and end of one of several nearly equal parts."""
    return (0, total) if is_fixed(parts, 1) else (total * part // parts, total * (part + 1) // parts)


def is_within(place: Value, size: Dim) -> Value:
    """Whether `0 <= place < size`, in one comparison."""
    return place.astype("uint64") < (size.astype("uint64") if isinstance(size, Value) else size)
