"""Lays constant matrices out as the panels that a tile runs over."""

import math
from collections.abc import Sequence

import numpy as np

from ort_host.sdk import Array, DType, Record
from ort_host_numba_jit.ir.tiles import Tile
from ort_host_numba_jit.runtime.abi import ALIGNMENT


class Panels(Record):
    """From [batch..., depth..., columns...] to [batch..., panels, depth, width]. By default a matrix is two axes."""

    tile: Tile
    batch_axes: int = -2
    column_axes: int = 1

    def pack(self, array: Array) -> Array:
        *batch, depth, columns = self._matrices(array.shape)
        matrix, width = array.reshape(*batch, depth, columns), self.tile.width
        whole, rest = divmod(columns, width)
        packed = aligned_zeros((*batch, whole + bool(rest), depth, width), matrix.dtype)
        packed[..., :whole, :, :] = matrix[..., : columns - rest].reshape(*batch, depth, whole, width).swapaxes(-2, -3)
        if rest:
            packed[..., whole, :, :rest] = matrix[..., columns - rest :]
        return packed

    def unpack(self, packed: Array, shape: Sequence[int]) -> Array:
        *rows, columns = self._matrices(shape)
        return packed.swapaxes(-2, -3).reshape(*rows, -1)[..., :columns].reshape(shape)

    def _matrices(self, shape: Sequence[int]) -> tuple[int, ...]:
        first, last = self.batch_axes, -self.column_axes
        return *shape[:first], math.prod(shape[first:last]), math.prod(shape[last:])


def aligned_zeros(shape: Sequence[int], dtype: DType) -> Array:
    """An array that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    padded = np.zeros(size + ALIGNMENT, np.uint8)
    return padded[-padded.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)
