"""Runs a plan. The plan never changes and each run has its own values, so many threads can share one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from functools import partial
from operator import itemgetter
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ort_host import errors
from ort_host._process.caching import cached_property
from ort_host._process.records import Record
from ort_host.engine.providers.manager import ProviderHooks
from ort_host.ir.types import element_name
from ort_host.sdk import CPU, Compute, Device, DeviceTensor, DType, Node, Run, ValueType, current_run
from ort_host.sdk._context import CURRENT_RUN
from ort_host.sdk._memory import device_of


class Output(NamedTuple):
    """Where a result goes, and what it must be."""

    slot: int
    name: str
    type: ValueType
    device: Device


class Instruction(Record, eq=False, frozen=False):
    """A kernel, a compiled function, or with no `provider` a copy or a sync. Afterwards `frees` are emptied."""

    node: Node
    provider: ProviderHooks | None
    compute: Compute
    inputs: Sequence[int]
    outputs: Sequence[Output | None]
    is_compiled: bool = False
    takes_destinations: bool = False
    repeat: Callable[..., list[Any] | None] | None = None
    frees: Sequence[int] = ()
    gather: Callable[[list[Any]], Sequence[Any]] = field(init=False)
    plain_dtype: DType | None = field(init=False, default=None)
    """An array of this dtype is the whole result, and needs no further check."""
    gives_list: bool = field(init=False, default=False)
    """Likewise any list."""
    plain_slot: int = field(init=False, default=0)
    several: type = field(init=False)
    """What holds several results, as a rule."""
    stores: Sequence[tuple[int, int, DType | None, Output]] = field(init=False)
    """For each output its position, its slot, and the dtype of the arrays that need no further check."""

    def __post_init__(self) -> None:
        self.gather = _gatherer(self.inputs)
        self.several = list if self.is_compiled else tuple
        self.stores = [(place, each.slot, _plain_dtype(each), each) for place, each in enumerate(self.outputs) if each]
        if len(self.outputs) == len(self.stores) == 1 and not self.is_compiled:
            [(_, self.plain_slot, self.plain_dtype, only)] = self.stores
            self.gives_list = only.type.kind == "seq"

    @property
    def subject(self) -> str:
        return f"the partition '{self.node.name}'" if self.is_compiled else str(self.node)


class Plan:
    """A function from a graph's inputs to its outputs. `arguments` maps each argument's position to its slot."""

    def __init__(
        self,
        instructions: Sequence[Instruction],
        initial: list[Any],
        arguments: Mapping[Any, int],
        results: Sequence[int],
    ) -> None:
        self._instructions = instructions
        self._initial = initial
        self._arguments = tuple(arguments.items())
        self._result_slots, self._results = results, _gatherer(results)

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        return tuple(self.run(arguments, CURRENT_RUN.get()))

    def by_name(self, names: Sequence[str]) -> Plan:
        """The same plan, whose `run` finds its arguments in a dict."""
        arguments = {names[position]: slot for position, slot in self._arguments}
        return Plan(self._instructions, self._initial, arguments, self._result_slots)

    def with_destinations(self, first: int) -> tuple[Plan, list[int]]:
        """The same plan with further arguments, from the position `first`: the destinations of these instructions."""
        instructions, initial, arguments = [*self._instructions], [*self._initial], dict(self._arguments)
        takers = [place for place, instruction in enumerate(instructions) if instruction.takes_destinations]
        for position, place in enumerate(takers, first):
            slot = arguments[position] = len(initial)
            initial.append(None)
            taker = instructions[place]
            instructions[place] = replace(taker, compute=partial(_offer, taker.compute), inputs=[slot, *taker.inputs])
        return Plan(instructions, initial, arguments, self._result_slots), takers

    def run(self, arguments: Any, run: Run) -> Sequence[Any]:
        settings = run.settings
        values = self._initial.copy()
        for position, slot in self._arguments:
            values[slot] = arguments[position]
        for instruction in self._instructions if run.profiler is None else self._timed_instructions:
            if settings is not None:
                run.raise_if_terminated()
            try:
                result = instruction.compute(*instruction.gather(values))
            except Exception as error:
                raise blame(instruction.subject, instruction.provider, error) from error
            kind = type(result)
            if result.dtype is instruction.plain_dtype if kind is ndarray else kind is list and instruction.gives_list:
                values[instruction.plain_slot] = result
            else:
                if kind is not instruction.several or len(result) != len(instruction.outputs):
                    result = _several(instruction, result)
                for position, slot, dtype, output in instruction.stores:
                    value = result[position]
                    is_plain = type(value) is ndarray and value.dtype is dtype
                    values[slot] = value if is_plain else _checked(instruction, output, value)
            result = value = None
            for slot in instruction.frees:
                values[slot] = None
        return self._results(values)

    @cached_property
    def _timed_instructions(self) -> list[Instruction]:
        return [replace(instruction, compute=partial(_timed, instruction)) for instruction in self._instructions]


def _plain_dtype(output: Output) -> DType | None:
    """NumPy's own instance, which one that was unpickled is not."""
    dtype = output.type.dtype
    return np.dtype(dtype.type) if dtype is not None and output.device == CPU and output.type.kind == "tensor" else None


