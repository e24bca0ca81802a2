"""What views and formulas are inside a kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from ort_host.sdk import DType, Record
from ort_host_numba_jit.ir.formulas import Apply, Computed
from ort_host_numba_jit.ir.types import compute_type
from ort_host_numba_jit.kernels.indices import offset_of
from ort_host_numba_jit.llvm import Index, Pointer, Value


class Tensor(Record, eq=False):
    """A view, without its shape. Along an outer axis of size 1 its stride is 0."""

    start: Pointer
    strides: tuple[Index, ...]

    @property
    def dtype(self) -> DType:
        """That of the values which it loads and stores."""
        return compute_type(self.start.dtype)

    def at(self, index: Sequence[Index]) -> Pointer:
        """The element at `index`, which is filled up with zeros."""
        return self.start + offset_of(index, self.strides)

    def below(self, index: Sequence[Index]) -> "Tensor":
        """Its last axes, at one index of the others."""
        return Tensor(self.at(index), self.strides[len(index) :])


class Expression(Record, eq=False):
    """A formula."""

    terms: tuple[Tensor | Value | Computed | Apply, ...] = (Computed(),)

    @property
    def tensors(self) -> list[Tensor]:
        return [term for term in self.terms if isinstance(term, Tensor)]

    @property
    def is_plain(self) -> bool:
        return len(self.terms) == 1

    def with_tensors(self, tensors: Sequence[Tensor]) -> Self:
        remaining = iter(tensors)
        return replace(self, terms=tuple(next(remaining) if isinstance(term, Tensor) else term for term in self.terms))


class Sink(Record, eq=False):
    """A result: where elements go, and the epilogue that they pass through on the way."""

    out: Tensor
    epilogue: Expression = Expression()

    @property
    def tensors(self) -> list[Tensor]:
        return [self.out, *self.epilogue.tensors]


class Sliding(Record, eq=False):
    """A window. Tap `t` of output `o` reads the input `o * stride + t * dilation - before`."""

    kernel: Index
    stride: Index
    dilation: Index
    before: Index
    output: Index
