"""Who runs what: the partitioner's result."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ort_host.engine.providers import ProviderHooks
from ort_host.sdk import KernelDef, Node, NodeComputeInfo


@dataclass(frozen=True)
class Compiled:
    """A fused node's function, and the nodes that it stands for."""

    info: NodeComputeInfo
    nodes: Sequence[Node]


@dataclass
class Placement:
    """Each node of the partitioned graph has a provider, and either `kernels` or is `compiled`."""

    providers: dict[Node, ProviderHooks] = field(default_factory=dict)
    provider_types: dict[Node, str] = field(default_factory=dict)
    kernels: dict[Node, Sequence[KernelDef]] = field(default_factory=dict)
    compiled: dict[Node, Compiled] = field(default_factory=dict)
    declined: dict[Node, dict[str, str]] = field(default_factory=dict)

    def assign(self, node: Node, provider: ProviderHooks) -> None:
        self.providers[node] = provider
        self.provider_types[node] = provider.type

    def decline(self, node: Node, provider: ProviderHooks, reason: str) -> None:
        self.declined.setdefault(node, {})[provider.type] = reason
