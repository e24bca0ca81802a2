"""Moves tensors between devices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ort_host.errors import Fail, InvalidArgument
from ort_host.sdk._memory import CPU, Allocator, Device, DeviceTensor, Tensor, device_of


class Copier(Protocol):
    """A provider, as far as copies go."""

    @property
    def device(self) -> Device: ...
    def allocator_on(self, device: Device) -> Allocator | None: ...
    def can_copy(self, source: Device, target: Device) -> bool: ...
    def copy_tensor(self, src: Tensor, dst: Tensor, queue_id: int) -> None: ...
    def sync(self) -> None: ...


@dataclass(frozen=True)
class _Hop:
    copier: Copier
    target: Device


class DataTransferManager:
    """Copies tensors through the first provider that can, and through host memory where none can directly.

    Queue 0 is the one on which a provider computes, so a copy on it is ordered with that provider's kernels.
    """

    def __init__(self, providers: Sequence[Copier]) -> None:
        self._providers = providers
        self._routes: dict[tuple[Device, Device], list[_Hop]] = {}

    def copy_tensor(self, src: Tensor, dst: Tensor, queue_id: int = 0) -> None:
        """Copies into an existing tensor.

        On return the host may read `dst`, or else the providers of its device may use it. Only an upload on a queue
        other than 0 is left for the caller to `sync`.
        """
        if (src.shape, src.dtype) != (dst.shape, dst.dtype):
            raise InvalidArgument(f"cannot copy {src.dtype}{list(src.shape)} into {dst.dtype}{list(dst.shape)}")
        if isinstance(src, np.ndarray) and isinstance(dst, np.ndarray):
            np.copyto(dst, src)
            return
        *detour, last = self._route(device_of(src), device_of(dst))
        for hop in detour:
            src = self._copy(hop, src, self._empty_like(src, hop.target), queue_id)
        self._copy(last, src, dst, queue_id)

    def to_device(self, value: Any, device: Device, queue_id: int = 0) -> Any:
        """A tensor, or a sequence of them, on `device`. What is already there is not copied."""
        if isinstance(value, list):
            return [self.to_device(element, device, queue_id) for element in value]
        if not isinstance(value, np.ndarray | DeviceTensor) or device_of(value) == device:
            return value
        copy = self._empty_like(value, device)
        self.copy_tensor(value, copy, queue_id)
        return copy

    def plan(self, source: Device, target: Device) -> Callable[[Any], Any]:
        """A function that moves values between two devices. Fails now if no provider can."""
        self._route(source, target)
        return lambda value: self.to_device(value, target)

    def sync(self, device: Device) -> None:
        """Waits until a device has finished all that was asked of it."""
        for provider in self._owners(device):
            provider.sync()

    def _copy(self, hop: _Hop, src: Tensor, dst: Tensor, queue_id: int) -> Tensor:
        for producer in self._owners(device_of(src)):
            if producer is not hop.copier or queue_id != 0:
                producer.sync()
        hop.copier.copy_tensor(np.asarray(src, order="C") if isinstance(src, np.ndarray) else src, dst, queue_id)
        if self._owners(hop.target) != [hop.copier]:
            hop.copier.sync()
        return dst

    def _owners(self, device: Device) -> list[Copier]:
        return [provider for provider in self._providers if provider.device == device != CPU]

    def _route(self, source: Device, target: Device) -> list[_Hop]:
        if (source, target) not in self._routes:
            direct = [self._hop(source, target)]
            hops = (
                direct if all(direct) or CPU in (source, target) else [self._hop(source, CPU), self._hop(CPU, target)]
            )
            if not all(hops):
                raise Fail(f"no provider of this session can copy a tensor from {source} to {target}")
            self._routes[source, target] = [hop for hop in hops if hop]
        return self._routes[source, target]

    def _hop(self, source: Device, target: Device) -> _Hop | None:
        return next((_Hop(provider, target) for provider in self._providers if provider.can_copy(source, target)), None)

    def _empty_like(self, tensor: Tensor, device: Device) -> Tensor:
        if device == CPU:
            return np.empty(tensor.shape, tensor.dtype)
        for provider in self._providers:
            if allocator := provider.allocator_on(device):
                empty: Tensor = allocator.empty(tensor.shape, tensor.dtype)
                return empty
        raise Fail(f"no provider of this session has an allocator for {device}")
