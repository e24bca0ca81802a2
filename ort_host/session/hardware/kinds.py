"""onnxruntime's numbers for kinds of devices and memory, and its name for a memory space."""

from typing import Self

from ort_host._process.enums import Named
from ort_host._process.records import Record
from ort_host.errors import InvalidArgument
from ort_host.sdk import Device
from ort_host.sdk._memory import VENDOR_IDS, OrtDeviceMemoryType, OrtMemoryInfoDeviceType
from ort_host.session.tensors.values import named_device


class OrtHardwareDeviceType(Named):
    CPU = 0
    GPU = 1
    NPU = 2


class OrtDeviceVendorId(Named):
    """PCI numbers."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


_KINDS = {"cpu": "CPU", "npu": "NPU", "cann": "NPU", "fpga": "FPGA"}


class OrtDevice(Record):
    """A memory space, such as `OrtDevice.make("cuda", 0)`."""

    _device: Device
    _vendor_id: int

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> Self:
        """The name is a provider's type of device. With a vendor it may also be "gpu"."""
        if not isinstance(ort_device_name, str) or device_id < 0:
            raise InvalidArgument(f"a device has a name and an id, not {ort_device_name!r} and {device_id!r}")
        device = named_device(ort_device_name, device_id, vendor_id)
        return cls(device, VENDOR_IDS.get(device.type, 0) if vendor_id < 0 else int(vendor_id))

    def device_id(self) -> int:
        return self._device.id

    def device_type(self) -> int:
        """An `OrtMemoryInfoDeviceType`."""
        return OrtMemoryInfoDeviceType[_KINDS.get(self._device.type, "GPU")].value

    def device_vendor_id(self) -> int:
        return self._vendor_id

    def device_mem_type(self) -> int:
        return OrtDeviceMemoryType.DEFAULT.value

    def _get_c_device(self) -> Self:
        """Programs take this step before `run_with_ortvaluevector`."""
        return self
