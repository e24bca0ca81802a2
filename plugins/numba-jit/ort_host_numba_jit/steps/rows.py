"""Softmax and the norms: each row is read once, and stays in the cache for the passes over it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ort_host_numba_jit.native import Builder, Pointer, Value, vector_math
from ort_host_numba_jit.steps.loops import Row, Span, sweep, unravel, write_row
from ort_host_numba_jit.steps.step import FusingStep
from ort_host_numba_jit.tensors.formulas import Formula
from ort_host_numba_jit.tensors.sizes import Dim, round_up

Reader = Callable[[Span], Value]


@dataclass(frozen=True, eq=False)
class ReadingStep(FusingStep):
    """A step that can also take on the element-wise work before it, since it reads each element of `source` once."""

    source: Formula


@dataclass(frozen=True, eq=False)
class RowStep(ReadingStep):
    """Works along the last axis."""

    @property
    def units(self) -> Dim:
        return math.prod(self.result.out.shape[:-1])

    @property
    def cycles(self) -> Dim:
        return self.result.out.size + 60 * self.units

    @property
    def local_bytes(self) -> Dim:
        return 4 * round_up(self.result.out.shape[-1], 16)

    def emit(self, k: Builder, unit: Value) -> None:
        *rows, length = self.result.out.shape
        index = unravel(unit, rows)
        write_row(k, self.result, index, 0, length, self.compute(k, Row(k, self.source, index), length))

    def compute(self, k: Builder, read: Reader, length: Dim) -> Reader:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Softmax(RowStep):
    """The kind "masked" gives zeros rather than NaN for a row that is all minus infinity."""

    kind: Literal["plain", "masked", "log"] = "plain"

    def compute(self, k: Builder, read: Reader, length: Dim) -> Reader:
        row = k.local(np.float32)
        peak = store_with_peak(k, read, row, length, self.kind == "masked")
        if self.kind == "log":
            logarithm = _log_of_sum(k, length, lambda span: whole(span).load(row) - peak)
            return lambda span: whole(span).load(row) - peak - logarithm
        scale = exponentiate(k, row, length, peak, self.kind == "masked")
        return lambda span: whole(span).load(row) * scale


@dataclass(frozen=True, eq=False)
class Normalize(RowStep):
    """Scales each row to a root mean square of 1, after taking off its mean if `centred`."""

    epsilon: float
    centred: bool

    def compute(self, k: Builder, read: Reader, length: Dim) -> Reader:
        row = k.local(np.float32)
        count = length.astype(np.float32) if isinstance(length, Value) else float(length)

        def keep(span: Span) -> Value:
            value = read(span)
            whole(span).store(row, value)
            return value if self.centred else value * value

        mean = _sum(k, length, keep) / count

        def deviation(span: Span) -> Value:
            return whole(span).load(row) - mean if self.centred else whole(span).load(row)

        variance = _sum(k, length, lambda span: deviation(span) * deviation(span)) / count if self.centred else mean
        scale = 1 / k.sqrt(variance + self.epsilon)
        return lambda span: deviation(span) * scale


def whole(span: Span) -> Span:
    """A local row is padded to whole vectors, so it needs no mask."""
    return Span(span.k, span.column, span.lanes)


def store_with_peak(k: Builder, read: Reader, row: Pointer, length: Dim, is_masked: bool) -> Value:
    """Stores a row and returns its maximum. That may miss a NaN, which then reaches the sum of the exponentials."""
    lowest = float(np.finfo(np.float32).min) if is_masked else -np.inf
    peak = k.variable(k.constant(lowest, np.float32, k.target.lanes))

    def visit(span: Span) -> None:
        value = span.only(read(span), -np.inf)
        whole(span).store(row, value)
        peak.value = k.where(value > peak.value, value, peak.value)

    sweep(k, 0, length, visit)
    return peak.value.reduce(lambda a, b: k.where(a > b, a, b))


def exponentiate(k: Builder, row: Pointer, length: Dim, peak: Value, is_masked: bool) -> Value:
    """Replaces a row from `store_with_peak` with its exponentials, and returns the reciprocal of their sum."""

    def visit(span: Span) -> Value:
        value = vector_math.exp_of_negative(k, span.load(row) - peak)
        span.store(row, value)
        return value

    total = k.variable(k.constant(0, np.float32, k.target.lanes))
    with k.loop(0, length, k.target.lanes) as column:
        total.value += visit(Span(k, column, k.target.lanes))
    return 1 / (k.maximum(total.value.sum(), 1) if is_masked else total.value.sum())


def _log_of_sum(k: Builder, length: Dim, shifted: Reader) -> Value:
    """log(sum(exp(x))) of a row whose maximum is 0. That term is kept apart, since 1 + tiny would round to 1."""
    peaks = _sum(k, length, lambda span: (shifted(span) == 0).astype(np.float32))
    others = _sum(k, length, lambda span: k.where(shifted(span) == 0, 0, vector_math.exp(k, shifted(span))))
    return k.intrinsic("log1pf", np.float32, 1, others + (peaks - 1))


def _sum(k: Builder, length: Dim, read: Reader) -> Value:
    # Two sums take turns, so that an addition need not wait for the one before it.
    older, newer = (k.variable(k.constant(0, np.float32, k.target.lanes)) for _ in range(2))

    def add(span: Span) -> None:
        older.value, newer.value = newer.value, older.value + span.only(read(span), 0)

    sweep(k, 0, length, add)
    return (older.value + newer.value).sum()
