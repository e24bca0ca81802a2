"""Fused steps as one table of native calls over one block of scratch memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ort_host.sdk import Array, DType
from ort_host_numba_jit.native import Target, load
from ort_host_numba_jit.steps.step import Step, StepKernel
from ort_host_numba_jit.tensors.sizes import Dim, Size, Symbols, hint, identity, maximum, minimum, round_up
from ort_host_numba_jit.tensors.views import Buffer, View
from ort_host_numba_jit.weights import Weights

_ALIGNMENT = 64
_SLOTS_TRIED = 64  # Trying every free slot would take quadratic time in a very wide graph.
_CYCLES_PER_TASK = 6000
_TASKS_PER_THREAD = 64
# A call's bases are 0, for weights, which are given by address; then its scratch memory; then inputs and outputs.
_ABSOLUTE, _SCRATCH, _ARGUMENTS = range(3)


@dataclass(frozen=True, slots=True)
class Call:
    """A program's table for one set of sizes. It does not change, so concurrent runs share it."""

    program: Program
    table: Array
    address: int
    scratch_bytes: int
    local_bytes: int
    outputs: Sequence[tuple[tuple[int, ...], DType]]


class Program:
    """One variant of a partition. It serves every call that passes the guards in `symbols`."""

    def __init__(
        self,
        steps: Sequence[Step],
        outputs: Sequence[View],
        symbols: Symbols,
        weights: Weights,
        target: Target,
        threads: int,
    ) -> None:
        self.steps = [step.finish(target, threads) for step in steps]
        self._weights = weights
        self._arrays: list[Array] = []
        self._outputs = [(view.rank, view.dtype) for view in outputs]
        self._offsets, scratch_bytes = _plan_scratch(self.steps)
        header: list[Dim] = [len(steps)]
        arguments: list[Dim] = []
        local_bytes: Dim = 0
        for step in self.steps:
            kernel, sizes, views = StepKernel.of(step)
            units, most = step.units, 1 if threads == 1 else _TASKS_PER_THREAD * threads
            tasks = minimum(units, minimum(step.cycles // _CYCLES_PER_TASK + 1, most))
            header += [load(kernel, target), tasks, 1 + 3 * len(steps) + len(arguments)]
            arguments += [units, tasks, *sizes, *(word for view in views for word in self._place(view))]
            local_bytes = maximum(local_bytes, step.local_bytes)
        totals = [scratch_bytes, round_up(local_bytes, _ALIGNMENT), *(size for view in outputs for size in view.shape)]
        self._totals_start = len(header) + len(arguments)
        self._compile([*header, *arguments, *totals], symbols)

    def bind(self, numbers: Sequence[int]) -> Call | None:
        """The call for these sizes, or None if they fail a guard."""
        values = self._evaluate(numbers)
        if values is None:
            return None
        table = self._template.copy()
        table[self._symbolic] = np.array(values, np.int64)[self._sources]
        scratch_bytes, local_bytes, *sizes = table[self._totals_start :].tolist()
        remaining = iter(sizes)
        outputs = [(tuple([next(remaining) for _ in range(rank)]), dtype) for rank, dtype in self._outputs]
        return Call(self, table, table.ctypes.data, scratch_bytes, local_bytes, outputs)

    def _compile(self, words: Sequence[Dim], symbols: Symbols) -> None:
        """Splits the table into what is fixed and a function for the rest, which evaluates each expression once."""
        symbolic = {position: word for position, word in enumerate(words) if isinstance(word, Size)}
        distinct = {identity(word): word for word in symbolic.values()}
        numbers = {key: number for number, key in enumerate(distinct)}
        self._template = np.array([0 if isinstance(word, Size) else word for word in words], np.int64)
        self._symbolic = np.array(list(symbolic), np.intp)
        self._sources = np.array([numbers[identity(word)] for word in symbolic.values()], np.intp)
        self._evaluate = symbols.compile(list(distinct.values()))

    def _place(self, view: View) -> tuple[int, Dim]:
        buffer, offset = view.buffer, view.offset * view.dtype.itemsize
        if buffer.is_constant:
            self._arrays.append(self._weights.contents(buffer))
            return _ABSOLUTE, self._arrays[-1].ctypes.data + offset
        if buffer.is_scratch:
            return _SCRATCH, self._offsets[buffer] + offset
        return _ARGUMENTS + buffer.argument, offset


def _plan_scratch(steps: Sequence[Step]) -> tuple[dict[Buffer, Dim], Dim]:
    """Each scratch buffer's offset, and the total. Buffers that are never alive together share a slot."""
    touched = [[view for view in (*step.writes, *step.reads) if view.buffer.is_scratch] for step in steps]
    last_use = {view.buffer: position for position, views in enumerate(touched) for view in views}
    slots: dict[Buffer, int] = {}
    sizes: list[Dim] = []
    free: list[int] = []
    for position, views in enumerate(touched):
        for view in views:
            if view.buffer not in slots:
                slots[view.buffer] = _take_slot(view.buffer.size * view.dtype.itemsize, sizes, free)
        free += {slots[view.buffer] for view in views if last_use[view.buffer] == position}
    offsets: list[Dim] = [0]
    for size in sizes:
        offsets.append(offsets[-1] + round_up(size, _ALIGNMENT))
    return {buffer: offsets[slot] for buffer, slot in slots.items()}, offsets[-1]


def _take_slot(size: Dim, sizes: list[Dim], free: list[int]) -> int:
    """The free slot that has to grow least. Among equals the one freed last, which is likeliest to be cached."""
    if not free:
        sizes.append(size)
        return len(sizes) - 1
    slot = min(reversed(free[-_SLOTS_TRIED:]), key=lambda candidate: max(hint(size) - hint(sizes[candidate]), 0))
    free.remove(slot)
    sizes[slot] = maximum(sizes[slot], size)
    return slot
