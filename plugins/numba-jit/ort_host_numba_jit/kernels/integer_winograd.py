"""Winograd's convolution in integers, which is exact."""

from collections.abc import Sequence

import numpy as np

from ort_host_numba_jit.ir.steps import IntegerWinograd
from ort_host_numba_jit.ir.toom_cook import ToomCook
from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.kernel import emits
from ort_host_numba_jit.kernels.patches import PatchKernel
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value

_NINTH = pow(9, -1, 2**32)  # 24 * 24 is 9 * 2**6.


@emits(IntegerWinograd)
class IntegerWinogradKernel(PatchKernel):
    def __init__(self, step: IntegerWinograd, a: Arguments) -> None:
        super().__init__(step, a, np.int16, _forward, _backward)

    def _prepare(self, k: Builder, number: Value, corner: Sequence[Index], patch: Pointer) -> None:
        self.read(k, patch.address(), 0, *corner)
        self._transform(k, patch)

    def _finish(self, k: Builder, number: Value, panel: Index, panels: Index, patch: Pointer) -> None:
        self._transform_back(k, patch, panels)


def _forward(k: Builder, axes: Sequence[ToomCook], along: int, line: Sequence[Value]) -> list[Value]:
    a, b, c, d, e, f = line
    even, odd, far_even, far_odd = e - 4 * c, d - 4 * b, e - c, d - b
    ends = 4 * (a - c) + far_even, f - d - 4 * far_odd
    return [ends[0], even + odd, even - odd, far_even + 2 * far_odd, far_even - 2 * far_odd, ends[1]]


def _backward(k: Builder, axes: Sequence[ToomCook], along: int, line: Sequence[Value]) -> list[Value]:
    at_zero, a, b, c, d, at_infinity = line
    even, odd, far_even, far_odd = a + b, a - b, c + d, c - d
    outputs = [at_zero + even + far_even, odd + 2 * far_odd, even + 4 * far_even, odd + 8 * far_odd + 4 * at_infinity]
    return [(output * _NINTH) >> 6 for output in outputs] if along else outputs
