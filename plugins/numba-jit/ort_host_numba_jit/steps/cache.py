"""A key-value cache whose sequences have different lengths."""

from dataclasses import dataclass

from ort_host.sdk import InvalidArgument
from ort_host_numba_jit.native import Builder, Value
from ort_host_numba_jit.steps.loops import unravel, write_row
from ort_host_numba_jit.steps.step import Step
from ort_host_numba_jit.tensors.formulas import Result
from ort_host_numba_jit.tensors.sizes import Dim
from ort_host_numba_jit.tensors.views import View


@dataclass(frozen=True, eq=False)
class Append(Step):
    """Each head gets the rows of `past` before its sequence's start, then those of `new`, and then zeros.

    All three are [batch, heads, rows, size]. No sequence's length may exceed `total`.
    """

    out: View
    past: View
    new: View
    starts: View
    lengths: View
    total: Dim

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.out,)

    @property
    def units(self) -> Dim:
        return self.out.shape[0] * self.out.shape[1]

    @property
    def cycles(self) -> Dim:
        return self.out.size // 2

    def emit(self, k: Builder, unit: Value) -> None:
        head = unravel(unit, self.out.shape[:2])
        start, length = (view.at(head[:1]).load() for view in (self.starts, self.lengths))
        with k.when((start < 0) | (start > self.past.shape[2]) | (length < 1) | (length > self.total)):
            k.fail(1)
        self._copy(k, self.past, head, 0, start)
        self._copy(k, self.new, head, start, self.new.shape[2])
        with k.loop(start + self.new.shape[2], self.out.shape[2]) as row:
            write_row(k, Result(self.out), [*head, row], 0, self.out.shape[3], lambda _: k.constant(0, self.out.dtype))

    def _copy(self, k: Builder, source: View, head: list[Dim], first: Dim, count: Dim) -> None:
        with k.loop(count) as row:
            start, stride = source.at([*head, row]), source.strides[3]
            index = [*head, first + row]
            write_row(k, Result(self.out), index, 0, self.out.shape[3], lambda span: span.load(start, stride))

    def error(self, status: int) -> Exception:
        return InvalidArgument("seqlens_k does not fit the new tokens, the past ones and total_sequence_length")
