"""Recognises `softmax(scale * (query @ key) + mask) @ value`."""

from collections.abc import Sequence

from ort_host._process.records import Record
from ort_host.analysis.patterns.algebra import Polynomial, is_enclosed, sole_reader
from ort_host.analysis.proofs import FIRST_NUMPY_BROADCAST, ProvenShapes
from ort_host.analysis.viewer import GraphViewer
from ort_host.ir.graph import Node


class SpelledAttention(Record):
    """`nodes` compute `softmax(scale * (query @ key) + mask) @ value`, and nothing else that the graph needs.

    The softmax is over the last axis, `key` is already transposed, and every operand broadcasts as in NumPy.
    """

    nodes: Sequence[Node]
    query: str
    key: str
    value: str
    mask: str | None
    scale: float
    output: str


def find_attentions(graph: GraphViewer) -> list[SpelledAttention]:
    """Each scaled dot-product attention that the graph spells out."""
    shapes = ProvenShapes(graph)
    return [found for node in graph.nodes if _is(node, "Softmax") and (found := _match(graph, node, shapes))]


def _match(graph: GraphViewer, softmax: Node, shapes: ProvenShapes) -> SpelledAttention | None:
    logits, axis = softmax.inputs[0], softmax.attributes["axis"]
    mixing = sole_reader(graph, softmax.outputs[0])
    if mixing is None or not _is(mixing, "MatMul") or mixing.inputs[1] == softmax.outputs[0]:
        return None
    if axis != -1 and axis + 1 != shapes[logits].rank:
        return None
    readings: list[tuple[str, str | None, list[Node]]] = [(logits, None, [])]
    masking = graph.producer(logits)
    if masking and _is(masking, "Add") and len(set(masking.inputs)) == 2:
        readings = [(scores, mask, [masking]) for scores, mask in (masking.inputs, masking.inputs[::-1])]
    for scores, mask, added in readings:
        scaled = Polynomial(graph, scores)
        if product := _scaled_product(graph, scaled, shapes):
            nodes, output = [product, *scaled.nodes, *added, softmax, mixing], mixing.outputs[0]
            if is_enclosed(graph, nodes, output) and not any(mask in node.outputs for node in nodes):
                query, key = product.inputs
                return SpelledAttention(nodes, query, key, mixing.inputs[1], mask, scaled.terms[0].coefficient, output)
    return None


def _scaled_product(graph: GraphViewer, scaled: Polynomial, shapes: ProvenShapes) -> Node | None:
    """The MatMul of whose result the polynomial is a multiple."""
    match [found.factors for found in scaled.terms]:
        case [((name, 1.0),)] if (node := graph.producer(name)) and _is(node, "MatMul"):
            return node if scaled.rank == 0 or scaled.rank <= shapes[name].least_rank else None
    return None


def _is(node: Node, op_type: str) -> bool:
    return node.op_type == op_type and not node.domain and node.opset >= FIRST_NUMPY_BROADCAST
