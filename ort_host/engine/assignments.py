"""What ran where, for users."""

from collections.abc import Iterator, Mapping, Sequence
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
        compiled = placement.compiled.get(node)
        nodes = [
            AssignedNode(member.name, member.op_type, member.domain, placement.declined.get(member, {}))
            for member in (_with_bodies(compiled.nodes) if compiled else [node])
        ]
        found.append(Assignment(placement.provider_types[node], node.name or node.op_type, bool(compiled), nodes))
    return found


def _with_bodies(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.subgraphs.values():
            yield from _with_bodies(body.nodes)
