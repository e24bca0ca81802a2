"""Turns a partitioned graph into a plan: kernels built, copies inserted, and each value freed after its last use."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ort_host.engine.execute.destinations import Writer, find_writers
from ort_host.engine.execute.dispatch import dispatch_on_types
from ort_host.engine.execute.executor import Instruction, Output, Plan, blame
from ort_host.engine.execute.ownership import copying_results
from ort_host.engine.execute.printer import format_plan
from ort_host.engine.execute.shortcut import Shortcut, find_shortcut
from ort_host.engine.partition.assignments import PartitionKey
from ort_host.engine.partition.placement import Copy, Placement
from ort_host.engine.providers.manager import ProviderHooks
from ort_host.ir.schemas import custom_operator_types
from ort_host.ir.types import UNKNOWN
from ort_host.sdk import (
    CPU,
    CPU_PROVIDER,
    Array,
    Compute,
    DataTransferManager,
    Device,
    DeviceTensor,
    Graph,
    KernelDef,
    Node,
    OpKernelInfo,
    ValueType,
    dump,
)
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
        self._graph = graph
        self._placement = placement
        self._runtime = runtime
        self._outer = outer
        self._homes: dict[str, Device] = {}
        self._slots: dict[Located, int] = {}
        self._initial: list[Any] = [None]
        self._arguments: dict[int, int] = {}
        self._instructions: list[Instruction] = []
        self._input_count = 0
        self._busy: dict[Device, ProviderHooks] = {}

    def plan_function(self, device: Device, caller: ProviderHooks | None = None) -> Plan:
        """A plan that takes and returns values on `device`. For a body, `caller` runs the node that holds it."""
        self._input_count = len(self._graph.inputs)
        self._arguments = {position: self._define(name, device) for position, name in enumerate(self._graph.inputs)}
        if caller:
            self._hand_over(caller)
        self._add_nodes()
        results = [self._slot(name, device) for name in self._graph.outputs]
        plan = self._finish(results)
        if caller:
            self._dump(results)
        return plan

    def plan_model(self) -> tuple[Plan, list[Located]]:
        """A plan that takes the graph's inputs as outer values, and what it returns.

        That is each output that is no input: where it is computed, and then on every device that has it anyway.
        """
        self._add_nodes()
        devices = [CPU, *self._runtime.transfers.devices]
        results = []
        for name in dict.fromkeys(self._graph.outputs):
            if name in self._homes:
                results += [
                    (name, device)
                    for device in dict.fromkeys([self._homes[name], *devices])
                    if (name, device) in self._slots
                ]
            elif name in self._graph.constants:
                results.append((name, CPU))
        slots = [self._slot(*located) for located in results]
        plan = self._finish(slots)
        self._dump(slots)
        return plan, results

    def writers(self) -> dict[str, Writer]:
        """After `plan_model`: the outputs that can be computed straight into a caller's buffer."""
        feeds = {self._slots[located]: located[0] for located in self._outer}
        return find_writers(self._instructions, feeds, set(self._graph.outputs))

    def shortcut(self) -> Shortcut | None:
        """After `plan_model`."""
        return find_shortcut(self._instructions, self._graph.inputs, self._graph.outputs)

    def _dump(self, results: Sequence[int]) -> None:
        dump("plan", self._graph.name, partial(format_plan, self._slots, self._instructions, results))

    def _add_nodes(self) -> None:
        for node in self._graph.nodes:
            provider = self._placement.providers[node]
            build = self._compiled if node in self._placement.compiled else self._kernel
            instruction = build(node, provider)
            if node.subgraphs:
                self._settle()
            if provider.device != CPU:
                self._hand_over(provider)
            self._instructions.append(instruction)

    def _finish(self, results: Sequence[int]) -> Plan:
        self._settle()
        needed_later = {_NOTHING, *results}
        for instruction in reversed(self._instructions):
            touched = {*instruction.inputs, *[output.slot for output in instruction.outputs if output]}
            instruction.frees = tuple(touched - needed_later)
            needed_later |= touched
        return Plan(self._instructions, self._initial, self._arguments, results)

    def _hand_over(self, provider: ProviderHooks) -> None:
        """Providers that share a device do not share queues, so one must finish before the next starts."""
        if self._runtime.transfers.is_shared(provider.device):
            previous = self._busy.get(provider.device, provider)
            if previous is not provider:
                self._instructions.append(_sync_instruction(previous))
            self._busy[provider.device] = provider

    def _settle(self) -> None:
        """Leaves no work on a shared device, as another plan is about to take over."""
        self._instructions += map(_sync_instruction, self._busy.values())
        self._busy.clear()

    def _compiled(self, node: Node, provider: ProviderHooks) -> Instruction:
        info = self._placement.compiled[node].info
        compute: Compute = info.compute
        if info.create_state is not None:
            try:
                state = info.create_state()
            except Exception as error:
                raise provider.fault("compile", f"gave {node.name} a create_state that raised {error!r}") from error
            compute = partial(compute, state)
            if info.release_state is not None:
                self._runtime.on_close(provider, partial(info.release_state, state))
        sources = _devices(node.inputs, info.cpu_inputs, provider.device)
        targets = _devices(node.outputs, info.cpu_outputs, provider.device)
        if provider.device != CPU:
            key, runtime = (provider.type, node.name, node.outputs), self._runtime
            compute = partial(_placing_fallbacks, compute, key, runtime.fallbacks, runtime.transfers, targets)
        inputs, outputs = [*map(self._slot, node.inputs, sources)], [*map(self._output, node.outputs, targets)]
        if provider.is_wrapped("compile"):  # A tool may have replaced `compute`, and must then see every call.
            return Instruction(node, provider, compute, inputs, outputs, True)
        return Instruction(node, provider, compute, inputs, outputs, True, info.takes_destinations, info.repeat)

    def _kernel(self, node: Node, provider: ProviderHooks) -> Instruction:
        kernels, device = self._placement.kernels[node], provider.device
        outer: dict[Located, int] = {}
        bodies = {
            attribute: Planner(body, self._placement, self._runtime, outer).plan_function(device, provider)
            for attribute, body in node.subgraphs.items()
        }
        try:
            compute, taken = self._create(node, provider, kernels, bodies)
        except Exception as error:
            raise blame(node, provider, error) from error
        cpu_inputs, cpu_outputs = kernels[0].cpu_inputs, kernels[0].cpu_outputs
        read = self._outline if self._reads_only_a_shape(node, provider) else self._slot
        inputs = [
            _NOTHING if position in taken else read(name, CPU if position in cpu_inputs else device)
            for position, name in enumerate(node.inputs)
        ]
        for located in outer:
            inputs.append(self._slot(*located))
        outputs = [
            self._output(name, CPU if position in cpu_outputs else device) for position, name in enumerate(node.outputs)
        ]
        while outputs and outputs[-1] is None:
            outputs.pop()
        takes_destinations = all(kernel.takes_destinations for kernel in kernels)
        if custom_operator_types(node.schema) is not None:
            compute = partial(copying_results, compute)
        return Instruction(node, provider, compute, inputs, outputs, takes_destinations=takes_destinations)

    def _create(
        self, node: Node, provider: ProviderHooks, kernels: Sequence[KernelDef], bodies: Mapping[str, Plan]
    ) -> tuple[Compute, set[int]]:
        """The function for a node, and the positions of the constants that it keeps a copy of."""
        if kernels[0].type_constraints and not all(self._type(name).is_known for name in node.inputs if name):
            created = [self._create_one(node, provider, kernel, bodies) for kernel in kernels]
            computes, taken = zip(*created, strict=True)
            return dispatch_on_types(node, kernels, computes), set.intersection(*taken)
        return self._create_one(node, provider, kernels[0], bodies)

    def _create_one(
        self, node: Node, provider: ProviderHooks, kernel: KernelDef, bodies: Mapping[str, Plan]
    ) -> tuple[Compute, set[int]]:
        if not kernel.is_factory:
            return kernel.bind(node), set()
        types = [*map(self._type, node.inputs)], [*map(self._type, node.outputs)]
        known = self._graph.constants
        constants = [known[name] if name in known else None for name in node.inputs]  # noqa: SIM401 - `get` is slow
        handle = partial(provider.call, "execution_handle")
        info = OpKernelInfo(node, kernel, provider.provider, self._runtime, *types, bodies, constants, handle)
        compute = kernel.bind(node)(info)
        if not callable(compute):
            raise provider.fault("kernel_registry", f"has a factory that returned {type(compute).__name__}")
        return compute, taken_inputs(info)

    def _slot(self, name: str, device: Device) -> int:
        """Where a value is found on a device, which takes a copy the first time that another device has it."""
        if (slot := self._slots.get((name, device))) is not None:
            return slot
        if not name:
            return _NOTHING
        slot = self._new_slot(name, device)
        if name in self._homes:
            self._add_copy(name, device)
        elif name in self._graph.constants:
            self._initial[slot] = self._runtime.constant_on(device, name, self._graph.constants[name])
        else:
            self._arguments[self._input_count + self._outer.setdefault((name, device), len(self._outer))] = slot
        return slot

    def _reads_only_a_shape(self, node: Node, provider: ProviderHooks) -> bool:
        is_measure = node.op_type in ("Shape", "Size") and not node.domain and provider.type == CPU_PROVIDER
        return is_measure and bool(self._runtime.transfers.devices) and self._runtime.is_built_in(node)

    def _outline(self, name: str, host: Device) -> int:
        """A slot with an array of a value's shape, for which nothing is downloaded."""
        if (name, host) in self._slots or name in self._graph.constants:
            return self._slot(name, host)
        readers = (self._placement.providers[node].device for node in self._graph.nodes if name in node.inputs)
        device = self._homes.get(name) or next((found for found in readers if found != host), host)
        source = self._slot(name, device)
        if device == host:
            return source
        node = Node("Outline", (name,), (name,), name=f"the shape of {name}")
        output = Output(len(self._initial), name, self._type(name), host)
        self._initial.append(None)
        self._instructions.append(Instruction(node, None, _outline_of, [source], [output]))
        return output.slot

    def _add_copy(self, name: str, target: Device) -> None:
        transfers = self._runtime.transfers
        source = transfers.last_stop(self._homes[name], target)
        node = Node("Copy", (name,), (name,), {"source": source, "target": target}, name=f"{name} to {target}")
        output = Output(self._slots[name, target], name, self._type(name), target)
        inputs = [self._slot(name, source)]
        self._placement.copies.append(Copy(name, source, target))
        self._instructions.append(
            Instruction(node, None, partial(transfers.to_device, device=target), inputs, [output])
        )

    def _output(self, name: str, device: Device) -> Output | None:
        return Output(self._define(name, device), name, self._type(name), device) if name else None

    def _define(self, name: str, device: Device) -> int:
        self._homes[name] = device
        return self._new_slot(name, device)

    def _new_slot(self, name: str, device: Device) -> int:
        slot = self._slots[name, device] = len(self._initial)
        self._initial.append(None)
        return slot

    def _type(self, name: str) -> ValueType:
        return self._graph.model.types.get(name, UNKNOWN)


def _devices(names: Sequence[str], on_cpu: Collection[int], device: Device) -> list[Device]:
    return [CPU if position in on_cpu else device for position in range(len(names))]


def _placing_fallbacks(
    compute: Compute,
    key: PartitionKey,
    fallbacks: Container[PartitionKey],
    transfers: DataTransferManager,
    devices: Sequence[Device],
    *inputs: Any,
    **destinations: Any,
) -> Any:
    """Those who take over a partition return its results in host memory."""
    results = compute(*inputs, **destinations)
    if key in fallbacks and isinstance(results, list | tuple) and len(results) == len(devices):
        return [*map(transfers.to_device, results, devices)]
    return results


def _outline_of(tensor: DeviceTensor) -> Array:
    return np.broadcast_to(np.empty((), tensor.dtype), tensor.shape)


def _sync_instruction(provider: ProviderHooks) -> Instruction:
    return Instruction(Node("Sync", (), (), name=f"wait for {provider.type}"), None, provider.finish, (), ())
