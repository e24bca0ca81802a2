"""Runs a plan. The plan never changes and each run has its own values, so many threads can share one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

import numpy as np

from ort_host import errors
from ort_host.engine.providers import ProviderHooks
from ort_host.graph.types import element_name
from ort_host.sdk import CPU, Compute, Device, DeviceTensor, Node, Run, ValueType, current_run
from ort_host.sdk._memory import device_of


@dataclass(frozen=True, slots=True)
class Output:
    """Where a result goes, and what it must be."""

    slot: int
    name: str
    type: ValueType
    device: Device


@dataclass(frozen=True, slots=True)
class Step:
    """A kernel, a compiled function, or with no `provider` a copy. Afterwards the slots in `frees` are emptied."""

    node: Node
    provider: ProviderHooks | None
    compute: Compute
    inputs: Sequence[int]
    outputs: Sequence[Output | None]
    frees: Sequence[int] = ()
    is_compiled: bool = False


@dataclass(frozen=True)
class Plan:
    """A function from a graph's inputs to its outputs. `arguments` maps each argument's position to its slot."""

    steps: Sequence[Step]
    initial: Sequence[Any]
    arguments: Mapping[int, int]
    results: Sequence[int]

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        run = current_run()
        values = list(self.initial)
        for position, slot in self.arguments.items():
            values[slot] = arguments[position]
        execute = _execute_profiled if run.profiler else _execute
        for step in self.steps:
            execute(step, values, run)
            for slot in step.frees:
                values[slot] = None
        return tuple([values[slot] for slot in self.results])


def _execute(step: Step, values: list[Any], run: Run) -> None:
    run.raise_if_terminated()
    try:
        results = step.compute(*[values[slot] for slot in step.inputs])
    except Exception as error:
        raise blame(step.node, step.provider, error) from error
    if step.is_compiled:
        if not isinstance(results, tuple | list) or len(results) != len(step.outputs):
            count = len(results) if isinstance(results, tuple | list) else f"a bare {type(results).__name__}"
            raise _fault(step, f"returned {count} where a list of {len(step.outputs)} outputs was due")
    elif type(results) is not tuple:
        results = (results,)
    if len(results) < len(step.outputs):
        raise _fault(step, f"returned {len(results)} of {len(step.outputs)} outputs")
    for output, result in zip(step.outputs, results, strict=False):
        if output is not None:
            as_expected = type(result) is np.ndarray and result.dtype is output.type.dtype and output.device is CPU
            values[output.slot] = result if as_expected else _checked(step, output, result)


def _execute_profiled(step: Step, values: list[Any], run: Run) -> None:
    start = perf_counter_ns()
    _execute(step, values, run)
    details = {"op_name": step.node.op_type, "provider": step.provider.type if step.provider else None}
    if run.profiler:
        run.profiler.record(step.node.name or step.node.op_type, "Node", start, perf_counter_ns(), details)


def _checked(step: Step, output: Output, result: Any) -> Any:
    if isinstance(result, np.generic):
        result = np.asarray(result)
    expected = output.type
    if isinstance(result, np.ndarray | DeviceTensor):
        wrong_dtype = expected.kind == "tensor" and expected.dtype is not None and result.dtype != expected.dtype
        if wrong_dtype or expected.kind in ("seq", "map"):
            raise _fault(step, f"returned tensor({element_name(result.dtype)}) for '{output.name}', not {expected}")
        if device_of(result) != output.device:
            raise _fault(step, f"returned '{output.name}' on {device_of(result)}, not on {output.device}")
    elif not (result is None or isinstance(result, list | dict)) or (expected.kind == "tensor" and expected.is_known):
        raise _fault(step, f"returned {type(result).__name__} for '{output.name}', not {expected}")
    return result


def _fault(step: Step, what: str) -> errors.EPFail:
    assert step.provider is not None
    if step.is_compiled:
        return step.provider.fault("compile", f"made a function for {step.node.name} that {what}")
    return step.provider.fault("kernel_registry", f"has a kernel for {step.node} that {what}")


def blame(node: Node, provider: ProviderHooks | None, error: Exception) -> errors.Error:
    """One of our exceptions for an error in a kernel, naming the node."""
    where = f"{node} on {provider.type}" if provider else f"{node}"
    if isinstance(error, errors.Error):
        return type(error)(f"{where}: {error}")
    if isinstance(error, IndexError):
        return errors.InvalidArgument(f"{where}: {error}")
    if isinstance(error, NotImplementedError):
        return errors.NotImplemented(f"{where}: {error}")
    if isinstance(error, MemoryError):
        return errors.Fail(f"{where} ran out of memory: {error}")
    return errors.Fail(f"{where}: {error}" if isinstance(error, ValueError) else f"{where}: {error!r}")
