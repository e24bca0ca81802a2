"""Devices, their allocators, and the tensors that live on them."""

from __future__ import annotations

import math
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from ort_host._process.enums import Named
from ort_host._process.records import Record
from ort_host.ir.types import Array, DType, as_dtype

if TYPE_CHECKING:
    import numpy.typing as npt

ALIGNMENT = 64


class Device(NamedTuple):
    """A memory space. Providers on one device exchange values without copying."""

    type: str
    id: int = 0

    def __str__(self) -> str:
        return f"{self.type}:{self.id}"


CPU = Device("cpu")


class MemType(Named):
    """`DEFAULT` is a device's own memory. The others are host memory that it reads from or writes to."""

    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class AllocatorType(Named):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemoryInfoDeviceType(Named):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceMemoryType(Named):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


# onnxruntime tells devices apart by their vendors' PCI numbers, and some by the names of their allocators.
VENDOR_IDS = {"cuda": 0x10DE, "xpu": 0x8086, "mps": 0x106B}
_NAMED_DEVICES = {"Cuda": "cuda", "CudaPinned": "cuda"}


class MemoryInfo(Record):
    """Describes an allocator. Two with equal descriptions are duplicates."""

    name: str
    allocator_type: AllocatorType = AllocatorType.ORT_DEVICE_ALLOCATOR
    device_id: int = 0
    mem_type: MemType = MemType.DEFAULT
    device_type: str = CPU.type

    def __post_init__(self) -> None:
        if self.device_type == CPU.type and self.name in _NAMED_DEVICES:
            object.__setattr__(self, "device_type", _NAMED_DEVICES[self.name])

    @classmethod
    def create_v2(
        cls,
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: AllocatorType,
        /,
    ) -> MemoryInfo:
        """onnxruntime's other spelling. The alignment is each allocator's own choice."""
        where = MemType.DEFAULT if mem_type == OrtDeviceMemoryType.DEFAULT else MemType.CPU
        kind = OrtMemoryInfoDeviceType(device_type).name
        return cls(name, allocator_type, device_id, where, device_type_of(kind, vendor_id))

    @property
    def device_mem_type(self) -> OrtDeviceMemoryType:
        is_staging = self.mem_type != MemType.DEFAULT and self.device_type != CPU.type
        return OrtDeviceMemoryType.HOST_ACCESSIBLE if is_staging else OrtDeviceMemoryType.DEFAULT

    @property
    def device_vendor_id(self) -> int:
        return VENDOR_IDS.get(self.device_type, 0)

    @property
    def device(self) -> Device:
        """Where the memory is."""
        on_host = self.mem_type != MemType.DEFAULT or self.device_type == CPU.type
        return CPU if on_host else Device(self.device_type, self.device_id)


def device_type_of(kind: str, vendor_id: int) -> str:
    """The type of a device that is named as onnxruntime does. A GPU of no other known vendor is CUDA's or ROCm's."""
    if kind.lower() != "gpu":
        return kind.lower()
    return next((name for name, known in VENDOR_IDS.items() if known == vendor_id), "cuda")


class DeviceTensor(Record, eq=False):
    """A contiguous tensor outside host memory. Only its device's providers know what `buffer` is.

    Its memory is reused once the last reference is gone, so queued work must hold on to the tensors that it uses.
    `owner` is what keeps a buffer alive that no allocator made, such as a library's own tensor.
    """

    buffer: Any
    shape: tuple[int, ...]
    dtype: DType
    device: Device
    base: DeviceTensor | None = None
    owner: Any = field(default=None, repr=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def reshape(self, shape: Sequence[int]) -> DeviceTensor:
        """A view of the same buffer, which keeps that from being freed."""
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"cannot reshape {list(self.shape)} to {list(shape)}")
        return DeviceTensor(self.buffer, tuple(shape), self.dtype, self.device, self.base or self, self.owner)

    def __array__(self, *args: object, **kwargs: object) -> Array:
        raise TypeError(f"this tensor is on {self.device}: it must be copied before NumPy can read it")


Tensor: TypeAlias = Array | DeviceTensor


class Destination(NamedTuple):
    """A buffer that the caller has bound to an output, and that may be written at once.

    `tensor` is contiguous, writable, of the output's dtype and on the function's device. Its shape is whatever the
    caller bound. `input` is the position of the input that is this very buffer, with the same shape and dtype.
    """

    tensor: Tensor
    input: int | None


