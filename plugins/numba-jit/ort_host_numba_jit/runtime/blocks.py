"""The scratch memory of one call."""

import ctypes
from typing import TypeAlias

import numpy as np

from ort_host.sdk import Allocator, Array, CpuAllocator, MemoryInfo

SMALL_BYTES = 256 << 10
"""A call that needs no more takes a spare block, since an allocator would cost it more than its kernels do."""


Block: TypeAlias = tuple[Array, int]
"""Memory and its address."""

spare_blocks: list[Block] = []
"""The process has as many as it has had small calls at once."""

_source = CpuAllocator(MemoryInfo("NumbaJit"))


def take_small_block() -> Block:
    try:
        return spare_blocks.pop()
    except IndexError:
        return _block(_source.allocate(SMALL_BYTES))


def allocate_block(allocator: Allocator, size: int) -> Block:
    return _block(allocator.empty((max(size, 1),), np.uint8))


def _block(memory: Array) -> Block:
    return memory, ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
