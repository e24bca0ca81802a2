"""Reductions of a formula over its last axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ort_host.sdk import DType
from ort_host_numba_jit.native import Builder, Target, Value
from ort_host_numba_jit.steps.loops import Row, Span, sweep, unravel, write_row
from ort_host_numba_jit.steps.operations import OPERATIONS
from ort_host_numba_jit.steps.rows import ReadingStep, whole
from ort_host_numba_jit.tensors.sizes import Dim, ceil_div, hint, is_fixed, minimum
from ort_host_numba_jit.tensors.views import Shape, merge_axes

_COLUMNS_PER_UNIT = 128
_SHORT_SUM = 1024


@dataclass(frozen=True, eq=False)
class Reduce(ReadingStep):
    """Combines the elements of `source` with an operation. Its axes are those of the result and then `extent`.

    Vectors run along the reduced axes if the elements lie closest there, and otherwise `across` the result's last.
    """

    operation: str
    dtype: DType
    extent: Shape
    across: bool = False

    @property
    def _parts(self) -> Dim:
        return ceil_div(self.result.out.shape[-1], _COLUMNS_PER_UNIT if self.across else 1)

    @property
    def _wide(self) -> DType:
        """The type of the running totals. A long float32 sum would lose its last terms."""
        count = math.prod(self.extent)
        is_short = is_fixed(count) and count <= _SHORT_SUM
        is_float_sum = self.operation == "add" and self.dtype.kind == "f"
        return np.dtype(np.float64) if is_float_sum and not is_short else self.dtype

    @property
    def units(self) -> Dim:
        return math.prod(self.result.out.shape[:-1]) * self._parts

    @property
    def cycles(self) -> Dim:
        return self.result.out.size * math.prod(self.extent) * (1 + len(self.source.terms)) // 8 + 20 * self.units

    def finish(self, target: Target, threads: int) -> Self:
        kept, count = self.result.out.rank, len(self.result.views)
        views = self.source.views
        main = max(views, key=lambda view: hint(view.buffer.size))
        order = [axis for axis in main.order if axis >= kept]
        sources = merge_axes([view.transpose([*range(kept), *order]) for view in views], kept)
        merged = merge_axes([*self.result.views, *sources], 0, kept)
        if not merged[0].rank:
            merged = [view.insert(0) for view in merged]
        kept = merged[0].rank
        sources = [view if view.rank > kept else view.insert(kept) for view in merged[count:]]
        across = main.order[-1] < self.result.out.rank
        if across:
            sources = [view.move_to_end([kept - 1]) for view in sources]
        extent = sources[0].shape[kept - 1 : -1] if across else sources[0].shape[kept:]
        result, source = self.result.with_views(merged[:count]), self.source.with_views(sources)
        return replace(self, result=result, source=source, extent=extent, across=across)

    def emit(self, k: Builder, unit: Value) -> None:
        *rows, columns = self.result.out.shape
        *index, part = unravel(unit, [*rows, self._parts])
        if not self.across:
            total = self._along(k, [*index, part])
            write_row(k, self.result, index, part, 1, lambda span: total.astype(self.dtype))
            return
        start = part * _COLUMNS_PER_UNIT
        count = columns if is_fixed(self._parts, 1) else minimum(columns - start, _COLUMNS_PER_UNIT)
        totals = k.stack(self._wide, _COLUMNS_PER_UNIT) - start
        sweep(k, start, count, lambda span: whole(span).store(totals, self._start(k)))
        with k.loops(self.extent) as place:
            read = Row(k, self.source, [*index, *place])

            def combine(span: Span) -> None:
                total = OPERATIONS[self.operation](k, whole(span).load(totals), read(span).astype(self._wide))
                whole(span).store(totals, total)

            sweep(k, start, count, combine)
        write_row(k, self.result, index, start, count, lambda span: whole(span).load(totals).astype(self.dtype))

    def _along(self, k: Builder, index: Sequence[Dim]) -> Value:
        operation, start = OPERATIONS[self.operation], self._start(k)
        # Two totals take turns, so that an operation need not wait for the one before it.
        a, b = (k.variable(start.splat(k.target.lanes)) for _ in range(2))
        with k.loops(self.extent[:-1]) as place:
            read = Row(k, self.source, [*index, *place])

            def combine(span: Span) -> None:
                a.value, b.value = b.value, operation(k, a.value, span.only(read(span).astype(self._wide), start))

            sweep(k, 0, self.extent[-1], combine)
        return operation(k, a.value, b.value).reduce(lambda x, y: operation(k, x, y))

    def _start(self, k: Builder) -> Value:
        return k.constant(identity_of(self.operation, self.dtype), self._wide)


def identity_of(operation: str, dtype: DType) -> float:
    """The operand that changes nothing."""
    if operation in ("add", "multiply"):
        return int(operation == "multiply")
    least, most = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return least if operation == "maximum" else most
