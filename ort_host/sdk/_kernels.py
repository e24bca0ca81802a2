"""Kernels for single nodes, and the registries that hold them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from ort_host._process.caching import cached_property
from ort_host._process.records import Record
from ort_host.analysis.viewer import GraphViewer
from ort_host.errors import Fail, InvalidGraph
from ort_host.ir.graph import Node
from ort_host.ir.schemas import OperatorSchema, domain_name, type_parameter
from ort_host.ir.types import DType, ValueType, as_dtype

if TYPE_CHECKING:
    import numpy.typing as npt

Compute: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class KernelDef(Record, eq=False):
    """Which nodes a kernel serves: operator versions `since` to `until`, and these dtypes for each type parameter.

    The positions in `cpu_inputs` and `cpu_outputs` are in host memory whatever the provider's device.
    """

    op_type: str
    domain: str
    since: int
    until: int
    function: Callable[..., Any]
    is_factory: bool = False
    type_constraints: Mapping[str, frozenset[DType]] = field(default_factory=dict)
    cpu_inputs: Collection[int] = ()
    cpu_outputs: Collection[int] = ()
    takes_destinations: bool = False

    def accepts(self, node: Node, inputs: Sequence[ValueType], outputs: Sequence[ValueType] = ()) -> bool:
        """Whether the types meet the constraints. An unknown type does."""
        if node.schema is None:
            return True
        for parameters, types in ((node.schema.inputs, inputs), (node.schema.outputs, outputs)):
            for position, value_type in enumerate(types):
                allowed = self.type_constraints.get(type_parameter(parameters, position) or "")
                if allowed is not None and value_type.dtype is not None and value_type.dtype not in allowed:
                    return False
        return True

    def bind(self, node: Node) -> Callable[..., Any]:
        """`function`, with those of the node's attributes that it takes."""
        attributes = {}
        for name, required in self._attribute_parameters.items():
            if name in node.attributes:
                attributes[name] = node.attributes[name]
            elif required:
                raise InvalidGraph(f"the attribute '{name}' is missing")
        return partial(self.function, **attributes) if attributes else self.function

    @cached_property
    def _attribute_parameters(self) -> dict[str, bool]:
        if isinstance(self.function, np.ufunc):
            return {}
        try:
            parameters = inspect.signature(self.function).parameters.values()
        except ValueError:  # Many functions written in C do not say what they take.
            return {}
        return {found.name: found.default is found.empty for found in parameters if found.kind is found.KEYWORD_ONLY}

    def _overlaps(self, other: KernelDef) -> bool:
        shared = self.type_constraints.keys() & other.type_constraints.keys()
        same_types = all(self.type_constraints[name] & other.type_constraints[name] for name in shared)
        return same_types and self.since <= other.until and other.since <= self.until


class KernelRegistry:
    """The kernels of one provider type, and the schemas of the operators that it adds to the standard.

    `opsets` gives, for each domain, the newest opset that the kernels were written against. A kernel serves the
    versions of its operator from `since` up to that opset, or up to its own `until`. With neither, it serves only
    the version `since`. So it never silently serves a version that came after it.
    """

    def __init__(self, provider_type: str, *, opsets: Mapping[str, int] | None = None) -> None:
        self.provider_type = provider_type
        self.schemas: list[OperatorSchema] = []
        self._opsets = {domain_name(domain): opset for domain, opset in (opsets or {}).items()}
        self._kernels: dict[tuple[str, str], list[KernelDef]] = {}

    def __iter__(self) -> Iterator[KernelDef]:
        return (kernel for kernels in self._kernels.values() for kernel in kernels)

    def define(self, schema: OperatorSchema) -> None:
        """Makes an operator outside the standard known to every session that uses this registry."""
        self.schemas.append(schema)

    def op(
        self,
        op_type: str,
        *,
        since: int,
        until: int | None = None,
        domain: str = "",
        cpu_inputs: Collection[int] = (),
        cpu_outputs: Collection[int] = (),
        takes_destinations: bool = False,
        **type_constraints: Collection[npt.DTypeLike],
    ) -> Callable[[_Function], _Function]:
        """Registers a function that takes inputs by position and attributes as keyword-only arguments.

        An omitted input is None. It returns one value, or a tuple for several, and never writes to its inputs.
        With `takes_destinations` it also takes `destinations=None`, as a compiled function does.
        """
        pinned = cpu_inputs, cpu_outputs
        return self._decorator(op_type, domain, since, until, False, type_constraints, pinned, takes_destinations)

    def factory(
        self,
        op_type: str,
        *,
        since: int,
        until: int | None = None,
        domain: str = "",
        cpu_inputs: Collection[int] = (),
        cpu_outputs: Collection[int] = (),
        takes_destinations: bool = False,
        **type_constraints: Collection[npt.DTypeLike],
    ) -> Callable[[_Function], _Function]:
        """Like `op`, for a function that is called once for each node, with an `OpKernelInfo` and the attributes.

        It returns the function that takes the inputs.
        """
        pinned = cpu_inputs, cpu_outputs
        return self._decorator(op_type, domain, since, until, True, type_constraints, pinned, takes_destinations)

    def find(self, node: Node, graph: GraphViewer) -> list[KernelDef]:
        """The kernels that may serve a node. There are several only while its types are unknown."""
        version = node.version
        return [
            kernel
            for kernel in self._kernels.get((node.domain, node.op_type), ())
            if kernel.since <= version <= kernel.until
            and (
                not kernel.type_constraints
                or kernel.accepts(node, [*map(graph.type_of, node.inputs)], [*map(graph.type_of, node.outputs)])
            )
        ]

    def _decorator(
        self,
        op_type: str,
        domain: str,
        since: int,
        until: int | None,
        is_factory: bool,
        type_constraints: Mapping[str, Collection[npt.DTypeLike]],
        pinned: tuple[Collection[int], Collection[int]],
        takes_destinations: bool,
    ) -> Callable[[_Function], _Function]:
        constraints = {name: _read_dtypes(name, dtypes) for name, dtypes in type_constraints.items()}
        domain = domain_name(domain)
        last = until or max(since, self._opsets.get(domain, since))

        def register(function: _Function) -> _Function:
            kernel = KernelDef(
                op_type, domain, since, last, function, is_factory, constraints, *pinned, takes_destinations
            )
            siblings = self._kernels.setdefault((domain, op_type), [])
            if any(map(kernel._overlaps, siblings)):
                raise Fail(f"{self.provider_type} already has a kernel for {op_type} {since} to {last} on these types")
            siblings.append(kernel)
            return function

        return register


def _read_dtypes(parameter: str, dtypes: Collection[npt.DTypeLike]) -> frozenset[DType]:
    if isinstance(dtypes, str | type | np.dtype):
        raise TypeError(f"a type constraint is a list of dtypes, as in {parameter}=[np.float32], not {dtypes!r}")
    return frozenset(as_dtype(dtype) for dtype in dtypes)


def find_kernels(
    registries: Sequence[KernelRegistry], provider_type: str, node: Node, graph: GraphViewer
) -> list[KernelDef]:
    """A provider's kernels for a node, from the first registry that has any."""
    for registry in registries:
        if registry.provider_type == provider_type and (kernels := registry.find(node, graph)):
            return kernels
    return []


def describe_signature(node: Node, graph: GraphViewer) -> str:
    return f"{node.op_type}-{node.version}({', '.join(str(graph.type_of(name)) for name in node.inputs if name)})"
