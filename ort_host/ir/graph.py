"""The graph in memory.

Values are known by name, and a name stands for one value in the whole model: loading renames those that subgraphs
reuse. So a graph shares its tables of types and constants with its subgraphs, and no scope is ever searched.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import field, replace
from typing import Any

from ort_host._process.mappings import evict
from ort_host._process.records import Record
from ort_host.errors import Fail, InvalidGraph
from ort_host.ir.schemas import OperatorSchema, SchemaSource
from ort_host.ir.types import Array, ValueType


class Node(Record, eq=False):
    """One call of an operator. An omitted input or output has the name `""`.

    `attributes` holds Python values, the schema's defaults included: numbers, strings, tuples of them, arrays, and
    a `Graph` for each body. `subgraphs` holds just the bodies. `opset` is the imported version of the node's domain.
    """

    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""
    name: str = ""
    opset: int = 1
    schema: OperatorSchema | None = None
    subgraphs: Mapping[str, Graph] = field(init=False)

    def __post_init__(self) -> None:
        bodies = {name: value for name, value in self.attributes.items() if type(value) is Graph}
        object.__setattr__(self, "subgraphs", bodies)

    def __repr__(self) -> str:
        operator = f"{self.domain}.{self.op_type}" if self.domain else self.op_type
        if self.name:
            return f"node '{self.name}' ({operator})"
        return f"the node that makes '{next(filter(None, self.outputs), '')}' ({operator})"

    @property
    def version(self) -> int:
        """The opset in which this version of the operator first appeared."""
        return self.schema.since if self.schema else self.opset

    @property
    def reads(self) -> list[str]:
        """Every value that the node needs: its inputs, then what its bodies read from outside."""
        names = [name for name in self.inputs if name]
        for body in self.subgraphs.values():
            names += body.outer_names()
        return names


class Constants(MutableMapping[str, Array]):
    """Read-only arrays by name. An entry may be a function that rebuilds the array from a provider's packed copy."""

    def __init__(self) -> None:
        self._entries: dict[str, Array | Callable[[], Array]] = {}

    def __getitem__(self, name: str) -> Array:
        entry = self._entries[name]
        return _read_only(entry() if callable(entry) else entry)

    def __setitem__(self, name: str, array: Array) -> None:
        self._entries[name] = _read_only(array)

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        self._entries.clear()

    def release(self, name: str, restore: Callable[[], Array]) -> None:
        if not callable(entry := self._entries[name]):
            evict(entry)
        self._entries[name] = restore

    def released(self) -> list[str]:
        return [name for name, entry in self._entries.items() if callable(entry)]

    def subset(self, names: Iterable[str]) -> Constants:
        chosen = Constants()
        chosen._entries = {name: self._entries[name] for name in names if name in self._entries}
        return chosen


class Model(Record, eq=False, frozen=False):
    """What all graphs of one model share. `checked_inputs` are those whose shapes every run checks."""

    opsets: dict[str, int]
    ir_version: int
    schemas: SchemaSource
    path: str | None = None
    fingerprint: int = 0
    input_denotations: dict[str, Sequence[str]] = field(default_factory=dict)
    types: dict[str, ValueType] = field(default_factory=dict)
    declared_types: dict[str, ValueType] = field(default_factory=dict)
    input_defaults: Constants = field(default_factory=Constants)
    checked_inputs: set[str] = field(default_factory=set)
    inferred_calls: dict[Hashable, Sequence[ValueType]] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    _suffix: int = 0

    def new_name(self, hint: str) -> str:
        name = hint
        while name in self.names:
            name = f"{hint}_{self._suffix}"
            self._suffix += 1
        self.names.add(name)
        return name

    def bind(self, node: Node) -> Node:
        """The node with its schema and that schema's attribute defaults."""
        schema = self.schemas.find(node.domain, node.op_type, node.opset)
        if schema is None and self.schemas.is_standard(node.domain):
            raise InvalidGraph(f"{node}: ONNX has no such operator in opset {node.opset}")
        attributes = {**schema.defaults, **node.attributes} if schema else node.attributes
        return Node(node.op_type, node.inputs, node.outputs, attributes, node.domain, node.name, node.opset, schema)


