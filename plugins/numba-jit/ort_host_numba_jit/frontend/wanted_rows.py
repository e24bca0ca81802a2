"""A classifier reads one token of its last layer, and a decoder the last. The layers before need compute no others."""

from collections.abc import Mapping
from typing import NamedTuple

from ort_host.sdk import GraphViewer, Node
from ort_host_numba_jit.frontend.rules import NODE_RULES
from ort_host_numba_jit.ir.sizes import Dim, same, typical
from ort_host_numba_jit.ir.views import View

_PRODUCTS = {"MatMul", "MatMulNBits"}
_NORMS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
_BY_ROWS = (
    {"Add", "Cast", "Div", "Erf", "Mul", "Pow", "Relu", "Sigmoid", "Sub", "Tanh"}
    | {"BiasGelu", "FastGelu", "Gelu", "QuickGelu", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}
    | _NORMS
    | _PRODUCTS
)
_FEWEST_SPARED = 8


class Rows(NamedTuple):
    """Some of `total` along the last axis but one."""

    first: Dim
    length: Dim
    total: Dim

    def of(self, x: View) -> View:
        """An operand that is broadcast over the rows stays as it is."""
        return x.slice(x.rank - 2, self.first, self.length) if x.rank > 1 and same(x.shape[-2], self.total) else x


def picked_rows(whole: View, part: View) -> Rows | None:
    """If a view shows only a few rows of another, with or without their axis."""
    if part.buffer is not whole.buffer or whole.rank < 2 or part.rank not in (whole.rank, whole.rank - 1):
        return None
    total, stride, length = whole.shape[-2], whole.strides[-2], part.shape[-2] if part.rank == whole.rank else 1
    if typical(stride) <= 0 or not 0 < typical(length) <= typical(total) - _FEWEST_SPARED:
        return None
    rows = Rows((part.offset - whole.offset) // stride, length, total)
    shown = rows.of(whole) if part.rank == whole.rank else whole.select(whole.rank - 2, rows.first)
    return rows if shown.key == part.key else None


def row_by_row(graph: GraphViewer, picker: Node, views: Mapping[str, View]) -> list[Node]:
    """The nodes, in order, that work for the picker alone and keep rows apart, if a product is among them."""
    nodes, pending = {picker: None}, [picker.inputs[0]]
    while pending:
        node = graph.producer(pending.pop())
        if node and node not in nodes and _keeps_rows_apart(node, views):
            results = [*filter(None, node.outputs)]
            if all(not graph.is_output(name) and nodes.keys() >= {*graph.consumers(name)} for name in results):
                nodes[node] = None
                pending += filter(None, row_operands(node))
    return [*nodes][:0:-1] if any(node.op_type in _PRODUCTS for node in nodes) else []


def row_operands(node: Node) -> tuple[str, ...]:
    return node.inputs[:1] if node.op_type in _PRODUCTS else node.inputs


def _keeps_rows_apart(node: Node, views: Mapping[str, View]) -> bool:
    result = views.get(node.outputs[0])
    if node.op_type not in _BY_ROWS or node in NODE_RULES or result is None or result.rank < 2:
        return False
    if result.buffer.is_constant or result.dtype.kind != "f":
        return False
    if node.op_type in _PRODUCTS:
        left, right = views[node.inputs[0]], views[node.inputs[1]]
        return left.rank > 1 and right.rank > 1 and right.buffer.is_constant and not right.buffer.is_deferred
    return node.op_type not in _NORMS or node.attributes.get("axis", -1) in (-1, result.rank - 1)
