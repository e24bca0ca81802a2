"""Turns a partitioned graph into a plan: kernels built, copies inserted, and each value freed after its last use."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from ort_host.engine.dispatch import dispatch_on_types
from ort_host.engine.executor import Output, Plan, Step, blame
from ort_host.engine.placement import Placement
from ort_host.graph.types import UNKNOWN
from ort_host.sdk import CPU, Compute, Device, Graph, KernelDef, Node, OpKernelInfo, ValueType
from ort_host.sdk._kernel_info import taken_inputs

if TYPE_CHECKING:
    from ort_host.engine.runtime import Runtime

Located: TypeAlias = tuple[str, Device]

_NOTHING = 0  # The slot of omitted inputs, which always holds None.


class Planner:
    """Plans one graph.

    A value that the graph reads from outside is added to `outer`, once for each device that needs it, and the plan
    takes those after the graph's own inputs. The bodies of one node share that table.
    """

    def __init__(self, graph: Graph, placement: Placement, runtime: Runtime, outer: dict[Located, int]) -> None:
        self.homes: dict[str, Device] = {}
        self._graph = graph
        self._placement = placement
        self._runtime = runtime
        self._outer = outer
        self._slots: dict[Located, int] = {}
        self._initial: list[Any] = [None]
        self._arguments: dict[int, int] = {}
        self._steps: list[Step] = []
        self._input_count = 0

    def plan(self, device: Device | None) -> Plan:
        """The plan takes and returns values on `device`.

        With None it takes the graph's inputs as outer values, and leaves each output at its place in `homes`.
        """
        if device is not None:
            self._input_count = len(self._graph.inputs)
            self._arguments = {position: self._define(name, device) for position, name in enumerate(self._graph.inputs)}
        for node in self._graph.nodes:
            self._steps.append(self._compiled(node) if node in self._placement.compiled else self._kernel(node))
        results = [self._slot(name, device or self.homes.get(name, CPU)) for name in self._graph.outputs]
        return Plan(_with_frees(self._steps, results), self._initial, self._arguments, results)

    def _compiled(self, node: Node) -> Step:
        provider, info = self._placement.providers[node], self._placement.compiled[node].info
        compute: Compute = info.compute
        if info.create_state is not None:
            try:
                state = info.create_state()
            except Exception as error:
                raise provider.fault("compile", f"gave {node.name} a create_state that raised {error!r}") from error
            compute = partial(compute, state)
            if info.release_state is not None:
                self._runtime.on_close(partial(info.release_state, state))
        inputs = [self._slot(name, provider.device) for name in node.inputs]
        outputs = [self._output(name, provider.device) for name in node.outputs]
        return Step(node, provider, compute, inputs, outputs, is_compiled=True)

    def _kernel(self, node: Node) -> Step:
        provider, kernels = self._placement.providers[node], self._placement.kernels[node]
        outer: dict[Located, int] = {}
        infos = self._kernel_infos(node, kernels, outer)
        try:
            computes = [info.kernel_def.create(info) for info in infos]
        except Exception as error:
            raise blame(node, provider, error) from error
        taken = set.intersection(*map(taken_inputs, infos))
        inputs = [
            _NOTHING
            if position in taken
            else self._slot(name, _place(position, kernels[0].cpu_inputs, provider.device))
            for position, name in enumerate(node.inputs)
        ]
        inputs += [self._slot(name, device) for name, device in outer]
        outputs = [
            self._output(name, _place(position, kernels[0].cpu_outputs, provider.device))
            for position, name in enumerate(node.outputs)
        ]
        while outputs and outputs[-1] is None:
            outputs.pop()
        return Step(node, provider, dispatch_on_types(infos, computes), inputs, outputs)

    def _kernel_infos(self, node: Node, kernels: Sequence[KernelDef], outer: dict[Located, int]) -> list[OpKernelInfo]:
        provider = self._placement.providers[node]
        bodies = {
            attribute: Planner(body, self._placement, self._runtime, outer).plan(provider.device)
            for attribute, body in node.subgraphs.items()
        }
        types = [*map(self._type, node.inputs)], [*map(self._type, node.outputs)]
        constants = [self._graph.constants.get(name) for name in node.inputs]
        handle = partial(provider.call, "execution_handle")
        return [
            OpKernelInfo(node, kernel, provider.provider, self._runtime, *types, bodies, constants, handle)
            for kernel in kernels
        ]

    def _slot(self, name: str, device: Device) -> int:
        """Where a value is found on a device, which takes a copy the first time that another device has it."""
        if not name:
            return _NOTHING
        if (name, device) in self._slots:
            return self._slots[name, device]
        slot = self._new_slot(name, device)
        if name in self.homes:
            self._steps.append(self._copy(name, self.homes[name], device))
        elif name in self._graph.constants:
            self._initial[slot] = self._runtime.constant_on(device, name, self._graph.constants[name])
        else:
            self._arguments[self._input_count + self._outer.setdefault((name, device), len(self._outer))] = slot
        return slot

    def _copy(self, name: str, source: Device, target: Device) -> Step:
        node = Node("Copy", (name,), (name,), {"source": source, "target": target}, name=f"{name} to {target}")
        output = Output(self._slots[name, target], name, self._type(name), target)
        return Step(node, None, partial(self._runtime.transfers.to_device, device=target), [self._slots[name, source]], [output])

    def _output(self, name: str, device: Device) -> Output | None:
        return Output(self._define(name, device), name, self._type(name), device) if name else None

    def _define(self, name: str, device: Device) -> int:
        self.homes[name] = device
        return self._new_slot(name, device)

    def _new_slot(self, name: str, device: Device) -> int:
        self._slots[name, device] = len(self._initial)
        self._initial.append(None)
        return self._slots[name, device]

    def _type(self, name: str) -> ValueType:
        return self._graph.model.types.get(name, UNKNOWN)


def _place(position: int, pinned_to_cpu: Collection[int], device: Device) -> Device:
    return CPU if position in pinned_to_cpu else device


def _with_frees(steps: Sequence[Step], results: Sequence[int]) -> list[Step]:
    needed_later, planned = {_NOTHING, *results}, []
    for step in reversed(steps):
        touched = {*step.inputs, *(output.slot for output in step.outputs if output)}
        planned.append(replace(step, frees=tuple(touched - needed_later)))
        needed_later |= touched
    return planned[::-1]