def _gatherer(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """A function that picks these slots. With one index `itemgetter` would return the bare value."""
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _offer(compute: Compute, destinations: Any, *inputs: Any) -> Any:
    return compute(*inputs, destinations=destinations) if destinations else compute(*inputs)


def _timed(instruction: Instruction, *inputs: Any) -> Any:
    start = perf_counter_ns()
    result = instruction.compute(*inputs)
    end = perf_counter_ns()
    if profiler := current_run().profiler:
        details = {
            "op_name": instruction.node.op_type,
            "provider": instruction.provider.type if instruction.provider else None,
        }
        profiler.record(instruction.node.name or instruction.node.op_type, "Node", start, end, details)
    return result


def _several(instruction: Instruction, results: Any) -> Any:
    outputs = instruction.outputs
    if instruction.is_compiled:
        if not isinstance(results, (tuple, list)):
            raise _fault(instruction, f"returned a bare {type(results).__name__}, not a list of its outputs")
    elif type(results) is not tuple:
        results = (results,)
    if len(results) != len(outputs) and (instruction.is_compiled or len(results) < len(outputs)):
        raise _fault(instruction, f"returned {len(results)} results for {len(outputs)} outputs")
    return results


def _checked(instruction: Instruction, output: Output, result: Any) -> Any:
    if isinstance(result, np.generic):
        result = np.asarray(result)
    expected = output.type
    if isinstance(result, (np.ndarray, DeviceTensor)):
        wrong_dtype = expected.kind == "tensor" and expected.dtype is not None and result.dtype != expected.dtype
        if wrong_dtype or expected.kind in ("seq", "map"):
            raise _fault(
                instruction, f"returned tensor({element_name(result.dtype)}) for '{output.name}', not {expected}"
            )
        if device_of(result) != output.device:
            raise _fault(instruction, f"returned '{output.name}' on {device_of(result)}, not on {output.device}")
    elif not (result is None or isinstance(result, (list, dict))) or (expected.kind == "tensor" and expected.is_known):
        raise _fault(instruction, f"returned {type(result).__name__} for '{output.name}', not {expected}")
    return result


def _fault(instruction: Instruction, what: str) -> errors.Error:
    if instruction.provider is None:
        return errors.Fail(f"{instruction.node} {what}")
    if instruction.is_compiled:
        return instruction.provider.fault("compile", f"made a function for {instruction.node.name} that {what}")
    return instruction.provider.fault("kernel_registry", f"has a kernel for {instruction.node} that {what}")


def blame(subject: Node | str, provider: ProviderHooks | None, error: Exception) -> errors.Error:
    """One of our exceptions for an error in a kernel, naming the node or the partition."""
    where = f"{subject} on {provider.type}" if provider else f"{subject}"
    if isinstance(error, errors.Error):
        # A plugin's own subclass may take other arguments than a message.
        ours = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        blamed: errors.Error = ours(f"{where}: {error}")
        return blamed
    if isinstance(error, IndexError):
        return errors.InvalidArgument(f"{where}: {error}")
    if isinstance(error, NotImplementedError):
        return errors.NotImplemented(f"{where}: {error}")
    if isinstance(error, MemoryError):
        return errors.Fail(f"{where} ran out of memory: {error}")
    return errors.Fail(f"{where}: {error}" if isinstance(error, ValueError) else f"{where}: {error!r}")
