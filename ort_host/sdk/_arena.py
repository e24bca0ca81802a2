"""An allocator that keeps freed buffers for reuse."""

from dataclasses import replace
from typing import Any

from ort_host.errors import Fail
from ort_host.sdk._memory import Allocator, AllocatorStats, as_arena


class Arena(Allocator):
    """Reuses the buffers of another allocator, and never holds more than `limit` bytes of them.

    Buffers are opaque, so they are reused whole, for any request of at least half their size. What lies idle never
    exceeds the most that was in use at once, so memory stays flat however sizes change.
    """

    def __init__(self, source: Allocator, limit: int | None = None) -> None:
        super().__init__(as_arena(source.info))
        self._source = source
        self._limit = limit
        self._idle: list[tuple[int, Any]] = []
        self._sizes: dict[int, int] = {}
        self._reserved = 0

    def allocate(self, nbytes: int) -> Any:
        with self._lock:
            fitting = [(size, index) for index, (size, _) in enumerate(self._idle) if nbytes <= size <= 2 * nbytes]
            size, buffer = self._idle.pop(min(fitting)[1]) if fitting else (nbytes, self._grow(nbytes))
            self._sizes[id(buffer)] = size
            return buffer

    def free(self, buffer: Any) -> None:
        with self._lock:
            self._idle.append((self._sizes.pop(id(buffer)), buffer))

    def shrink(self) -> None:
        with self._lock:
            self._release_down_to(0)

    def stats(self) -> AllocatorStats:
        with self._lock:
            return replace(super().stats(), bytes_reserved=self._reserved)

    def _grow(self, nbytes: int) -> Any:
        ceiling = 2 * max(self._peak, self._in_use + nbytes)
        self._release_down_to(min(ceiling, ceiling if self._limit is None else self._limit) - nbytes)
        if self._limit is not None and self._reserved + nbytes > self._limit:
            raise Fail(
                f"the arena '{self.info.name}' cannot supply {nbytes} bytes: "
                f"{self._reserved} of its limit of {self._limit} are in use"
            )
        buffer = self._source.allocate(nbytes)
        self._reserved += nbytes
        return buffer

    def _release_down_to(self, reserved: int) -> None:
        while self._idle and self._reserved > reserved:
            size, buffer = self._idle.pop(0)
            self._reserved -= size
            self._source.free(buffer)
