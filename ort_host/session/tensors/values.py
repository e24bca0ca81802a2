"""Values that may live on any device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ort_host import onnx_io
from ort_host.errors import InvalidArgument
from ort_host.ir.packing import is_packed, stored_bytes
from ort_host.ir.types import as_dtype
from ort_host.ir.types import element_type as onnx_element_type
from ort_host.sdk import (
    CPU,
    Array,
    DataTransferManager,
    Device,
    DeviceTensor,
    DType,
    MemoryInfo,
    Tensor,
    ValueType,
    numpy_dtype,
)
from ort_host.sdk._memory import device_of, device_type_of
from ort_host.sdk._transfers import DOWNLOAD_QUEUE, UPLOAD_QUEUE
from ort_host.session.tensors import dlpack
from ort_host.session.tensors.device_access import HOST_ONLY, dlpack_device, find_dlpack_device, transfers_for

if TYPE_CHECKING:
    import numpy.typing as npt


class OrtValue:
    """A tensor, a sequence, a map or an empty optional. One on a device stays usable after its session is gone.

    A device's memory comes from the newest session that has a provider on that device. Without one it comes from
    an installed provider that lists the device. `vendor_id` matters only for the device type "gpu".
    """

    def __init__(self, value: Any, transfers: DataTransferManager = HOST_ONLY) -> None:
        self._value = value
        self._transfers = HOST_ONLY if device_of(value) == CPU else transfers

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the CPU it shares the array's memory."""
        if not isinstance(numpy_obj, np.ndarray):
            raise InvalidArgument(f"ortvalue_from_numpy takes an array, not {type(numpy_obj).__name__}")
        if named_device(device_type, device_id, vendor_id) == CPU:
            return cls(numpy_obj)
        dtype = native_dtype(numpy_obj.dtype)
        value = cls.ortvalue_from_shape_and_type(numpy_obj.shape, dtype, device_type, device_id, vendor_id)
        value.update_inplace(np.asarray(numpy_obj, dtype))
        return value

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """Reads an array's bits as another type of the same size, such as bfloat16.

        A type of less than 8 bits is unpacked from the array's first bytes, into a copy of the array's shape.
        """
        dtype = dtype_of(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise InvalidArgument(f"{data.dtype} cannot be read as {dtype}, whose size differs")
        if is_packed(dtype) and not is_packed(data.dtype):
            return cls(onnx_io.from_stored(data.ravel()[: stored_bytes(dtype, data.shape)], dtype, data.shape))
        return cls(data.astype(native_dtype(data.dtype), copy=False).view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: npt.DTypeLike | int,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: MemoryInfo | None = None,
    ) -> OrtValue:
        """An uninitialised tensor."""
        device = memory_info.device if memory_info else named_device(device_type, device_id, vendor_id)
        return empty_value(shape, element_type, device, transfers_for(device))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Shares the memory of a DLPack capsule, or of anything with `__dlpack__`."""
        place = dlpack.device_of_source(data)
        if place[0] in dlpack.HOST_TYPES:
            return cls(dlpack.from_dlpack(data))
        device, transfers = find_dlpack_device(place)
        stream = transfers.providers_on(device)[0].call("dlpack_stream") if hasattr(data, "__dlpack__") else None
        tensor = dlpack.from_device(data, device, stream)
        # Any session may take the value, and each has queues of its own.
        if stream is None:
            transfers.sync(device)
        else:
            transfers.finish(device)
        return cls(tensor, transfers)

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        """Shares the tensor's memory. One on a device is copied if the consumer asks for that, or for the CPU."""
        tensor, transfers, place = self._tensor, self._transfers, self.__dlpack_device__()
        if isinstance(tensor, np.ndarray):
            return dlpack.to_capsule(tensor, stream=stream, **options)
        wanted = tuple(options.pop("dl_device", None) or place)
        if wanted == dlpack.HOST_DEVICE != place and options.get("copy") is not False:
            return dlpack.to_capsule(self.numpy(), **options)
        if wanted != place or dlpack_device(tensor.device, transfers) is None:
            raise BufferError(f"the memory of {tensor.device} cannot be shared in that way: ask for a copy on the CPU")
        if options.pop("copy", None):
            original, tensor = tensor, transfers.empty(tensor.shape, tensor.dtype, tensor.device)
            transfers.copy_tensor(original, tensor)
        for provider in transfers.providers_on(self._value.device) if stream != dlpack.NO_STREAM else ():
            if not provider.call("order_dlpack_stream", stream=stream):
                provider.finish()
        return dlpack.to_device_capsule(tensor, place, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        device = device_of(self._tensor)
        if device == CPU:
            return dlpack.HOST_DEVICE
        return dlpack_device(device, self._transfers) or (dlpack.OTHER_TYPE, device.id)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False and isinstance(self._tensor, DeviceTensor):
            raise ValueError(f"a tensor on {self._tensor.device} cannot be read without a copy")
        return np.array(self.numpy(), dtype, copy=copy)

    def numpy(self) -> Any:
        """The value in host memory: itself if it is there, else a copy."""
        return self._transfers.to_device(self._value, CPU, DOWNLOAD_QUEUE)

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Overwrites the tensor with another of the same shape and type."""
        source = data if isinstance(data, OrtValue) else OrtValue(np.asarray(data))
        transfers = source._transfers if device_of(self._tensor) == CPU else self._transfers
        reachable = device_of(source._tensor) in transfers.devices
        if reachable and transfers is not source._transfers:
            source._transfers.finish(device_of(source._tensor))
        transfers.copy_tensor(source._tensor if reachable else source.numpy(), self._tensor, UPLOAD_QUEUE)
        transfers.finish(device_of(self._tensor), UPLOAD_QUEUE)

    def data_ptr(self) -> int:
        """The address of the elements, in row-major order. A device has one only if its buffers are integers.

        A strided or byte-swapped array has no such address, so from now on the value holds a copy in its place.
        """
        tensor = self._tensor
        check_addressable(tensor.dtype)
        if isinstance(tensor, np.ndarray):
            self._value = np.asarray(tensor, native_dtype(tensor.dtype), order="C")
            return int(self._value.ctypes.data)
        if not isinstance(tensor.buffer, int):
            raise InvalidArgument(f"the buffers of {tensor.device} have no address")
        return tensor.buffer

    def device_name(self) -> str:
        return device_of(self._value).type

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        """Such as `tensor(float)`."""
        return str(_type_of(self._value))

    def element_type(self) -> int:
        """An `onnx.TensorProto` element type."""
        return onnx_element_type(native_dtype(self._tensor.dtype))

    def tensor_size_in_bytes(self) -> int:
        """As ONNX stores it, with elements of less than 8 bits packed."""
        return stored_bytes(self._tensor.dtype, self._tensor.shape)

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray | DeviceTensor)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and not any(isinstance(element, dict) for element in self._value)

    @property
    def _tensor(self) -> Tensor:
        if not isinstance(self._value, np.ndarray | DeviceTensor):
            raise InvalidArgument(f"this OrtValue holds {type(self._value).__name__}, not a tensor")
        return self._value


def empty_value(
    shape: Sequence[int], element_type: npt.DTypeLike | int, device: Device, transfers: DataTransferManager
) -> OrtValue:
    return OrtValue(transfers.empty(checked_shape(shape), dtype_of(element_type), device), transfers)


def named_device(device_type: str, device_id: int, vendor_id: int = -1) -> Device:
    if device_type.lower() in (CPU.type, "cuda", "gpu"):
        device_type = device_type_of(device_type, vendor_id)
    return CPU if device_type == CPU.type else Device(device_type, device_id)


def dtype_of(element_type: npt.DTypeLike | int | None) -> DType:
    """Callers name a type as NumPy does or as `onnx.TensorProto` does."""
    if element_type is None:
        raise InvalidArgument("an element type is needed, such as numpy.float32")
    return numpy_dtype(element_type) if isinstance(element_type, int) else as_dtype(element_type)


def native_dtype(dtype: DType) -> DType:
    """The dtype in which kernels take an array of this one."""
    return np.dtype(object) if dtype.kind in "SUT" else dtype.newbyteorder("=")


def check_addressable(dtype: DType) -> None:
    """Refuses the types that an array lays out otherwise than onnxruntime, whose layout the caller counts on."""
    if native_dtype(dtype).hasobject:
        raise InvalidArgument("strings cannot be bound by their address")
    if is_packed(dtype):
        raise InvalidArgument(f"{dtype} is held unpacked, so it cannot be bound by its address. Bind an OrtValue.")


def checked_shape(shape: Sequence[int] | None) -> tuple[int, ...]:
    if shape is None or any(size < 0 for size in shape):
        raise InvalidArgument(f"a shape is a list of sizes, not {shape}")
    return tuple(map(int, shape))


def _type_of(value: Any) -> ValueType:
    if isinstance(value, list):
        return ValueType(kind="seq", element=_type_of(value[0]) if value else ValueType())
    if isinstance(value, dict):
        key, item = next(iter(value.items()), (0, 0.0))
        return ValueType(_item_dtype(key), kind="map", element=ValueType(_item_dtype(item)))
    if value is None:
        return ValueType(kind="optional", element=ValueType())
    return ValueType(native_dtype(value.dtype))


def _item_dtype(item: Any) -> DType:
    plain = {str: object, int: np.int64, float: np.float32}
    return np.dtype(plain.get(type(item)) or np.asarray(item).dtype)
