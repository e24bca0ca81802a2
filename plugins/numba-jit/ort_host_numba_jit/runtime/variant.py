"""An executable that is loaded, and its calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap, zip_longest
from time import perf_counter_ns
from typing import Any, TypeAlias

import numpy as np

from ort_host.sdk import Allocator, Array, Destination, InvalidArgument, Run, check_fits
from ort_host_numba_jit.runtime import pool
from ort_host_numba_jit.runtime.abi import CALL_WORDS, Status
from ort_host_numba_jit.runtime.binding import Binder
from ort_host_numba_jit.runtime.blocks import SMALL_BYTES, Block, allocate_block, spare_blocks, take_small_block
from ort_host_numba_jit.runtime.executable import CODE, WORK, Executable
from ort_host_numba_jit.runtime.finishing import finishers
from ort_host_numba_jit.runtime.loader import LoadedCode
from ort_host_numba_jit.runtime.resident import resident
from ort_host_numba_jit.runtime.results import LARGE_BYTES, RecyclingArena
from ort_host_numba_jit.runtime.store import Store
from ort_host_numba_jit.runtime.watching import watch

PROVIDER = "NumbaJitExecutionProvider"

_LONG_CYCLES = 100_000_000  # Far below a second, because kernels only guess their cycles.
_BRIEF_CYCLES = 2_000_000  # Likewise far below the time after which the driver gives Python a turn.
_SURELY_SMALL = LARGE_BYTES // 8 - 1  # Elements, of any type.
_NEVER_SET = np.zeros(1, np.int64)
_NO_STOP_FLAG = _NEVER_SET.ctypes.data

Destinations: TypeAlias = Sequence[Destination | None] | None
_Failure: TypeAlias = tuple[int, int] | None


class Unsupported(Exception):
    """The call is valid, but numba-jit has no code for it."""


class NotFinite(Unsupported):
    """That holds only for the values of this one call."""


class Variant:
    def __init__(self, executable: Executable, store: Store) -> None:
        weights, functions = store.weights, store.functions
        resident.load(executable.pool_code)
        self.executable = executable
        self._code = LoadedCode(executable.code)
        symbols = {symbol for _, symbol in executable.relocations}
        self.weights = {symbol: weights[symbol] for symbol in symbols if symbol in weights}
        self.functions = {symbol: functions[symbol] for symbol in symbols if symbol in functions}
        addresses = {CODE: self._code.address} | {name: found.address for name, found in self.functions.items()}
        addresses |= {symbol: array.ctypes.data for symbol, array in self.weights.items()}
        table = np.array(executable.table, np.int64)
        for word, symbol in executable.relocations:
            table[word] += addresses[symbol]
        # Many outputs are alike, as a decoder's caches are.
        forms = [
            (shape, np.dtype(each.dtype)) for shape, each in zip(executable.shapes, executable.outputs, strict=True)
        ]
        numbered = {form: number for number, form in enumerate(dict.fromkeys(forms))}
        self.output_forms = [numbered[form] for form in forms]
        self.forms, wanted = [], [0, 1, 2, 3]
        for shape, dtype in numbered:
            self.forms.append((slice(len(wanted), len(wanted) + len(shape)), dtype))
            wanted += shape
        self.binder = Binder(executable, table, wanted)
        self.finishers = finishers(executable.outputs)
        self.sharers = [(each.updates, None) if each.is_final else () for each in executable.outputs]
        """For each output, what the `input` of its destination may be."""

    def bind(self, inputs: tuple[Any, ...], threads: int, deciding: list[int], last: Call | None) -> Call | None:
        """The call with these inputs, which may be the `last` one. None unless they are contiguous arrays that fit."""
        binder = self.binder
        found = resident.bind(binder.plan, last.table if last else b"", inputs, threads, deciding)
        if found is True:
            return last
        if found is False or not (table := found or binder.bind_exactly(inputs, threads, deciding)):
            return None
        return Call(self, table, threads)

    def error(self, call: int, status: int) -> Exception:
        site = self.executable.calls[call]
        if status == Status.NOT_FINITE:
            return NotFinite(f"{site.subject}: it has no code for weights that hold NaN or infinity")
        if status == Status.DIVISION_BY_ZERO:
            return InvalidArgument(f"{site.subject}: integer division by zero")
        if not site.function:
            return InvalidArgument(f"{site.subject}: {site.error.format(status // 2)}")
        error = self.functions[site.function].error(status)
        error.args = (f"{site.subject}: {error}",)
        return error


class Call:
    """A variant's table for one set of sizes. It does not change, so concurrent runs share it."""

    def __init__(self, variant: Variant, table: bytes, threads: int) -> None:
        sizes = variant.binder.read_sizes(table)
        self.variant, self.table, self.address = variant, table, sizes[-1]
        self.scratch_bytes, self.local_bytes, self._most_cycles, tasks = sizes[:4]
        self.threads = threads if tasks >= threads else tasks or 1  # More would only need memory.
        self.total_bytes = self.scratch_bytes + self.threads * self.local_bytes
        forms, largest = [], self.scratch_bytes
        for dimensions, dtype in variant.forms:
            shape = sizes[dimensions]
            forms.append((shape, dtype))
            largest += math.prod(shape)
        self._may_be_large = largest > _SURELY_SMALL
        if self._may_be_large:
            for shape, dtype in [*forms, ((self.scratch_bytes,), np.dtype(np.uint8))]:
                check_fits(shape, dtype)
        numbers = variant.output_forms
        self.outputs = forms if len(forms) == len(numbers) else [*map(forms.__getitem__, numbers)]
        """The shape and dtype of each."""

    @property
    def is_small(self) -> bool:
        """Whether it needs little memory, and ends before anyone could want to stop it."""
        is_brief = self._most_cycles * len(self.variant.executable.calls) <= _BRIEF_CYCLES
        return is_brief and self.total_bytes <= SMALL_BYTES and not self._may_be_large

    def run(self, inputs: Sequence[Array], allocator: Allocator, run: Run, destinations: Destinations) -> list[Array]:
        """The inputs are contiguous."""
        empty: Callable[..., Array] = np.empty
        if self._may_be_large and isinstance(allocator, RecyclingArena):
            empty = allocator.result
        outputs = self._bound_outputs(destinations, empty) if destinations else [*starmap(empty, self.outputs)]
        if self._most_cycles > _LONG_CYCLES:
            stop_flag, block = np.zeros(1, np.int64), allocate_block(allocator, self.total_bytes)
            work = partial(self._execute, stop_flag, block, inputs, outputs, run, None)
            failure = watch(work, stop_flag, run.raise_if_terminated)
        else:
            takes_spare = self.total_bytes <= SMALL_BYTES
            block = take_small_block() if takes_spare else allocate_block(allocator, self.total_bytes)
            failure = self._execute(_NO_STOP_FLAG, block, inputs, outputs, run, run.raise_if_terminated)
            if takes_spare:
                spare_blocks.append(block)
        if failure:
            raise self.variant.error(*failure)
        for finish in self.variant.finishers:
            finish(outputs)
        return outputs

    def _bound_outputs(self, destinations: Sequence[Destination | None], empty: Callable[..., Array]) -> list[Any]:
        return [
            offer.tensor if offer and offer.input in sharers and offer.tensor.shape == form[0] else empty(*form)
            for offer, form, sharers in zip_longest(destinations, self.outputs, self.variant.sharers)
        ]

    def _execute(
        self,
        stop_flag: int | Array,
        block: Block,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        run: Run,
        check: Callable[[], None] | None,
    ) -> _Failure:
        _, scratch = block
        bases: list[int | Array] = [0, stop_flag, scratch, *inputs, *outputs]
        local = scratch + self.scratch_bytes
        if run.profiler is None:
            return pool.run(self.address, bases, local, self.local_bytes, self.threads, check)
        # A profile makes the calls one by one, each as the only call of a copy of the table.
        whole, numbers = np.frombuffer(self.table, np.int64), self.variant.binder.read_numbers(self.table)
        table = whole.copy()
        table[0] = 1
        address, work = table.ctypes.data, iter(self.variant.executable.work(numbers) or ())
        for number, site in enumerate(self.variant.executable.calls):
            table[1 : 1 + CALL_WORDS] = whole[1 + CALL_WORDS * number :][:CALL_WORDS]
            start = perf_counter_ns()
            if failure := pool.run(address, bases, local, self.local_bytes, self.threads, check):
                return number, failure[1]
            end = perf_counter_ns()
            details = {"provider": PROVIDER, "nodes": list(site.nodes), "tasks": int(table[2]) if table[1] else 1}
            run.profiler.record(site.step, "Kernel", start, end, details | dict(zip(WORK, work, strict=False)))
            if check:
                check()
        return None
