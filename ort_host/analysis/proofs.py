"""What is certain about shapes in every run that succeeds.

Inferred and declared shapes are only hints. These facts follow from constants, attributes and checked feeds alone.
They are counted from the last axis, as broadcasting counts, so they need no rank.
"""

from collections.abc import Sequence

from ort_host._process.caching import cached_property
from ort_host._process.records import Record
from ort_host.analysis.viewer import GraphViewer, graph_of
from ort_host.ir.graph import Node
from ort_host.ir.types import MAX_RANK

FIRST_NUMPY_BROADCAST = 7

_SAME_SHAPE = frozenset(
    {"Abs", "BatchNormalization", "Cast", "Clip", "DequantizeLinear", "Dropout", "Erf", "Exp", "Gelu", "HardSigmoid"}
    | {"HardSwish", "Identity", "LayerNormalization", "LeakyRelu", "Neg", "Relu", "Sigmoid", "Softmax", "Sqrt", "Tanh"}
)
_BROADCASTING = frozenset({"Add", "Div", "Mul", "Pow", "Sub", "Where"})
_OTHERS = {"Conv", "Gather", "Gemm", "MatMul", "MatMulInteger", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_RULED = _SAME_SHAPE | _BROADCASTING | _OTHERS


class ProvenShape(Record):
    """The last axes of a tensor, each with its size or None. If `is_whole`, it has no others."""

    sizes: tuple[int | None, ...] = ()
    is_whole: bool = False

    @property
    def least_rank(self) -> int:
        return len(self.sizes)

    @property
    def rank(self) -> int | None:
        return len(self.sizes) if self.is_whole else None

    def size(self, negative_axis: int) -> int | None:
        return self.sizes[negative_axis] if -negative_axis <= len(self.sizes) else None


class ProvenShapes:
    """The facts about one graph's values, worked out when the first is asked for."""

    def __init__(self, graph: GraphViewer) -> None:
        self._graph = graph

    def __getitem__(self, name: str) -> ProvenShape:
        return self._computed.get(name) or self._given(name)

    @cached_property
    def _computed(self) -> dict[str, ProvenShape]:
        shapes: dict[str, ProvenShape] = {}
        for node in self._graph.nodes:
            if node.op_type in _RULED and not node.domain:
                inputs = [shapes.get(name) or self._given(name) for name in node.inputs]
                shape = self._first_output(node, inputs)
                shapes[node.outputs[0]] = shape if shape.least_rank <= MAX_RANK else ProvenShape()
        return shapes

    def _given(self, name: str) -> ProvenShape:
        if (constant := self._graph.constant(name)) is not None:
            return ProvenShape(constant.shape, is_whole=True)
        shape = self._graph.type_of(name).shape
        if shape and name in graph_of(self._graph).model.checked_inputs:
            return ProvenShape(tuple(size if isinstance(size, int) else None for size in shape), is_whole=True)
        return ProvenShape()

    def _first_output(self, node: Node, inputs: Sequence[ProvenShape]) -> ProvenShape:
        first, second = inputs[0], inputs[1] if len(inputs) > 1 else ProvenShape()
        match node.op_type:
            case operator if operator in _SAME_SHAPE:
                return first
            case operator if operator in _BROADCASTING and node.version >= FIRST_NUMPY_BROADCAST:
                return _broadcast(inputs)
            case "MatMul" | "MatMulInteger" if second.least_rank >= 2:
                return _product(first, second)
            case "Gemm":
                return ProvenShape((None, second.size(-2 if node.attributes["transB"] else -1)), is_whole=True)
            case "Conv" if second.is_whole and second.least_rank > 2:
                return ProvenShape((None, second.sizes[0], *[None] * (second.least_rank - 2)), is_whole=True)
            case "Gather" if node.attributes.get("axis", 0) == 0 and first.is_whole:
                return ProvenShape(second.sizes + first.sizes[1:], second.is_whole)
            case "Transpose" if order := permutation(node):
                return ProvenShape(tuple(first.size(axis - len(order)) for axis in order), is_whole=True)
            case "Reshape" if (target := self._graph.constant(node.inputs[-1])) is not None and len(inputs) == 2:
                return ProvenShape(tuple(int(size) if size > 0 else None for size in target.flat), is_whole=True)
            case "Slice":
                return ProvenShape((None,) * first.least_rank, first.is_whole)
            case "Squeeze" | "Unsqueeze" if count := self._axis_count(node):
                change = count if node.op_type == "Unsqueeze" else -count
                return ProvenShape((None,) * (first.least_rank + change), first.is_whole)
        return ProvenShape()

    def _axis_count(self, node: Node) -> int | None:
        """None if the axes are not constant, or if two of them may be the same."""
        given = self._graph.constant(node.inputs[1]) if len(node.inputs) > 1 else None
        axes = node.attributes.get("axes", ()) if given is None else given.flat[: MAX_RANK + 1].tolist()
        are_distinct = len(set(axes)) == len(axes) and len({axis < 0 for axis in axes}) == 1
        return len(axes) if are_distinct else None


def permutation(transpose: Node) -> tuple[int, ...] | None:
    """The order of axes, if the node states a valid one."""
    order = tuple(transpose.attributes.get("perm", ()))
    return order if order and sorted(order) == list(range(len(order))) else None


def _broadcast(shapes: Sequence[ProvenShape]) -> ProvenShape:
    sizes = []
    for axis in range(-max(shape.least_rank for shape in shapes), 0):
        known = (shape.size(axis) for shape in shapes)
        sizes.append(next((size for size in known if size not in (None, 1)), None))
    return ProvenShape(tuple(sizes), all(shape.is_whole for shape in shapes))


def _product(left: ProvenShape, right: ProvenShape) -> ProvenShape:
    if left.least_rank < 2:
        return ProvenShape(right.sizes[-1:])
    leading = max(left.least_rank, right.least_rank) - 1
    return ProvenShape((*[None] * leading, right.size(-1)), left.is_whole and right.is_whole)
