"""What ran where, for users."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ort_host.engine.placement import Placement
from ort_host.sdk import Graph, Node


@dataclass(frozen=True)
class AssignedNode:
    """`declined` has the reason of each earlier provider that gave one."""

    name: str
    op_type: str
    domain: str
    declined: Mapping[str, str]


@dataclass(frozen=True)
class Assignment:
    """A compiled partition, or a single node that runs a kernel. `name` is what profiles call it."""

    ep_name: str
    name: str
    is_compiled: bool
    _nodes: Sequence[AssignedNode]

    def get_nodes(self) -> list[AssignedNode]:
        return list(self._nodes)


def list_assignments(top: Graph, placement: Placement) -> list[Assignment]:
    found = []
    for node in (node for graph in top.walk() for node in graph.nodes):
        provider, compiled = placement.provider_types[node], placement.compiled.get(node)
        nodes = [
            AssignedNode(member.name, member.op_type, member.domain, _declined(member, provider, placement))
            for member in (compiled.members() if compiled else [node])
        ]
        found.append(Assignment(provider, node.name or node.op_type, bool(compiled), nodes))
    return found


def _declined(node: Node, taker: str, placement: Placement) -> dict[str, str]:
    """A provider may take a node through one claim after another was rejected."""
    return {provider: reason for provider, reason in placement.declined.get(node, {}).items() if provider != taker}
