"""The range of a float32 tensor, in one pass."""

from dataclasses import dataclass

import numpy as np

from ort_host_numba_jit.native import Builder, Value
from ort_host_numba_jit.steps.loops import Span, share, sweep
from ort_host_numba_jit.steps.step import Step
from ort_host_numba_jit.tensors.sizes import Dim
from ort_host_numba_jit.tensors.views import View

_NEGATIVE_ZERO = 1 << 31


@dataclass(frozen=True, eq=False)
class Extremes(Step):
    """Each row of `out` gets the least and the greatest of 0 and a part of `values`. A NaN reaches one of the two."""

    out: View
    values: View

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.out,)

    @property
    def units(self) -> Dim:
        return self.out.shape[0]

    @property
    def cycles(self) -> Dim:
        return self.values.size // 2

    def emit(self, k: Builder, unit: Value) -> None:
        # Among the bits of floats, the lowest is greatest as unsigned and the highest as signed, with NaN beyond both.
        lanes = 2 * k.target.lanes
        low, high = k.variable(k.constant(_NEGATIVE_ZERO, np.uint32, lanes)), k.variable(k.constant(0, np.int32, lanes))

        def visit(span: Span) -> None:
            value = span.load(self.values.at([]), self.values.strides[0])
            for extreme in (low, high):
                extreme.value = k.maximum(extreme.value, value.bitcast(extreme.value.dtype))

        first, last = share(unit, self.units, self.values.size)
        sweep(k, first, last - first, visit, lanes)
        for column, extreme in enumerate((low, high)):
            self.out.at([unit, column]).store(extreme.value.max().bitcast(np.float32))
