"""A simulated accelerator, on which every mistake in copying or synchronising fails each time.

A buffer is an address that means nothing to NumPy. Work stays pending in its queue until `finish`, and until then
only later work on the same queue, or on one that waits for an event after it, can see its results.
"""

from __future__ import annotations

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any, TypeAlias

import numpy as np

from ort_host.sdk import Allocator, Array, Destination, DeviceTensor, Fail, Record

DEVICE_TYPE = "sim"
_PAGE = 0x1000


class _Work(Record, eq=False, frozen=False):
    """One use of a tensor. It stays pending until the host has waited for it."""

    queue: Queue
    number: int
    tensor: DeviceTensor | None
    complete: Callable[[], None] | None = None


class _Block(Record, eq=False, frozen=False):
    nbytes: int
    contents: Array | None = None
    write: _Work | None = None
    reads: dict[Queue, _Work] = field(default_factory=dict)


Event: TypeAlias = Mapping["Queue", int]
"""How much of each queue's work comes before it."""


# Like real hardware, the memory belongs to no one provider or session.
_memory: dict[int, _Block] = {}
_last_address = 0
_lock = threading.RLock()


class DeviceAllocator(Allocator):
    def allocate(self, nbytes: int) -> int:
        global _last_address
        with _lock:
            address = _last_address + _PAGE
            _memory[address], _last_address = _Block(nbytes), address + nbytes - nbytes % _PAGE
        return address

    def free(self, buffer: int) -> None:
        del _memory[buffer]


class Queue:
    """Work in order. It is ordered with another queue, even one of the same provider, only by `wait`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._pending: deque[_Work] = deque()
        self._after: Counter[Queue] = Counter()

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def read(self, tensor: DeviceTensor, complete: Callable[[], None] | None = None) -> Array:
        """The contents of a tensor, as work on this queue sees them."""
        with _lock:
            block = self._use(tensor)
            if block.contents is None:
                raise Fail(f"{self._name} reads memory that was never written")
            block.reads[self] = self._submit(tensor, complete)
            return block.contents.reshape(tensor.shape)

    def write(self, tensor: DeviceTensor, contents: Array, complete: Callable[[], None] | None = None) -> None:
        with _lock:
            block = self._use(tensor)
            if not all(map(self._comes_after, block.reads.values())):
                raise Fail(f"{self._name} overwrites a tensor that another queue is reading: a sync is missing")
            block.contents, block.write = contents.copy(), self._submit(tensor, complete)
            block.contents.flags.writeable = False

    def upload(self, source: Array, target: DeviceTensor) -> None:
        before = source.tobytes()

        def check_source() -> None:
            if source.tobytes() != before:
                raise Fail(f"host memory changed while {self._name} was uploading it: a sync is missing")

        self.write(target, source, check_source)

    def download(self, source: DeviceTensor, target: Array) -> None:
        """Until it has finished, every bit of the target is set, which reads as NaN or -1."""
        with _lock:
            contents: Array = self.read(source, lambda: np.copyto(target, contents))
            if not target.dtype.hasobject:
                target.reshape(-1).view(np.uint8).fill(0xFF)

    def record(self) -> Event:
        with _lock:
            return self._after.copy()

    def wait(self, event: Event) -> None:
        with _lock:
            self._after |= Counter(event)

    def finish(self, count: float = math.inf) -> None:
        """Lets the queue's work happen, or as much of it as `count` says."""
        with _lock:
            while self._pending and self._pending[0].number <= count:
                work = self._pending.popleft()
                complete, work.tensor, work.complete = work.complete, None, None
                if complete:
                    complete()

    def _submit(self, tensor: DeviceTensor, complete: Callable[[], None] | None) -> _Work:
        self._after[self] += 1
        self._pending.append(work := _Work(self, self._after[self], tensor, complete))
        return work

    def _comes_after(self, work: _Work | None) -> bool:
        return work is None or work.tensor is None or work.number <= self._after[work.queue]

    def _use(self, tensor: DeviceTensor) -> _Block:
        block = _memory.get(tensor.buffer)
        if block is None or block.nbytes < tensor.nbytes:
            raise Fail(f"{self._name} is given {tensor.nbytes} bytes at {tensor.buffer}, which are not allocated")
        if not self._comes_after(block.write):
            raise Fail(f"{self._name} uses a tensor that another queue is still writing: a sync is missing")
        return block


class Stream(Record):
    """The execution handle: a provider's compute queue, and the allocator for what is computed on it."""

    queue: Queue
    allocator: Allocator

    def load(self, value: Any) -> Any:
        """A tensor or a sequence on this device, for NumPy to compute with."""
        if isinstance(value, list):
            return [self.load(element) for element in value]
        if not isinstance(value, np.ndarray | DeviceTensor):
            return value
        if not isinstance(value, DeviceTensor) or value.device != self.allocator.info.device:
            raise Fail(f"an input is not on {self.allocator.info.device}: a copy is missing")
        return self.queue.read(value)

    def store(self, value: Any, offer: Destination | None = None) -> Any:
        """The inverse of `load`."""
        if isinstance(value, list):
            return [self.store(element) for element in value]
        if not isinstance(value, np.ndarray):
            return value
        fits = offer is not None and offer.tensor.shape == value.shape
        tensor: Any = offer.tensor if offer and fits else self.allocator.empty(value.shape, value.dtype)
        self.queue.write(tensor, value)
        return tensor
