"""What every kernel is, and how a step becomes a module to compile and a call of it."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Protocol, TypeVar

import numpy as np

from ort_host.sdk import Record
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps import Step
from ort_host_numba_jit.ir.target import Target
from ort_host_numba_jit.kernels.arguments import Arguments, Word
from ort_host_numba_jit.kernels.indices import share, unravel
from ort_host_numba_jit.llvm import Builder, Index
from ort_host_numba_jit.llvm.atomics import Atomic
from ort_host_numba_jit.llvm.objects import Module
from ort_host_numba_jit.runtime.abi import Base, Status

_LONG_UNIT_CYCLES = 200_000_000


class Kernel(Protocol):
    """Its constructor takes a step and `Arguments`, and keeps no more than the code needs.

    The `repr` of its attributes is its key in the cache. So it keeps neither the step nor a `Size` or a `View`.
    """

    def emit(self, k: Builder, unit: Sequence[Index]) -> None:
        """Writes the code for one index of the grid that was given to `Arguments.divide`."""


_Factory = TypeVar("_Factory", bound=Callable[[Any, Arguments], Kernel])
KERNELS: dict[type[Step], Callable[[Any, Arguments], Kernel]] = {}


def emits(kind: type[Step]) -> Callable[[_Factory], _Factory]:
    """Registers what makes the kernel for a kind of step."""

    def register(factory: _Factory) -> _Factory:
        KERNELS[kind] = factory
        return factory

    return register


class Launch(Record, eq=False):
    """A step's module, and how to call it. The first two words of its args are the numbers of units and of tasks."""

    step: Step
    module: Module
    words: Sequence[Word]
    units: Dim
    cycles: Dim
    local_bytes: Dim
    error: str

    @property
    def modules(self) -> list[Module]:
        """Its own, and those of the routines that it calls."""
        tables = (word for word in self.words if isinstance(word, list))
        return [self.module, *(word for table in tables for word in table if isinstance(word, Module))]


def launch(step: Step, target: Target) -> Launch:
    k = kernel_builder(target)
    units, tasks = k.size(), k.size()
    a = Arguments(k)
    kernel = KERNELS[type(step)](step, a)
    has_long_units = a.cycles > a.units * _LONG_UNIT_CYCLES

    @cache
    def write() -> str:
        stop_if_asked = partial(_stop_if_asked, k, Atomic(k.pointer_at(k.bases[Base.STOP_FLAG], np.int64)))
        with k.loop(*share(k.task, tasks, units)) as unit:
            stop_if_asked()
            if has_long_units:
                k.each_turn = stop_if_asked
            kernel.emit(k, unravel(unit, a.grid))
        return k.function.module()

    key = f"{key_of(kernel, k)} {a.grid} {has_long_units}"
    return Launch(step, Module(key, write), a.words, a.units, a.cycles, a.local_bytes, a.error)


def kernel_builder(target: Target) -> Builder:
    k = Builder(target)
    k.hides_counters = target.is_x86
    return k


def key_of(kernel: object, k: Builder) -> str:
    """After its constructor has run."""
    return repr((type(kernel), vars(kernel), k.function.prologue, k.function.lines))


def _stop_if_asked(k: Builder, flag: Atomic) -> None:
    with k.when(flag.load() != 0):
        k.fail(Status.STOPPED)
