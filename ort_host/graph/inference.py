"""Works out the type of each value, one node at a time, so that plugins' operators take part."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import checker, helper, numpy_helper, shape_inference

from ort_host.errors import InvalidGraph
from ort_host.graph.export import node_to_proto
from ort_host.graph.ir import Graph, Node
from ort_host.graph.schemas import StandardSchema
from ort_host.graph.types import UNKNOWN, ValueType, type_from_proto, type_to_proto, without_shape

# Constants up to this size may be shapes, axes or bounds, which inference can use.
_SMALL = 64


def infer_types(graph: Graph) -> None:
    """Fills in the types of a top graph and all its subgraphs."""
    types = graph.model.types
    types.update({name: graph.model.declared_types.get(name, UNKNOWN) for name in graph.inputs})
    for node in graph.nodes:
        infer_node(graph, node)
    _type_constants(graph, graph.outputs)


def infer_node(graph: Graph, node: Node) -> None:
    """Fills in the types of one node's outputs. What cannot be inferred is taken from the model's declarations."""
    _type_constants(graph, node.inputs)
    inputs = [graph.model.types.get(name, UNKNOWN) for name in node.inputs]
    inferred: Sequence[ValueType] = ()
    if node.subgraphs:
        inferred = _infer_control_flow(graph, node, inputs)
    elif isinstance(node.schema, StandardSchema):
        _check_input_types(node, node.schema, inputs)
        inferred = _infer_standard(graph, node, node.schema, inputs)
    elif node.schema and node.schema.infer:
        inferred = node.schema.infer(node, inputs)
    _assign(graph, node.outputs, inferred)


def type_parameter(parameters: Sequence[str], position: int) -> str | None:
    return parameters[min(position, len(parameters) - 1)] if parameters else None


def _type_constants(graph: Graph, names: Sequence[str]) -> None:
    for name in names:
        if name in graph.constants and name not in graph.model.types:
            graph.set_constant(name, graph.constants[name])


def _assign(graph: Graph, names: Sequence[str], inferred: Sequence[ValueType]) -> None:
    for position, name in enumerate(names):
        found = inferred[position] if position < len(inferred) else UNKNOWN
        declared = graph.model.declared_types.get(name, UNKNOWN)
        if not found.is_known:
            found = declared
        elif found.kind == declared.kind and found.shape is None:
            found = replace(found, shape=declared.shape)
        if name:
            graph.model.types[name] = found


def _check_input_types(node: Node, schema: StandardSchema, inputs: Sequence[ValueType]) -> None:
    for position, (name, value_type) in enumerate(zip(node.inputs, inputs, strict=True)):
        parameter = type_parameter(schema.inputs, position)
        if parameter is None or not value_type.is_known or value_type.kind == "map":
            continue
        if str(value_type) not in schema.allowed_types[parameter]:
            raise InvalidGraph(f"{node}: opset {node.opset} does not allow {value_type} for its input '{name}'")


def _infer_standard(
    graph: Graph, node: Node, schema: StandardSchema, inputs: Sequence[ValueType]
) -> Sequence[ValueType]:
    proto = node_to_proto(node)
    named = {name: value_type for name, value_type in zip(node.inputs, inputs, strict=True) if name}
    constants = {name: graph.constants[name] for name in named if name in graph.constants}
    data = {name: numpy_helper.from_array(array) for name, array in constants.items() if array.size <= _SMALL}
    opsets = [helper.make_opsetid(node.domain, node.opset)]
    # A shape that does not fit may be a wrong hint, or lie in a branch that never runs. The kernel will tell.
    for attempt in (named, {name: without_shape(value_type) for name, value_type in named.items()}):
        types = {name: type_to_proto(value_type) for name, value_type in attempt.items()}
        try:
            found = shape_inference.infer_node_outputs(schema.definition, proto, types, data, opset_imports=opsets)
        except checker.ValidationError as error:
            if all(value_type.is_known for value_type in named.values()):
                raise InvalidGraph(f"{node}: {str(error).splitlines()[0]}") from error
        except (shape_inference.InferenceError, ValueError, RuntimeError, IndexError):
            continue
        else:
            return [type_from_proto(found[name]) if name in found else UNKNOWN for name in node.outputs]
    return ()


def _infer_control_flow(graph: Graph, node: Node, inputs: Sequence[ValueType]) -> Sequence[ValueType]:
    """Types the bodies, and from them the node. Shapes may change between branches and iterations."""
    loose = [without_shape(value_type) for value_type in inputs]
    operator = "" if node.domain else node.op_type
    fed = {
        "Loop": [ValueType(np.dtype(np.int64), ()), ValueType(np.dtype(bool)), *loose[2:]],
        "Scan": loose[1:] if node.version < 9 else loose,
    }
    results = []
    for body in node.subgraphs.values():
        _assign(graph, body.inputs, fed.get(operator, ()))
        for inner in body.nodes:
            infer_node(body, inner)
        _type_constants(body, body.outputs)
        results.append([graph.model.types.get(name, UNKNOWN) for name in body.outputs])
    if operator == "If":
        return [
            one if one == other else without_shape(one) for one, other in zip(results[0], results[-1], strict=False)
        ]
    skipped = {"Loop": 1, "Scan": 0}.get(operator)
    return () if skipped is None else [without_shape(value_type) for value_type in results[0][skipped:]]
