"""Turns claims into fused nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

from ort_host.graph.ir import topological_order
from ort_host.sdk import GraphViewer, MetaDef, Node


@dataclass(frozen=True)
class Group:
    """The nodes of a claim in topological order, and the node that would stand in for them."""

    nodes: Sequence[Node]
    fused: Node


def make_group(graph: GraphViewer, nodes: Sequence[Node], metadef: MetaDef) -> Group:
    inside = set(nodes)
    read = dict.fromkeys(name for node in nodes for name in node.reads)
    inputs = [name for name in read if graph.producer(name) not in inside and not graph.is_constant(name)]
    made = [name for node in nodes for name in node.outputs if name]
    outputs = [name for name in made if graph.is_output(name) or not inside.issuperset(graph.consumers(name))]
    return Group(nodes, Node(metadef.name, tuple(inputs), tuple(outputs), domain=metadef.domain, name=metadef.name))


def contract(nodes: Sequence[Node], groups: Sequence[Group]) -> list[Node] | None:
    """The nodes in topological order with each group as its fused node, or None if that makes a cycle."""
    stand_ins = {node: group.fused for group in groups for node in group.nodes}
    merged = list(dict.fromkeys(stand_ins.get(node, node) for node in nodes))
    ordered = topological_order(merged)
    return ordered if len(ordered) == len(merged) else None