class Graph(Record, eq=False, frozen=False):
    """A graph that rewrites edit in place, by assigning to `nodes`. Nodes are in topological order."""

    name: str
    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    constants: Constants
    model: Model
    is_top: bool = False

    def make_node(
        self,
        op_type: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        *,
        domain: str = "",
        name: str = "",
        **attributes: Any,
    ) -> Node:
        """A node at the model's opset, with its attribute defaults filled in. It is not yet in `nodes`."""
        opset = self.model.opsets.setdefault(domain, 1)
        return self.model.bind(Node(op_type, tuple(inputs), tuple(outputs), attributes, domain, name, opset))

    def new_name(self, hint: str) -> str:
        """A value name that is used nowhere in the model."""
        return self.model.new_name(hint)

    def add_constant(self, hint: str, array: Array) -> str:
        """Stores an array under a new name, and returns that name."""
        name = self.new_name(hint)
        self.set_constant(name, array)
        return name

    def set_constant(self, name: str, array: Array) -> None:
        self.constants[name] = array
        self.model.types[name] = ValueType(array.dtype, array.shape)

    def walk(self) -> Iterator[Graph]:
        """Every graph from this one down, each after its subgraphs."""
        for node in self.nodes:
            for body in node.subgraphs.values():
                yield from body.walk()
        yield self

    def outer_names(self) -> list[str]:
        """The values, constants included, that this graph reads but neither takes nor computes."""
        defined = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        read = [name for node in self.nodes for name in node.reads] + self.outputs
        return [name for name in dict.fromkeys(read) if name not in defined]

    def extract(self, name: str, nodes: Sequence[Node], inputs: Sequence[str], outputs: Sequence[str]) -> Graph:
        """Copies of some nodes as a graph of their own, which holds only the constants that it needs."""
        part = Graph(name, list(inputs), list(outputs), list(nodes), self.constants, self.model)
        return part._copy(self.constants.subset(part.outer_names()))

    def _copy(self, constants: Constants) -> Graph:
        nodes = []
        for node in self.nodes:
            bodies = {name: body._copy(constants) for name, body in node.subgraphs.items()}
            nodes.append(replace(node, attributes={**node.attributes, **bodies}) if bodies else node)
        return Graph(self.name, list(self.inputs), list(self.outputs), nodes, constants, self.model)

    def sort(self) -> None:
        ordered = topological_order(self.nodes)
        if len(ordered) < len(self.nodes):
            placed = set(ordered)
            stuck = next(node for node in self.nodes if node not in placed)
            raise Fail(f"graph '{self.name}' has a cycle, on which {stuck} depends")
        self.nodes = ordered


def topological_order(nodes: Sequence[Node]) -> list[Node]:
    """The nodes, each after those it reads from and otherwise as given. Any that depend on a cycle are left out."""
    pending = {name for node in nodes for name in node.outputs}
    waiting: dict[str, list[Node]] = {}
    missing: dict[Node, int] = {}
    ordered = []
    for node in nodes:
        needed = pending.intersection(node.reads)
        missing[node] = len(needed)
        for name in needed:
            waiting.setdefault(name, []).append(node)
        ready = [] if needed else [node]
        while ready:
            ordered.append(ready.pop())
            for name in ordered[-1].outputs:
                pending.discard(name)
                for reader in waiting.pop(name, ()):
                    missing[reader] -= 1
                    if not missing[reader]:
                        ready.append(reader)
    return ordered


def _read_only(array: Array) -> Array:
    if array.flags.writeable:
        array = array.view()
        array.flags.writeable = False
    return array