def device_of(value: object) -> Device:
    """Where a value is. A sequence is where its tensors are, and whatever holds no tensor is on the CPU."""
    if isinstance(value, list) and value:
        return device_of(value[0])
    return value.device if isinstance(value, DeviceTensor) else CPU


class AllocatorStats(Record):
    """`bytes_reserved` also counts what an arena keeps for reuse."""

    allocations: int = 0
    bytes_in_use: int = 0
    peak_bytes_in_use: int = 0
    bytes_reserved: int = 0


class Allocator(ABC):
    """Hands out one kind of memory. A subclass implements `allocate` and `free`; everybody else calls `empty`."""

    dlpack_device: tuple[int, int] | None = None
    """The device's type and number in DLPack, if its buffers are addresses that other libraries can use."""

    def __init__(self, info: MemoryInfo) -> None:
        self.info = info
        self._device = info.device
        self._make_locks()
        self._allocations = self._in_use = self._peak = 0
        _allocators[id(self)] = self

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A buffer of at least this size. For host memory it supports the buffer protocol; otherwise it is opaque."""

    @abstractmethod
    def free(self, buffer: Any) -> None:
        """Takes back a buffer from `allocate`."""

    def shrink(self) -> None:  # noqa: B027
        """Gives back whatever is kept for reuse."""

    def stats(self) -> AllocatorStats:
        """What `empty` and `adopt` have handed out. A subclass may report a library's own figures instead."""
        with self._lock:
            return AllocatorStats(self._allocations, self._in_use, self._peak, self._in_use)

    def empty(self, shape: Sequence[int], dtype: npt.DTypeLike) -> Any:
        """An uninitialised tensor, freed with its last reference: an array in host memory, else a `DeviceTensor`."""
        dtype, size = as_dtype(dtype), math.prod(shape)
        nbytes = size * dtype.itemsize
        buffer = self.allocate(nbytes)
        if self._device == CPU:
            # Through a memoryview, so that NumPy makes `owner` the base of every view and not `buffer`.
            owner: Any = np.frombuffer(memoryview(buffer), dtype, size)
            tensor = owner if len(shape) == 1 else owner.reshape(shape)
        else:
            owner = tensor = DeviceTensor(buffer, tuple(shape), dtype, self._device)
        self._lend(owner, buffer, nbytes)
        return tensor

    def adopt(self, buffer: Any, shape: Sequence[int], dtype: npt.DTypeLike, owner: object) -> DeviceTensor:
        """A tensor in device memory that `owner` holds. It counts in the statistics, and is never passed to `free`."""
        if self._device == CPU:
            raise TypeError(f"'{self.info.name}' is host memory, where any array will do: there is nothing to adopt")
        tensor = DeviceTensor(buffer, tuple(shape), as_dtype(dtype), self._device, None, owner)
        self._lend(tensor, _ADOPTED, tensor.nbytes)
        return tensor

    def _make_locks(self) -> None:
        # Reentrant, because the garbage collector may free a tensor at any moment.
        self._lock = threading.RLock()

    def _lend(self, holder: object, buffer: Any, nbytes: int) -> None:
        watcher = weakref.ref(holder, _end_loan)
        _loans[id(watcher)] = (watcher, self, buffer, nbytes)
        with self._lock:
            self._allocations += 1
            self._in_use += nbytes
            if self._in_use > self._peak:
                self._peak = self._in_use


_allocators: weakref.WeakValueDictionary[int, Allocator] = weakref.WeakValueDictionary()


def _renew_locks() -> None:
    """A forked child lacks the threads that may have held them."""
    for allocator in list(_allocators.values()):
        allocator._make_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)

# What `weakref.finalize` does, at a fraction of its cost: compiled partitions take their scratch memory in each run.
_loans: dict[int, tuple[object, Allocator, Any, int]] = {}
_ADOPTED = object()


def _end_loan(watcher: object) -> None:
    _, allocator, buffer, nbytes = _loans.pop(id(watcher))
    with allocator._lock:
        allocator._in_use -= nbytes
    if buffer is not _ADOPTED:
        allocator.free(buffer)


class CpuAllocator(Allocator):
    """Host memory, aligned for vector loads."""

    def allocate(self, nbytes: int) -> Array:
        padded = np.empty(nbytes + ALIGNMENT, np.uint8)
        start = -padded.ctypes.data % ALIGNMENT
        return padded[start : start + nbytes]

    def free(self, buffer: Array) -> None:
        pass


def as_arena(info: MemoryInfo) -> MemoryInfo:
    return replace(info, allocator_type=AllocatorType.ORT_ARENA_ALLOCATOR)
