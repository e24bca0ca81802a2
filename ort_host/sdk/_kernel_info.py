"""All that a kernel is told when it is built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any, TypeVar

from ort_host._process.records import Record
from ort_host.errors import Fail, InvalidGraph
from ort_host.ir.graph import Node
from ort_host.ir.types import Array, ValueType
from ort_host.sdk._context import Runnable, SessionContext
from ort_host.sdk._kernels import KernelDef
from ort_host.sdk._memory import Allocator, MemoryInfo, MemType
from ort_host.sdk._provider import ExecutionProvider
from ort_host.sdk._transfers import DataTransferManager

_Attribute = TypeVar("_Attribute")


class OpKernelInfo(Record, eq=False):
    """Made by the host, for one node.

    `subgraphs` has a function for each body of a control-flow node. Such a node's kernel is called with further
    arguments after its inputs: the outer values. It hands all of them, untouched, to a body after that body's inputs.
    """

    node: Node
    kernel_def: KernelDef
    provider: ExecutionProvider
    context: SessionContext
    input_types: Sequence[ValueType]
    output_types: Sequence[ValueType]
    subgraphs: Mapping[str, Runnable]
    _constants: Sequence[Array | None]
    _execution_handle: Callable[[], object]
    _taken: set[int] = field(default_factory=set)

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self.node.attributes

    @property
    def data_transfer_manager(self) -> DataTransferManager:
        return self.context.transfers

    @property
    def execution_handle(self) -> Any:
        """What the provider's `execution_handle` hook returns."""
        return self._execution_handle()

    def get_attribute(self, name: str, kind: type[_Attribute], default: _Attribute | None = None) -> _Attribute:
        """An attribute that must be of a Python type: `int`, `float`, `str`, `tuple` or `numpy.ndarray`."""
        value = self.attributes.get(name, default)
        if not isinstance(value, kind):
            found = "is missing" if value is None else f"is {type(value).__name__}"
            raise InvalidGraph(f"the attribute '{name}' must be {kind.__name__}, but {found}")
        return value

    def get_allocator(self, mem_type: MemType = MemType.DEFAULT) -> Allocator:
        """The provider's allocator for its device."""
        allocator = self.provider.get_allocator(self.provider.device.id, mem_type)
        if allocator is None:
            raise Fail(f"{self.provider.type} has no allocator for {mem_type.name} memory on {self.provider.device}")
        return allocator

    def get_memory_info(self, mem_type: MemType = MemType.DEFAULT) -> MemoryInfo:
        return self.get_allocator(mem_type).info

    def try_get_constant_input(self, index: int) -> Array | None:
        """An input's read-only array in host memory, if it is the same in every run."""
        return self._constants[index] if index < len(self._constants) else None

    def take_constant_input(self, index: int) -> Array | None:
        """Like `try_get_constant_input`, for a kernel that keeps its own packed copy.

        If there is a constant, the kernel is called with None in its place, and the host lets go of the original.
        """
        constant = self.try_get_constant_input(index)
        if constant is not None:
            self._taken.add(index)
        return constant


def taken_inputs(info: OpKernelInfo) -> set[int]:
    return info._taken
