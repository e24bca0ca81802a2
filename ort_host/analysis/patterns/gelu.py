"""Recognises `x / 2 * (1 + erf(x / sqrt(2)))` and its approximation by tanh."""

import math
from collections.abc import Sequence
from typing import Literal

from ort_host._process.records import Record
from ort_host.analysis.patterns.algebra import Polynomial, followers, is_enclosed, term
from ort_host.analysis.patterns.thresholds import thresholded_values
from ort_host.analysis.proofs import ProvenShapes
from ort_host.analysis.viewer import GraphViewer
from ort_host.ir.graph import Node

_TANH_SLOPE = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


class SpelledGelu(Record):
    """`nodes` compute ONNX's Gelu of `input`, and nothing else that the graph needs."""

    nodes: Sequence[Node]
    input: str
    output: str
    approximate: Literal["none", "tanh"]


def find_gelus(graph: GraphViewer) -> list[SpelledGelu]:
    """Each GELU in float32 or float16 that the graph spells out, in any order of operands.

    One before a threshold such as Floor is left out, because its tail is exactly 0 only as it is written.
    """
    shapes = ProvenShapes(graph)
    curves = [node for node in graph.nodes if node.op_type in ("Erf", "Tanh") and not node.domain]
    thresholded = thresholded_values(graph)
    return [found for curve in curves if (found := _match(graph, curve, shapes)) and found.output not in thresholded]


def _match(graph: GraphViewer, curve: Node, shapes: ProvenShapes) -> SpelledGelu | None:
    argument = Polynomial(graph, curve.inputs[0])
    if not argument.terms[0].factors:
        return None
    x, _ = argument.terms[0].factors[0]
    if curve.op_type == "Erf":
        wanted = [term(math.sqrt(0.5), x)]
    else:
        wanted = [term(_TANH_SLOPE, x), term(_TANH_SLOPE * _TANH_CUBIC, x, x, x)]
    if not argument.equals(*wanted):
        return None
    for output in followers(graph, curve, 3):
        whole = Polynomial(graph, output)
        if whole.equals(term(0.5, x), term(0.5, x, curve.outputs[0])):
            nodes, rank = [*argument.nodes, curve, *whole.nodes], max(argument.rank, whole.rank)
            if is_enclosed(graph, nodes, output) and (rank == 0 or rank <= shapes[x].least_rank):
                return SpelledGelu(nodes, x, output, "none" if curve.op_type == "Erf" else "tanh")
    return None
