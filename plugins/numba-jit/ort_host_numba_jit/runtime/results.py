"""The memory of very large results, such as the logits of a prompt."""

import math
import weakref
from collections import deque

import numpy as np

from ort_host.sdk import Allocator, Arena, Array, DType

LARGE_BYTES = 32 << 20
"""malloc reuses smaller blocks. For these it maps new pages each time, which can take as long as computing them."""


class RecyclingArena(Arena):
    """Also keeps the last large result that its caller has dropped. One that is still held keeps no arena alive."""

    def __init__(self, source: Allocator) -> None:
        super().__init__(source)
        self._spares: deque[Array] = deque(maxlen=1)

    def shrink(self) -> None:
        self._spares.clear()
        super().shrink()

    def result(self, shape: tuple[int, ...], dtype: DType) -> Array:
        count = math.prod(shape)
        if (size := count * dtype.itemsize) < LARGE_BYTES:
            return np.empty(shape, dtype)
        try:
            memory = self._spares.pop()
        except IndexError:
            memory = np.empty(size, np.uint8)
        if not size <= memory.size <= 2 * size:
            memory = np.empty(size, np.uint8)
        # Through a memoryview, so that NumPy makes `owner` the base of every view.
        owner = np.frombuffer(memory.data, dtype, count)
        weakref.finalize(owner, _give_back, weakref.ref(self._spares), memory).atexit = False
        return owner.reshape(shape)


def _give_back(reference: weakref.ref[deque[Array]], memory: Array) -> None:
    if (spares := reference()) is not None:
        spares.append(memory)
