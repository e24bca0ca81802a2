"""Turns claims into fused nodes."""

from collections.abc import Sequence

from ort_host._process.records import Record
from ort_host.ir.graph import topological_order
from ort_host.sdk import GraphViewer, MetaDef, Node


class Group(Record):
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


class Contraction:
    """Fuses groups one at a time, refusing each that would close a cycle. A try costs only the group's extent."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._order: list[Node | None] = list(nodes)
        self._positions = {node: position for position, node in enumerate(nodes)}

    def try_fuse(self, group: Group) -> bool:
        positions = [self._positions[node] for node in group.nodes]
        start, stop = min(positions), max(positions) + 1
        inside, dependent = set(group.nodes), set(group.fused.outputs)
        before, after = [], []
        for node in self._order[start:stop]:
            if node is None or node in inside:
                continue
            if dependent.isdisjoint(node.reads):
                before.append(node)
            else:
                after.append(node)
                dependent.update(node.outputs)
        if not dependent.isdisjoint(group.fused.inputs):
            return False
        reordered = [*before, group.fused, *after]
        self._order[start:stop] = [*reordered, *[None] * (len(inside) - 1)]
        self._positions.update((node, position) for position, node in enumerate(reordered, start))
        return True


def contract(nodes: Sequence[Node], groups: Sequence[Group]) -> list[Node] | None:
    """The nodes in topological order with each group as its fused node, or None if that makes a cycle."""
    stand_ins = {node: group.fused for group in groups for node in group.nodes}
    merged = list(dict.fromkeys(stand_ins.get(node, node) for node in nodes))
    ordered = topological_order(merged)
    return ordered if len(ordered) == len(merged) else None
