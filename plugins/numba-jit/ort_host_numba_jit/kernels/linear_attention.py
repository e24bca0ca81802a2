"""The loop over tokens of linear attention."""

from collections.abc import Callable, Sequence

import numpy as np

from ort_host_numba_jit.ir.arithmetic import ceil_div
from ort_host_numba_jit.ir.steps import LinearAttention
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.loops import Strip, is_multiple
from ort_host_numba_jit.kernels.operands import Tensor
from ort_host_numba_jit.kernels.tiles import store_tile
from ort_host_numba_jit.llvm import Builder, Index, Value

_VECTORS = 4  # So many sums hide the latency of a multiplication.


@emits(LinearAttention)
class LinearAttentionKernel:
    """The columns of a state do not meet. A unit takes a few of them through all the tokens, in local memory."""

    def __init__(self, step: LinearAttention, a: Arguments) -> None:
        (batch, heads, tokens, queries, columns), rows = step.out.shape, step.present.shape[2]
        self.width = _VECTORS * a.target.lanes
        a.divide([batch, heads, ceil_div(columns, self.width)], (step.multiply_adds + 4 * step.present.size) // 16)
        self.tokens, self.count, self.rows = a.argument(tokens), a.size(queries), a.argument(rows)
        self.columns, self.state = a.compiled_in(columns), a.local(np.float32, rows * self.width)
        self.out, self.present, self.past = map(a.tensor, (step.out, step.present, step.past))
        self.queries, self.keys, self.values = map(a.tensor, (step.queries, step.keys, step.values))
        self.kept, self.rates = (a.tensor(view) if view else None for view in (step.kept, step.rates))

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        (*head, block), lanes = unit, k.target.lanes
        columns = [block * self.width + vector * lanes for vector in range(_VECTORS)]
        is_whole = is_multiple(self.columns, self.width)
        strips = [Strip(k, at, lanes, None if is_whole else k.first_lanes(self.columns - at, lanes)) for at in columns]

        def load(tensor: Tensor, place: Index) -> list[Value]:
            return [strip.load(tensor.at([*head, place]), tensor.strides[-1]).splat(lanes) for strip in strips]

        def store(tensor: Tensor, index: Sequence[Index], vectors: Sequence[Value]) -> None:
            for strip, vector in zip(strips, vectors, strict=True):
                strip.store(tensor.at([*head, *index]), vector)

        with k.loop(self.rows) as row:
            self._keep(row, load(self.past, row))
        with k.loop(self.tokens) as token:
            store(self.out, [token], self._update(k, [*head, token], load(self.values, token)))
            with k.loop(1, self.count) as query:
                store(self.out, [token, query], self._read(k, self.queries.below([*head, token, query]), self._row))
        with k.loop(self.rows) as row:
            store(self.present, [row], self._row(row))

    def _update(self, k: Builder, token: Sequence[Index], change: Sequence[Value]) -> list[Value]:
        """Gives what the first query reads."""
        key = self.keys.below(token)

        def decayed(row: Value) -> list[Value]:
            share = self.kept.at([*token, row]).load() if self.kept else None
            return [vector if share is None else vector * share for vector in self._row(row)]

        if self.rates:
            rate, known = self.rates.at(token).load(), self._read(k, key, decayed)
            change = [(value - given) * rate for value, given in zip(change, known, strict=True)]

        def updated(row: Value) -> list[Value]:
            factor = key.at([row]).load()
            vectors = [k.fma(factor, new, old) for new, old in zip(change, decayed(row), strict=True)]
            self._keep(row, vectors)
            return vectors

        return self._read(k, self.queries.below([*token, 0]), updated)

    def _read(self, k: Builder, factors: Tensor, row_at: Callable[[Value], Sequence[Value]]) -> list[Value]:
        totals = [k.variable(k.constant(0, np.float32, k.target.lanes)) for _ in range(_VECTORS)]
        with k.loop(self.rows) as row:
            factor = factors.at([row]).load()
            for total, vector in zip(totals, row_at(row), strict=True):
                total.value = k.fma(factor, vector, total.value)
        return [total.value for total in totals]

    def _row(self, row: Value) -> list[Value]:
        lanes = self.width // _VECTORS
        return [(self.state + (row * self.width + vector * lanes)).load(lanes) for vector in range(_VECTORS)]

    def _keep(self, row: Value, vectors: Sequence[Value]) -> None:
        store_tile([self.state + row * self.width], [vectors])
