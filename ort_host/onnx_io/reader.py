"""From ONNX's protobuf messages to the graph in memory, with functions inlined and every name made unique."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto

from ort_host._process.records import Record
from ort_host.errors import Fail, InvalidGraph
from ort_host.ir.graph import Constants, Graph, Model, Node
from ort_host.ir.schemas import StandardSchema
from ort_host.ir.types import Array, ValueType
from ort_host.onnx_io.attributes import as_text, decode_plain, read_domain
from ort_host.onnx_io.limits import MAX_NESTING, too_deep
from ort_host.onnx_io.standard import NEWEST_OPSETS
from ort_host.onnx_io.tensors import TensorReader
from ort_host.onnx_io.types import type_from_proto
from ort_host.onnx_io.validation import validate, without_ignored_attributes

_FIRST_IR_WITH_INPUT_DEFAULTS = 4
_CONSTANT_DTYPES = {"value_int": np.int64, "value_float": np.float32, "value_string": object}


class _Scope(Record):
    """What names mean in one graph or one function call. The top graph has depth 0."""

    opsets: Mapping[str, int]
    names: ChainMap[str, str] = field(default_factory=ChainMap)
    arguments: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = ""
    depth: int = 0

    def __post_init__(self) -> None:
        if self.depth > MAX_NESTING:
            raise too_deep()


class _Body(Record):
    """A graph attribute. A function may use one many times, and each use gets a copy with names of its own."""

    proto: GraphProto
    scope: _Scope


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """Each domain's version. One that is imported twice takes the last, as in ONNX Runtime."""
    return {read_domain(entry.domain): entry.version for entry in imports}


