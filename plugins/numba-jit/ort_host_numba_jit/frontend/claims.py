"""Decides which nodes numba-jit takes, and which values it must know while lowering them."""

import math
from collections.abc import Sequence

import numpy as np

from ort_host.sdk import (
    ComputeCapability,
    GraphViewer,
    KernelRegistry,
    Node,
    ValueType,
    create_supported_partitions,
    make_compute_capability,
)
from ort_host_numba_jit.frontend import operators, shape_arithmetic  # noqa: F401 - `operators` registers the rules
from ort_host_numba_jit.frontend.data_sizes import DataSizes
from ort_host_numba_jit.frontend.operators.bags import find_bags
from ort_host_numba_jit.frontend.rules import bodies, counted_input, find_rule
from ort_host_numba_jit.frontend.user_operators import adopt_custom_kernels
from ort_host_numba_jit.ir.types import HALVES
from ort_host_numba_jit.runtime.sizes import MOST_KNOWN_ELEMENTS, Deciding

# NumPy makes this many views in less time than one native call takes.
_FEW_NODES = 8
_FEW_ELEMENTS = 4096
_REARRANGING = ("Transpose", "Slice", "Split", "Expand")


def claim(graph: GraphViewer, registries: Sequence[KernelRegistry]) -> list[ComputeCapability]:
    adopt_custom_kernels(graph.parent or graph, registries)
    if graph.parent and graph.parent_node and _takes_whole(graph.parent, graph.parent_node):
        return []
    survey, claims = Survey(graph, is_claimed=False), []
    sizes = DataSizes(graph, survey.cuts)
    declined = dict.fromkeys(sizes.wide_joins, "it joins many tensors whose sizes depend on the data") | survey.declined
    for found in create_supported_partitions(graph, [node for node in graph.nodes if node not in declined]):
        for nodes in sizes.split(found.nodes):
            if len(nodes) > _FEW_NODES or any(not _only_views(node) or _copies_much(graph, node) for node in nodes):
                claims.append(make_compute_capability(nodes))
            else:
                declined |= dict.fromkeys(nodes, "by itself it computes nothing")
    for node, reason in declined.items():
        graph.decline(node, reason)
    return claims


def _only_views(node: Node) -> bool:
    rule = find_rule(node)
    return rule is not None and rule.only_views


def _copies_much(graph: GraphViewer, node: Node) -> bool:
    """Concat copies, and so does the host where a strided view is an output."""
    shape = graph.type_of(node.outputs[0]).shape or ()
    copies = node.op_type == "Concat" or (node.op_type in _REARRANGING and node.outputs[0] in graph.outputs)
    elements = math.prod(size if isinstance(size, int) else _FEW_ELEMENTS for size in shape)
    return copies and len(shape) > 1 and elements > _FEW_ELEMENTS


class Survey:
    """`declined` has the reason for each node that is left to other providers.

    `needed` has the values that decide a shape or a branch. Each is shape arithmetic, or comes from outside the
    partition. The `cuts` are the nodes at which a partition must therefore end or begin. There can be none in a body.

    Nothing is declined in a graph that `is_claimed`. A partition no longer shows where its inputs come from, and so
    not why its nodes were accepted.
    """

    def __init__(self, graph: GraphViewer, *, is_claimed: bool = True) -> None:
        self._top, self._is_claimed = graph, is_claimed
        self.cuts: set[Node] = set()
        self.declined: dict[Node, str] = {}
        self.needed: set[str] = set()
        self._from_shapes: set[str] = set()
        self._find_shape_arithmetic(graph)
        self._visit(graph)
        groups = self.needed, {*map(counted_input, graph.nodes)}
        self.deciding = Deciding(*([n for n, name in enumerate(graph.inputs) if name in names] for names in groups))

    def _find_shape_arithmetic(self, graph: GraphViewer) -> None:
        for node in graph.nodes:
            derived = all(name in self._from_shapes or graph.is_constant(name) for name in node.inputs if name)
            if _reads_shape(node) or (derived and shape_arithmetic.can_evaluate(node)):
                self._from_shapes.update(node.outputs)
            for body in bodies(graph, node):
                self._find_shape_arithmetic(body)

    def _visit(self, graph: GraphViewer) -> None:
        for node in reversed(graph.nodes):
            decides = not self.needed.isdisjoint(node.outputs) and not _reads_shape(node)
            reason = None if self._is_claimed else _refuse(graph, node)
            if not (reason or self._is_claimed) and self._is_cut(graph, node, decides):
                if graph is self._top:
                    self.cuts.add(node)
                else:
                    reason = "a shape or a branch depends on the data"
                decides = False
            if reason := reason or self._refuse_bodies(graph, node):
                self.declined[node] = reason
            elif rule := find_rule(node):
                inputs = [name for position, name in enumerate(node.inputs) if decides or position in rule.known]
                self.needed.update(filter(None, inputs))

    def _is_cut(self, graph: GraphViewer, node: Node, decides: bool) -> bool:
        rule, counted = find_rule(node), counted_input(node)
        if (rule and rule.is_ragged) or (counted and not graph.is_constant(counted)):
            return True
        operands = (self._is_small(graph, node, name) for name in node.inputs if name)
        return decides and not (shape_arithmetic.can_evaluate(node) and all(operands))

    def _is_small(self, graph: GraphViewer, reader: Node, name: str) -> bool:
        """Whether a value looks like a few integers, or like floats that derive from them. The lowering makes sure."""
        found = graph.type_of(name)
        if found.dtype is not None and not shape_arithmetic.takes(reader, found.dtype):
            return False
        if (constant := graph.constant(name)) is not None:
            return constant.size <= MOST_KNOWN_ELEMENTS
        if found.dtype == np.float32:
            return name in self._from_shapes
        if name in self._from_shapes or not found.shape:
            return True
        return len(found.shape) == 1 and isinstance(found.shape[0], int) and found.shape[0] <= 8

    def _refuse_bodies(self, graph: GraphViewer, node: Node) -> str | None:
        for body in _lowered_bodies(graph, node):
            self._visit(body)
            if any(inner in self.declined and body.assigned_provider(inner) for inner in body.nodes):
                return (
                    "its body is compiled by itself, since a size there is not known in advance or a node is declined"
                )
            for inner in body.nodes:
                if inner in self.declined:
                    return f"in its body, {inner}: {self.declined[inner]}"
            if not self.needed.isdisjoint(body.inputs):
                return "a shape or a branch in its body changes from turn to turn"
        return None


