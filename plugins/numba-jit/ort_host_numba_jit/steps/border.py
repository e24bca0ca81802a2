"""Fills the edge of a padded buffer, whose interior another step writes."""

from dataclasses import dataclass

from ort_host_numba_jit.native import Builder, Value
from ort_host_numba_jit.steps.loops import write_row
from ort_host_numba_jit.steps.step import Step
from ort_host_numba_jit.tensors.formulas import Formula, Result
from ort_host_numba_jit.tensors.sizes import Dim
from ort_host_numba_jit.tensors.views import View


@dataclass(frozen=True, eq=False)
class Stripes:
    """`count` runs of `length` elements, `period` apart."""

    start: Dim
    count: Dim
    period: Dim
    length: Dim


@dataclass(frozen=True, eq=False)
class Border(Step):
    """`out` is the start of a buffer, and `value` the same for every element."""

    out: View
    value: Formula
    stripes: tuple[Stripes, ...]

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.out,)

    def emit(self, k: Builder, unit: Value) -> None:
        for stripes in self.stripes:
            with k.loop(stripes.count) as number:
                start = stripes.start + number * stripes.period
                write_row(k, Result(self.out, self.value), [], start, stripes.length)
