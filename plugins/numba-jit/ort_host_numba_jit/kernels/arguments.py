"""Splits a step into what is compiled into its kernel, and the arguments that the kernel is called with."""

import math
from collections.abc import Hashable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ort_host.sdk import Window
from ort_host_numba_jit.ir.arithmetic import is_fixed, product, round_up
from ort_host_numba_jit.ir.formulas import DIVISIONS, Apply, Computed, Formula, Number, Result, Term
from ort_host_numba_jit.ir.sizes import Dim, Size, identity, is_multiple
from ort_host_numba_jit.ir.types import compute_type
from ort_host_numba_jit.ir.views import View
from ort_host_numba_jit.kernels.operands import Expression, Sink, Sliding, Tensor
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value
from ort_host_numba_jit.llvm.objects import Module
from ort_host_numba_jit.runtime.abi import ALIGNMENT

_SHORT_ROW_VECTORS = 4

Word: TypeAlias = "Dim | View | str | Module | list[Word]"
"""A number; a tensor, which takes two words; the address of a symbol or of a routine; or a table of further words."""


class Arguments:
    """Each method takes something of the step, and gives what stands for it in the kernel.

    Steps that differ only in arguments share a kernel, so whatever does not shape the code should be one.
    """

    def __init__(self, k: Builder) -> None:
        self.target = k.target
        self.words: list[Word] = []
        """What the kernel is called with."""
        self.local_bytes: Dim = 0
        self.units: Dim = 1
        self.cycles: Dim = 0
        self.grid: list[Index] = []
        self.error = ""
        """What a status of the kernel's own means. `{}` stands for the number that it reports."""
        self._k = k
        self._sizes: dict[Hashable, Value] = {}

    def divide(self, grid: Sequence[Dim], cycles: Dim) -> list[Index]:
        """The work is a unit for each index of `grid`, in any order. `cycles` guesses how long all of them take.

        That decides how many threads are worth waking, and how soon the kernel must notice a wish to stop.
        """
        self.units, self.cycles, self.grid = product(grid), cycles, self.sizes(grid)
        return self.grid

    def size(self, size: Dim) -> Index:
        """An argument, unless it is 0 or 1, which may save a loop."""
        return size if is_fixed(size, 0) or is_fixed(size, 1) else self.argument(size)

    def sizes(self, sizes: Sequence[Dim]) -> list[Index]:
        return [*map(self.size, sizes)]

    def compiled_in(self, size: Dim) -> Index:
        """An argument only if it is symbolic. This is for a size that shapes an innermost loop."""
        return size if is_fixed(size) else self.argument(size)

    def row_length(self, size: Dim) -> Index:
        """For a size that vectors run along. The kernel knows whether they leave a rest, and all of a short row."""
        lanes = self.target.lanes
        if is_fixed(size) and size <= (_SHORT_ROW_VECTORS * lanes if size % lanes else lanes):
            return size
        length = self.argument(size)
        length.factor = lanes if is_multiple(size, lanes) else 1
        return length

    def argument(self, size: Dim) -> Value:
        if identity(size) not in self._sizes or not isinstance(size, Size):
            self.words.append(size)
            self._sizes[identity(size)] = self._k.size()
        return self._sizes[identity(size)]

    def number(self, number: float, dtype: DTypeLike) -> Value:
        with np.errstate(over="ignore"):
            exact = np.array(number, dtype).astype(compute_type(np.dtype(dtype)))
        self.words.append(int(exact.view(f"i{exact.itemsize}")))
        value = self._k.number(exact.dtype)
        value.may_be_nan = math.isnan(number)
        return value

    def tensor(self, view: View, compiled_in: int = 1) -> Tensor:
        """The strides of the last axes are `compiled_in`."""
        self.words.append(view)
        start = self._k.pointer(view.buffer.dtype)
        strides = [0 if is_fixed(size, 1) else stride for size, stride in zip(view.shape, view.strides, strict=True)]
        strides[-1] = 1 if is_fixed(view.strides[-1], 1) else strides[-1]
        return Tensor(start, (*self.sizes(strides[:-compiled_in]), *map(self.compiled_in, strides[-compiled_in:])))

    def table(self, words: "Sequence[Word]") -> Pointer:
        """Words of which the kernel's code does not know how many there are."""
        self.words.append(list(words))
        return self._k.table(np.int64)

    def stack(self, dtype: DTypeLike, count: int) -> Pointer:
        return self._k.stack(dtype, count)

    def symbol(self, name: str) -> Value:
        """The address of a function that the loader is given."""
        self.words.append(name)
        return self._k.size()

    def expression(self, formula: Formula) -> Expression:
        uses = {term.operands[-1]: term.operation for term in formula.terms if isinstance(term, Apply)}
        return Expression(tuple(self._term(term, uses.get(position)) for position, term in enumerate(formula.terms)))

    def sink(self, result: Result) -> Sink:
        return Sink(self.tensor(result.out), self.expression(result.formula))

    def window(self, window: Window, *, is_unrolled: bool = False) -> Sliding:
        before, output = self.argument(window.before), self.argument(window.output)
        if is_unrolled:
            return Sliding(window.kernel, window.stride, window.dilation, before, output)
        return Sliding(
            self.size(window.kernel), self.argument(window.stride), self.argument(window.dilation), before, output
        )

    def local(self, dtype: DTypeLike, count: Dim) -> Pointer:
        """Aligned memory that each thread has for itself."""
        start = self._k.local(dtype, self.size(self.local_bytes))
        self.local_bytes += round_up(count * start.dtype.itemsize, ALIGNMENT)
        return start

    def _term(self, term: Term, last_operand_of: str | None) -> Tensor | Value | Computed | Apply:
        if isinstance(term, View):
            return self.tensor(term)
        if not isinstance(term, Number):
            return term
        if isinstance(term.value, Size):
            return self.argument(term.value).astype(compute_type(term.dtype))
        # LLVM makes better code of these.
        is_handy_divisor = last_operand_of in DIVISIONS and (
            term.dtype.kind in "iu" or math.frexp(term.value)[0] == 0.5
        )
        if term.value in (0, 1, -1) or is_handy_divisor or last_operand_of == "power":
            return self._k.constant(term.value, compute_type(term.dtype))
        return self.number(term.value, term.dtype)
