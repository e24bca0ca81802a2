"""What is known about an operator at one version, for ONNX's operators and for those that plugins define."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from ort_host._process.records import Record
from ort_host.ir.types import ValueType

if TYPE_CHECKING:
    from ort_host.ir.graph import Node

TypeRule: TypeAlias = Callable[["Node", Sequence[ValueType]], Sequence[ValueType]]


class OperatorSchema(Record, eq=False):
    """One version of an operator. A plugin defines one for each operator that it adds to the standard.

    `inputs` and `outputs` name the type parameter at each position, the last one standing for any further ones.
    `infer` maps a node and its input types to its output types; outputs that it leaves out are unknown.
    An operator that is not `deterministic` is never folded or merged.
    """

    op_type: str
    domain: str
    since: int = 1
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    infer: TypeRule | None = None
    deterministic: bool = True


def fixed_types(types: Sequence[ValueType], node: Node, inputs: Sequence[ValueType]) -> Sequence[ValueType]:
    """With `types` bound, the type rule of a custom operator."""
    return types


def custom_operator_types(schema: OperatorSchema | None) -> Sequence[ValueType] | None:
    """The output types given to `add_custom_operator`, or None for a schema from anywhere else."""
    rule = schema.infer if schema else None
    return rule.args[0] if isinstance(rule, partial) and rule.func is fixed_types else None


class SpelledSchema(OperatorSchema):
    """An operator that the host replaces with a graph of others, before any provider sees it."""


class Arity(NamedTuple):
    """How many inputs or outputs an operator has, and the positions at which one must be named."""

    least: int
    most: int
    required: Sequence[int]


class StandardSchema(OperatorSchema, kw_only=True):
    """An operator that the onnx package defines."""

    allowed_types: Mapping[str, frozenset[str]]
    input_counts: Arity
    output_counts: Arity
    attribute_kinds: Mapping[str, str]
    required_attributes: Sequence[str]


class SchemaSource(Protocol):
    """Where a model finds the schemas of its nodes."""

    def find(self, domain: str, op_type: str, opset: int) -> OperatorSchema | None: ...

    def is_standard(self, domain: str) -> bool: ...

    def newest_opset(self, domain: str) -> int: ...


def domain_name(name: str) -> str:
    return "" if name == "ai.onnx" else name


def type_parameter(parameters: Sequence[str], position: int) -> str | None:
    return parameters[min(position, len(parameters) - 1)] if parameters else None
