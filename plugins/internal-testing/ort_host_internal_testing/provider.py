"""Fuses the operators that it is told to, and returns zeros or else computes them on a simulated device."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import starmap, zip_longest
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ort_host.sdk import (
    CPU,
    CPU_PROVIDER,
    Allocator,
    Arena,
    Array,
    ComputeCapability,
    CpuAllocator,
    Destination,
    Device,
    DeviceTensor,
    ExecutionProvider,
    Fail,
    FusedNodeAndGraph,
    GraphViewer,
    HardwareDevice,
    InvalidArgument,
    KernelRegistry,
    MemoryInfo,
    MemType,
    Node,
    NodeComputeInfo,
    SessionContext,
    Tensor,
    ValueType,
    create_supported_partitions,
    hookimpl,
    select_with_bodies,
)
from ort_host_internal_testing.device import DEVICE_TYPE, DeviceAllocator, Event, Queue, Stream

PREFIX = "InternalTestingEP"
_DLPACK_EXTENSION = 12


class Copy(NamedTuple):
    source: str
    target: str
    queue_id: int


class InternalTestingExecutionProvider(ExecutionProvider):
    """The README describes the options. `copies` counts the copies that it has made, and `syncs` its full waits."""

    type = "InternalTestingExecutionProvider"
    listed = False

    def __init__(
        self,
        ops: str | Collection[str] = (),
        stop_ops: str | Collection[str] = (),
        debug_output: bool | str = False,
        *,
        device_id: int | str | None = None,
        kernel_ops: str | Collection[str] = (),
        direct_copies: bool | str = False,
        events: bool | str = False,
        fail: str = "",
        name: str = "",
    ) -> None:
        if fail not in ("", "compile", "run"):
            raise InvalidArgument(f"the option 'fail' is 'compile' or 'run', not {fail!r}")
        if kernel_ops and device_id is None:
            raise InvalidArgument("the option 'kernel_ops' needs a 'device_id'")
        super().__init__(ops=ops, stop_ops=stop_ops, debug_output=debug_output)
        self.type = name or self.type
        self.copies: Counter[Copy] = Counter()
        self._ops, self._stop_ops, self._kernel_ops = _names(ops), _names(stop_ops), _names(kernel_ops)
        self._debug_output, self._direct_copies = _flag(debug_output), _flag(direct_copies)
        self._fail, self._events = fail, _flag(events)
        self.syncs = 0
        self._queues = [Queue(f"queue {queue_id} of {self.type}") for queue_id in range(3)]
        if device_id is None:
            self.insert_allocator(CpuAllocator(MemoryInfo(name or PREFIX)))
        else:
            self.device = Device(DEVICE_TYPE, int(device_id))
            info = MemoryInfo(name or PREFIX, device_id=self.device.id, device_type=DEVICE_TYPE)
            self.insert_allocator(Arena(DeviceAllocator(info)))
            if self._events:
                self._allocator.dlpack_device = _DLPACK_EXTENSION, self.device.id
                self.insert_allocator(Arena(CpuAllocator(replace(info, mem_type=MemType.CPU))))

    @classmethod
    def hardware_devices(cls) -> list[HardwareDevice]:
        return [HardwareDevice("npu", {"device_id": each, "ops": "*"}, Device(DEVICE_TYPE, each)) for each in range(2)]

    @hookimpl
    def get_capability(self, graph: GraphViewer) -> list[ComputeCapability]:
        selected = select_with_bodies(graph, self._objection)
        fused = [node for node in selected if not self._has_kernel(node, graph)]
        by_kernel = [ComputeCapability([node]) for node in selected if self._has_kernel(node, graph)]
        name = partial(self._partition_name, graph)
        return by_kernel + create_supported_partitions(
            graph, fused, stop_ops=self._stop_ops, generate_name=name, debug_output=self._debug_output
        )

    @hookimpl
    def compile(self, fused_nodes: Sequence[FusedNodeAndGraph], context: SessionContext) -> list[NodeComputeInfo]:
        if self._fail == "compile":
            raise Fail("it was told to fail at compile")
        return [self._compile(fused.graph, context) for fused in fused_nodes]

    @hookimpl
    def kernel_registry(self) -> KernelRegistry:
        from ort_host_internal_testing.kernels import kernels_of  # The host imports every provider to list it.

        return kernels_of(self.type)

    @hookimpl
    def execution_handle(self) -> Stream:
        return Stream(self._queues[0], self._allocator)

    @hookimpl
    def can_copy(self, source: Device, target: Device) -> bool:
        others = {source, target} - {self.device, CPU}
        reachable = not others or (self._direct_copies and others.pop().type == DEVICE_TYPE)
        return self.device != CPU and self.device in (source, target) and reachable

    @hookimpl
    def copy_tensor(self, src: Tensor, dst: Tensor, queue_id: int) -> None:
        queue = self._queues[queue_id]
        if isinstance(src, DeviceTensor) and isinstance(dst, DeviceTensor):
            queue.write(dst, queue.read(src))
        elif isinstance(src, DeviceTensor) and isinstance(dst, np.ndarray):
            queue.download(src, dst)
        elif isinstance(src, np.ndarray) and isinstance(dst, DeviceTensor):
            queue.upload(src, dst)
        self.copies[Copy(_place(src), _place(dst), queue_id)] += 1

    @hookimpl
    def sync(self) -> None:
        self.syncs += 1
        for queue in self._queues:
            queue.finish()

    @hookimpl
    def record_queue_event(self, queue_id: int) -> Event | None:
        return self._queues[queue_id].record() if self._events else None

    @hookimpl
    def wait_queue_event(self, event: Event, queue_id: int | None) -> None:
        if queue_id is not None:
            self._queues[queue_id].wait(event)
            return
        for queue, count in event.items():
            queue.finish(count)

    @property
    def _allocator(self) -> Allocator:
        return self.allocators()[0]

    def _objection(self, node: Node, graph: GraphViewer) -> str | None:
        if any(inner.op_type in self._stop_ops for body in node.subgraphs.values() for inner in body.nodes):
            return "its body holds a stop op"
        is_named = node.op_type in self._ops or "*" in self._ops
        return None if is_named or self._has_kernel(node, graph) else "it is not in 'ops'"

    def _has_kernel(self, node: Node, graph: GraphViewer) -> bool:
        return node.op_type in self._kernel_ops and bool(self.kernel_registry().find(node, graph))

    def _partition_name(self, graph: GraphViewer) -> str:
        model_hash, number = self.generate_metadef_id(graph)
        return f"{PREFIX}_{model_hash}_{number}"

    def _compile(self, graph: GraphViewer, context: SessionContext) -> NodeComputeInfo:
        if self._fail == "run":
            return NodeComputeInfo(_fail_at_run)
        if self.device == CPU:
            types = {name: graph.type_of(name) for name in graph.outputs}
            return NodeComputeInfo(lambda *inputs: [*map(self._zeros, types, types.values())])
        function, stream = context.build(graph, [CPU_PROVIDER]), self.execution_handle()

        def compute(*inputs: Any, destinations: Sequence[Destination | None] = ()) -> list[Any]:
            return [*starmap(stream.store, zip_longest(function(*map(stream.load, inputs)), destinations))]

        return NodeComputeInfo(compute, takes_destinations=True)

    def _zeros(self, name: str, value_type: ValueType) -> Array:
        if value_type.shape is None or value_type.dtype is None:
            raise Fail(f"the rank or the type of '{name}' is unknown, so there are no zeros to return")
        shape = [size if isinstance(size, int) else 1 for size in value_type.shape]
        if value_type.dtype.hasobject:
            return np.full(shape, "", object)
        zeros: Array = self._allocator.empty(shape, value_type.dtype)
        zeros.fill(0)
        return zeros


def _fail_at_run(*inputs: Any) -> NoReturn:
    raise Fail("it was told to fail at run")


def _place(tensor: Tensor) -> str:
    return str(tensor.device if isinstance(tensor, DeviceTensor) else CPU)


def _names(option: str | Collection[str]) -> set[str]:
    return {name.strip() for name in option.split(",")} - {""} if isinstance(option, str) else set(option)


def _flag(option: bool | str) -> bool:
    return str(option).lower() in ("1", "true")
