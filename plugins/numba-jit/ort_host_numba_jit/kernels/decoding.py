"""Attention of one new token over its caches. It waits for memory, so it reads each row once for all that share it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ort_host.sdk import Record
from ort_host_numba_jit.ir.arithmetic import ceil_div, round_up
from ort_host_numba_jit.ir.steps import Decode, JoinParts
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.cache import MISFIT, check_length
from ort_host_numba_jit.kernels.dots import dot_products
from ort_host_numba_jit.kernels.indices import maximum, minimum, share
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Row, Strip, strip_mine, write_row
from ort_host_numba_jit.kernels.operands import Tensor
from ort_host_numba_jit.kernels.rows import exponentiate, store_with_peak
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value, vector_math
from ort_host_numba_jit.llvm.builder import CACHE_LINE

_SUMS = 8  # Vectors of a result that are added up at once.


class _Head(Record):
    """The rows of one head of a cache. The one at `end` is the new one."""

    k: Builder
    present: Pointer
    past: Pointer
    new: Pointer
    size: int
    end: Value

    def row(self, number: Index) -> Pointer:
        """The new row stands for any later one."""
        address = self.k.where(self.end > number, (self.past + number * self.size).address(), self.new.address())
        return self.k.pointer_at(address, np.float32)

    def fetch(self, first: Value, part: Index, parts: Index) -> None:
        """Starts to load one part of as many rows as a vector has lanes."""
        start, lines = self.past + first * self.size, ceil_div(4 * self.size * self.k.target.lanes, CACHE_LINE)
        with self.k.loop(*share(part, parts, lines)) as line:
            self.k.prefetch(start.cast(np.uint8) + line * CACHE_LINE)

    def copy(self, first: Index, last: Index) -> None:
        """Those of these rows that are past ones, unless they are in their place already."""
        with self.k.when(self.present.address() != self.past.address()):
            count = maximum(minimum(last, self.end) - first, 0) * self.size
            strip_mine(self.k, first * self.size, count, lambda strip: strip.store(self.present, strip.load(self.past)))

    def finish(self, rows: Index) -> None:
        """Writes the new row, and in a new cache zeros after it."""
        k, out = self.k, self.present + self.end * self.size
        strip_mine(k, 0, self.size, lambda strip: strip.store(out, strip.load(self.new)))
        with k.when(self.present.address() != self.past.address()):
            count = (rows - self.end - 1) * self.size
            strip_mine(k, self.size, count, lambda strip: strip.store(out, k.constant(0, np.float32)))


@emits(Decode)
class DecodeKernel:
    def __init__(self, step: Decode, a: Arguments) -> None:
        batch, heads, parts, group, _ = step.parts.shape
        self.size, self.reach = int(step.queries.shape[3]), step.reach
        *_, self.part_count = a.divide([batch, heads, parts], batch * heads * (step.total + 64) * self.size)
        a.error = MISFIT
        self.caches = [[*map(a.tensor, (each.present, each.past, each.new))] for each in (step.keys, step.values)]
        self.parts, self.queries, self.lengths = map(a.tensor, (step.parts, step.queries, step.lengths))
        self.scores, self.group, self.total = a.expression(step.scores), a.size(group), a.argument(step.total)
        self.rows, self.past_rows = a.argument(step.keys.present.shape[2]), a.argument(step.keys.past.shape[2])
        pitch = round_up(ceil_div(step.total, parts), a.target.lanes)
        self.weights = Tensor(a.local(np.float32, group * pitch), (a.argument(pitch), 1))

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        (*head, part), lanes, length = unit, k.target.lanes, self.lengths.at(unit[:1]).load()
        check_length(k, length - 1, length, self.past_rows, self.total)
        keys, values = (
            _Head(k, present.at(head), past.at(head), new.at(head), self.size, length - 1)
            for present, past, new in self.caches
        )
        hidden = 0 if self.reach is None else maximum(length - 1 - self.reach, 0)
        first, last = (hidden + bound for bound in share(part, self.part_count, length - hidden))
        with k.when(part == 0):
            for cache in (keys, values):
                cache.copy(0, hidden)
                cache.finish(self.rows)
        with k.loop(first, last, lanes) as top:
            keys.copy(top, minimum(top + lanes, last))
            with k.loop(self.group) as query:
                values.fetch(top, query, self.group)
                self.weights.at([query, top - first]).store(
                    self._products(k, self.queries.at([*head, query]), keys, top)
                )
        with k.loop(self.group) as query:
            self._weigh(k, [*head, query], first, last - first, self.parts.at([*unit, query]))
        with k.loop(first, last, lanes) as top:
            end = minimum(top + lanes, last)
            values.copy(top, end)
            with k.loop(self.group) as query:
                keys.fetch(top + (last - first), query, self.group)
                self._add_rows(k, self.parts.at([*unit, query]), self.weights.at([query]) - first, values, top, end)

    def _products(self, k: Builder, query: Pointer, keys: _Head, top: Value) -> Value:
        """With as many keys as a vector has lanes."""
        return dot_products(k, query, [keys.row(top + lane) for lane in range(k.target.lanes)], self.size)

    def _weigh(self, k: Builder, index: Sequence[Index], first: Index, count: Index, out: Pointer) -> None:
        """Turns a query's products into weights, and starts its part of the result."""
        row, scores = self.weights.at(index[-1:]), Row(k, self.scores, index)

        def score(strip: Strip) -> Value:
            return scores(replace(strip, column=strip.column + first), strip.whole.load(row))

        peak = store_with_peak(k, score, row, count, is_masked=True)
        scale = exponentiate(k, row, count, peak, True, vector_math.exp_of_negative)
        strip_mine(k, 0, count, lambda strip: strip.whole.store(row, strip.whole.load(row) * scale))
        strip_mine(k, 0, self.size, lambda strip: strip.store(out, k.constant(0, np.float32)))
        out[self.size], out[self.size + 1] = peak, scale

    def _add_rows(self, k: Builder, out: Pointer, weights: Pointer, values: _Head, first: Index, last: Index) -> None:
        lanes = k.target.lanes
        strips = [
            Strip(k, column, lanes, None if column + lanes <= self.size else k.first_lanes(self.size - column, lanes))
            for column in range(0, self.size, lanes)
        ]
        for start in range(0, len(strips), _SUMS):
            totals = [(strip, k.variable(strip.load(out))) for strip in strips[start : start + _SUMS]]
            with k.loop(first, last) as number:
                row, weight = values.row(number), weights[number]
                for strip, total in totals:
                    total.value = k.fma(weight, strip.load(row), total.value)
            for strip, total in totals:
                strip.store(out, total.value)


