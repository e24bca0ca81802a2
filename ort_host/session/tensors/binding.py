"""Inputs and outputs that are tied to a session ahead of its runs, on any device."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from ort_host.errors import InvalidArgument
from ort_host.sdk import CPU, Device, DeviceTensor, DType, Run, Tensor
from ort_host.sdk._memory import device_of
from ort_host.sdk._transfers import UPLOAD_QUEUE
from ort_host.session.tensors.checked_binding import CheckedBinding
from ort_host.session.tensors.values import OrtValue, check_addressable, checked_shape, dtype_of, named_device
from ort_host.session.tensors.vectors import OrtValueVector

if TYPE_CHECKING:
    from ort_host.session.session import InferenceSession


class IOBinding:
    """Feeds and fetches for `InferenceSession.run_with_iobinding`. One binding serves one thread at a time.

    Memory that is bound by its address must outlive the binding's use of it.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, Device | OrtValue] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._checked: CheckedBinding | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """If the model reads this input on one device only, it is uploaded now, once for all runs."""
        prepared = self._session._prepared
        value = self._session._signature.check_input(name, arr_on_cpu)
        devices = prepared.input_devices.get(name, ())
        if len(devices) == 1 and devices[0] != CPU:
            value = prepared.transfers.to_device(value, devices[0], UPLOAD_QUEUE)
            # The caller may change its array as soon as this returns.
            prepared.transfers.finish(devices[0], UPLOAD_QUEUE)
        self._bind_input(name, value)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: npt.DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = self._device(device_type, device_id)
        tensor = _tensor_at(buffer_ptr, checked_shape(shape), dtype_of(element_type), device)
        self._bind_input(name, self._session._signature.check_input(name, tensor))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Each run reads what the value holds then."""
        if self._inputs.get(name) is not ortvalue or not isinstance(ortvalue, OrtValue):
            checked = self._session._signature.check_input(name, ortvalue)
            self._bind_input(name, ortvalue if isinstance(ortvalue, OrtValue) else checked)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: npt.DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run makes a new value on the device, of whatever shape it computes."""
        device = self._device(device_type, device_id)
        if buffer_ptr is None:
            self._bind_output(name, device, OrtValue(None))
        else:
            tensor = _tensor_at(buffer_ptr, checked_shape(shape), dtype_of(element_type), device)
            self.bind_ortvalue_output(name, OrtValue(tensor, self._session._prepared.transfers))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Each run overwrites the value, which may also be bound as an input."""
        tensor = ortvalue._tensor
        self._device(*device_of(tensor))
        if isinstance(tensor, np.ndarray) and not tensor.flags.writeable:
            raise InvalidArgument(f"output '{name}' cannot be bound to a read-only array")
        self._bind_output(name, ortvalue, ortvalue)

    def get_outputs(self) -> list[OrtValue]:
        """The results of the last run, in the order in which they were bound."""
        return list(self._outputs.values())

    def get_outputs_as_ortvaluevector(self) -> OrtValueVector:
        return OrtValueVector(self.get_outputs())

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies, which no later run changes. Reading a value from a device has made one already."""
        outputs = self._outputs.values()
        return [copy.deepcopy(out.numpy()) if out.device_name() == CPU.type else out.numpy() for out in outputs]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()
        self._checked = None

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._outputs.clear()
        self._checked = None

    def synchronize_inputs(self) -> None:
        """Waits for the session's devices, such as for work that the caller gave them itself."""
        self._session._prepared.transfers.sync()

    def synchronize_outputs(self) -> None:
        self._session._prepared.transfers.sync()

    def _run(self, session: InferenceSession, run: Run, adapted: Mapping[str, Any]) -> None:
        if session is not self._session:
            raise InvalidArgument("this IOBinding belongs to another session")
        if not self._targets:
            raise InvalidArgument("no output is bound. Call bind_output first.")
        model = session._open_model
        prepared, checked = model.prepared, self._checked
        if checked is None or checked.signature is not model.signature:
            checked = self._checked = CheckedBinding(model.signature, prepared.writers, self._inputs, self._targets)
        checked.refresh()
        feeds = checked.feeds
        if adapted:
            feeds = feeds | {name: model.signature.check_input(name, value) for name, value in adapted.items()}
        results = prepared.run(feeds, checked.names, run, checked.bound)
        for position, name in checked.made_anew:
            self._outputs[name] = OrtValue(results[position], prepared.transfers)

    def _bind_input(self, name: str, value: Any) -> None:
        if self._checked:
            self._checked.stale_inputs.add(name)
        self._inputs[name] = value

    def _bind_output(self, name: str, target: Device | OrtValue, output: OrtValue) -> None:
        self._session._signature.check_outputs([name])
        if self._checked and self._targets.get(name) != target:
            self._checked.stale_outputs.add(name)
        self._targets[name] = target
        self._outputs[name] = output

    def _device(self, device_type: str, device_id: int) -> Device:
        device = named_device(device_type, device_id)
        if device != CPU and device not in self._session._prepared.transfers.devices:
            raise InvalidArgument(f"none of this session's providers is on {device}")
        return device


def _tensor_at(address: int, shape: tuple[int, ...], dtype: DType, device: Device) -> Tensor:
    nbytes = math.prod(shape) * dtype.itemsize
    check_addressable(dtype)
    if nbytes and address <= 0:
        raise InvalidArgument(f"buffer_ptr is {address}, which is no address")
    if device != CPU:
        return DeviceTensor(address, shape, dtype, device)
    if not nbytes:
        return np.empty(shape, dtype)
    return np.frombuffer(memoryview((ctypes.c_ubyte * nbytes).from_address(address)), dtype).reshape(shape)


SessionIOBinding = IOBinding
