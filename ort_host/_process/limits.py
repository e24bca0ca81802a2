"""Sizes that this machine can never hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from ort_host._process.system import memory_bytes

if TYPE_CHECKING:
    import numpy.typing as npt

_memory_bytes = cache(memory_bytes)


def check_fits(shape: Sequence[int], dtype: npt.DTypeLike) -> None:
    """Raises MemoryError for a tensor larger than this machine's memory, before anything is spent on it."""
    size = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
    if size > _memory_bytes():
        raise MemoryError(
            f"a tensor of shape {list(map(int, shape))} takes {size / 2**30:,.0f} GiB, "
            f"and this machine has {_memory_bytes() / 2**30:,.0f}"
        )
