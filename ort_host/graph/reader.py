"""From ONNX's protobuf messages to the graph in memory, with functions inlined and every name made unique."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto

from ort_host.errors import Fail, InvalidGraph
from ort_host.graph.attributes import decode_plain
from ort_host.graph.ir import Constants, Graph, Model, Node
from ort_host.graph.schemas import NEWEST_OPSETS
from ort_host.graph.tensors import TensorReader
from ort_host.graph.types import Array, type_from_proto
from ort_host.graph.validation import validate

MAX_NESTING = 32
MAX_INLINED_NODES = 1_000_000

_FIRST_IR_WITH_INPUT_DEFAULTS = 4
_CONSTANT_DTYPES = {"value_int": np.int64, "value_float": np.float32, "value_string": object}


@dataclass(frozen=True)
class _Scope:
    """What names mean in one graph or one function call."""

    opsets: Mapping[str, int]
    names: ChainMap[str, str] = field(default_factory=ChainMap)
    arguments: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = ""
    depth: int = 0


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """Each domain's version. One that is imported twice takes the higher."""
    return {_domain(entry.domain): entry.version for entry in sorted(imports, key=lambda entry: entry.version)}


class GraphReader:
    def __init__(
        self, model: Model, constants: Constants, tensors: TensorReader, functions: Iterable[FunctionProto] = ()
    ) -> None:
        self._model = model
        self._constants = constants
        self._tensors = tensors
        self._functions = {(_domain(body.domain), body.name, body.overload): body for body in functions}
        self._inlined = 0

    def read(self, proto: GraphProto) -> Graph:
        return self._graph(proto, _Scope(self._model.opsets))

    def inline(self, call: Node, function: FunctionProto) -> list[Node]:
        """Nodes that compute the outputs of `call` from its inputs."""
        return self._inline(call, function, _Scope({**self._model.opsets, call.domain: call.opset}))

    def _graph(self, proto: GraphProto, outer: _Scope) -> Graph:
        scope = replace(outer, names=outer.names.new_child(), depth=_deeper(outer))
        arrays = {tensor.name: self._tensors.dense(tensor) for tensor in proto.initializer}
        arrays |= {tensor.values.name: self._tensors.sparse(tensor) for tensor in proto.sparse_initializer}
        has_defaults = outer.depth == 0 and self._model.ir_version >= _FIRST_IR_WITH_INPUT_DEFAULTS
        inputs = [self._define(value.name, scope) for value in proto.input if has_defaults or value.name not in arrays]
        for name, array in arrays.items():
            if has_defaults and name in scope.names:
                self._model.input_defaults[name] = array
            else:
                self._constants[self._define(name, scope)] = array
        nodes = self._nodes(proto.node, scope)
        outputs = [self._look_up(value.name, scope, f"graph '{proto.name}' returns") for value in proto.output]
        for value in (*proto.value_info, *proto.output, *proto.input):
            if value.name in scope.names.maps[0]:
                self._model.declared_types[scope.names[value.name]] = type_from_proto(value.type)
        graph = Graph(proto.name, inputs, outputs, nodes, self._constants, self._model)
        graph.sort()
        return graph

    def _nodes(self, protos: Sequence[NodeProto], scope: _Scope, given: Mapping[str, str] | None = None) -> list[Node]:
        # Nodes may come in any order, so every output is named before any input is looked up.
        for proto in protos:
            for name in filter(None, proto.output):
                self._define(name, scope, given.get(name) if given else None)
        return [node for proto in protos for node in self._node(proto, scope)]

    def _node(self, proto: NodeProto, scope: _Scope) -> list[Node]:
        domain, reader = _domain(proto.domain), f"node '{proto.name}' ({proto.op_type}) reads"
        node = Node(
            proto.op_type,
            _trimmed([name and self._look_up(name, scope, reader) for name in proto.input]),
            tuple(name and scope.names[name] for name in proto.output),
            self._attributes(proto.attribute, scope),
            domain,
            proto.name and scope.prefix + proto.name,
            scope.opsets.get(domain, 0),
        )
        if function := self._functions.get((domain, proto.op_type, proto.overload)):
            return self._inline(node, function, scope)
        if not node.opset:
            raise InvalidGraph(f"{node} is in the domain '{domain or 'ai.onnx'}', which the model does not import")
        if node.opset > NEWEST_OPSETS.get(domain, node.opset):
            raise Fail(
                f"the model uses opset {node.opset} of '{domain or 'ai.onnx'}', but the newest known is "
                f"{NEWEST_OPSETS[domain]}. Upgrade onnx and ort-host, or export the model with an older opset."
            )
        if (domain, node.op_type) == ("", "Constant"):
            self._constants[node.outputs[0]] = _constant_value(node)
            return []
        node = self._model.bind(node)
        validate(node)
        return [node]

    def _attributes(self, protos: Iterable[AttributeProto], scope: _Scope) -> dict[str, Any]:
        attributes = {}
        for proto in protos:
            if not proto.ref_attr_name:
                attributes[proto.name] = self._attribute(proto, scope)
            elif proto.ref_attr_name in scope.arguments:
                attributes[proto.name] = scope.arguments[proto.ref_attr_name]
        return attributes

    def _attribute(self, proto: AttributeProto, scope: _Scope) -> Any:
        match proto.type:
            case AttributeProto.TENSOR:
                return self._tensors.dense(proto.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.sparse(proto.sparse_tensor)
            case AttributeProto.GRAPH:
                return self._graph(proto.g, scope)
            case AttributeProto.TYPE_PROTO:
                return type_from_proto(proto.tp)
        return decode_plain(proto)

    def _inline(self, call: Node, function: FunctionProto, outer: _Scope) -> list[Node]:
        self._inlined += len(function.node) + 1
        if self._inlined > MAX_INLINED_NODES:
            raise Fail(f"the model's functions expand to more than {MAX_INLINED_NODES:,} nodes")
        scope = _Scope(
            {**outer.opsets, **read_opsets(function.opset_import)},
            ChainMap(dict.fromkeys(function.input, "") | dict(zip(function.input, call.inputs, strict=False))),
            {**self._attributes(function.attribute_proto, outer), **call.attributes},
            f"{call.name or call.op_type}/",
            _deeper(outer),
        )
        for domain, opset in scope.opsets.items():
            self._model.opsets.setdefault(domain, opset)
        results = [(formal, actual) for formal, actual in zip(function.output, call.outputs, strict=False) if actual]
        nodes = self._nodes(function.node, scope, dict(results))
        for formal, actual in results:
            source = self._look_up(formal, scope, f"function '{function.name}' returns")
            if source != actual:
                nodes.append(self._model.bind(Node("Identity", (source,), (actual,), opset=scope.opsets.get("", 1))))
        return nodes

    def _define(self, name: str, scope: _Scope, given: str | None = None) -> str:
        if name in scope.names.maps[0]:
            raise InvalidGraph(f"the value '{name}' is defined twice")
        scope.names[name] = given or self._model.new_name(scope.prefix + name)
        return scope.names[name]

    def _look_up(self, name: str, scope: _Scope, reader: str) -> str:
        try:
            return scope.names[name]
        except KeyError:
            raise InvalidGraph(f"{reader} '{name}', which is no input, initializer or node output") from None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _deeper(scope: _Scope) -> int:
    if scope.depth > MAX_NESTING:
        raise Fail(f"subgraphs or functions are nested more than {MAX_NESTING} deep, or a function calls itself")
    return scope.depth + 1


def _trimmed(names: list[str]) -> tuple[str, ...]:
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _constant_value(node: Node) -> Array:
    if len(node.attributes) != 1 or len(node.outputs) != 1:
        raise InvalidGraph(f"{node} must have one attribute and one output")
    [(name, value)] = node.attributes.items()
    return np.asarray(value, _CONSTANT_DTYPES.get(name.removesuffix("s")))