class GraphReader:
    def __init__(
        self, model: Model, constants: Constants, tensors: TensorReader, functions: Iterable[FunctionProto] = ()
    ) -> None:
        self._model = model
        self._constants = constants
        self._tensors = tensors
        self._functions = {(read_domain(body.domain), body.name, body.overload): body for body in functions}
        self._decoded: dict[int, tuple[object, Any]] = {}

    def read(self, proto: GraphProto) -> Graph:
        return self._graph(proto, _Scope(self._model.opsets))

    def inline(self, call: Node, function: FunctionProto) -> list[Node]:
        """Nodes that compute the outputs of `call` from its inputs."""
        return self._inline(call, function, _Scope({**self._model.opsets, call.domain: call.opset}))

    def _graph(self, proto: GraphProto, scope: _Scope) -> Graph:
        arrays = self._initializers(proto)
        has_defaults = scope.depth == 0 and self._model.ir_version >= _FIRST_IR_WITH_INPUT_DEFAULTS
        taken = [value for value in proto.input if has_defaults or value.name not in arrays]
        inputs = [self._define(value.name, scope) for value in taken]
        defaults = {
            name: arrays.pop(value.name) for name, value in zip(inputs, taken, strict=True) if value.name in arrays
        }
        for name, array in arrays.items():
            self._constants[self._define(name, scope)] = array
        nodes = self._nodes(proto.node, scope)
        outputs = [self._result(value.name, scope, f"graph '{proto.name}'") for value in proto.output]
        for value in (*proto.value_info, *proto.output, *proto.input):
            if value.name in scope.names.maps[0]:
                self._model.declared_types[scope.names[value.name]] = type_from_proto(value.type)
        for name, array in defaults.items():
            self._set_default(name, array)
        graph = Graph(
            as_text(proto.name), inputs, outputs, nodes, self._constants, self._model, is_top=scope.depth == 0
        )
        graph.sort()
        return graph

    def _initializers(self, proto: GraphProto) -> dict[str, Array]:
        if id(proto) not in self._decoded:
            arrays = {tensor.name: self._tensors.initializer(tensor) for tensor in proto.initializer}
            arrays |= {tensor.values.name: self._tensors.sparse(tensor) for tensor in proto.sparse_initializer}
            self._decoded[id(proto)] = proto, arrays
        return dict(self._decoded[id(proto)][1])

    def _set_default(self, name: str, array: Array) -> None:
        declared, actual = self._model.declared_types[name], ValueType(array.dtype)
        if declared.is_known and str(actual) != str(declared.element if declared.kind == "optional" else declared):
            raise InvalidGraph(f"the input '{name}' is {declared}, but its initializer is {actual}")
        self._model.input_defaults[name] = array

    def _nodes(self, protos: Sequence[NodeProto], scope: _Scope, given: Mapping[str, str] | None = None) -> list[Node]:
        # Nodes may come in any order, so every output is named before any input is looked up.
        outputs = [
            tuple([name and self._define(name, scope, given.get(name) if given else None) for name in proto.output])
            for proto in protos
        ]
        return [node for proto, names in zip(protos, outputs, strict=True) for node in self._node(proto, names, scope)]

    def _node(self, proto: NodeProto, outputs: tuple[str, ...], scope: _Scope) -> list[Node]:
        domain, op_type, name = read_domain(proto.domain), as_text(proto.op_type), as_text(proto.name)
        try:
            inputs = _trimmed([read and scope.names[read] for read in proto.input])
        except KeyError as error:
            raise _undefined(f"node '{name}' ({op_type}) reads", error.args[0]) from None
        attributes = self._attributes(proto.attribute, scope)
        node = Node(
            op_type, inputs, outputs, attributes, domain, name and scope.prefix + name, self._opset(domain, scope)
        )
        if self._functions and (function := self._functions.get((domain, proto.op_type, proto.overload))):
            return self._inline(node, function, scope)
        _check_opset(node)
        if op_type == "Constant" and not domain:
            array = _constant_value(self._model, node)
            self._constants[outputs[0]] = array
            return []
        for key, value in attributes.items():
            if isinstance(value, _Body):
                inner = replace(value.scope, names=value.scope.names.new_child(), depth=scope.depth + 1)
                attributes[key] = self._graph(value.proto, inner)
        node = without_ignored_attributes(self._model.bind(node))
        if isinstance(node.schema, StandardSchema) and len(inputs) < node.schema.input_counts.least <= len(proto.input):
            # Loop's first two inputs may be omitted, but must keep their places.
            node = replace(node, inputs=inputs + ("",) * (node.schema.input_counts.least - len(inputs)))
        validate(node)
        return [node]

    def _opset(self, domain: str, scope: _Scope) -> int:
        """As in ONNX Runtime, a domain that is used but not imported has its newest version."""
        if domain in scope.opsets:
            return scope.opsets[domain]
        return self._model.opsets.setdefault(domain, self._model.schemas.newest_opset(domain))

    def _attributes(self, protos: Iterable[AttributeProto], scope: _Scope) -> dict[str, Any]:
        attributes = {}
        for proto in protos:
            if reference := proto.ref_attr_name:
                if reference in scope.arguments:
                    attributes[as_text(proto.name)] = scope.arguments[reference]
            elif proto.type == AttributeProto.GRAPH:
                attributes[as_text(proto.name)] = _Body(proto.g, scope)
            else:
                attributes[as_text(proto.name)] = self._shared(proto) if scope.depth else self._decode(proto)
        return attributes

    def _shared(self, proto: AttributeProto) -> Any:
        """All calls of a function share its weights. Holding a message keeps its `id` the same."""
        if id(proto) not in self._decoded:
            self._decoded[id(proto)] = proto, self._decode(proto)
        return self._decoded[id(proto)][1]

    def _decode(self, proto: AttributeProto) -> Any:
        match proto.type:
            case AttributeProto.TENSOR:
                return self._tensors.dense(proto.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.sparse(proto.sparse_tensor)
            case AttributeProto.TYPE_PROTO:
                return type_from_proto(proto.tp)
        return decode_plain(proto)

    def _inline(self, call: Node, function: FunctionProto, outer: _Scope) -> list[Node]:
        if len(call.inputs) > len(function.input) or any(call.outputs[len(function.output) :]):
            raise InvalidGraph(f"{call} has more inputs or outputs than the function that it calls")
        opsets = {**outer.opsets, **read_opsets(function.opset_import)}
        for domain, opset in opsets.items():
            self._model.opsets.setdefault(domain, opset)
        names = ChainMap(dict.fromkeys(function.input, "") | dict(zip(function.input, call.inputs, strict=False)))
        scope = _Scope(opsets, names, {}, f"{call.name or call.op_type}/", outer.depth + 1)
        scope = replace(scope, arguments={**self._attributes(function.attribute_proto, scope), **call.attributes})
        results = [(formal, actual) for formal, actual in zip(function.output, call.outputs, strict=False) if actual]
        nodes = self._nodes(function.node, scope, dict(results))
        for formal, actual in results:
            source = self._result(formal, scope, f"function '{function.name}'")
            if source != actual:
                nodes.append(self._model.bind(Node("Identity", (source,), (actual,), opset=opsets.get("", 1))))
        return nodes

    def _define(self, name: str, scope: _Scope, given: str | None = None) -> str:
        own_names = scope.names.maps[0]
        if name in own_names or not name:
            raise InvalidGraph(
                f"the value '{name}' is defined twice" if name else "an input or initializer has no name"
            )
        own_names[name] = given or self._model.new_name(scope.prefix + as_text(name))
        return own_names[name]

    def _result(self, name: str, scope: _Scope, owner: str) -> str:
        if found := scope.names.get(name):
            return found
        raise _undefined(f"{owner} returns", name)


def _undefined(reader: str, name: str) -> InvalidGraph:
    return InvalidGraph(f"{reader} '{name}', which is no input, initializer or node output")


def _check_opset(node: Node) -> None:
    domain = node.domain or "ai.onnx"
    if node.opset < 1:
        raise InvalidGraph(f"{node} is in the domain '{domain}', which the model imports at version {node.opset}")
    if node.opset > NEWEST_OPSETS.get(node.domain, node.opset):
        raise Fail(
            f"the model uses opset {node.opset} of '{domain}', but the newest known is {NEWEST_OPSETS[node.domain]}. "
            "Upgrade onnx and ort-host, or export the model with an older opset."
        )


def _trimmed(names: list[str]) -> tuple[str, ...]:
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _constant_value(model: Model, node: Node) -> Array:
    if len(node.attributes) != 1 or len(node.outputs) != 1 or not node.outputs[0]:
        raise InvalidGraph(f"{node} must have one attribute and one output")
    [(name, value)] = node.attributes.items()
    if isinstance(value, np.ndarray) and name in ("value", "sparse_value"):
        return value
    # Whatever the opset, because a function's body may use the newest spelling.
    validate(model.bind(replace(node, opset=NEWEST_OPSETS[""])))
    return np.asarray(value, _CONSTANT_DTYPES[name.removesuffix("s")])
