"""Recognises LayerNorm and RMSNorm over the last axis, as `d / sqrt(mean(d * d) + epsilon) * scale + bias`."""

from collections.abc import Sequence
from dataclasses import replace

from ort_host._process.records import Record
from ort_host.analysis.patterns.algebra import Polynomial, Term, followers, is_enclosed, sole_reader, term
from ort_host.analysis.patterns.thresholds import thresholded_values
from ort_host.analysis.proofs import ProvenShapes
from ort_host.analysis.viewer import GraphViewer
from ort_host.ir.graph import Node


class SpelledNorm(Record):
    """`nodes` normalise the last axis of `input`, and compute nothing else that the graph needs.

    A LayerNorm is `centered` and an RMSNorm is not. `scale` and `bias` name constants with one entry for each place
    on that axis. `size` is its length where that is certain. Elsewhere it may be 1, and `scale` then broadcasts it.
    """

    nodes: Sequence[Node]
    input: str
    output: str
    centered: bool
    epsilon: float
    size: int | None
    scale: str | None = None
    bias: str | None = None


def find_norms(graph: GraphViewer) -> list[SpelledNorm]:
    """Each LayerNorm and RMSNorm in float32 or float16 that the graph spells out, in any order of operands.

    One before a threshold such as Floor is left out, because it must round as it is written.
    """
    matcher, thresholded = _Matcher(graph), thresholded_values(graph)
    norms = (matcher.match(node) for node in graph.nodes if node.op_type == "ReduceMean")
    return [found for found in norms if found and found.output not in thresholded]


class _Matcher:
    def __init__(self, graph: GraphViewer) -> None:
        self._graph = graph
        self._shapes = ProvenShapes(graph)

    def match(self, variance: Node) -> SpelledNorm | None:
        square = Polynomial(self._graph, variance.inputs[0])
        reader = sole_reader(self._graph, variance.outputs[0])
        if reader is None or reader.op_type != "Add" or not square.terms[0].factors:
            return None
        deviation, _ = square.terms[0].factors[0]
        x, centering = self._uncentered(deviation)
        if not square.equals(term(1, deviation, deviation)) or not self._is_last_axis_mean(variance, x):
            return None
        padded = Polynomial(self._graph, reader.outputs[0])
        epsilon = padded.terms[0].coefficient
        if not padded.equals(term(epsilon), term(1, variance.outputs[0])):
            return None
        if max(square.rank, padded.rank) > self._least_rank(x):
            return None
        nodes = [*centering, *square.nodes, variance, reader]
        start = SpelledNorm(nodes, x, "", bool(centering), epsilon, self._shapes[x].size(-1))
        normalized = term(1, deviation) * Term(((reader.outputs[0], -0.5),))
        outputs = reversed(list(followers(self._graph, reader, 5)))
        return next(filter(None, (self._complete(start, normalized, output) for output in outputs)), None)

    def _uncentered(self, deviation: str) -> tuple[str, list[Node]]:
        """The value whose mean was subtracted and the nodes that did it, or else the value itself."""
        subtraction = self._graph.producer(deviation)
        if subtraction and (subtraction.domain, subtraction.op_type) == ("", "Sub"):
            x, mean = subtraction.inputs[0], self._graph.producer(subtraction.inputs[-1])
            if mean and mean.inputs[:1] == (x,) and self._is_last_axis_mean(mean, x):
                return x, [mean, subtraction]
        return deviation, []

    def _is_last_axis_mean(self, node: Node, x: str) -> bool:
        """`x` has the rank of the node's input."""
        if (node.domain, node.op_type) != ("", "ReduceMean") or not node.attributes["keepdims"]:
            return False
        given = self._graph.constant(node.inputs[1]) if len(node.inputs) > 1 else None
        axes = list(node.attributes.get("axes", ()) if given is None else given.flat)
        return axes == [-1] or (len(axes) == 1 and axes[0] + 1 == self._shapes[x].rank)

    def _complete(self, start: SpelledNorm, normalized: Term, output: str) -> SpelledNorm | None:
        """The norm that ends in `output`, if that is the normalised value with at most a scale and a bias."""
        whole = Polynomial(self._graph, output)
        scale = bias = None
        for found in whole.terms:
            vectors = [name for name, _ in found.factors if self._is_vector(name, start)]
            if vectors and len(found.factors) > 1:
                scale = vectors[0]
            elif vectors and start.centered:
                bias = vectors[0]
        wanted = [normalized * term(1, scale) if scale else normalized, *([term(1, bias)] if bias else [])]
        sizes = {constant.size for name in (scale, bias) if (constant := self._graph.constant(name or "")) is not None}
        nodes = [*start.nodes, *whole.nodes]
        if not whole.equals(*wanted) or len(sizes) > 1 or whole.rank > self._least_rank(start.input):
            return None
        if not is_enclosed(self._graph, nodes, output):
            return None
        return replace(start, nodes=nodes, output=output, scale=scale, bias=bias)

    def _is_vector(self, name: str, norm: SpelledNorm) -> bool:
        constant = self._graph.constant(name)
        if constant is None or not 1 <= constant.ndim <= self._least_rank(norm.input):
            return False
        return constant.shape[-1] == constant.size > 1 and norm.size in (None, constant.size)

    def _least_rank(self, name: str) -> int:
        return max(1, self._shapes[name].least_rank)
