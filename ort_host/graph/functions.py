"""Spells out a standard operator by the function body in its schema."""

from onnx import FunctionProto, TypeProto

from ort_host.graph.export import attribute_to_proto, node_to_proto
from ort_host.graph.inference import infer_node
from ort_host.graph.ir import Graph, Node, topological_order
from ort_host.graph.reader import GraphReader
from ort_host.graph.schemas import StandardSchema
from ort_host.graph.tensors import TensorReader
from ort_host.graph.types import type_to_proto


def expand(graph: Graph, node: Node) -> list[Node] | None:
    """Typed nodes that can stand in for `node`, or None if its operator has no body."""
    body = _function_body(graph, node)
    if body is None:
        return None
    nodes = topological_order(GraphReader(graph.model, graph.constants, TensorReader()).inline(node, body))
    for inner in nodes:
        infer_node(graph, inner)
    return nodes


def _function_body(graph: Graph, node: Node) -> FunctionProto | None:
    if not isinstance(node.schema, StandardSchema):
        return None
    definition = node.schema.definition
    serialized = b""
    if opsets := [opset for opset in definition.function_opset_versions if opset <= node.opset]:
        serialized = definition.get_function_with_opset_version(max(opsets))
    elif opsets := [opset for opset in definition.context_dependent_function_opset_versions if opset <= node.opset]:
        types = [type_to_proto(graph.model.types[name]) if name else TypeProto() for name in node.inputs]
        proto = node_to_proto(node)
        del proto.attribute[:]
        proto.attribute.extend(attribute_to_proto(node, name) for name in node.attributes)
        serialized = definition.get_context_dependent_function_with_opset_version(
            max(opsets), proto.SerializeToString(), [value_type.SerializeToString() for value_type in types]
        )
    return FunctionProto.FromString(serialized) if serialized else None
