"""Parts of a kernel that are compiled by themselves. Kernels then share what they have in common."""

from collections.abc import Callable
from functools import cache
from typing import Protocol

import numpy as np

from ort_host_numba_jit.kernels.arguments import Arguments
from ort_host_numba_jit.kernels.kernel import kernel_builder, key_of
from ort_host_numba_jit.llvm import Builder, Index, Pointer
from ort_host_numba_jit.llvm.objects import Module


class Part(Protocol):
    """It is written as a `Kernel` is, but has neither units nor local memory, and calls no routine."""

    def emit(self, k: Builder, given: Pointer) -> None:
        """`given` are the words of a call."""


class PartCall:
    """How a kernel calls a part. The part has `Arguments` of its own, which leave no trace in that kernel's code."""

    def __init__(self, a: Arguments, make: Callable[[Arguments], Part]) -> None:
        k = kernel_builder(a.target)
        k.size()  # The first word is the part's own address.
        own = Arguments(k)
        part = make(own)

        @cache
        def write() -> str:
            part.emit(k, k.pointer_at(k.task, np.int64))
            return k.function.module()

        self._args = a.table([Module(key_of(part, k), write), *own.words])

    def __repr__(self) -> str:
        return repr(self._args)

    def __call__(self, k: Builder, *given: Index) -> None:
        status = k.call(self._args[0], self._args, k.bases, k.words(*given))
        with k.when(status != 0):
            k.fail(status)
