"""Keeps nodes apart where sizes come from data, since a partition must know all its sizes before it runs.

Nodes share a partition only if they follow from the same such sizes. Each may be 0, which takes a variant of its own,
so a partition with one for each class of a detector would compile again for nearly every picture.
"""

from collections.abc import Collection, Iterable
from functools import reduce
from operator import or_

from ort_host.sdk import GraphViewer, Node
from ort_host_numba_jit.frontend.rules import counted_input

_MOST_JOINED = 3


class DataSizes:
    """A node among the `cuts` either counts the elements of an input, or gives what decides a size."""

    def __init__(self, graph: GraphViewer, cuts: Collection[Node]) -> None:
        self.wide_joins: list[Node] = []
        """The nodes that bring so many sizes together that they had better not be compiled."""
        self._sources: dict[Node, int] = {}
        """A bit for each cut that a node follows from."""
        of_values: dict[str, int] = {}
        bits = {node: 1 << number for number, node in enumerate(cuts)}
        for node in graph.nodes if cuts else ():
            read = {of_values.get(name, 0) for name in node.reads}
            own, inherited = bits.get(node, 0), reduce(or_, read, 0)
            self._sources[node] = inherited | own if counted_input(node) else inherited
            of_values |= dict.fromkeys(node.outputs, inherited | own)
            if len(read) > _MOST_JOINED and _independent(read) > _MOST_JOINED:
                self.wide_joins.append(node)
        if cuts:
            self._move_weights_to_readers(graph, cuts)

    def split(self, nodes: Iterable[Node]) -> list[list[Node]]:
        """No path leaves a group and returns, because the sources only grow along it."""
        groups: dict[int, list[Node]] = {}
        for node in nodes:
            groups.setdefault(self._sources.get(node, 0), []).append(node)
        return [*groups.values()]

    def _move_weights_to_readers(self, graph: GraphViewer, cuts: Collection[Node]) -> None:
        derived: dict[str, Node] = {}
        for node in graph.nodes:
            is_weight = all(graph.is_constant(name) or name in derived for name in node.reads)
            if is_weight and len(node.outputs) == 1 and node not in cuts:
                derived[node.outputs[0]] = node
        for name, node in reversed(derived.items()):
            if len(readers := graph.consumers(name)) == 1 and name != counted_input(readers[0]):
                self._sources[node] = self._sources[readers[0]]


def _independent(sets: Collection[int]) -> int:
    """How many of them add something to the larger ones."""
    seen = count = 0
    for bits in sorted(sets, key=int.bit_count, reverse=True):
        seen, count = seen | bits, count + bool(bits & ~seen)
    return count
