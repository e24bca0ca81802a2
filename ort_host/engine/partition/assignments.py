"""What ran where, for users."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from ort_host._process.records import Record
from ort_host.engine.partition.placement import Placement
from ort_host.sdk import Graph, Node, delay_forks

PartitionKey: TypeAlias = tuple[str, str, tuple[str, ...]]
"""A partition's provider, name and outputs. Providers may give several the same name."""


class AssignedNode(Record):
    """`declined` has the reason of each earlier provider that gave one."""

    name: str
    op_type: str
    domain: str
    declined: Mapping[str, str]


class Assignment(Record):
    """A compiled partition, or a single node that runs a kernel. `name` is what profiles call it."""

    ep_name: str
    name: str
    is_compiled: bool
    _nodes: Sequence[AssignedNode]
    _outputs: tuple[str, ...]

    def get_nodes(self) -> list[AssignedNode]:
        return list(self._nodes)


def list_assignments(top: Graph, placement: Placement) -> list[Assignment]:
    with delay_forks():
        from ort_host.rewrites.half_floats import Conversion

    found = []
    for node in (node for graph in top.walk() for node in graph.nodes if not isinstance(node, Conversion)):
        provider, compiled = placement.provider_types[node], placement.compiled.get(node)
        nodes = [
            AssignedNode(member.name, member.op_type, member.domain, _declined(member, provider, placement))
            for member in (compiled.members() if compiled else [node])
            if not isinstance(member, Conversion)
        ]
        found.append(Assignment(provider, node.name or node.op_type, bool(compiled), nodes, node.outputs))
    return found


def after_fallbacks(
    assignments: Iterable[Assignment], fallbacks: Mapping[PartitionKey, Sequence[Assignment]]
) -> Iterator[Assignment]:
    """The assignments, with each partition that fell back replaced by whatever runs its nodes now."""
    for found in assignments:
        successors = fallbacks.get((found.ep_name, found.name, found._outputs))
        yield from [found] if successors is None else after_fallbacks(successors, fallbacks)


def _declined(node: Node, taker: str, placement: Placement) -> dict[str, str]:
    """A provider may take a node through one claim after another was rejected."""
    return {provider: reason for provider, reason in placement.declined.get(node, {}).items() if provider != taker}
