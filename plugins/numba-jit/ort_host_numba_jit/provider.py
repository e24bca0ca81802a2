from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ort_host.sdk import (
    Allocator,
    ComputeCapability,
    CpuAllocator,
    ExecutionProvider,
    FusedNodeAndGraph,
    GraphViewer,
    KernelRegistry,
    MemoryInfo,
    NodeComputeInfo,
    SavedPartition,
    SessionContext,
    hookimpl,
)
from ort_host_numba_jit.partition import Partition
from ort_host_numba_jit.runtime import system
from ort_host_numba_jit.runtime.results import RecyclingArena
from ort_host_numba_jit.runtime.store import Store
from ort_host_numba_jit.runtime.variant import PROVIDER

if TYPE_CHECKING:
    from ort_host_numba_jit.ir.target import Target


class NumbaJitExecutionProvider(ExecutionProvider):
    """Compiles partitions to vector code for this processor, each when it first runs."""

    type = PROVIDER
    default_priority = 100
    widens_half_floats = True

    def __init__(self) -> None:
        super().__init__()
        self._target: Target | None = None
        self.insert_allocator(RecyclingArena(CpuAllocator(MemoryInfo("NumbaJit"))))

    @classmethod
    def unavailable_reason(cls) -> str | None:
        return system.obstacle() if find_spec("llvmlite") else "llvmlite is not installed"

    @hookimpl
    def get_capability(
        self, graph: GraphViewer, kernel_registries: Sequence[KernelRegistry]
    ) -> list[ComputeCapability]:
        from ort_host_numba_jit.frontend.claims import claim

        return claim(graph, kernel_registries)

    @hookimpl
    def compile(self, fused_nodes: Sequence[FusedNodeAndGraph], context: SessionContext) -> list[NodeComputeInfo]:
        from ort_host_numba_jit.frontend.claims import Survey

        def partition(graph: GraphViewer) -> Partition:
            return Partition(lambda: graph, Survey(graph).deciding, Store(), context, self._arena, self._target)

        return [_info(partition(fused.graph)) for fused in fused_nodes]

    @hookimpl
    def save_compiled(self, info: NodeComputeInfo) -> SavedPartition | None:
        partition = getattr(info.compute, "__self__", None)
        return partition.save() if isinstance(partition, Partition) else None

    @hookimpl
    def load_compiled(
        self, saved: SavedPartition, graph: Callable[[], GraphViewer], context: SessionContext
    ) -> NodeComputeInfo:
        return _info(Partition.load(saved, graph, context, self._arena))

    @property
    def _arena(self) -> Allocator:
        [allocator] = self.allocators()
        return allocator


def _info(partition: Partition) -> NodeComputeInfo:
    return NodeComputeInfo(partition.run, takes_destinations=True, repeat=partition.repeat)
