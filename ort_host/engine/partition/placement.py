"""Who runs what: the partitioner's result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from typing import NamedTuple

from ort_host._process.records import Record
from ort_host.engine.providers.manager import ProviderHooks
from ort_host.sdk import Device, Graph, KernelDef, Node, NodeComputeInfo


class Compiled(Record):
    """A fused node's function, and the nodes that it stands for."""

    info: NodeComputeInfo
    nodes: Sequence[Node]

    def members(self) -> Iterator[Node]:
        """The nodes, each followed by all in its bodies."""
        for node in self.nodes:
            yield node
            for body in node.subgraphs.values():
                yield from (inner for graph in body.walk() for inner in graph.nodes)


class Copy(NamedTuple):
    value: str
    source: Device
    target: Device


class Placement(Record, eq=False, frozen=False):
    """Each node of the partitioned graph has a provider, and either `kernels` or is `compiled`."""

    providers: dict[Node, ProviderHooks] = field(default_factory=dict)
    provider_types: dict[Node, str] = field(default_factory=dict)
    kernels: dict[Node, Sequence[KernelDef]] = field(default_factory=dict)
    compiled: dict[Node, Compiled] = field(default_factory=dict)
    declined: dict[Node, dict[str, str]] = field(default_factory=dict)
    copies: list[Copy] = field(default_factory=list)
    """Those that planning puts between nodes."""
    partitions: dict[Node, Graph] | None = None
    """The graph that was compiled for each fused node, if a dict is given to collect them."""

    def assign(self, node: Node, provider: ProviderHooks) -> None:
        self.providers[node] = provider
        self.provider_types[node] = provider.type

    def original_assignments(self) -> dict[Node, str]:
        """The provider of each node, those inside compiled partitions included."""
        assignments = dict(self.provider_types)
        for fused, compiled in self.compiled.items():
            assignments.update(dict.fromkeys(compiled.members(), self.provider_types[fused]))
        return assignments

    def pass_on_reasons(self, successors: Mapping[Node, Node]) -> None:
        """What providers said of a node also holds for the one that took its place."""
        self.declined.update({new: self.declined[old] for old, new in successors.items() if old in self.declined})

    def decline(self, node: Node, provider: ProviderHooks, reason: str) -> None:
        self.declined.setdefault(node, {})[provider.type] = reason
