"""Writes typed nodes that stand in for one node, at whatever opset the model has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ort_host._process.records import Record
from ort_host.analysis.inference import infer_node
from ort_host.ir.graph import Graph, Node
from ort_host.ir.schemas import StandardSchema
from ort_host.ir.types import UNKNOWN, Array, DType, ValueType, element_type

Operand: TypeAlias = "Value | Array | Sequence[int] | float | None"

END = np.iinfo(np.int64).max


class Value(Record):
    builder: Builder
    name: str

    @property
    def type(self) -> ValueType:
        return self.builder.graph.model.types.get(self.name, UNKNOWN)

    def __add__(self, other: Operand) -> Value:
        return self.builder("Add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.builder("Sub", self, other)

    def __mul__(self, other: Operand) -> Value:
        return self.builder("Mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.builder("Div", self, other)

    def cast(self, dtype: DType | None) -> Value:
        if dtype is None or (self.type.dtype is not None and self.type.dtype == dtype):
            return self
        return self.builder("Cast", self, to=element_type(dtype))

    def slice(self, axis: int, start: Operand, end: Operand = END) -> Value:
        starts, ends = ([bound] if isinstance(bound, int) else bound for bound in (start, end))
        return self.builder("Slice", self, starts=starts, ends=ends, axes=[axis])

    def sizes(self, start: int = 0, end: int = END) -> Value:
        """Some of its shape, as a vector."""
        shape = self.builder("Shape", self)
        return shape if (start, end) == (0, END) else shape.slice(0, start, end)

    def reshape(self, *sizes: Value | int) -> Value:
        """To the shape that these sizes and vectors of sizes make together."""
        return self.builder("Reshape", self, self.builder.vector(*sizes))

    def unsqueeze(self, axis: int) -> Value:
        return self.builder("Unsqueeze", self, axes=[axis])


class Builder:
    """Calling it adds a node. A Python float is a float32 constant, and an integer an int64 one."""

    def __init__(self, graph: Graph, original: Node) -> None:
        self.graph = graph
        self.original = original
        self.nodes: list[Node] = []

    def __call__(self, op_type: str, *inputs: Operand, **operands: Any) -> Value:
        return self.call(op_type, inputs, operands)[0]

    @property
    def inputs(self) -> list[Value | None]:
        return [Value(self, name) if name else None for name in self.original.inputs]

    def call(
        self, op_type: str, inputs: Sequence[Operand], operands: dict[str, Any], *, domain: str = "", results: int = 1
    ) -> list[Value]:
        """`operands` are attributes. Any that this opset has turned into inputs follow the others, in their order."""
        model = self.graph.model
        opset = model.opsets.setdefault(domain, model.schemas.newest_opset(domain))
        schema = model.schemas.find(domain, op_type, opset)
        if schema is None:
            raise NotImplementedError(f"it is computed with {op_type}, which opset {opset} does not have")
        known = schema.attribute_kinds if isinstance(schema, StandardSchema) else operands
        attributes = {name: _attribute(value) for name, value in operands.items() if name in known}
        names = [*map(self._name, [*inputs, *(value for name, value in operands.items() if name not in known)])]
        outputs = [self.graph.new_name(f"{self._hint}/{op_type}") for _ in range(results)]
        self._add(self.graph.make_node(op_type, names, outputs, domain=domain, name=self._node_name, **attributes))
        return [Value(self, name) for name in outputs]

    def vector(self, *parts: Value | int) -> Operand:
        numbers = [part for part in parts if isinstance(part, int)]
        if len(numbers) == len(parts):
            return numbers
        return self("Concat", *([part] if isinstance(part, int) else part for part in parts), axis=0)

    def finish(self, results: Sequence[Value | None]) -> list[Node]:
        """All the nodes, with these results as the outputs of the original."""
        for position, name in enumerate(self.original.outputs):
            if name:
                result = results[position] if position < len(results) else None
                if result is None:
                    raise NotImplementedError(f"its inputs and attributes give no output {position}")
                self._add(self.graph.make_node("Identity", [result.name], [name], name=self._node_name))
        return self.nodes

    @property
    def _hint(self) -> str:
        return next(filter(None, self.original.outputs), self.original.op_type)

    @property
    def _node_name(self) -> str:
        return f"{self.original.name or self.original.op_type}/{len(self.nodes)}"

    def _add(self, node: Node) -> None:
        infer_node(self.graph, node)
        self.nodes.append(node)

    def _name(self, operand: Operand) -> str:
        if operand is None or isinstance(operand, Value):
            return operand.name if operand else ""
        dtype = None if isinstance(operand, np.ndarray) else np.float32 if isinstance(operand, float) else np.int64
        return self.graph.add_constant(f"{self._hint}/constant", np.asarray(operand, dtype))


def _attribute(value: Any) -> Any:
    if isinstance(value, Value):
        raise NotImplementedError("the model's opset is too old for it")
    return tuple(value) if isinstance(value, list) else value
