import platform
import sys
from collections.abc import Sequence

from ort_host.sdk import (
    Arena,
    ComputeCapability,
    CpuAllocator,
    ExecutionProvider,
    FusedNodeAndGraph,
    GraphViewer,
    KernelRegistry,
    MemoryInfo,
    Node,
    NodeComputeInfo,
    SessionContext,
    create_supported_partitions,
    hookimpl,
    make_compute_capability,
)
from ort_host_numba_jit import operators  # noqa: F401 - registers the rules
from ort_host_numba_jit.claims import Survey, takes_whole
from ort_host_numba_jit.forest import Forest, is_forest
from ort_host_numba_jit.native import Target
from ort_host_numba_jit.partition import PROVIDER, Partition
from ort_host_numba_jit.rules import find_rule
from ort_host_numba_jit.user_operators import adopt_custom_kernels

# NumPy makes this many views in less time than one native call takes.
_FEW_NODES = 8


class NumbaJitExecutionProvider(ExecutionProvider):
    """Compiles partitions to vector code for this processor, each when it first runs."""

    type = PROVIDER
    default_priority = 100

    def __init__(self) -> None:
        super().__init__()
        self._target = Target.host()
        self.insert_allocator(Arena(CpuAllocator(MemoryInfo("NumbaJit"))))

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if sys.platform == "win32" or not (Target.host().is_x86 or Target.host().is_arm):
            return f"it needs x86-64 or 64-bit Arm under Linux or macOS, not {platform.machine()} under {sys.platform}"
        return None

    @hookimpl
    def get_capability(
        self, graph: GraphViewer, kernel_registries: Sequence[KernelRegistry]
    ) -> list[ComputeCapability]:
        adopt_custom_kernels(graph.parent or graph, kernel_registries)
        if graph.parent and graph.parent_node and takes_whole(graph.parent, graph.parent_node):
            return []
        declined = Survey(graph).declined
        forests = [node for node in graph.nodes if is_forest(node) and graph.is_free(node)]
        claims = [make_compute_capability([node]) for node in forests]
        for claim in create_supported_partitions(graph, [node for node in graph.nodes if node not in declined]):
            if len(claim.nodes) > _FEW_NODES or not all(map(_only_views, claim.nodes)):
                claims.append(claim)
            else:
                declined |= dict.fromkeys(claim.nodes, "by itself it computes nothing")
        for node, reason in declined.items():
            if node not in forests:
                graph.decline(node, reason)
        return claims

    @hookimpl
    def compile(self, fused_nodes: Sequence[FusedNodeAndGraph], context: SessionContext) -> list[NodeComputeInfo]:
        allocator = self.get_allocator()
        assert allocator is not None
        return [
            NodeComputeInfo(Forest(graph, context, self._target))
            if is_forest(graph.nodes[0])
            else NodeComputeInfo(Partition(graph, context, allocator, self._target))
            for graph in (fused.graph for fused in fused_nodes)
        ]


def _only_views(node: Node) -> bool:
    rule = find_rule(node)
    return rule is not None and rule.only_views
