"""Softmax and the norms: each row is read once, and stays in the cache for the passes over it."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ort_host_numba_jit.ir.arithmetic import is_fixed, product, round_up
from ort_host_numba_jit.ir.steps import Normalize, ReadingStep, Softmax
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.indices import minimum
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Row, Strip, strip_mine, write_row
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value, vector_math

Reader = Callable[[Strip], Value]

_LONGEST_RUN = 4096
_LEAST_SPREAD = 2.0**-100  # Squares that underflow are negligible beside it.


class _RowKernel:
    """A unit is a row."""

    def __init__(self, step: ReadingStep, a: Arguments) -> None:
        *rows, length = step.result.out.shape
        a.divide(rows, step.result.out.size + 60 * product(rows))
        self.sink, self.source, self.length = a.sink(step.result), a.expression(step.source), a.compiled_in(length)
        self.row = a.local(np.float32, round_up(length, a.target.lanes))

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        write_row(k, self.sink, unit, 0, self.length, self.compute(k, Row(k, self.source, unit), self.row, self.length))

    def compute(self, k: Builder, read: Reader, row: Pointer, length: Index) -> Reader:
        raise NotImplementedError


@emits(Softmax)
class SoftmaxKernel(_RowKernel):
    def __init__(self, step: Softmax, a: Arguments) -> None:
        super().__init__(step, a)
        self.kind = step.kind

    def compute(self, k: Builder, read: Reader, row: Pointer, length: Index) -> Reader:
        peak = store_with_peak(k, read, row, length, self.kind == "masked")
        if self.kind == "log":
            logarithm = _log_of_sum(k, length, lambda strip: strip.whole.load(row) - peak)
            return lambda strip: strip.whole.load(row) - peak - logarithm
        scale = exponentiate(k, row, length, peak, self.kind == "masked", vector_math.exp_of_negative)
        return lambda strip: strip.whole.load(row) * scale


@emits(Normalize)
class NormalizeKernel(_RowKernel):
    def __init__(self, step: Normalize, a: Arguments) -> None:
        super().__init__(step, a)
        self.epsilon, self.centred = step.epsilon, step.centred

    def compute(self, k: Builder, read: Reader, row: Pointer, length: Index) -> Reader:
        count = length.astype(np.float32) if isinstance(length, Value) else float(length)

        def keep(strip: Strip) -> Value:
            value = read(strip)
            strip.whole.store(row, value)
            return value if self.centred else value * value

        average = _sum(k, length, keep) / count
        mean = k.variable(average if self.centred else 0.0)

        def deviation(strip: Strip) -> Value:
            return strip.whole.load(row) - mean.value if self.centred else strip.whole.load(row)

        def square(strip: Strip) -> Value:
            return deviation(strip) * deviation(strip)

        spread = (_sum(k, length, square) / count if self.centred else average) + self.epsilon
        root = k.variable(k.sqrt(spread))
        with k.when(~((spread > _LEAST_SPREAD) & (spread < math.inf))):
            self._normalize_in_float64(k, row, length)
            mean.value, root.value = 0.0, 1.0
        return lambda strip: deviation(strip) / root.value

    def _normalize_in_float64(self, k: Builder, row: Pointer, length: Index) -> None:
        """For a row whose squares are beyond the range of float32."""
        count = k.variable(length).value.astype(np.float64)

        def mean_of(term: Callable[[Value], Value]) -> Value:
            total = k.variable(k.constant(0, np.float64))
            with k.loop(length) as column:
                total.value += term(row[column].astype(np.float64))
            return total.value / count

        mean = mean_of(lambda x: x) if self.centred else 0
        deviation = k.sqrt(mean_of(lambda x: (x - mean) * (x - mean)) + self.epsilon)
        with k.loop(length) as column:
            row[column] = ((row[column].astype(np.float64) - mean) / deviation).astype(np.float32)


def store_with_peak(k: Builder, read: Reader, row: Pointer, length: Index, is_masked: bool) -> Value:
    """Stores a row and returns its maximum. That may miss a NaN, which then reaches the sum of the exponentials."""
    lowest = float(np.finfo(np.float32).min) if is_masked else -np.inf
    peak = k.variable(k.constant(lowest, np.float32, k.target.lanes))

    def visit(strip: Strip) -> None:
        value = strip.only(read(strip), -np.inf)
        strip.whole.store(row, value)
        peak.value = k.where(value > peak.value, value, peak.value)

    strip_mine(k, 0, length, visit)
    return peak.value.reduce(lambda a, b: k.where(a > b, a, b))


def exponentiate(
    k: Builder, row: Pointer, length: Index, peak: Value, is_masked: bool, exp: Callable[[Builder, Value], Value]
) -> Value:
    """Replaces a row from `store_with_peak` with its exponentials, and returns the reciprocal of their sum."""
    lanes = k.target.lanes

    def add_run(start: Index, count: Index) -> Value:
        total = k.variable(k.constant(0, np.float32, lanes))
        with k.loop(start, start + count, lanes) as column:
            value = exp(k, (row + column).load(lanes) - peak)
            (row + column).store(value)
            total.value += value
        return total.value.sum()

    total = _in_runs(k, length, add_run)
    return 1 / (k.maximum(total, 1) if is_masked else total)


def _log_of_sum(k: Builder, length: Index, shifted: Reader) -> Value:
    """log(sum(exp(x))) of a row whose maximum is 0. That term is kept apart, since 1 + tiny would round to 1."""
    peaks = _sum(k, length, lambda strip: (shifted(strip) == 0).astype(np.float32))
    others = _sum(
        k, length, lambda strip: k.where(shifted(strip) == 0, 0, vector_math.exp_of_negative(k, shifted(strip)))
    )
    return k.intrinsic("log1pf", np.float32, 1, others + (peaks - 1))


def _sum(k: Builder, length: Index, read: Reader) -> Value:
    def add_run(start: Index, count: Index) -> Value:
        # Two sums take turns, so that an addition need not wait for the one before it.
        older, newer = (k.variable(k.constant(0, np.float32, k.target.lanes)) for _ in range(2))

        def add(strip: Strip) -> None:
            older.value, newer.value = newer.value, older.value + strip.only(read(strip), 0)

        strip_mine(k, start, count, add)
        return (older.value + newer.value).sum()

    return _in_runs(k, length, add_run)


def _in_runs(k: Builder, length: Index, add_run: Callable[[Index, Index], Value]) -> Value:
    """Adds up the sums of short runs in float64, since a long float32 sum would lose its last terms."""
    if is_fixed(length) and length <= _LONGEST_RUN:
        return add_run(0, length)
    total = k.variable(k.constant(0, np.float64))
    with k.loop(0, length, _LONGEST_RUN) as start:
        total.value += add_run(start, minimum(length - start, _LONGEST_RUN)).astype(np.float64)
    return total.value.astype(np.float32)