def _takes_whole(graph: GraphViewer, node: Node) -> bool:
    """Whether a control-flow node will join a partition, so that its bodies should be left as they are."""
    if not graph.is_free(node) or _refuse(graph, node):
        return False
    surveys = (Survey(body, is_claimed=False) for body in _lowered_bodies(graph, node))
    return not any(survey.declined or survey.cuts or survey.deciding.known for survey in surveys)


def _lowered_bodies(graph: GraphViewer, node: Node) -> list[GraphViewer]:
    """Those that are lowered node by node."""
    return [body for body in bodies(graph, node) if not (node.op_type == "Loop" and find_bags(body))]


def _reads_shape(node: Node) -> bool:
    return not node.domain and node.op_type in ("Shape", "Size")


def _reads_labels(graph: GraphViewer, node: Node) -> bool:
    """Whether the first input has strings that the lowering will hold as `Labels`. None can enter a partition."""
    if len(node.inputs) != 2 or graph.type_of(node.inputs[0]).dtype != object:
        return False
    if not _only_views(node):
        return (strings := graph.constant(node.inputs[0])) is not None and strings.size > 0
    # With a constant beside them, the node is in the same partition as the one that makes them.
    source = graph.producer(node.inputs[0])
    if source is None or _only_views(source) or not graph.is_constant(node.inputs[1]):
        return False
    return graph.is_free(source) and not _refuse(graph, source)


def _is_weight(graph: GraphViewer, name: str) -> bool:
    """A constant, or one of half floats that is widened for this reader alone, and so within its partition."""
    cast = graph.producer(name)
    if cast is None or cast.op_type != "Cast" or not graph.is_free(cast) or len(graph.consumers(name)) > 1:
        return graph.is_constant(name)
    is_widened = graph.type_of(cast.inputs[0]).dtype in HALVES and graph.type_of(name).dtype == np.float32
    return is_widened and graph.is_constant(cast.inputs[0])


def _refuse(graph: GraphViewer, node: Node) -> str | None:
    rule = find_rule(node)
    if rule is None:
        return f"it has no code for {node.op_type}-{node.version}"
    types = [graph.type_of(name) for name in (*node.reads, *(() if rule.gives_labels else node.outputs)) if name]
    if rule.moves_labels and _reads_labels(graph, node):
        types = [ValueType(), *map(graph.type_of, node.inputs[1:])]
    if any(found.kind != "tensor" for found in types):
        return "it only works on tensors"
    for position, name in enumerate(node.inputs):
        if name and position in rule.constant and not _is_weight(graph, name):
            return f"its input {position} is not constant"
    try:
        return rule.refuse_types(found.dtype for found in types) or (rule.check(node, graph) if rule.check else None)
    except (LookupError, TypeError):
        # Only standard operators have been checked against a schema. The next provider names the fault.
        return "an input or an attribute is missing or of the wrong type"
