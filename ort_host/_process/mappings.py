"""Arrays that are mapped from our own files."""

import mmap
from typing import Any, Self

import numpy as np

from ort_host._process.interruptions import ignoring

HUGE_PAGE = 2 << 20


def evict(array: np.ndarray[Any, Any]) -> None:
    """Takes a mapped array's pages out of this process's resident memory. They come back if it is read again."""
    whole = array.base
    if isinstance(whole, np.ndarray) and isinstance(whole.base, memoryview) and array.flags.forc and array.size:
        mapping = whole.base.obj
        if isinstance(mapping, FileMapping):
            mapping.evict(array.ctypes.data - whole.ctypes.data, array.nbytes)


class FileMapping(mmap.mmap):
    """One of ours, whose pages can always be read again. A user's own mapping may be the only copy of its data."""

    @classmethod
    def of(cls, descriptor: int, offset: int = 0, size: int = 0) -> Self:
        """Read-only, and in huge pages where the system has them for files. A size of 0 means all the file."""
        mapping = cls(descriptor, size, access=mmap.ACCESS_READ, offset=offset)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with ignoring(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
        return mapping

    def evict(self, start: int, size: int) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            before = start % mmap.PAGESIZE
            with ignoring(OSError):  # A process may have locked its memory.
                self.madvise(mmap.MADV_DONTNEED, start - before, size + before)