@emits(JoinParts)
class JoinPartsKernel:
    """A unit is a query."""

    def __init__(self, step: JoinParts, a: Arguments) -> None:
        a.divide(step.result.out.shape[:3], step.parts.size // 8)
        self.sink, self.parts = a.sink(step.result), a.tensor(step.parts.transpose([0, 1, 3, 2, 4]))
        self.count, self.size = a.argument(step.parts.shape[2]), int(step.result.out.shape[3])
        self.shares = a.local(np.float32, round_up(step.parts.shape[2], a.target.lanes))

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        parts, total = self.parts.below(unit), k.variable(0.0)
        peaks, stride = parts.at([0, self.size]), parts.strides[0]
        peak = store_with_peak(k, lambda strip: strip.load(peaks, stride), self.shares, self.count, is_masked=True)
        exponentiate(k, self.shares, self.count, peak, True, vector_math.exp_of_negative)
        with k.loop(self.count) as part:
            self.shares[part] /= parts.at([part, self.size + 1]).load()
            total.value += self.shares[part]
        with k.loop(self.count) as part:
            self.shares[part] /= total.value

        def mix(strip: Strip) -> Value:
            mixed = k.variable(k.constant(0, np.float32, strip.lanes))
            with k.loop(self.count) as part:
                mixed.value = k.fma(self.shares[part], strip.load(parts.at([part])), mixed.value)
            return mixed.value

        write_row(k, self.sink, unit, 0, self.size, mix)
