"""Fuses the operators that it is told to, and returns zeros or else computes them on a simulated device."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ort_host.sdk import (
    CPU,
    CPU_PROVIDER,
    Allocator,
    Arena,
    Array,
    Compute,
    ComputeCapability,
    CpuAllocator,
    Device,
    DeviceTensor,
    ExecutionProvider,
    Fail,
    FusedNodeAndGraph,
    GraphViewer,
    InvalidArgument,
    KernelRegistry,
    MemoryInfo,
    Node,
    NodeComputeInfo,
    SessionContext,
    Tensor,
    ValueType,
    create_supported_partitions,
    hookimpl,
)
from ort_host_internal_testing.device import DEVICE_TYPE, DeviceAllocator, Queue, Stream
from ort_host_internal_testing.kernels import kernels_of

PREFIX = "InternalTestingEP"


class Copy(NamedTuple):
    source: str
    target: str
    queue_id: int


class InternalTestingExecutionProvider(ExecutionProvider):
    """The README describes the options. `copies` counts the copies that it has made."""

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
        self._fail = fail
        self._queues = [Queue(f"queue {queue_id} of {self.type}") for queue_id in range(3)]
        if device_id is None:
            self.insert_allocator(CpuAllocator(MemoryInfo(name or PREFIX)))
        else:
            self.device = Device(DEVICE_TYPE, int(device_id))
            info = MemoryInfo(name or PREFIX, device_id=self.device.id, device_type=DEVICE_TYPE)
            self.insert_allocator(Arena(DeviceAllocator(info)))

    @hookimpl
    def get_capability(self, graph: GraphViewer) -> list[ComputeCapability]:
        holder = graph.parent_node
        if graph.parent and holder and self._fuses(holder) and graph.parent.is_free(holder):
            return []  # The node that holds this body is claimed whole.
        by_kernel, fused = [], []
        for node in graph.nodes:
            if node.op_type in self._kernel_ops and self.kernel_registry().find(node, graph):
                by_kernel.append(ComputeCapability([node]))
            elif self._fuses(node):
                fused.append(node)
            else:
                graph.decline(node, "it is not in 'ops'" + (", with all in its bodies" if node.subgraphs else ""))
        name = partial(self._partition_name, graph)
        return by_kernel + create_supported_partitions(
            graph, fused, stop_ops=self._stop_ops, generate_name=name, debug_output=self._debug_output
        )

    @hookimpl
    def compile(self, fused_nodes: Sequence[FusedNodeAndGraph], context: SessionContext) -> list[NodeComputeInfo]:
        if self._fail == "compile":
            raise Fail("it was told to fail at compile")
        return [NodeComputeInfo(self._compute(fused.graph, context)) for fused in fused_nodes]

    @hookimpl
    def kernel_registry(self) -> KernelRegistry:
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
        for queue in self._queues:
            queue.finish()

    @property
    def _allocator(self) -> Allocator:
        return self.allocators()[0]

    def _fuses(self, node: Node) -> bool:
        inner = [inside for body in node.subgraphs.values() for inside in body.nodes]
        named = node.op_type in self._ops or "*" in self._ops
        return named and all(self._fuses(inside) and inside.op_type not in self._stop_ops for inside in inner)

    def _partition_name(self, graph: GraphViewer) -> str:
        model_hash, number = self.generate_metadef_id(graph)
        return f"{PREFIX}_{model_hash}_{number}"

    def _compute(self, graph: GraphViewer, context: SessionContext) -> Compute:
        if self._fail == "run":
            return _fail_at_run
        if self.device == CPU:
            types = {name: graph.type_of(name) for name in graph.outputs}
            return lambda *inputs: [self._zeros(name, value_type) for name, value_type in types.items()]
        function, stream = context.build(graph, [CPU_PROVIDER]), self.execution_handle()
        return lambda *inputs: stream.store([*function(*map(stream.load, inputs))])

    def _zeros(self, name: str, value_type: ValueType) -> Array:
        if value_type.shape is None or value_type.dtype is None:
            raise Fail(f"the rank or the type of '{name}' is unknown, so there are no zeros to return")
        shape = [size if isinstance(size, int) else 1 for size in value_type.shape]
        if value_type.dtype.hasobject:
            return np.full(shape, "", object)
        zeros: Array = self._allocator.empty(shape, value_type.dtype)
        zeros.fill(0)
        return zeros


def _fail_at_run(*inputs: Any) -> None:
    raise Fail("it was told to fail at run")


def _place(tensor: Tensor) -> str:
    return str(tensor.device if isinstance(tensor, DeviceTensor) else CPU)


def _names(option: str | Collection[str]) -> set[str]:
    return {name.strip() for name in option.split(",")} - {""} if isinstance(option, str) else set(option)


def _flag(option: bool | str) -> bool:
    return str(option).lower() in ("1", "true")
